"""Predictions under additive noise, which are mixtures of normals."""

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from ..distributions import AdditiveNoise, Marginals
from ..distributions.normals import Normals
from ..distributions.quantiles import normal_quantile
from .mixtures import CHUNK_ELEMENTS, Mixture, Rows


class AdditiveMixture(Mixture):
    """Noise adds to f."""

    def __init__(self, marginals: Marginals, noise: AdditiveNoise) -> None:
        self.marginals, self.like, self._noise = marginals, marginals.component_variance, noise
        self.symmetric = len(marginals.loc) == 1

    def _chunks(self) -> Iterator[tuple[Rows, Normals]]:
        loc, (nodes, log_weights) = self.marginals.loc, (part.view(-1, 1, 1, 1) for part in self._noise.mixing())
        log_weights = (log_weights - math.log(len(loc))).expand(-1, len(loc), -1, -1).flatten(0, 1)
        for rows in self._slices(CHUNK_ELEMENTS // (len(log_weights) * loc.shape[-1])):
            variance = self.like[rows].double() + nodes * self._noise.squared_scale.expand(loc.shape)[:, rows]
            means = loc[:, rows].double().expand_as(variance)
            yield rows, Normals(log_weights, means.flatten(0, 1), variance.flatten(0, 1))

    def moments(self) -> tuple[Tensor, ...]:
        loc = self.marginals.loc
        noise = self._noise.variance
        if len(loc) == 1:  # An exported graph then spends nothing on the average.
            return loc[0], self.like, noise.to(loc.dtype).expand(loc.shape)[0].clone()
        return loc.mean(0), self.marginals.variance, noise.expand(loc.shape).mean(0).to(loc.dtype)

    def draw(self, values: Tensor, log_noise: Tensor | None, component: Tensor, random: np.random.Generator) -> Tensor:
        nodes, log_weights = (part.detach().cpu().numpy() for part in self._noise.mixing())
        errors = np.sqrt(random.choice(nodes, values.shape, p=np.exp(log_weights))) * random.normal(size=values.shape)
        return (
            values
            + values.new_tensor(errors) * self._noise.squared_scale.expand_as(self.marginals.loc)[component].sqrt()
        )

    def _log_prob(self, parts: Normals, y: Tensor) -> Tensor:
        return parts.log_density(y.nan_to_num()).where(y == y, 0)

    def _cdf(self, parts: Normals, y: Tensor) -> Tensor:
        return parts.cdf(y)

    def _quantile(self, parts: Normals, probability: Tensor, mean: Tensor, stddev: Tensor) -> Tensor:
        if len(parts.loc) == 1:
            return mean + stddev * normal_quantile(probability)
        return parts.quantile(probability)
