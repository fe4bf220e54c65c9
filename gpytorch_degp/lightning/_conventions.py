"""Where Lightning's defaults would give a wrong number: its mean over batches, and its mixed precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from .._internal.modes import without_autocast
from ..ensembles import BaseEnsemble


class WeightedMean(Metric):
    """Lightning's own mean would weigh each batch by its number of rows, and not by their weights."""

    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(2, dtype=torch.float64), "sum")

    def update(self, mean: float, weight: float) -> None:
        self.sums = self.sums + self.sums.new_tensor([mean * weight, weight])

    def compute(self) -> Tensor:
        return (self.sums[0] / self.sums[1]).float()


@contextmanager
def members_alone_in_half_precision(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The trainer's mixed precision covers a whole step, and would round the members' differences away."""
    active = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    ensembles = [(m, m.autocast_dtype) for m in model.modules() if isinstance(m, BaseEnsemble)] if active else []
    for ensemble, _ in ensembles:
        ensemble.autocast_dtype = torch.get_autocast_dtype(device.type)
    try:
        with without_autocast(device):
            yield
    finally:
        for ensemble, dtype in ensembles:
            ensemble.autocast_dtype = dtype
