"""Noticing a kernel that knows what lies beyond the data, when the members do not.

Without inducing points the kernel only acts on the members where it is measured. A season or a trend that it would
carry past the data is then lost. The test is of what the prior does, so it holds for any kernel, sum or product.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..gp.process import Process
from ..gp.reader import Forward, PriorValues
from ..gp.solver import DenseSolver

MAX_COLUMNS = 32
_STEPS, _ROWS = 97, 128
_RISE, _UNEVEN = 0.05, 1e-3
_NOISE, _DEPARTURE = 0.01, 0.1
"""Both are relative to the variance of the members' mean over the batch."""


@torch.no_grad()
def lost_structure(forward: Forward, members: Callable[[Tensor], Tensor], x: Tensor) -> str | None:
    """What the kernel knows and the members' mean (n×C) does not, judged from a batch ``x`` (n×d), if anything."""
    low, high = x.aminmax(dim=0)
    if (kind := _structure(forward, low, high)) is None:
        return None
    rows = x[:: -(-len(x) // _ROWS)]
    points = torch.cat([rows, rows + (high - low), rows - (high - low)])
    values, prior = members(points).double(), PriorValues(forward, points)
    values, seen, beyond = values - prior.mean, slice(len(rows)), slice(len(rows), None)
    near, cross = (Process.shared(prior.block(part, seen), len(points[part])) for part in (seen, beyond))
    spread = values[seen].var(0, correction=0).mean()
    noise = _NOISE * spread + 1e-6 * near.diagonal().mean()
    expected = cross @ DenseSolver(near, values[seen], noise).weights
    return kind if (values[beyond] - expected).square().mean() > _DEPARTURE * spread else None


def _structure(forward: Forward, low: Tensor, high: Tensor) -> str | None:
    """Along each column, a kernel with no structure has one variance, and a correlation that only falls."""
    shares = torch.linspace(0, 2, _STEPS).to(low).unsqueeze(-1)
    for direction in (high - low).diag():
        prior = PriorValues(forward, low + shares * direction)
        variance = prior.by_row(prior.variance(slice(None))).mean(-1)
        if variance.max() > (1 + _UNEVEN) * variance.min():
            return "a trend"
        first, second = Process.shared(prior.block(slice(2), slice(None)), 2) / variance[0]
        stationary = (first[:-1] - second[1:]).abs().max() < _RISE / 10  # A deep kernel's can rise by chance.
        if stationary and (first - first.cummin(0).values).max() > _RISE:
            return "a pattern that repeats"
    return None
