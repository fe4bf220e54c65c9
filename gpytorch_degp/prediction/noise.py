"""Predictions under additive noise, which are mixtures of normals."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..distributions import AdditiveNoise
from ..distributions.outcomes import normal_cdf
from .mixtures import CHUNK_ELEMENTS, Mixture, Rows, invert, normal_quantile

_Normals = tuple[Tensor, Tensor, Tensor]
"""Means S×n×C, standard deviations K×S×n×C, and log weights K×1×1×1."""
_NEGLIGIBLE = -18.0


class AdditiveMixture(Mixture):
    """f is an equal mixture of normals with means ``loc`` (S×n×C) and ``variance`` (n×C), and noise adds to it."""

    def __init__(self, loc: Tensor, variance: Tensor, noise: AdditiveNoise) -> None:
        self._loc, self.like, self._noise = loc, variance, noise
        self.symmetric = len(loc) == 1

    def _chunks(self) -> Iterator[tuple[Rows, _Normals]]:
        nodes, log_weights = (part.view(-1, 1, 1, 1) for part in self._noise.mixing())
        log_weights, squared_scale = log_weights - math.log(len(self._loc)), self._noise.squared_scale
        step = max(1, CHUNK_ELEMENTS // (len(nodes) * self._loc[:, 0].numel()))
        for start in range(0, len(self.like), step):
            rows = slice(start, start + step)
            variance = self.like[rows].double() + nodes * squared_scale.expand(self._loc.shape)[:, rows]
            yield rows, (self._loc[:, rows].double(), variance.sqrt(), log_weights)

    def moments(self) -> tuple[Tensor, ...]:
        mean = self._loc.mean(0)
        aleatoric = self._noise.variance.expand(self._loc.shape).mean(0).to(mean.dtype)
        return mean, self.like + (self._loc - mean).square().mean(0), aleatoric

    def _log_prob(self, parts: _Normals, y: Tensor) -> Tensor:
        return _log_density(parts, y.nan_to_num()).where(y == y, 0).sum(-1)

    def _cdf(self, parts: _Normals, y: Tensor) -> Tensor:
        rough = _cdf(_heaviest(parts, 1e-3), y)
        return rough if len(parts[2]) == 1 or not (rough < 1e-3).any() else rough.where(rough >= 1e-3, _cdf(parts, y))

    def _quantile(self, parts: _Normals, probability: Tensor, mean: Tensor, stddev: Tensor) -> Tensor:
        guess = mean + stddev * normal_quantile(probability)
        if self.symmetric and len(parts[2]) == 1:
            return guess
        # Centred and of unit size, and mirrored so that the tail in question is the lower one, which does not round.
        unit, tail = torch.where(probability > 0.5, -stddev, stddev), torch.minimum(probability, 1 - probability)
        loc, scale, log_weights = _heaviest(parts, tail.min().item())
        parts = (loc - mean) / unit, scale / stddev, log_weights
        found = invert(
            lambda z: _cdf(parts, z), lambda z: _log_density(parts, z).exp(), tail, (guess - mean) / unit, self.support
        )
        return mean + unit * found


def _heaviest(parts: _Normals, probability: float) -> _Normals:
    """Far-out nodes matter to an outlier's density, but not to a probability of this size."""
    loc, scale, log_weights = parts
    keep = log_weights.flatten() > _NEGLIGIBLE + math.log(probability) - math.log(len(loc))
    return loc, scale[keep], log_weights[keep]


def _log_density(parts: _Normals, y: Tensor) -> Tensor:
    loc, scale, log_weights = parts
    terms = log_weights - scale.log() - ((y - loc) / scale).square() / 2
    return terms.logsumexp((0, 1)) - math.log(2 * math.pi) / 2


def _cdf(parts: _Normals, y: Tensor) -> Tensor:
    loc, scale, log_weights = parts
    return (log_weights.exp() * normal_cdf((y - loc) / scale)).sum((0, 1))
