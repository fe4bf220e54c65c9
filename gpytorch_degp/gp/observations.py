"""Conditioning a `Process` on Gaussian observations, at full rank."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._internal.state import Float64State
from .process import ROW_DIMS, Process
from .solver import DenseSolver, solve_lower

MAX_OBSERVED = 4096
"""The most values to condition on, over all updates. Their Cholesky factor then takes 134 MB."""
_EVENT_DIMS = {"rows": 2, "root": 3, "prior_std": 1, "explained": 3, "gate": 2, "carried": 3}


class Observations(Float64State):
    """N observed values: the covariance's terms at their rows, its factor L there, and L⁻¹ times their residuals.

    The calibration at the time is folded into their noise, so calibrating later leaves the mean alone.
    """

    rows: Tensor
    cholesky: Tensor  # …×N×N.
    residuals: Tensor  # …×N×1. Fantasies give it leading dimensions that the others do not need.

    def __init__(self, carried: bool = False) -> None:
        super().__init__(*(name for name in ROW_DIMS if carried or name != "carried"), "cholesky", "residuals")

    def forward(self, q: Process) -> Process:
        """The unconditioned ``q`` given these observations."""
        terms: dict[str, Any] = {name: getattr(self, name, None) for name in ROW_DIMS}
        cross = q.covariance_with(replace(q, **terms))
        observed = solve_lower(self.cholesky, cross.mT).mT
        shift = (observed @ self.residuals).squeeze(-1).unflatten(-1, q.mean.shape[-2:])
        return replace(q, mean=q.mean + shift, observed=observed)


def observe(q: Process, earlier: Observations | None, targets: Tensor, noise: Tensor) -> Observations:
    """The earlier observations and these, in O(N²n + n³) for n new values.

    Args:
        q: At the new rows, with ``earlier`` applied.
        earlier: The observations so far.
        targets: …×n×C.
        noise: Their noise covariance, …×nC×nC.
    """
    solver = DenseSolver(q.covariance() + noise / q.scale, (targets - q.mean).flatten(-2).unsqueeze(-1))
    cholesky, residuals = solver.cholesky, solver.whiten(solver.targets)
    terms = {name: getattr(q, name).clone() for name in ROW_DIMS if getattr(q, name) is not None}
    if earlier is not None and q.observed is not None:
        for name in terms:
            terms[name] = _join(getattr(earlier, name), terms[name], ROW_DIMS[name], _EVENT_DIMS[name])
        upper = torch.nn.functional.pad(earlier.cholesky, (0, cholesky.shape[-1]))
        cholesky = _join(upper, _join(q.observed, cholesky, -1), -2)
        residuals = _join(earlier.residuals, residuals, -2)
    result = Observations(carried=q.carried is not None)
    for name, value in {**terms, "cholesky": cholesky, "residuals": residuals}.items():
        setattr(result, name, value.contiguous())
    return result


def check_room(earlier: Observations | None, count: int) -> None:
    if (total := count + (0 if earlier is None else earlier.cholesky.shape[-1])) > MAX_OBSERVED:
        raise ValueError(
            f"Expected at most {MAX_OBSERVED:,} conditioned values in all, as their cost is cubic, got {total:,}. "
            "Refit on the old and the new rows together."
        )


def _join(first: Tensor, second: Tensor, dim: int, event_dims: int = 2) -> Tensor:
    batch_shape = torch.broadcast_shapes(first.shape[:-event_dims], second.shape[:-event_dims])
    return torch.cat([part.expand(*batch_shape, *[-1] * event_dims) for part in (first, second)], dim)
