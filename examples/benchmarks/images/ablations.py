"""The paper's ablations: one setting takes several values, and the others stay as they are.

python -m examples.benchmarks.images.ablations kl-weight --device cuda --data-dir DIR        # α
python -m examples.benchmarks.images.ablations weight-penalty --device cuda --data-dir DIR   # β
python -m examples.benchmarks.images.ablations prior-depth --device cuda --data-dir DIR
python -m examples.benchmarks.images.ablations members
python -m examples.benchmarks.images.ablations members --preset cpu   # As in docs/benchmarks/images.md.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .fashion_mnist import CPU
from .report import report_sweep
from .runs import compare
from .settings import CIFAR, FASHION_MNIST, chosen_settings, image_parser


class Ablation(NamedTuple):
    label: str
    preset: str
    values: tuple[float, ...]


PRESETS = {
    "resnet20": CIFAR,
    "resnet56": replace(CIFAR, network="resnet56"),
    "fashion-mnist": FASHION_MNIST,
    "cpu": replace(CPU, train_size=11_000, validation_size=1000, test_size=4000, epochs=2, keep_spread=False),
}
ABLATIONS = {
    "kl-weight": Ablation("α", "resnet20", (0.005, 0.01, 0.05, 0.1)),
    "weight-penalty": Ablation("β", "resnet20", (0.0, 0.1)),
    "prior-depth": Ablation("depth of the prior", "resnet56", (20, 56)),
    "members": Ablation("members", "fashion-mnist", (2, 3, 5, 10)),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = image_parser(__doc__, PRESETS)
    parser.add_argument("setting", choices=ABLATIONS, help="what to vary; it also picks the paper's preset for that")
    parser.add_argument("--values", nargs="+", help="instead of the paper's")
    parser.set_defaults(preset=None)
    arguments = parser.parse_args(argv)
    ablation, name = ABLATIONS[arguments.setting], arguments.setting.replace("-", "_")
    arguments.preset = arguments.preset or ablation.preset
    settings = chosen_settings(arguments)
    if name == "prior_depth" and not settings.network.startswith("resnet"):
        parser.error(f"only a ResNet's prior has a depth to vary, got --network {settings.network}")
    values = map(type(getattr(settings, name)), arguments.values or ablation.values)
    variants = {value: replace(settings, **{name: value}) for value in values}
    sweep = {value: compare(variant, arguments) for value, variant in variants.items()}
    report_sweep(ablation.label, sweep, arguments.out / f"{settings.dataset}_{name}")


if __name__ == "__main__":
    main()
