"""A strategy's `TrainingRecord`, which speaks for the whole model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import inducing_values
from .record import TrainingRecord

_SET_BY_FIT = ("prior_units", "member_units", "drift")


class StrategyRecord(TrainingRecord):
    """Whether the model has been trained and calibrated, on which rows, and from which first weights.

    Attributes:
        prior_units: If `fit` has had to shift or scale the prior for the targets, the offsets and scales, 2×C.
        member_units: Likewise for the members' outputs.
        drift: If `fit` has found a time among the inputs, the stored `Drift`. It lapses with the calibration.
    """

    strategy: Any
    prior_units: Tensor | None
    member_units: Tensor | None
    drift: Tensor | None

    def __init__(self, strategy: nn.Module) -> None:
        super().__init__()
        object.__setattr__(self, "strategy", strategy)  # As a submodule it would make a cycle.
        self.register_buffer("variance_scale", torch.tensor(1.0))
        for name in _SET_BY_FIT:
            self.register_buffer(name, None)

    def _learner(self) -> nn.Module:
        return self.strategy.model

    def _learned(self) -> Iterator[tuple[str, Tensor]]:
        """q(v) and points that come from the data start afresh instead, as their shapes can depend on the data."""
        strategy, afresh = self.strategy, set()
        if (part := strategy.inducing_part) is not None:
            afresh = {*strategy._variational_distribution.parameters(), *[strategy.inducing_points] * part.chooses}
        return ((name, tensor) for name, tensor in super()._learned() if tensor not in afresh)

    def note_training(self) -> None:
        super().note_training()
        self.drift = None
        if self.strategy.remainder is not None:
            self.strategy.remainder.clear()

    def restart(self) -> None:
        strategy = self.strategy
        if strategy.remainder is not None:
            strategy.remainder.clear()
        if strategy.inducing_part is not None:
            strategy.inducing_part.restart()
            if next(strategy._variational_distribution.parameters()).requires_grad:
                inducing_values.restart(strategy._variational_distribution)
        super().restart()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}variance_scale" in state_dict:
            for name in _SET_BY_FIT:
                stored = state_dict.get(prefix + name)
                self._buffers[name] = None if stored is None else stored.to(self.variance_scale.device, copy=True)
        super()._load_from_state_dict(state_dict, prefix, *args)
