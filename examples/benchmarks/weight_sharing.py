"""M heads on one trunk. The anchored ensemble is left out, as its members have to be independent.

python -m examples.benchmarks.weight_sharing --device cuda --data-dir DIR   # The paper's ResNet-20 on CIFAR-10.
python -m examples.benchmarks.weight_sharing --preset cpu                   # Fashion-MNIST, as in docs/images.md.
"""

from collections.abc import Sequence
from dataclasses import replace

from .fashion_mnist import CPU
from .image_report import report
from .image_runs import compare
from .image_settings import CIFAR, chosen_settings, image_parser

PRESETS = {
    # The paper says only that α is larger here than its usual 0.1.
    "paper": replace(CIFAR, shared=True, kl_weight=0.5),
    "cpu": replace(CPU, shared=True, epochs=4),
}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = image_parser(__doc__, PRESETS).parse_args(argv)
    settings = chosen_settings(arguments)
    report(compare(settings, arguments), arguments.out / f"{settings.dataset}_shared")


if __name__ == "__main__":
    main()
