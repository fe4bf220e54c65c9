"""A running average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

_DECAY, _WARM_UP = 0.97, 8


class WeightAverage:
    """The mean of about the last 30 steps' weights. It is good wherever a run stops, even at a high learning rate.

    Unlike `AveragedModel` it copies only what training changes: no frozen network, and no sampler's data.
    """

    def __init__(self, modules: nn.Module) -> None:
        norms = [module for module in modules.modules() if getattr(module, "track_running_stats", False)]
        statistics = [buffer for norm in norms for buffer in norm.buffers() if buffer.is_floating_point()]
        self._live = [p for p in modules.parameters() if p.requires_grad] + statistics
        self._values, self._steps = [part.detach().clone() for part in self._live], 0

    def update(self) -> None:
        self._steps += 1
        decay = min(_DECAY, max(0.0, 1 - _WARM_UP / self._steps))
        get_ema_multi_avg_fn(decay)(self._values, self._live, self._steps)

    def state(self) -> tuple[list[Tensor], int]:
        return self._values, self._steps

    def load(self, state: tuple[list[Tensor], int]) -> None:
        values, self._steps = state
        _copy(self._values, values)

    def apply(self) -> None:
        _copy(self._live, self._values)

    @contextmanager
    def applied(self) -> Iterator[None]:
        own = [part.detach().clone() for part in self._live]
        self.apply()
        try:
            yield
        finally:
            _copy(self._live, own)


@torch.no_grad()
def _copy(targets: list[Tensor], values: list[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)
