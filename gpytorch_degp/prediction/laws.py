"""Predictions under a likelihood that gives each target's predictive law itself."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.checks import as_tensor
from ..distributions import Marginals
from ..likelihoods.families.laws import Law
from ..likelihoods.packed import Observed, checked_exposure, is_exposed
from .mixtures import Mixture, Rows

_CHUNK = 512
_CRPS_NODES = 128

_Part = tuple[Marginals, Tensor]


class LawMixture(Mixture):
    """Each target under its own family. The exposure is 1 by default, and packed targets are scored at their own."""

    def __init__(self, observations: Any, marginals: Marginals, exposure: Any = None) -> None:
        """The likelihood must be in float64 and in evaluation mode."""
        self._observations, self._likelihood, self.marginals = observations, observations.likelihood, marginals
        self.like, self.support = marginals.loc[0, :, : len(self._likelihood.families)], self._likelihood.support
        ones = torch.ones_like(self.like, dtype=torch.float64)
        self._exposure = ones if exposure is None else checked_exposure(exposure, ones)

    def with_exposure(self, exposure: Any) -> Mixture:
        if not self._likelihood.has_exposure:
            return super().with_exposure(exposure)
        return LawMixture(self._observations, self.marginals, exposure)

    def _chunks(self) -> Iterator[tuple[Rows, _Part]]:
        for rows in self._slices(_CHUNK // len(self.marginals.loc)):
            yield rows, (self.marginals[rows].map_rows(lambda values, _: values.double()), self._exposure[rows])

    def _each(self, part: _Part, function: Callable[[Law, Tensor], Tensor], columns: Tensor) -> Tensor:
        results = [function(self._likelihood.law(*part, c), columns[:, c]) for c in range(columns.shape[1])]
        return torch.stack(results, 1)

    def moments(self) -> tuple[Tensor, ...]:
        def stacked(part: _Part) -> Tensor:
            moments = self._each(part, lambda law, _: torch.stack(law.moments(), -1), part[1])
            return moments.where(part[1].unsqueeze(-1) > 0, 0)

        return self._map(stacked).unbind(-1)

    def draw(self, values: Tensor, log_noise: Tensor | None, component: Tensor, random: np.random.Generator) -> Tensor:
        marginals = self.marginals.map_rows(lambda part, _: part.double())
        return self._likelihood.draw(marginals, values, log_noise, self._exposure, random)

    def observations(self, y: Any, like: Tensor) -> Tensor:
        observed = self._observations.observed(y, len(like))
        exposure = observed.exposure.to(like.device) if is_exposed(as_tensor("targets", y)) else self._exposure
        return torch.stack([observed.low.to(exposure), observed.high.to(exposure), exposure], -1)

    def _log_prob(self, parts: _Part, y: Tensor) -> Tensor:
        return self._observations.log_probs(parts[0], Observed(*y.unbind(-1)), y[..., 2])

    def _cdf(self, parts: _Part, y: Tensor) -> Tensor:
        return self._each(parts, lambda law, own: law.cdf(own), y).clamp(0, 1).where(parts[1] > 0, (y >= 0).to(y))

    def _quantile(self, parts: _Part, probability: Tensor, mean: Tensor, stddev: Tensor) -> Tensor:
        return self._each(parts, lambda law, own: law.quantile(own), probability).where(parts[1] > 0, 0)

    def crps(self, y: Tensor) -> Tensor:
        return self._map(lambda part, rows: self._each(part, _crps, rows).where(part[1] > 0, rows.abs()), y)


def _crps(law: Law, y: Tensor) -> Tensor:
    """Twice the mean pinball loss over all levels. These levels crowd towards the tails."""
    angles = (np.arange(_CRPS_NODES) + 0.5) * np.pi / _CRPS_NODES
    total = torch.zeros_like(y)
    for level, weight in zip((1 - np.cos(angles)) / 2, np.sin(angles) / np.sin(angles).sum(), strict=True):
        error = y - law.quantile(torch.full_like(y, level))
        total += 2 * weight * torch.maximum(level * error, (level - 1) * error)
    return total
