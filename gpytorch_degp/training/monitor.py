"""Watching the loss without waiting for the device at every step."""

import math

import torch
from torch import Tensor

from . import distributed

_CHECK_EVERY = 32
GRADIENT = "gradient"
_REMEDIES = {
    "log likelihood": "Standardise the inputs and targets, or lower the learning rate.",
    "KL": "Standardise the inputs, lower the learning rate, or raise prior_jitter.",
    "penalty": "Check the regularisers.",
    GRADIENT: "Look for a square root, logarithm or division at zero in the network, or standardise the data.",
}


class NonFiniteLossError(FloatingPointError):
    """Training diverged. The model and its checkpoint hold the last good state."""

    def __init__(self, what: str, where: str) -> None:
        super().__init__(what, where)

    def __str__(self) -> str:
        what, where = self.args
        return (
            f"Training stopped at {where}: the {what} became non-finite (NaN or infinite). "
            f"{_REMEDIES.get(what, 'Lower the learning rate.')} The model holds the last good state."
        )


class LossMonitor:
    """Sums one epoch's terms, and finds the first that is not finite."""

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._names: list[str] = []
        self._pending: list[Tensor] = []
        self._sizes: list[int] = []
        self._totals: dict[str, float] = {}
        self._rows = 0
        self.good_steps = 0

    def add(self, values: dict[str, Tensor], batch_size: int) -> None:
        """A step's terms, and its gradient's norm."""
        self._names = list(values)
        self._pending.append(torch.stack([value.detach() for value in values.values()]))
        self._sizes.append(batch_size)
        if len(self._pending) == _CHECK_EVERY:
            self.check()

    def check(self, *, collective: bool = True) -> None:
        if not self._pending:
            return
        table, sizes = torch.stack(self._pending), self._sizes
        self._pending, self._sizes = [], []
        for row, size in zip((distributed.average(table) if collective else table).tolist(), sizes, strict=True):
            for name, value in zip(self._names, row, strict=True):
                if not math.isfinite(value):
                    raise NonFiniteLossError(name, f"step {self.good_steps + 1} of epoch {self._epoch + 1}")
                self._totals[name] = self._totals.get(name, 0.0) + value * size
            self._rows += size
            self.good_steps += 1

    def means(self) -> dict[str, float]:
        """Each term's mean per row."""
        self.check()
        if not self._rows:
            raise ValueError(
                f"Expected rows in epoch {self._epoch + 1}, got none. Make the data start from its first row each time."
            )
        return {name: total / self._rows for name, total in self._totals.items() if name != GRADIENT}
