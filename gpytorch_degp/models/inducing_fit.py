"""What `fit` does for inducing points besides its gradient steps: it chooses them, and solves for q there if it can."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._internal.modes import evaluating
from ..data import rows as _rows
from ..data.identity import RowIds
from ..data.rows import Batch, Inputs
from ..data.sampling import present, sample_batches
from ..likelihoods import ObservationModel
from ..variational.inducing_points import POOL_ROWS

_POOL_VALUES = 2**24
NEGLIGIBLE = 0.1
"""A residual variance of this share of the noise puts the ELBO 0.05 nats a row under the exact GP's evidence."""


@torch.no_grad()
def choose_points(strategy: Any, data: Iterable[Batch]) -> None:
    """From a uniform sample of the rows, in one pass and bounded memory."""
    if strategy.inducing_part.scaled:
        return
    width = _rows.first(next(iter(data)).x)[0].numel()
    sample = sample_batches(data, max(len(strategy.inducing_points), min(POOL_ROWS, _POOL_VALUES // width)))
    strategy.choose_inducing_points(max(sample, key=lambda batch: len(batch.y)).x)


@torch.no_grad()
def residual_variance(strategy: Any, x: Inputs) -> float:
    """The mean over these rows of the prior's variance that the inducing points leave out."""
    with evaluating(strategy.model):
        variance = strategy(x, prior=True).lazy_covariance_matrix.diagonal()
        return (strategy.leftover_share(x) * variance).mean().item()


@torch.no_grad()
def solve_values(
    strategy: Any, observations: ObservationModel, data: Iterable[Batch], tempering: float, row_ids: RowIds
) -> None:
    """If the noise is Gaussian, set q at the inducing points to its optimum where the KL has this weight."""
    frozen = not next(strategy._variational_distribution.parameters()).requires_grad
    if frozen or observations.reads_log_noise or (noise := observations.gaussian_noise(None)) is None:
        return
    if noise[1] is not None:  # It joins the outputs.
        return

    def parts() -> Iterator[tuple[Inputs, Tensor, Tensor, Tensor | None]]:
        for batch in map(present, data):
            if count := len(batch.y):
                known = None if batch.noise is None else observations.additive_noise(None, batch.noise)
                variance = (noise[0].reshape(1, -1) if known is None else known.variance.reshape(count, -1)) * tempering
                variance = variance if batch.weight is None else variance / batch.weight.unsqueeze(-1)
                yield batch.x, batch.y, variance, row_ids(batch)

    strategy.fit_inducing_values(parts())
