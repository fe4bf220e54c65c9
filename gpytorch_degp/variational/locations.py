"""Where the inducing points are, and how far a row is from them."""

from typing import Any

import torch
from torch import Tensor, nn

from .._internal.checks import as_tensor, check_count, check_finite
from .._internal.scaling import Scaling
from .._internal.state import Resizable

_POOL, _ROUNDS = 4096, 4
_CELLS = 1024
"""Along one standard deviation. Rows in one cell have one key, so rounding and a change of units leave it alone."""
_FADE_FROM = 1.5
"""In units of the squared distance from the inducing points that 98% of the training rows are within."""
_MARGIN = 0.2
"""The standard deviations over which the members fade outside the range of the training rows."""


class Locations(Resizable):
    """Z, as a start and a learned offset in units of each column's spread, so that one learning rate suits any units.

    Attributes:
        vacant: How many of the points have yet to be chosen from the data. Until then they repeat the others.
        scaled: Whether ``center`` and ``spread`` come from training rows, and not just from the points.
        reach: The squared distance, in standardised columns, from the nearest point to a remote training row.
        box: The least and the greatest value of each column in training, 2×d.
    """

    start: Tensor
    center: Tensor
    spread: Tensor
    vacant: Tensor
    scaled: Tensor
    reach: Tensor
    box: Tensor

    def __init__(self, points: Tensor | int, learn: bool) -> None:
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(0), requires_grad=learn)
        for name in ("start", "center", "spread", "vacant", "scaled", "reach", "box"):
            self.register_buffer(name, torch.zeros(()))
        if getattr(points, "ndim", 0) == 0 and not isinstance(points, list | tuple):
            count = check_count("inducing_points", points)
            self.assign(start=torch.zeros(count, 0), vacant=torch.tensor(count))
        else:
            points = _checked(points)
            self.to(points.device, torch.promote_types(points.dtype, torch.get_default_dtype())).place(points)

    @property
    def points(self) -> Tensor:
        if not self.start.shape[-1]:
            return self.start
        count, width = self.start.shape[-2:]
        return self.start + self.offset * (self.spread * count ** (-0.5 / width))  # Crowded points take small steps.

    def place(self, points: Tensor) -> None:
        points = _checked(points)
        zero = points.new_zeros(())
        self.assign(start=points, offset=torch.zeros_like(points), vacant=zero, scaled=zero, reach=zero)
        self.assign(box=points.new_zeros(2, points.shape[-1]))
        self._scale_by(points)

    def check_width(self, width: int) -> None:
        if not (own := self.start.shape[-1]):
            zeros = torch.zeros(len(self.start), width)
            self.assign(start=zeros, offset=zeros, center=zeros[0], spread=zeros[0] + 1, box=zeros[[0, 0]])
        elif own != width:
            raise ValueError(
                f"Expected inducing_points of the width of the prior's inputs, m×{width}, got shape "
                f"{tuple(self.start.shape)}. The prior reads each row flattened, or what prior_inputs makes of it."
            )

    @torch.no_grad()
    def choose(self, rows: Tensor, *, last: bool) -> None:
        """Fill the vacant points from ``rows``. If no more rows are to come, drop those that stay vacant."""
        rows = rows.detach().flatten(0, -2).to(self.start)
        count = self.start.shape[-2]
        if not self.scaled:
            self._scale_by(rows if self.vacant else torch.cat([rows, self.start.flatten(0, -2)]))
            self.scaled.fill_(1)
        if vacant := int(self.vacant):
            kept, pool = self.start[: count - vacant], rows.unique(dim=0)
            pool = pool[scramble(self.keys(pool)).argsort(stable=True)[: max(_POOL, vacant)]]
            pool = pool[~torch.isin(self.keys(pool), self.keys(kept))]
            found = torch.cat([kept, pool[_medoids(self._standard(pool), vacant)] if len(pool) > vacant else pool])
            start = found if last else found[torch.arange(count) % len(found)]
            offset = self.offset[: len(start)]
            self.assign(start=start, offset=offset, vacant=torch.tensor(len(start) - len(found)))

    def keys(self, rows: Tensor) -> Tensor:
        """A whole number for each row, computed on its device."""
        direction = torch.arange(1, rows.shape[-1] + 1, dtype=torch.float64, device=rows.device).sqrt().add(0.3).frac()
        position = self._standard(rows.detach().double()) @ (direction + 0.5)
        return (position.clamp(-1e6, 1e6) * _CELLS + 0.37).floor().long()

    def squared_distance(self, rows: Tensor) -> Tensor:
        """From each row to the nearest point, …×n×1."""
        rows, points = self._standard(rows), self._standard(self.points.detach()).to(rows.dtype)
        nearest = (points.square().sum(-1).unsqueeze(-2) - 2 * rows @ points.mT).amin(-1, keepdim=True)
        return (nearest + rows.square().sum(-1, keepdim=True)).clamp_min(0)

    def note(self, rows: Tensor, squared: Tensor, rate: Tensor) -> None:
        """Take in a batch of training rows and their `squared_distance`. At a ``rate`` of 1, forget earlier ones."""
        remote = squared.flatten().topk(1 + squared.numel() // 50).values[-1]
        self.reach.lerp_(remote.to(self.reach), rate.to(self.reach))
        rows = rows.flatten(0, -2).to(self.box)
        rows = torch.cat([rows, self.box.where(rate < 1, rows[:1])])
        self.box.copy_(torch.stack([rows.amin(0), rows.amax(0)]))

    def gate(self, rows: Tensor, squared: Tensor | None = None) -> Tensor:
        """1 among the training rows. It is 0 from about twice their distance, and just outside their range."""
        squared = self.squared_distance(rows) if squared is None else squared
        low, high = self.box.to(rows.dtype)
        outside = ((rows - rows.minimum(high).maximum(low)) / (_MARGIN * self.spread.to(rows.dtype))).clamp(-8, 8)
        remote = (squared / self.reach.clamp_min(1e-12) - _FADE_FROM).clamp(0, 8)
        return (remote.square() + outside.square().sum(-1, keepdim=True)).clamp_max(64).neg().exp()

    def _standard(self, rows: Tensor) -> Tensor:
        return (rows - self.center.to(rows.dtype)) / self.spread.to(rows.dtype)

    def _scale_by(self, rows: Tensor) -> None:
        center, spread = map(torch.from_numpy, Scaling.of(rows.detach().flatten(0, -2).double().cpu().numpy()))
        if self.spread.shape == spread.shape:  # The points stay where they are.
            self.offset.data.mul_(self.spread / spread.to(self.spread))
        self.assign(center=center, spread=spread)


def scramble(keys: Tensor) -> Tensor:
    """A hash of whole numbers below 2³¹ in size."""
    for multiplier in (2654435761, 2246822519):
        keys = (keys * multiplier) & (2**31 - 1)
        keys = keys ^ (keys >> 15)
    return keys


def _checked(points: Any) -> Tensor:
    points = as_tensor("inducing_points", points).detach()
    if points.numel() == 0:
        raise ValueError(f"Expected at least one inducing point, got inducing_points of shape {tuple(points.shape)}.")
    check_finite("inducing_points", points)
    points = points if points.is_floating_point() else points.to(torch.get_default_dtype())
    return points.unsqueeze(-1) if points.dim() == 1 else points


def _medoids(rows: Tensor, count: int) -> Tensor:
    """The positions of the rows nearest to the centres of k-means++, which draws from a generator of its own."""
    rows, generator = rows.double().cpu(), torch.Generator().manual_seed(0)
    chosen, nearest, sizes = [], torch.full((len(rows),), 1e30, dtype=torch.float64), rows.square().sum(-1)
    for _ in range(count):
        chosen.append(index := int(torch.multinomial(nearest, 1, generator=generator)))
        nearest = nearest.minimum((sizes + sizes[index] - 2 * rows @ rows[index]).clamp_min(1e-300))
        nearest[index] = 0
    centres = rows[chosen]
    for _ in range(_ROUNDS):
        cluster = torch.cdist(rows, centres).argmin(-1)
        centres = centres.scatter_reduce(0, cluster.unsqueeze(-1).expand_as(rows), rows, "mean", include_self=False)
    outside = cluster.unsqueeze(-1) != torch.arange(count)
    return torch.cdist(rows, centres).add(1e6 * outside).argmin(0)
