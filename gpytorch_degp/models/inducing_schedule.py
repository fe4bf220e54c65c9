"""How `fit` optimises a model with inducing points: an optimiser, a rate and a schedule for each of its parts."""

import math
from functools import partial
from typing import Any

from gpytorch.optim import NGD
from gpytorch.variational import _NaturalVariationalDistribution
from torch import nn

from .._internal.optimizers import AdamInUnits, BatchedMuon
from .method import ParameterGroup

_UNIT_RATE = 0.05
"""For q(v) and the prior's parameters, which are of unit size whatever rate the members need."""
_NATURAL_RATE = 0.1
_LAST_SHARE = 0.15
_JOINT_SHARE = 0.15
"""The share of a run for which the inducing-point term is trained in any case."""
_LEAST_STEPS = 256
_MANY_ROWS, _LARGE_BATCH = 4096, 512


def batch_size(strategy: Any, num_rows: int) -> int | None:
    """Up to this size, a step's fixed costs outweigh the noise of its gradient."""
    return _LARGE_BATCH if _is_deep(strategy) and num_rows >= _MANY_ROWS else None


def steps(strategy: Any, num_rows: int) -> int | None:
    """About 2,000 for 30,000 rows. Other members than the default ones get the longer run that any network does."""
    quick = strategy.has_inducing_points and strategy.ensemble.follows_the_kernel
    return max(_LEAST_STEPS, round(12 * math.sqrt(num_rows))) if quick else None


def _is_deep(strategy: Any) -> bool:
    return strategy.has_inducing_points and bool(strategy.ensemble.deep_matrices())


def parameter_groups(strategy: Any, lr: float, num_rows: int) -> list[ParameterGroup]:
    """``lr`` is the members' rate."""
    rate, distribution, points = max(lr, _UNIT_RATE), strategy._variational_distribution, strategy.inducing_points
    values = ParameterGroup(params=list(distribution.parameters()), lr=rate)
    if isinstance(distribution, _NaturalVariationalDistribution):
        values.update({"lr": _NATURAL_RATE, "optimizer": partial(NGD, num_data=num_rows)})
    count, width = points.shape[-2:]
    # A point moves in units of each column's spread, and more slowly where the points are crowded.
    units = strategy.inducing_part.scaling_of(points)[1] * count ** (-0.5 / max(1, width))
    return [
        values,
        ParameterGroup(params=strategy.prior_parameters(), lr=rate),
        ParameterGroup(params=[points], lr=rate, optimizer=partial(AdamInUnits, units=units)),
        ParameterGroup(params=strategy.ensemble.deep_matrices(), lr=lr, optimizer=BatchedMuon),
    ]


def falling_last(progress: float) -> float:
    """The likelihood's schedule. The members' error falls for as long as they move, and the noise has to keep up."""
    return min(1.0, (1 - progress) / _LAST_SHARE)


def resting(strategy: Any, progress: float) -> list[nn.Parameter]:
    """The parameters that a step can leave out. While the members stand in for the term, it hardly affects the mean."""
    if progress < _JOINT_SHARE or not strategy.inducing_part.cross_fit.has_taken_over:
        return []
    return [strategy.inducing_points, *strategy._variational_distribution.parameters(), *strategy.prior_parameters()]
