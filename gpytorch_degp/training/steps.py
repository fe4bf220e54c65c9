"""The two ways in which `fit` takes an epoch's steps: eagerly, and from a CUDA graph."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ..data.rows import Batch
from ..mlls import Regularizer, WeightPenalty
from ..models import Objective
from . import distributed
from .capture.step import GRADIENT, CapturedStep, CaptureWarning
from .optimization import Optimization

Step = tuple[dict[str, Tensor], Tensor | None, int]
"""A step's terms, its gradient's norm if that was computed, and its number of rows."""
Steps = Callable[[Iterable[Batch]], Iterator[Step]]


class _Loss(nn.Module):
    """Everything trainable behind one scalar, so that `DistributedDataParallel` sees every gradient."""

    def __init__(self, trainable: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.trainable, self._objective = trainable, objective
        self.terms: dict[str, Tensor] = {}

    def forward(self, batch: Batch) -> Tensor:
        self.terms = self._objective(batch)
        first, *others = self.terms.values()
        return -sum(others, first)


def eager_steps(modules: nn.Module, objective: Objective, optimization: Optimization) -> Steps:
    loss = _Loss(modules, objective)
    shared = distributed.share_gradients(loss)

    def steps(batches: Iterable[Batch]) -> Iterator[Step]:
        for batch in batches:
            norm = optimization.step(shared(batch), len(batch.y))
            yield loss.terms, norm, len(batch.y)
        optimization.flush()

    return steps


def captured_steps(modules: nn.Module, objective: Objective, optimization: Optimization) -> Steps:
    if optimization.accumulates:
        warnings.warn("The step runs eagerly, because it accumulates gradients.", CaptureWarning, stacklevel=2)
        return eager_steps(modules, objective, optimization)

    def loss(x: Any, y: Tensor, index: Any, weight: Any, noise: Any) -> dict[str, Tensor]:
        return {name: -term for name, term in objective(Batch(x, y, index).carrying(weight, noise)).items()}

    step = CapturedStep(loss, modules, optimization.optimizers, max_grad_norm=optimization.max_norm)

    def scheduled(batches: Iterable[Batch]) -> Iterator[tuple[Any, ...]]:
        for batch in batches:
            yield batch.x, batch.y, batch.index, batch.weight, batch.noise
            optimization.end_step()

    def steps(batches: Iterable[Batch]) -> Iterator[Step]:
        for batch, values in step.over(scheduled(batches)):
            norm = values.pop(GRADIENT)
            yield {name: -value for name, value in values.items()}, norm, len(batch[1])

    return steps


def over_all_members(regularizers: Sequence[Regularizer]) -> Sequence[Regularizer]:
    """A weight penalty sees only this process's members. Its gradient is whole, but its value is a share."""

    def whole(penalty: Regularizer) -> Regularizer:
        def value(model: Any, batch_size: int) -> Tensor:
            share = penalty(model, batch_size)
            return share + (distributed.total(share.detach().clone()) - share.detach())

        return value

    divided = distributed.divides_members()
    return [whole(r) if divided and isinstance(r, WeightPenalty) else r for r in regularizers]
