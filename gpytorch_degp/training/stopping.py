"""When to stop a run, and whether one run is better than another."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._internal import processes

_FIRST_CHECK, _CHECK_GROWTH = 1 / 40, 1.25
_PATIENCE = 1.5
_MIN_GAP, _MIN_WAIT = 10, 50  # In steps.
_PLATEAU_STEPS = 800  # A shorter run may not have started to learn.
_SLIGHT_GAIN = 0.01  # In standard deviations of the rows' losses.
# Runs that differ only a little are so alike that a gain too slight to matter can be significant.
_CLEAR_ERRORS, _CLEAR_GAIN = 2.0, 0.01


def clearly_lower(losses: Tensor, others: Tensor, errors: float = _CLEAR_ERRORS, least: float = _CLEAR_GAIN) -> bool:
    """Whether the rows' mean loss is lower by ``errors`` standard errors of the paired difference, and by ``least``."""
    gain = others - losses
    margin = max(least, errors * gain.std().item() / math.sqrt(len(gain))) if len(gain) > 1 else math.inf
    return processes.agree(gain.mean().item() > margin)


@dataclass
class Watch:
    """Finds the epoch with the lowest held-out loss. It looks at growing intervals, as the loss changes ever slower.

    Attributes:
        losses: Gives each held-out row's loss under the current weights, roughly calibrated.
        prefers_last: Whether an earlier epoch has to be clearly better than the last to be kept.
        step_size: How many usual steps each of this run's counts for, as when its batches are large.
        state: The epoch last ``seen`` and its ``latest`` losses; the best ``epoch``, its ``losses`` and ``weights``;
            and the last epoch that was ``marked`` for a gain, with its losses as the ``mark``.
    """

    losses: Callable[[], Tensor]
    prefers_last: bool = False
    step_size: float = 1.0
    state: dict[str, Any] = field(default_factory=dict)

    def is_due(self, epoch: int, epochs: int, steps: int) -> bool:
        """For a run of ``epochs``, each of ``steps``."""
        seen = self.state.get("seen", 0)
        return epoch < epochs and epoch >= max(_FIRST_CHECK * epochs, _CHECK_GROWTH * seen, seen + _MIN_GAP / steps)

    def should_stop(self, epoch: int, steps: int, snapshot: Callable[[], Any]) -> bool:
        """Once the loss has clearly risen from its lowest for a while, or once doubling a long run gained little."""
        losses, state = self._look(epoch, snapshot), self.state
        slight = _SLIGHT_GAIN * losses.std(correction=0).item()
        if "mark" not in state or clearly_lower(losses, state["mark"], 0.0, slight):
            state.update(mark=losses, marked=epoch)
        waited = epoch >= _PATIENCE * state["epoch"] + _MIN_WAIT / steps
        if self.prefers_last:
            return waited and clearly_lower(state["losses"], losses)
        level = epoch >= max(2 * state["marked"], _PLATEAU_STEPS / (steps * self.step_size))
        return level or (waited and clearly_lower(state["losses"], losses, 1.0, 0.0))

    def finish(self, epoch: int, snapshot: Callable[[], Any]) -> tuple[Any, int]:
        """The weights to keep, or None for the current ones, and the index of their epoch."""
        if self.state.get("seen") != epoch:
            self._look(epoch, snapshot)
        if self.prefers_last and not clearly_lower(self.state["losses"], self.state["latest"]):
            return None, epoch - 1
        return self.state["weights"], self.state["epoch"] - 1

    def _look(self, epoch: int, snapshot: Callable[[], Any]) -> Tensor:
        losses, state = self.losses().cpu(), self.state
        if not state or processes.agree(bool(losses.mean() < state["losses"].mean())):
            state.update(epoch=epoch, losses=losses, weights=snapshot())
        state.update(seen=epoch, latest=losses)
        return losses
