"""What `fit` does for inducing points besides its gradient steps: it chooses them, and solves for q there if it can."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..data import rows as _rows
from ..data.rows import Batch, Inputs
from ..likelihoods import ObservationModel

_POOL_VALUES, _POOL_ROWS = 2**24, 4096


@torch.no_grad()
def choose_points(strategy: Any, data: Iterable[Batch]) -> None:
    """From a uniform sample of the rows, in one pass and bounded memory."""
    locations = strategy.inducing_part.locations
    if locations.scaled:
        return
    pool: Any = None
    for batch in data:
        batch = _present(batch)
        if not len(batch.y) or (pool is not None and _rows.row_shapes(pool) != _rows.row_shapes(batch.x)):
            continue  # A loader may pad each batch to its own length.
        pool = batch.x if pool is None else _rows.join([pool, batch.x])
        size = max(int(locations.vacant), min(_POOL_ROWS, _POOL_VALUES // _rows.first(pool)[0].numel()))
        if _rows.count(pool) > 2 * size:
            pool = _rows.take(pool, _rows.row_keys(pool).argsort()[:size].to(_rows.first(pool).device))
    strategy.choose_inducing_points(pool)


@torch.no_grad()
def solve_values(strategy: Any, observations: ObservationModel, data: Iterable[Batch], tempering: float) -> None:
    """If the noise is Gaussian, set q at the inducing points to its optimum where the KL has this weight."""
    frozen = not strategy.inducing_part.values.mean.requires_grad
    if frozen or observations.reads_log_noise or (noise := observations.gaussian_noise(None)) is None:
        return
    if noise[1] is not None:  # It joins the outputs.
        return

    def parts() -> Iterator[tuple[Inputs, Tensor, Tensor]]:
        for batch in map(_present, data):
            if count := len(batch.y):
                known = None if batch.noise is None else observations.additive_noise(None, batch.noise)
                variance = (noise[0].reshape(1, -1) if known is None else known.variance.reshape(count, -1)) * tempering
                yield batch.x, batch.y, variance if batch.weight is None else variance / batch.weight.unsqueeze(-1)

    strategy.fit_inducing_values(parts())


def _present(batch: Batch) -> Batch:
    return batch if batch.weight is None else batch.take(batch.weight > 0)
