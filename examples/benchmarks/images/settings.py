"""The settings of an image experiment, the paper's values for them, and their command-line flags."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ..common import benchmark_parser

METHODS = {"degp": "DE-GP", "plain": "Plain ensemble", "regularised": "Regularised", "anchored": "Anchored"}
NETWORKS = ("lenet", "resnet8", "resnet20", "resnet56", "resnet110", "frozen", "fine-tuned")


def _setting(default: Any, help: str, choices: Sequence[str] | None = None) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices})


@dataclass(frozen=True)
class Settings:
    """Everything that a result depends on. The defaults are the paper's for CIFAR-10."""

    dataset: str = _setting("cifar10", "training data", ("fashion-mnist", "cifar10", "cifar100", "cifar10-subset"))
    train_size: int = _setting(0, "training images to use, validation included; 0 is all")
    test_size: int = _setting(0, "test and unfamiliar images to use; 0 is all")
    validation_size: int = _setting(5000, "training images kept out of the gradient steps")
    unfamiliar: str = _setting("svhn", "data to tell from the test set", ("mnist", "svhn", "held-out"))
    corruptions: str = _setting("cifar-c", "corrupted test images", ("cifar-c", "generated", "none"))
    corrupted_size: int = _setting(0, "images for each corruption and severity; 0 is all")
    tune: bool = _setting(False, "score on the validation images and stand-ins; no test image is read")
    augment: bool = _setting(True, "random crops and flips")

    network: str = _setting("resnet20", "frozen and fine-tuned are a pretrained ResNet-18", NETWORKS)
    members: int = _setting(10, "M")
    shared: bool = _setting(False, "M heads on one trunk")
    resolution: int = _setting(224, "the image size that a pretrained network sees")
    weights: str = _setting("", "a safetensors file for the pretrained network, instead of the download")

    epochs: int = _setting(200, "passes over the data")
    batch_size: int = _setting(128, "images in a step")
    optimizer: str = _setting("sgd", "SGD has momentum 0.9", ("sgd", "adam"))
    lr: float = _setting(0.1, "each member's learning rate")
    schedule: str = _setting("steps", "steps divides by 10 at 1/2 and 3/4 of the run", ("steps", "cosine"))
    max_grad_norm: float = _setting(0.0, "where to clip the gradient; 0 is nowhere")
    mixed_precision: bool = _setting(False, "run the networks in bfloat16")
    calibrate: bool = _setting(False, "fit every method's temperature and spread to the validation images")
    keep_spread: bool = _setting(False, "calibrate the temperature only")
    baseline_penalty: float = _setting(0.1, "the coefficient of the regularised and anchored ensembles")
    seed: int = _setting(0, "of the first weights and the training")

    kl_weight: float = _setting(0.1, "α")
    weight_penalty: float = _setting(0.1, "β")
    diagonal_factor: float = _setting(0.05, "λ over the members' variance")
    prior_jitter: float = _setting(0.05, "added to the prior's diagonal, relative to its mean")
    extra_points: int = _setting(0, "blends of the batch's images to add to the measurement set")
    prior_on: str = _setting("features", "what a pretrained network's prior reads", ("features", "pixels"))
    prior_depth: int = _setting(20, "of the light ResNet")
    prior_samples: int = _setting(10, "random networks in the Monte Carlo prior")
    prior_scale: float = _setting(1.0, "multiplies the prior's variance")
    shift_variance: float = _setting(1.0, "the prior's relative variance for a shift of all logits, at most 1")

    def __post_init__(self) -> None:
        if (self.network == "lenet") != (self.dataset == "fashion-mnist"):
            raise ValueError(f"Expected lenet for Fashion-MNIST only, got {self.network} for {self.dataset}.")
        if (self.unfamiliar, self.network == "lenet") in (("mnist", False), ("svhn", True)):
            raise ValueError(f"Expected unfamiliar images shaped as {self.dataset}'s, got {self.unfamiliar}.")
        if (self.tune or self.calibrate) and not self.validation_size:
            raise ValueError("Tuning and calibration need validation images. Pass --validation-size.")
        if self.network == "frozen" and (self.augment or self.extra_points or self.prior_on == "pixels"):
            raise ValueError(
                "A frozen network's features are computed once, so there are no pixels to augment, blend or put a "
                "prior on. Pass --network fine-tuned."
            )
        if not 0 < self.shift_variance <= 1:
            raise ValueError(f"Expected shift_variance above 0 and at most 1, got {self.shift_variance}.")

    def for_method(self, method: str) -> "Settings":
        """With defaults for what ``method`` ignores, so that an ablation trains each baseline once."""
        names = [setting.name for setting in fields(self)]
        ignored = ["baseline_penalty"] if method == "degp" else names[names.index("kl_weight") :]
        return replace(self, **{name: getattr(Settings, name) for name in ignored})


CIFAR = Settings()
FASHION_MNIST = Settings(
    dataset="fashion-mnist", validation_size=0, unfamiliar="mnist", corruptions="none", augment=False,
    network="lenet", epochs=24, batch_size=64, schedule="cosine", weight_penalty=0.0,
)  # fmt: skip


def image_parser(description: str | None, presets: dict[str, Settings]) -> argparse.ArgumentParser:
    """Flags for each setting and for where things run. The first preset is the default."""
    parser = benchmark_parser(description, "images", methods=METHODS, seeds=1, device=True)
    first = next(iter(presets))
    parser.add_argument("--preset", choices=presets, default=first, help=f"settings to start from (default: {first})")
    parser.add_argument("--data-dir", nargs="+", type=Path, default=[], help="folders to look in before downloading")
    parser.add_argument("--quiet", action="store_true", help="show no progress bars")
    group = parser.add_argument_group("settings", f"Each overrides the preset. In brackets: its value in '{first}'.")
    for setting in fields(Settings):
        kind: dict[str, Any] = {"type": setting.type, "choices": setting.metadata["choices"]}
        if setting.type is bool:
            kind = {"action": argparse.BooleanOptionalAction}
        text = f"{setting.metadata['help']} [{getattr(presets[first], setting.name)}]"
        group.add_argument("--" + setting.name.replace("_", "-"), help=text, **kind)
    parser.set_defaults(presets=presets)
    return parser


def chosen_settings(arguments: argparse.Namespace) -> Settings:
    given = {setting.name: getattr(arguments, setting.name) for setting in fields(Settings)}
    return replace(arguments.presets[arguments.preset], **{k: v for k, v in given.items() if v is not None})
