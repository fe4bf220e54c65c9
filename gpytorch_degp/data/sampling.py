"""Samples of rows. They are the same at every call, and leave torch's own generator alone."""

from collections.abc import Iterable

import torch
from torch import Tensor

from . import rows as _rows
from .rows import Batch


def sample_rows(count: int, size: int, weights: Tensor | None = None) -> Tensor:
    """The positions of at most ``size`` of ``count`` rows, in order.

    With ``weights``, each draw picks among the rows that are left in proportion to theirs, and never one of weight 0.
    """
    generator = torch.Generator().manual_seed(0)
    if weights is None:
        return torch.randperm(count, generator=generator, device="cpu")[:size].sort().values
    arrivals = torch.empty(count, dtype=torch.float64, device="cpu").exponential_(generator=generator) / weights.cpu()
    return arrivals.argsort()[: min(size, int(weights.count_nonzero()))].sort().values


def sample_batches(batches: Iterable[Batch], size: int) -> list[Batch]:
    """At most ``size`` of the rows that have a weight, in one pass and bounded memory.

    The result has one batch for each shape of row, as a loader may pad each batch to its own length.
    """
    generator = torch.Generator().manual_seed(0)
    pool: list[tuple[Batch, Tensor]] = []
    count = 0
    for batch in map(present, batches):
        pool.append((batch, torch.rand(len(batch.y), generator=generator, dtype=torch.float64, device="cpu")))
        if (count := count + len(batch.y)) > 2 * size:
            pool, count = _lowest(pool, size), size
    return [batch for batch, _ in _lowest(pool, size)] if count else []


def present(batch: Batch) -> Batch:
    """Without the rows of weight 0."""
    return batch if batch.weight is None else batch.take(batch.weight > 0)


def _lowest(pool: list[tuple[Batch, Tensor]], size: int) -> list[tuple[Batch, Tensor]]:
    """The rows with the ``size`` lowest draws, joined by shape."""
    limit = torch.cat([draws for _, draws in pool]).sort().values[:size][-1]
    by_shape: dict[str, list[tuple[Batch, Tensor]]] = {}
    for batch, draws in pool:
        if len(kept := (draws <= limit).nonzero()[:, 0]):
            shape = repr((_rows.row_shapes(batch.x), batch.y.shape[1:]))
            by_shape.setdefault(shape, []).append((batch.take(kept), draws[kept]))
    return [
        (Batch.join([batch for batch, _ in parts]), torch.cat([draws for _, draws in parts]))
        for parts in by_shape.values()
    ]
