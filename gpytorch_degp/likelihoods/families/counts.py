"""The law of a count."""

import math
from functools import cached_property

import torch
from torch import Tensor

from ...distributions.normals import Normals, even_nodes
from ...distributions.outcomes import Support
from ...distributions.quantiles import Function, invert_whole
from ..packed import Observed
from . import negative_binomial
from .family import Family
from .gates import Moments
from .reins import MAX_LOG_VARIANCE, Reins

_MAX_LOG_MEAN = 40.0  # The largest that NumPy can draw from.


def log_mean_of(family: Family, z: Tensor, multiplier: Tensor) -> Tensor:
    """Only the families of format 2 have a ``high``, which caps their mean."""
    log_mean = (z + family.center + math.log(family.stretch)).clamp(-30, math.log(2 * family.high + 2))
    return (log_mean + multiplier.log()).clamp_max(_MAX_LOG_MEAN)


class Counts:
    """A negative binomial with the variance μ + dμ², for the dispersion d, averaged over the posterior of log μ."""

    def __init__(self, family: Family, f: Normals, dispersion: Tensor, multiplier: Tensor, reins: Reins) -> None:
        f = f._replace(variance=f.variance.clamp_max(MAX_LOG_VARIANCE))
        z, self._log_weight = f.grid(*even_nodes(41, 5.0))
        self._family, self._log_mean = family, log_mean_of(family, reins(z), multiplier)
        # Blurring each node by the gap to the next keeps the sum smooth where counts are large.
        self._size = 1 / (dispersion + f.variance / 100 + 1e-7)

    @cached_property
    def _cumulative(self) -> Function:
        return negative_binomial.cumulative(self._log_mean, self._size)

    def _average(self, values: Tensor) -> Tensor:
        return (self._log_weight.exp() * values).sum((0, 1))

    def moments(self) -> Moments:
        return self._moments(self._family.lower, self._family.upper)

    def _moments(self, lower: float, upper: float) -> Moments:
        means, variances = negative_binomial.limited_moments(self._log_mean, self._size, lower, upper)
        mean = self._average(means)
        return mean, self._average((means - mean).square()), self._average(variances)

    def log_prob(self, observed: Observed) -> Tensor:
        family, (low, high) = self._family, self._family.interval(observed)
        log_masses = negative_binomial.log_mass(low.clamp_min(0), self._log_mean, self._size)
        if (rows := low != high).any():
            parts = (part[..., rows] for part in (low, high, self._log_mean, self._size))
            log_masses = log_masses.masked_scatter(rows, negative_binomial.log_interval_mass(*parts))
        outside = (observed.high < family.least) | (observed.low > family.upper)
        return (self._log_weight + log_masses).logsumexp((0, 1)).masked_fill(outside, -math.inf)

    def cdf(self, y: Tensor) -> Tensor:
        return torch.where(y >= self._family.upper, 1, self._unlimited(y.floor()) * (y >= self._family.least))

    def _unlimited(self, k: Tensor) -> Tensor:
        return self._average(self._cumulative(k))

    def quantile(self, probability: Tensor) -> Tensor:
        def mass(k: Tensor) -> Tensor:
            return self._average(negative_binomial.log_mass(k.nan_to_num(), self._log_mean, self._size).exp())

        mean, epistemic, aleatoric = self._moments(0, math.inf)
        stddev = (epistemic + aleatoric).sqrt()
        found = invert_whole(self._unlimited, mass, probability, mean, stddev, Support(0, whole=True))
        return found.clamp(self._family.least, self._family.upper)
