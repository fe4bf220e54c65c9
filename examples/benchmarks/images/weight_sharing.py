"""M heads on one trunk. The anchored ensemble is left out, as its members have to be independent.

python -m examples.benchmarks.images.weight_sharing --device cuda --data-dir DIR   # The paper's ResNet-20 on CIFAR-10.
python -m examples.benchmarks.images.weight_sharing --preset cpu                   # Fashion-MNIST, on a CPU.
"""

from dataclasses import replace
from functools import partial

from .fashion_mnist import CPU
from .report import run_comparison
from .settings import CIFAR

PRESETS = {
    # The paper says only that α is larger here than its usual 0.1.
    "paper": replace(CIFAR, shared=True, kl_weight=0.5),
    "cpu": replace(CPU, shared=True, epochs=4),
}

main = partial(run_comparison, __doc__, PRESETS)

if __name__ == "__main__":
    main()
