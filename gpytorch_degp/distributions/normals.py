"""Mixtures of normals, which is what a normal f plus normal, Student-t, Laplace or skewed noise is."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr

from .outcomes import Support, normal_cdf
from .quantiles import invert

_NEGLIGIBLE = -18.0
_FAR = 40.0  # In standard deviations: the mass beyond it is below the smallest float.


class Normals(NamedTuple):
    """A mixture of K normals for each entry. The fields have K as their first dimension, and broadcast otherwise."""

    log_weight: Tensor
    loc: Tensor
    variance: Tensor

    def likely(self, least: float) -> "Normals":
        """Without the components whose log weight is nowhere above ``least``."""
        if torch.compiler.is_exporting():  # A graph's shapes cannot depend on values.
            return self._replace(log_weight=self.log_weight.masked_fill(self.log_weight <= least, -math.inf))
        keep = self.log_weight.flatten(1).amax(1) > least
        return self if keep.all() else Normals(*(part[keep] for part in self))

    def grid(self, nodes: Tensor, log_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Points and log weights, Q×K×…, from Q of each for a standard normal."""
        shape = (-1, *[1] * self.loc.dim())
        points = self.loc + self.variance.sqrt() * nodes.to(self.loc).view(shape)
        return points, self.log_weight + log_weights.to(self.loc).view(shape)

    def moments(self) -> tuple[Tensor, Tensor]:
        weight = self.log_weight.exp()
        mean = (weight * self.loc).sum(0)
        return mean, (weight * (self.variance + (self.loc - mean).square())).sum(0)

    def draw(self, shape: tuple[int, ...], random: np.random.Generator) -> Tensor:
        """Independent draws, for a mixture whose fields have no dimension but K."""
        log_weight, loc, variance = (part.detach().cpu().numpy() for part in self)
        chosen = random.choice(len(loc), shape, p=np.exp(log_weight))
        return self.loc.new_tensor(loc[chosen] + np.sqrt(variance)[chosen] * random.standard_normal(shape))

    def log_density(self, z: Tensor) -> Tensor:
        return self._in_two_passes(lambda parts: parts._log_density(z), self.variance[0].detach().log() / 2)

    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        return self._in_two_passes(lambda parts: parts._log_mass(low, high), 0.0)

    def _in_two_passes(self, function: Callable[["Normals"], Tensor], log_unit: Tensor | float) -> Tensor:
        """Most of a Student-t's components matter only to outliers."""
        parts = self.likely(2 * _NEGLIGIBLE - 6)
        rough = function(parts)
        far = rough + log_unit < _NEGLIGIBLE
        return rough if parts is self or not far.any() else function(self).where(far, rough)

    def _log_density(self, z: Tensor) -> Tensor:
        squares = (z - self.loc).square() / self.variance
        return (self.log_weight - (squares + self.variance.log()) / 2).logsumexp(0) - math.log(2 * math.pi) / 2

    def _log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        return (self.log_weight + normal_log_mass(low, high, self.loc, self.variance.rsqrt())).logsumexp(0)

    def cdf(self, z: Tensor) -> Tensor:
        """Far-out components matter only to probabilities that are tiny themselves."""
        if torch.compiler.is_exporting():
            return self._cdf(z)
        rough = self.likely(self._least(1e-3))._cdf(z)
        return rough if len(self.loc) == 1 or not (rough < 1e-3).any() else rough.where(rough >= 1e-3, self._cdf(z))

    def _cdf(self, z: Tensor) -> Tensor:
        return (self.log_weight.exp() * normal_cdf((z - self.loc) * self.variance.rsqrt())).sum(0)

    def _least(self, probability: float) -> float:
        return _NEGLIGIBLE + math.log(probability / len(self.loc))

    def quantile(self, probability: Tensor) -> Tensor:
        tail = torch.minimum(probability, 1 - probability)
        parts = self if torch.compiler.is_exporting() else self.likely(self._least(tail.min().item()))
        # Centred and of unit size, and mirrored so that the tail in question is the lower one, which does not round.
        mean, variance = parts.moments()
        unit = torch.where(probability > 0.5, -variance.sqrt(), variance.sqrt())
        loc, steepness, weight = (parts.loc - mean) / unit, (variance / parts.variance).sqrt(), parts.log_weight.exp()
        peak = weight * steepness / math.sqrt(2 * math.pi)

        def cdf(z: Tensor) -> Tensor:
            return (weight * normal_cdf((z - loc) * steepness)).sum(0)

        def density(z: Tensor) -> Tensor:
            return (peak * (((z - loc) * steepness).square() / -2).exp()).sum(0)

        return mean + unit * invert(cdf, density, tail, torch.zeros_like(unit), torch.ones_like(unit), Support())


def normal_log_mass(low: Tensor, high: Tensor, loc: Tensor, steepness: Tensor) -> Tensor:
    """log P(low < Z < high) for a normal of standard deviation 1 / ``steepness``. The ends may be infinite."""
    low, high = ((end.nan_to_num(0, 1e100, -1e100) - loc) * steepness for end in (low, high))
    mirrored = low + high > 0  # Only the lower tail can be told from 0.
    low, high = torch.where(mirrored, -high, low), torch.where(mirrored, -low, high).clamp_max(_FAR)
    low, high = log_ndtr(torch.maximum(low, high.clamp_max(0) - _FAR)), log_ndtr(high)
    return high + (-(low - high).clamp_max(-1e-300).expm1()).log()


def hermite(count: int) -> tuple[Tensor, Tensor]:
    """Gauss-Hermite nodes and log weights for a standard normal."""
    nodes, weights = _hermite_arrays(count)
    return torch.tensor(nodes), torch.tensor(np.log(weights / weights.sum()))


def even_nodes(count: int, reach: float) -> tuple[Tensor, Tensor]:
    """Evenly spaced nodes and log weights for a standard normal, which suit an integrand with a kink."""
    nodes = torch.linspace(-reach, reach, count, dtype=torch.float64)
    return nodes, (-nodes.square() / 2).log_softmax(0)


_hermite_arrays = lru_cache(np.polynomial.hermite_e.hermegauss)
