"""Fashion-MNIST with the paper's LeNet, and MNIST as the unfamiliar data.

python -m examples.benchmarks.images.fashion_mnist                # The paper's settings.
python -m examples.benchmarks.images.fashion_mnist --preset cpu   # Those of docs/benchmarks/images.md.
"""

from dataclasses import replace
from functools import partial

from .report import run_comparison
from .settings import FASHION_MNIST

# Chosen on validation images and printed letters.
CPU = replace(
    FASHION_MNIST, members=5, epochs=8, lr=0.05, max_grad_norm=2.0, mixed_precision=True, prior_samples=2,
    validation_size=2000, calibrate=True, keep_spread=True,
    kl_weight=1.0, prior_scale=500.0, shift_variance=0.01, diagonal_factor=0.002, prior_jitter=1e-4, extra_points=16,
)  # fmt: skip

main = partial(run_comparison, __doc__, {"paper": FASHION_MNIST, "cpu": CPU})

if __name__ == "__main__":
    main()
