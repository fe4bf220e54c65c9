"""How far a row's features are from those of the training rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._internal.random import seeded
from .._internal.state import Resizable
from ..ensembles.shared import FEWEST_ANGULAR
from .stand_ins import stand_ins

_NEIGHBOURS = 10
_DIRECTIONS, _SHRINKAGE = 128, 2.0
_LEAST_SPREAD = 1e-4


class Remoteness(Resizable):
    """A factor from 0 to 2: about 0.25 for a typical training row, and 1 at two standard deviations above that.

    Members on the same features agree too readily far from the data, so their differences are multiplied by it. It is
    a sigmoid of the mean squared distance to the nearest anchors. Many features are compared by their angle alone.
    The directions in which a cluster varies most count less, as by Mahalanobis' distance, but the others are not
    magnified: in full, that distance mistakes noise for novelty.

    Args:
        features: The anchors, which stand in for the training rows, n×d.
        labels: The number of each one's cluster.
    """

    anchors: Tensor
    directions: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, features: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.angular = features.shape[1] >= FEWEST_ANGULAR
        points = F.normalize(features) if self.angular else features
        self.register_buffer("directions", _damped_directions(points, labels))
        self.register_buffer("anchors", self._placed(features))
        distances = torch.cat([self._distances(part) for part in features[:1024].split(256)])
        self.register_buffer("centre", distances.median())
        self.register_buffer("spread", distances.std(correction=0).clamp_min(_LEAST_SPREAD))

    @classmethod
    def of(cls, features: Tensor, targets: Tensor) -> "Remoteness":
        """For training rows with these features (n×d) and targets (n×C)."""
        return cls(*stand_ins(features, targets, len(features)))

    @classmethod
    def blank(cls, like: Tensor) -> "Remoteness":
        """To load a state into, for features like these d values."""
        return cls(like.expand(2, -1), like.new_zeros(2, dtype=torch.long))

    def _placed(self, features: Tensor) -> Tensor:
        points = F.normalize(features) if self.angular else features
        return points - points @ self.directions @ self.directions.T

    def _distances(self, features: Tensor) -> Tensor:
        points, size = self._placed(features), self.anchors.square().sum(1)
        squares = points.square().sum(1, keepdim=True) + size - 2 * points @ self.anchors.T
        nearest = squares.topk(min(_NEIGHBOURS + 1, len(size)), largest=False).values
        # The nearest is left out, as for an anchor it is the anchor itself.
        return nearest[:, 1:].mean(1) / size.mean().clamp_min(torch.finfo(size.dtype).tiny)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return 2 * torch.sigmoid((self._distances(features) - self.centre) / self.spread - 2)


def _damped_directions(points: Tensor, groups: Tensor) -> Tensor:
    """V such that I − VVᵀ is (I + Σ/c)^(−1/2) along the main directions of the covariance Σ within clusters."""
    sizes = groups.bincount()
    means = points.new_zeros(len(sizes), points.shape[1]).index_add(0, groups, points) / sizes.unsqueeze(-1)
    residuals, count = (points - means[groups]).double(), min(_DIRECTIONS, points.shape[1])
    with seeded(0):
        _, values, vectors = torch.svd_lowrank(residuals, min(count, len(points)))
    floor = (_SHRINKAGE * residuals.square().sum(0).mean()).clamp_min(1e-300)
    damping = 1 - (1 + values.square() / floor).rsqrt()
    return F.pad(vectors * damping.sqrt(), (0, count - len(values))).to(points.dtype)
