"""Grids of learned values at many resolutions, for detail that is too fine for a small network's sines."""

import math

import torch
from torch import Tensor, nn

from .._internal.state import Resizable

MAX_COLUMNS = 3
_COARSEST, _RATIO = 12, 1.7
"""The fewest cells along a column, and the factor from one resolution to the next."""
_CELLS_PER_ROW = 1.5
_FIRST_GAIN = 0.03
_LEAST_WEIGHT = 0.15
_USUALLY_EMPTY = 0.5
"""In grids. The finest has more cells than rows, and the errors that follow from that are part of the noise."""
_CELLS_PER_POINT = 32
"""Rows mark the cells around them. So a gap as wide as the inducing points' spacing empties a grid this fine."""
_MAX_CELLS = 2**16
_MAX_GROUPS, _LEAST_ROWS = 64, 10
"""A smaller group joins the nearest, as storing it would give away a part of its rows."""


class Grids(Resizable):
    """For each member, a sum of quadratic B-splines on grids over a few columns, each with a learned gain.

    Columns with few distinct values, such as a station's coordinates, divide the rows into groups. Each resolution then
    has one grid for all groups and one for each. No cell is tied to a row, and no row is stored.

    Attributes:
        placement: d×k, and ``origin`` k: from a row to its position in the unit cube.
        sizes: L×k, the cells of each grid along each of its columns.
        strides: L×(k + 2): how far the position in ``values`` moves with each column and the group, and its start.
        groups: G×d, each group's values in the ``grouping`` columns, and 0 in the others.
        seen: For each entry of ``values``, 1 if a training row has been near it, and otherwise 0.
    """

    placement: Tensor
    origin: Tensor
    sizes: Tensor
    strides: Tensor
    groups: Tensor
    grouping: Tensor
    seen: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("placement", "origin", "groups", "grouping", "seen"):
            self.register_buffer(name, torch.zeros(0))
        for name in ("sizes", "strides"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.long))
        self.values, self.log_gain = nn.Parameter(torch.zeros(0)), nn.Parameter(torch.zeros(0))

    @classmethod
    def of(
        cls, z: Tensor, num_rows: int, distinct: Tensor, fine: Tensor, bounds: Tensor, shape: tuple[int, int]
    ) -> "Grids | None":
        """None if there are too few rows for even one grid.

        Args:
            z: A sample of the standardised rows, n×d.
            num_rows: How many there are in all.
            distinct: The number of values that each column takes.
            fine: The columns that the grids span.
            bounds: 2×d, the corners of their box.
            shape: M and C.
        """
        grouping = distinct > 1
        grouping[fine] = False
        groups, counts = (z * grouping).unique(dim=0, return_counts=True)
        groups = groups[counts >= _LEAST_ROWS]
        groups = groups if 1 < len(groups) <= _MAX_GROUPS else torch.zeros_like(z[:1])
        cells = min(_CELLS_PER_ROW * num_rows, _MAX_CELLS / shape[1])
        sizes, strides, start = [], [], 0
        for count in sorted({1, len(groups)}):
            for size in _resolutions(cells / count, _CELLS_PER_ROW * distinct[fine]):
                steps = torch.cat([size.new_ones(1), (size + 2).cumprod(0)])
                sizes.append(size)
                strides.append(torch.cat([steps[:-1], steps[-1:] * (count > 1), size.new_tensor([start])]))
                start += count * int(steps[-1])
        if not sizes:
            return None
        grids, (low, high) = cls(), bounds[:, fine]
        grids.assign(placement=torch.eye(z.shape[1]).to(z)[:, fine] / (high - low), origin=-low / (high - low))
        grids.assign(sizes=torch.stack(sizes), strides=torch.stack(strides), groups=groups, grouping=grouping)
        grids.assign(values=0.05 * torch.randn(start, *shape), log_gain=torch.zeros(len(sizes), 1, shape[1]))
        grids.assign(seen=torch.zeros(start))
        for part in z.to(grids.origin).split(4096):
            grids.note(part)
        return grids

    def note(self, z: Tensor) -> None:
        """Count these standardised rows as training rows."""
        index, weights = self._knots(z)
        self.seen.scatter_reduce_(0, index.flatten(), (weights.flatten() > _LEAST_WEIGHT).to(self.seen), "amax")

    def levels(self, z: Tensor) -> Tensor:
        """Each grid's values at n×d standardised rows, n×L×M×C, before its gain."""
        index, weights = self._knots(z)
        corners = self.values.flatten(1).index_select(0, index.flatten()).unflatten(0, index.shape)
        return (corners * weights.unsqueeze(-1)).sum(0).unflatten(-1, self.values.shape[1:])

    def gap(self, z: Tensor, num_points: int) -> Tensor:
        """The size of the gap in the training rows around each row, on a logarithmic scale. See `BaseEnsemble.gap`."""
        index, weights = self._knots(z)
        num_empty = ((1 - self.seen[index]) * weights).sum((0, 2)) / (1 + (len(self.groups) > 1)) - _USUALLY_EMPTY
        finest = self.sizes.prod(-1).amax().to(z.dtype)
        span = (finest / (_CELLS_PER_POINT * num_points)).log().clamp_min(1)
        return (num_empty * (self.sizes.shape[1] * math.log(_RATIO)) / span).clamp(0, 1)

    def _knots(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The positions in ``values`` that each row depends on in each grid, and their weights, both 3ᵏ×n×L."""
        position = torch.addmm(self.origin, z, self.placement).clamp(0, 1).unsqueeze(1) * self.sizes
        cell = position.detach().floor().minimum(self.sizes - 1)
        share, index = position - cell, (cell.long() * self.strides[:, :-2]).sum(-1) + self.strides[:, -1]
        if len(self.groups) > 1:
            nearest = (self.groups.square().sum(-1) - 2 * z.detach() @ self.groups.T).argmin(-1, keepdim=True)
            index = index + nearest * self.strides[:, -2]
        index, weights = index.unsqueeze(0), torch.ones_like(share[None, ..., 0])
        splines = torch.stack([(1 - share).square() / 2, 0.5 + share * (1 - share), share.square() / 2])
        for column, stride in enumerate(self.strides[:, :-2].T):  # Each column triples the knots.
            index = torch.cat([index, index + stride, index + 2 * stride])
            weights = (splines[:, None, ..., column] * weights).flatten(0, 1)
        return index, weights

    @property
    def gain(self) -> Tensor:
        """L×1×C."""
        return _FIRST_GAIN * self.log_gain.exp()

    def extra_repr(self) -> str:
        return f"levels={len(self.sizes)}, finest={tuple(self.sizes.amax(0).tolist())}, groups={len(self.groups)}"


def _resolutions(cells: float, most: Tensor) -> list[Tensor]:
    """From fine to coarse. The finest has about this many ``cells``, and at ``most`` so many along each column."""
    side, left = 0.0, cells
    for position, limit in enumerate(most.sort().values.tolist()):  # What one column cannot use goes to the others.
        side = min(limit, left ** (1 / (len(most) - position)))
        left /= side
    count = math.floor(math.log(side / _COARSEST, _RATIO)) + 1
    return [most.clamp_max(side / _RATIO**level).ceil().long() for level in range(count)]
