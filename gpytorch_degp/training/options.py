"""The options of `fit`, checked, and completed from the model's defaults."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

from .._internal.checks import check_count, check_fraction, check_number
from ..mlls import Regularizer
from ..models import FitDefaults
from .optimization import OptimizerSettings


@dataclass
class Options:
    """The arguments of `fit` with these names. ``spread`` comes from the model's `FitDefaults`."""

    optimizer: OptimizerSettings
    epochs: int | None = None
    batch_size: int | None = None
    kl_weight: float | Literal["auto"] = "auto"
    calibrate: bool | None = None
    spread: bool = True
    familiarity: bool | None = None
    validation: Any = None
    patience: int | None = None
    regularizers: Sequence[Regularizer] = ()
    mixed_precision: bool = False
    capture: bool = False
    checkpoint_every: int = 1
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "patience", "checkpoint_every"):
            if getattr(self, name) is not None:
                setattr(self, name, check_count(name, getattr(self, name)))
        self.seed = None if self.seed is None else check_count("seed", self.seed, minimum=0) % 2**32
        if self.kl_weight != "auto":
            self.kl_weight = check_number("kl_weight (unless it is 'auto')", self.kl_weight)
        if isinstance(self.validation, Real):
            self.validation = check_fraction("validation", self.validation)

    @property
    def fraction(self) -> float | None:
        """``validation``, if it is a share of the data."""
        return self.validation if isinstance(self.validation, float) else None

    def left_open(self) -> set[str]:
        """The names of those that the caller has left to the model and to `fit`."""
        names = ("epochs", "batch_size", "calibrate", "familiarity", "validation")
        values = {name: getattr(self, name) for name in names}
        values["kl_weight"] = None if self.kl_weight == "auto" else self.kl_weight
        values["lr"] = self.optimizer.lr or self.optimizer.optimizer
        values["likelihood_lr"] = self.optimizer.likelihood_lr
        return {name for name, value in values.items() if value is None}

    def with_defaults(self, defaults: FitDefaults) -> "Options":
        names = self.left_open() | {"spread"}
        if self.calibrate is False and self.patience is None:  # Then nothing would use the validation rows.
            names -= {"validation"}
        chosen: dict[str, Any] = {name: value for name, value in defaults.items() if name in names}
        rates = {name: chosen.pop(name) for name in ("lr", "likelihood_lr") if name in chosen}
        return replace(self, optimizer=replace(self.optimizer, **rates), **chosen)
