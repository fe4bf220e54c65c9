"""Variance that grows past the data, as fast as forecasts from earlier origins show that it should.

A kernel takes the future to be like the past. A real series also changes its level and its trend, which a random walk
and a random slope describe. At the distance d past the data, as a share of their span, they add r·(d + d²).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .solver import DenseSolver

HORIZON = 0.25
"""How far the forecasts reach, as a share of the data's span."""
_ORIGINS = torch.linspace(0.4, 0.9, 11, dtype=torch.float64, device="cpu").tolist()
_LEAST_ROWS = 5
_RATES = torch.logspace(-2, 6, 81, dtype=torch.float64, device="cpu").tolist()
"""In units of a forecast's typical variance."""
_TOLERATED_LOSS = 0.2
"""In nats a forecast. A series holds only a few independent forecasts, which cannot rule out a rate within this."""
_STEPS = 8
_JITTER = 1e-9


class Forecasts(NamedTuple):
    """Forecasts of rows from earlier ones.

    Attributes:
        errors: N×C.
        variances: What the model expected of their squares, N×C.
        distances: How far each row lies past its origin, N.
    """

    errors: Tensor
    variances: Tensor
    distances: Tensor


def growth(distances: Tensor) -> Tensor:
    return distances + distances.square()


def growth_features(distances: Tensor) -> Tensor:
    """…×F features whose squares sum to `growth`: the slope's, and one for each stretch of the random walk."""
    step = HORIZON / _STEPS
    walked = distances.unsqueeze(-1) - step * torch.arange(_STEPS, device=distances.device)
    walked = torch.cat([walked[..., :-1].clamp_max(step), walked[..., -1:]], -1)
    return torch.cat([distances.unsqueeze(-1), walked.clamp_min(1e-30).sqrt()], -1)


def forecast_errors(covariance: Tensor, residuals: Tensor, noise: Tensor, times: Tensor) -> Forecasts:
    """An exact GP's forecasts from several origins, for the cost of one factorisation.

    With the rows in time order, y = Lz for independent z. The rows before an origin fix their own z, so the error of a
    forecast is what the later z add.

    Args:
        covariance: The prior's, n×n, or C×n×n if the outputs differ.
        residuals: The targets less the prior's mean, n×C.
        noise: Their variances, which broadcast to n×C.
        times: n numbers, in any order.
    """
    times, order = times.double().sort(stable=True)
    covariance, residuals = covariance.double()[..., order, :][..., order], residuals.double()
    noise = noise.expand_as(residuals)[order].T + _JITTER * covariance.diagonal(dim1=-2, dim2=-1)
    solver = DenseSolver(covariance, residuals[order].T.unsqueeze(-1), noise, check_errors=False)
    factor, innovations, span = solver.cholesky, solver.whiten(solver.targets), times[-1] - times[0]
    parts = [(residuals[:0], residuals[:0], times[:0])]
    for share in _ORIGINS:
        origin = times[int(share * (len(times) - 1))]
        first, last = int((times <= origin).sum()), int((times <= origin + HORIZON * span).sum())
        if _LEAST_ROWS <= first < len(times):
            later = slice(first, max(last, first + 1))
            block = factor[:, later, later]
            errors = (block @ innovations[:, later]).squeeze(-1)
            parts.append((errors.T, block.square().sum(-1).T, (times[later] - origin) / span))
    return Forecasts(*map(torch.cat, zip(*parts, strict=True)))


def growth_rate(forecasts: Forecasts, spread: Tensor | None = None) -> Tensor:
    """For each output, the r under which these errors are likeliest. It is 0 if there are none.

    Args:
        forecasts: From origins within the data.
        spread: Each output's variance, if the prior was fitted to the rows that are forecast. Their errors are then too
            small, the more so the more of that variance the forecasts claim to explain. r rises in that measure towards
            the largest value that the errors do not rule out.
    """
    errors, variances, distances = forecasts
    if not len(errors):
        return errors.new_zeros(errors.shape[1])
    typical = variances.median(0).values
    rates = errors.new_tensor([0.0, *_RATES]).unsqueeze(-1) * typical
    total = variances + rates.unsqueeze(1) * growth(distances).unsqueeze(-1)
    losses = (total.log() + errors.square() / total).mean(1) / 2
    least, best = losses.min(0, keepdim=True)
    rate = rates.gather(0, best)[0]
    if spread is not None:
        largest = rates.where(losses <= least + _TOLERATED_LOSS, 0).amax(0)
        rate = rate.lerp(largest, (1 - typical / spread).clamp_min(0).square())
    return rate.nan_to_num(0.0)
