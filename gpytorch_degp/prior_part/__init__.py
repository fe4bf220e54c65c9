"""The prior's own part: how the kernel reaches a prediction.

A part turns the members' moments at some rows into a `Process`. Marginals, joint distributions, conditioning and
sampled functions all come from that, whichever part made it.

| Job | Modules |
| --- | --- |
| q at full rank, and its uses | ``process``, ``posterior``, ``normal``, ``paths``, ``observations`` |
| The part through inducing points | ``inducing``, ``locations``, ``inducing_values``, ``reader``, ``whitening`` |
| Training that part | ``step``, ``held_out``, ``leftover_kl`` |
| The parts that are fitted after training | ``remainder``, ``remainder_correction``, ``remainder_kernel`` |
| Closed forms | ``regression``, ``fitting``, ``sites`` |
"""
