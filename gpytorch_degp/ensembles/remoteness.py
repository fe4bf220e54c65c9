"""How far a row's features are from those of the training rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._internal.random import seeded

_NEIGHBOURS = 10
_FEWEST_ANGULAR = 32
_DIRECTIONS, _SHRINKAGE = 128, 2.0
_LEAST_SPREAD = 1e-4


class Remoteness(nn.Module):
    """A factor from 0 to 2: about 0.25 for a typical training row, and 1 at two standard deviations above that.

    It is a sigmoid of the mean squared distance to the nearest of some training rows. Many features are compared
    by their angle alone. The directions in which a class varies most count less, as by Mahalanobis' distance, but
    the others are not magnified: in full, that distance mistakes noise for novelty.

    Args:
        features: Those of the training rows, n×d.
        labels: Their classes, if they have any.
    """

    anchors: Tensor
    directions: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, features: Tensor, labels: Tensor | None = None) -> None:
        super().__init__()
        self.angular = features.shape[1] >= _FEWEST_ANGULAR
        points = F.normalize(features) if self.angular else features
        self.register_buffer("directions", _damped_directions(points, labels))
        self.register_buffer("anchors", self._placed(features))
        distances = torch.cat([self._distances(part) for part in features[:1024].split(256)])
        self.register_buffer("centre", distances.median())
        self.register_buffer("spread", distances.std(correction=0).clamp_min(_LEAST_SPREAD))

    def _placed(self, features: Tensor) -> Tensor:
        points = F.normalize(features) if self.angular else features
        return points - points @ self.directions @ self.directions.T

    def _distances(self, features: Tensor) -> Tensor:
        points, size = self._placed(features), self.anchors.square().sum(1)
        squares = points.square().sum(1, keepdim=True) + size - 2 * points @ self.anchors.T
        nearest = squares.topk(min(_NEIGHBOURS + 1, len(size)), largest=False).values
        # The nearest is left out, as for a training row it can be the row itself.
        return nearest[:, 1:].mean(1) / size.mean().clamp_min(torch.finfo(size.dtype).tiny)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return 2 * torch.sigmoid((self._distances(features) - self.centre) / self.spread - 2)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (saved := state_dict.get(f"{prefix}anchors")) is not None and len(saved) != len(self.anchors):
            self.anchors = self.anchors.new_empty(len(saved), self.anchors.shape[1])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _damped_directions(points: Tensor, labels: Tensor | None) -> Tensor:
    """V such that I − VVᵀ is (I + Σ/c)^(−1/2) along the main directions of the covariance Σ within classes."""
    groups = points.new_zeros(len(points)).long() if labels is None else labels.unique(return_inverse=True)[1]
    sizes = groups.bincount()
    means = points.new_zeros(len(sizes), points.shape[1]).index_add(0, groups, points) / sizes.unsqueeze(-1)
    residuals, count = (points - means[groups]).double(), min(_DIRECTIONS, points.shape[1])
    with seeded(0):
        _, values, vectors = torch.svd_lowrank(residuals, min(count, len(points)))
    floor = (_SHRINKAGE * residuals.square().sum(0).mean()).clamp_min(1e-300)
    damping = 1 - (1 + values.square() / floor).rsqrt()
    return F.pad(vectors * damping.sqrt(), (0, count - len(values))).to(points.dtype)
