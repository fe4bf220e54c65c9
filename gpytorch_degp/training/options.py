"""The options of `fit`, checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .._internal.checks import check_count, check_number
from ..mlls import Regularizer
from .optimization import OptimizerSettings


@dataclass
class Options:
    """The arguments of `fit` with these names. ``fraction`` is a ``validation`` that is a share of the data."""

    epochs: int | None
    batch_size: int | None
    kl_weight: float | Literal["auto"]
    calibrate: bool | None
    spread: bool
    fraction: float | None
    patience: int | None
    regularizers: Sequence[Regularizer]
    optimizer: OptimizerSettings
    mixed_precision: bool
    capture: bool
    checkpoint_every: int
    seed: int | None

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "patience", "checkpoint_every"):
            if getattr(self, name) is not None:
                setattr(self, name, check_count(name, getattr(self, name)))
        self.seed = None if self.seed is None else check_count("seed", self.seed, minimum=0) % 2**32
        if self.kl_weight != "auto":
            self.kl_weight = check_number("kl_weight (unless it is 'auto')", self.kl_weight)
