"""Where the training rows are. Outside that region the members are not trusted, and q is an SVGP's."""

import torch
from torch import Tensor

from .._internal.scaling import Scaling
from .._internal.state import Resizable

_FADE_FROM = 1.5
"""In units of ``reach``."""
_MARGIN = 0.2
"""The standard deviations over which the members fade outside the range of the training rows."""
_MANY_ROWS = 200


class Region(Resizable):
    """A summary of the rows that the prior has read in training.

    Attributes:
        center: Each column's mean, d. It is empty until it is known.
        spread: Each column's standard deviation.
        box: The least and the greatest value of each column, 2×d.
        reach: The squared distance, in standardised columns, from a remote row to its nearest inducing point.
    """

    center: Tensor
    spread: Tensor
    box: Tensor
    reach: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("center", "spread", "box", "reach"):
            self.register_buffer(name, torch.zeros(()))

    def reset(self, width: int) -> None:
        zeros = torch.zeros(2, width)
        self.assign(center=zeros[0], spread=zeros[0] + 1, box=zeros, reach=torch.zeros(()))

    @staticmethod
    def scaling_of(rows: Tensor) -> tuple[Tensor, Tensor]:
        """The ``center`` and the ``spread`` of …×n×d rows."""
        return Scaling.of(rows.flatten(0, -2)).tensors(rows)

    def note(self, rows: Tensor, some: Tensor, points: Tensor, rate: Tensor) -> None:
        """Take in a batch of ``rows``, and the distances of ``some``. At a ``rate`` of 1, forget earlier batches."""
        squared = self._squared_distance(some, points).flatten()
        remote = squared.topk(1 + (len(squared) >= _MANY_ROWS)).values[-1].to(self.reach)  # One row can be wild.
        # It rises at once and falls slowly, so it takes in a kind of row that only a few batches have.
        fallen = self.reach.lerp(remote, rate.square().to(self.reach))
        self.reach.copy_(fallen.maximum(remote.minimum(2 * self.reach)))
        rows = rows.flatten(0, -2).to(self.box)
        rows = torch.cat([rows, self.box.where(rate < 1, rows[:1])])
        self.box.copy_(torch.stack([rows.amin(0), rows.amax(0)]))

    def gate(self, rows: Tensor, points: Tensor) -> Tensor:
        """…×n×1: 1 among the training rows. It is 0 just outside their range, and at twice their reach."""
        low, high = self.box.to(rows.dtype)
        outside = ((rows - rows.minimum(high).maximum(low)) / (_MARGIN * self.spread.to(rows.dtype))).clamp(-8, 8)
        remote = (self._squared_distance(rows, points) / self.reach.clamp_min(1e-12) - _FADE_FROM).clamp(0, 8)
        return (remote.square() + outside.square().sum(-1, keepdim=True)).clamp_max(64).neg().exp()

    def _squared_distance(self, rows: Tensor, points: Tensor) -> Tensor:
        """From each row to the nearest point, …×n×1."""
        center, spread = self.center.to(rows.dtype), self.spread.to(rows.dtype)
        rows, points = (rows - center) / spread, (points.detach().to(rows.dtype) - center) / spread
        nearest = (points.square().sum(-1).unsqueeze(-2) - rows @ (2 * points).mT).amin(-1, keepdim=True)
        return (nearest + rows.square().sum(-1, keepdim=True)).clamp_min(0)
