"""The predictive distribution of a count."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...distributions.negative_binomial import NegativeBinomial
from ...distributions.normals import even_nodes
from ...distributions.outcomes import Support
from ...distributions.quantiles import invert_whole
from .base import FamilyPredictive, Outputs
from .family import Family
from .mixtures import Moments
from .tails import MAX_COUNT_LOG_VARIANCE, upper_tail

_MAX_LOG_MEAN = 40.0  # The largest that NumPy can draw from.


class Count(FamilyPredictive):
    """A negative binomial with the variance μ + dμ², for the dispersion d, averaged over the posterior of log μ."""

    def __init__(self, family: Family, f: Outputs, multiplier: Tensor) -> None:
        super().__init__(multiplier.shape, validate_args=False)
        self.family, self._f, self._multiplier, self._tail = family, f, multiplier, upper_tail(family, f)
        self._variance = f.variance[:, 0].clamp_max(MAX_COUNT_LOG_VARIANCE)

    def _given(self, z: Tensor, dispersion: Tensor) -> NegativeBinomial:
        log_mean = (self._tail(z) + math.log(self.family.stretch)).clamp(-30, math.log(2 * self.family.high + 2))
        # Blurring each node of the grid by the gap to the next keeps their sum smooth where counts are large.
        size = 1 / (dispersion + self._variance / 100 + 1e-7)
        return NegativeBinomial((log_mean + self._multiplier.log()).clamp_max(_MAX_LOG_MEAN), size)

    @cached_property
    def _grid(self) -> tuple[NegativeBinomial, Tensor]:
        """p(y | f) at Q×S×n nodes, and their log weights."""
        z, log_weights = self._f.output(0)._replace(variance=self._variance).grid(*even_nodes(41, 5.0))
        return self._given(z, self._f.noise[..., 0]), log_weights

    def _average(self, values: Tensor) -> Tensor:
        return (self._grid[1].exp() * values).sum((0, 1))

    def moments(self) -> Moments:
        return self._moments(self.family.lower, self.family.upper)

    def _moments(self, lower: float, upper: float) -> Moments:
        means, variances = self._grid[0].clipped_moments(lower, upper)
        mean = self._average(means)
        return mean, self._average((means - mean).square()), self._average(variances)

    def interval_log_prob(self, low: Tensor, high: Tensor) -> Tensor:
        nodes, log_weights = self._grid
        return (log_weights + nodes.interval_log_prob(*self.family.unclipped(low, high))).logsumexp((0, 1))

    def cdf(self, value: Tensor) -> Tensor:
        below = self._unclipped_cdf(value.floor()) * (value >= self.family.least)
        return torch.where(value >= self.family.upper, 1, below)

    def _unclipped_cdf(self, k: Tensor) -> Tensor:
        return self._average(self._grid[0].cdf(k))

    def icdf(self, value: Tensor) -> Tensor:
        def mass(k: Tensor) -> Tensor:
            return self._average(self._grid[0].log_prob(k.nan_to_num()).exp())

        mean, epistemic, aleatoric = self._moments(0, math.inf)
        stddev = (epistemic + aleatoric).sqrt()
        found = invert_whole(self._unclipped_cdf, mass, value, mean, stddev, Support(0, whole=True))
        return found.clamp(self.family.least, self.family.upper)

    def draw(self, functions: Outputs, random: np.random.Generator) -> Tensor:
        center, narrowing = self._f.loc[..., 0].mean(0), (MAX_COUNT_LOG_VARIANCE / self._f.variance[:, 0]).clamp_max(1)
        given = self._given(center + (functions.loc[..., 0] - center) * narrowing.sqrt(), functions.noise[..., 0])
        rates = random.gamma(given.total_count.cpu().numpy(), given.logits.exp().cpu().numpy())
        return center.new_tensor(random.poisson(rates.clip(0, 9e18))).clamp(self.family.least, self.family.upper)
