"""CIFAR-10 and CIFAR-100, scored on clean, corrupted and unfamiliar images.

The paper's runs, with SVHN as the unfamiliar data and CIFAR-C for the corruptions:

python -m examples.benchmarks.images.cifar --device cuda --data-dir DIR
python -m examples.benchmarks.images.cifar --device cuda --data-dir DIR --dataset cifar100 --network resnet56
python -m examples.benchmarks.images.cifar --device cuda --data-dir DIR --preset resnet110

The presets frozen, fine-tuned and short are the small runs of docs/benchmarks/images.md.
"""

from dataclasses import replace
from functools import partial

from .report import run_comparison
from .settings import CIFAR

_SUBSET = replace(
    CIFAR, dataset="cifar10-subset", validation_size=500, unfamiliar="held-out", corruptions="generated",
    corrupted_size=400, batch_size=64, schedule="cosine", mixed_precision=True, calibrate=True,
    kl_weight=1.0, weight_penalty=0.0, prior_scale=500.0, shift_variance=0.01, diagonal_factor=0.002, prior_jitter=1e-4,
)  # fmt: skip
PRESETS = {
    "paper": CIFAR,
    "resnet110": replace(CIFAR, network="resnet110", members=5),
    "frozen": replace(
        _SUBSET, network="frozen", resolution=128, augment=False, epochs=15, optimizer="adam", lr=3e-3,
        weight_penalty=0.1,
    ),
    "fine-tuned": replace(
        _SUBSET, network="fine-tuned", shared=True, resolution=64, epochs=3, optimizer="adam", lr=1e-3,
    ),
    "short": replace(
        _SUBSET, members=3, epochs=6, lr=0.05, max_grad_norm=2.0, prior_samples=2, prior_jitter=0.05,
    ),
}  # fmt: skip

main = partial(run_comparison, __doc__, PRESETS)

if __name__ == "__main__":
    main()
