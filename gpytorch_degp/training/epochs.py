"""The two ways in which `fit` takes an epoch's steps: eagerly, and from a CUDA graph."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from torch import Tensor, nn

from .._internal import processes
from ..data.rows import Batch
from ..models import Objective
from . import distributed
from .capture.step import CapturedStep, CaptureWarning
from .monitor import GRADIENT
from .optimization import Optimization
from .step import GradientStep, Terms
from .units import Scaled

Epoch = Callable[[Iterable[Batch]], Iterator[tuple[Terms, int]]]
"""Trains on batches, and gives each one's terms, with the gradient's norm among them, and its number of rows."""


class _WithParameters(nn.Module):
    """An objective with all that it trains, so that `DistributedDataParallel` sees every gradient."""

    def __init__(self, modules: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.trained, self._objective = modules, objective

    def forward(self, batch: Batch) -> Terms:
        return self._objective(batch)


def eager_epoch(
    modules: nn.Module, objective: Objective, optimization: Optimization, scaled: Sequence[Scaled]
) -> Epoch:
    divides_rows = processes.row_shares() > 1
    terms_of = distributed.share_gradients(_WithParameters(modules, objective)) if divides_rows else objective
    parameters = optimization.parameters, optimization.clipped
    step = GradientStep(terms_of, optimization.optimizers, *parameters, optimization.max_norm, not divides_rows, scaled)

    def epoch(batches: Iterable[Batch]) -> Iterator[tuple[Terms, int]]:
        remaining = iter(batches)
        while group := list(islice(remaining, optimization.accumulate)):
            sizes = [len(batch.y) for batch in group]
            optimization.start_step()
            step.zero_grad()
            found = [step.backward([batch], -size / sum(sizes)) for batch, size in zip(group, sizes, strict=True)]
            step.update(norm := step.gradient_norm())
            optimization.end_step()
            yield from (({**terms, GRADIENT: norm}, size) for terms, size in zip(found, sizes, strict=True))

    return epoch


def captured_epoch(
    modules: nn.Module, objective: Objective, optimization: Optimization, scaled: Sequence[Scaled]
) -> Epoch:
    if optimization.accumulate > 1:
        warnings.warn("The step runs eagerly, because it accumulates gradients.", CaptureWarning, stacklevel=2)
        return eager_epoch(modules, objective, optimization, scaled)

    def losses(x: Any, y: Tensor, index: Any, weight: Any, noise: Any) -> Terms:
        return {name: -term for name, term in objective(Batch(x, y, index).carrying(weight, noise)).items()}

    step = CapturedStep(
        losses, modules, optimization.optimizers, max_grad_norm=optimization.max_norm, clipped=optimization.clipped
    )
    step.gradient_step.scaled = scaled

    def scheduled(batches: Iterable[Batch]) -> Iterator[tuple[Any, ...]]:
        for batch in batches:
            optimization.start_step()
            yield batch.x, batch.y, batch.index, batch.weight, batch.noise
            optimization.end_step()

    def epoch(batches: Iterable[Batch]) -> Iterator[tuple[Terms, int]]:
        for batch, values in step.over(scheduled(batches)):
            yield {name: value if name == GRADIENT else -value for name, value in values.items()}, len(batch[1])

    return epoch
