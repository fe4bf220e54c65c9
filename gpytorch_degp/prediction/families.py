"""Predictions under a `TargetLikelihood`, which gives its own predictive distribution."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.checks import as_tensor
from ..distributions import Marginals
from ..likelihoods import ObservationModel
from ..likelihoods.families.predictive import TargetPredictive
from ..likelihoods.packed import checked_exposure, is_exposed
from .mixtures import Mixture, Rows

_CHUNK = 512
_CRPS_NODES = 128

_Part = tuple[Marginals, Tensor]
"""Some rows' posterior and their exposures."""


class FamilyMixture(Mixture):
    """Each target under its own family. The exposure is 1 by default, and packed targets are scored at their own."""

    def __init__(self, observations: ObservationModel, marginals: Marginals, exposure: Any = None) -> None:
        """The likelihood must be in float64 and in evaluation mode."""
        self._observations, self._likelihood, self.marginals = observations, observations.likelihood, marginals
        self.like = marginals.loc[0, :, : len(self._likelihood.families)]
        self.support = self._likelihood.support
        ones = torch.ones_like(self.like, dtype=torch.float64)
        self._exposure = ones if exposure is None else checked_exposure(exposure, ones)

    def with_exposure(self, exposure: Any) -> Mixture:
        if not self._observations.has_exposure:
            return super().with_exposure(exposure)
        return FamilyMixture(self._observations, self.marginals, exposure)

    def _chunks(self) -> Iterator[tuple[Rows, _Part]]:
        for rows in self._slices(_CHUNK // len(self.marginals.loc)):
            yield rows, (self.marginals[rows], self._exposure[rows])

    def moments(self) -> tuple[Tensor, ...]:
        return self._map(lambda part: torch.stack(self._likelihood.predictive(*part).moments(), -1)).unbind(-1)

    def draw(self, values: Tensor, log_noise: Tensor | None, component: Tensor, random: np.random.Generator) -> Tensor:
        predictive = self._likelihood.predictive(self.marginals, self._exposure)
        return predictive.draw(values, self._likelihood.noise(log_noise).expand_as(values), random)

    def observations(self, y: Any, like: Tensor) -> Tensor:
        observed = self._likelihood.observed(y, len(like))
        exposure = observed.exposure.to(like.device) if is_exposed(as_tensor("targets", y)) else self._exposure
        return torch.stack([observed.low.to(exposure), observed.high.to(exposure), exposure], -1)

    def _log_prob(self, parts: _Part, y: Tensor) -> Tensor:
        low, high, exposure = y.unbind(-1)
        return self._likelihood.predictive(parts[0], exposure).interval_log_prob(low, high)

    def _cdf(self, parts: _Part, y: Tensor) -> Tensor:
        return self._likelihood.predictive(*parts).cdf(y)

    def _quantile(self, parts: _Part, probability: Tensor, mean: Tensor, stddev: Tensor) -> Tensor:
        return self._likelihood.predictive(*parts).icdf(probability)

    def crps(self, y: Tensor) -> Tensor:
        return self._map(lambda part, rows: _crps(self._likelihood.predictive(*part), rows), y)


def _crps(predictive: TargetPredictive, y: Tensor) -> Tensor:
    """Twice the mean pinball loss over all levels. These levels crowd towards the tails."""
    angles = (np.arange(_CRPS_NODES) + 0.5) * np.pi / _CRPS_NODES
    total = torch.zeros_like(y)
    for level, weight in zip((1 - np.cos(angles)) / 2, np.sin(angles) / np.sin(angles).sum(), strict=True):
        error = y - predictive.icdf(torch.full_like(y, level))
        total += 2 * weight * torch.maximum(level * error, (level - 1) * error)
    return total
