"""The options of `fit`, checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .._internal.checks import check_count, check_number
from ..mlls import Regularizer
from .optimization import OptimizerSettings


@dataclass
class Options:
    """The arguments of `fit` with these names. ``fraction`` is a ``validation`` that is a share of the data.

    ``spread`` comes from the model's `FitDefaults`.
    """

    optimizer: OptimizerSettings
    epochs: int | None = None
    batch_size: int | None = None
    kl_weight: float | Literal["auto"] = "auto"
    calibrate: bool | None = None
    spread: bool = True
    familiarity: bool = True
    fraction: float | None = None
    patience: int | None = None
    regularizers: Sequence[Regularizer] = ()
    mixed_precision: bool = False
    capture: bool = False
    checkpoint_every: int = 1
    seed: int | None = None
    left_to_defaults: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "patience", "checkpoint_every"):
            if getattr(self, name) is not None:
                setattr(self, name, check_count(name, getattr(self, name)))
        self.seed = None if self.seed is None else check_count("seed", self.seed, minimum=0) % 2**32
        if self.kl_weight != "auto":
            self.kl_weight = check_number("kl_weight (unless it is 'auto')", self.kl_weight)
