"""Predictions under any likelihood, from its distribution at many values of f."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from .._internal.random import seeded
from ..distributions import Marginals, outcomes
from ..distributions.outcomes import Support
from ..distributions.quantiles import invert, invert_whole
from ..likelihoods import ObservationModel
from .mixtures import CHUNK_ELEMENTS, Mixture, Rows

_REACH = 8.0
_GRIDS = ((0.5, 33), (2.0, 129), (16.0, 1025), (math.inf, 8193))
"""The nodes that a row needs, by its spread in f over the width of the noise."""
_JOINT_POINTS = 1024
_LATTICE_POINTS, _LATTICE_STEP, _LATTICE_REACH = 1597, 987, 6.5
"""Consecutive Fibonacci numbers give the most even lattice in the plane."""


class _Nodes(NamedTuple):
    values: Tensor
    log_noise: Tensor | None
    outcome: Distribution
    log_weights: Tensor


class ConditionalMixture(Mixture):
    """A function value with a target of its own is integrated on a grid, two on a lattice, and more by draws."""

    def __init__(self, observations: ObservationModel, marginals: Marginals) -> None:
        """The likelihood must be in float64 and in evaluation mode."""
        self._observations, self.marginals, self.like = observations, marginals, marginals.loc[0]
        self._on_grid = observations.elementwise or marginals.loc.shape[-1] == 1
        self._random = marginals.root is not None or marginals.diag is not None
        self.support = Support.of(self._nodes(marginals[:1], 1).outcome)

    def _nodes(self, marginals: Marginals, count: int, reach: float = _REACH) -> _Nodes:
        """K×n×C function values, with their distribution and K×1×1 log weights."""
        marginals = marginals.map_rows(lambda values, _: values.double())
        num_components, log_noise = len(marginals.loc), marginals.log_noise
        if self._on_grid and self._random:
            z = torch.linspace(-reach, reach, count, dtype=torch.float64, device=self.like.device) * (count > 1)
            stddev = marginals.component_variance.clamp_min(1e-300).sqrt()
            values = (marginals.loc.unsqueeze(1) + z.view(-1, 1, 1) * stddev).flatten(0, 1)
            log_weights = (-z.square() / 2).repeat(num_components).log_softmax(0)
        elif self._random and marginals.loc.shape[::2] == (1, 2) and count > 1:
            values, log_weights = _on_lattice(marginals)
        else:
            values = marginals.points(count).permute(2, 0, 1)
            log_weights = values.new_full((len(values),), -math.log(len(values)))
        if log_noise is not None:
            log_noise = log_noise.repeat_interleave(len(values) // num_components, 0)
        return _Nodes(values, log_noise, self._observations.conditional(values, log_noise), log_weights.view(-1, 1, 1))

    @torch.no_grad()
    def _counts(self, marginals: Marginals) -> Tensor:
        """Each row's number of nodes."""
        num_components, num_rows, _ = marginals.loc.shape
        if not (self._on_grid and self._random):
            return torch.full((num_rows,), _JOINT_POINTS + self._on_grid if self._random else 1)
        moments = outcomes.moments(self._nodes(marginals, 3, reach=2.0).outcome)
        mean, variance = (part.reshape(num_components, 3, num_rows, -1) for part in moments)
        ratio = (mean.diff(dim=1).abs() / (2 * torch.minimum(variance[:, 1:], variance[:, :-1]).sqrt())).amax((0, 1, 3))
        ratio = torch.maximum(ratio.nan_to_num(_GRIDS[-2][0]), marginals.component_variance.amax(-1).sqrt())
        limits, counts = zip(*_GRIDS, strict=True)
        return torch.tensor(counts)[torch.bucketize(ratio.cpu(), ratio.new_tensor(limits).cpu())]

    def _chunks(self) -> Iterator[tuple[Rows, _Nodes]]:
        if torch.compiler.is_exporting():  # A graph has one grid for all rows.
            yield slice(None), self._nodes(self.marginals, _JOINT_POINTS + self._on_grid)
            return
        size = self.marginals.loc[:, 0].numel()
        for block in torch.arange(len(self.like)).split(max(1, CHUNK_ELEMENTS // (3 * size))):
            counts = self._counts(self.marginals[block])
            for count in counts.unique().tolist():
                for rows in block[counts == count].split(max(1, CHUNK_ELEMENTS // (count * size))):
                    yield rows, self._nodes(self.marginals[rows], count)

    def moments(self) -> tuple[Tensor, ...]:
        return self._map(_moments).unbind(-1)

    def draw(self, values: Tensor, log_noise: Tensor | None, component: Tensor, random: np.random.Generator) -> Tensor:
        with seeded(int(random.integers(2**31))):
            return self._observations.conditional(values, log_noise).sample().reshape(*values.shape[:2], -1).to(values)

    def _log_prob(self, parts: _Nodes, y: Tensor) -> Tensor:
        def score(targets: Tensor) -> Tensor:
            log_probs = self._observations.log_prob(targets, parts.values, parts.log_noise)
            return (log_probs + parts.log_weights[..., 0]).logsumexp(0)

        if not self._on_grid or y.shape[-1] == 1 or parts.values.shape[-1] == 1:
            return score(y)
        # All targets share the nodes, so each is integrated on its own.
        self._observations.log_prob(y, parts.values[:1], None if parts.log_noise is None else parts.log_noise[:1])
        return _log_density(parts, y.nan_to_num(self.support.inside)).where(y == y, 0).sum(-1)

    def _cdf(self, parts: _Nodes, y: Tensor) -> Tensor:
        return (parts.log_weights.exp() * _columns(parts, outcomes.cdf(parts.outcome, _as_value(parts, y)))).sum(0)

    def _quantile(self, parts: _Nodes, probability: Tensor, mean: Tensor, stddev: Tensor) -> Tensor:
        def cdf(y: Tensor) -> Tensor:
            return self._cdf(parts, y)

        def density(y: Tensor) -> Tensor:
            if parts.outcome.event_shape:  # The density is that of all targets together.
                width = 1 if self.support.whole else 1e-6 * stddev
                return (cdf(y) - cdf(y - width)) / width
            return _log_density(parts, y.where(self.support.holds(y), self.support.inside)).exp()

        if self.support.whole:
            return invert_whole(cdf, density, probability, mean, stddev, self.support)
        return invert(cdf, density, probability, mean, stddev, self.support)


def _on_lattice(marginals: Marginals) -> tuple[Tensor, Tensor]:
    """Weighted nodes for two function values a row. Draws would miss the tails on which the moments of exp f rest."""
    steps = torch.arange(_LATTICE_POINTS, dtype=torch.float64, device=marginals.loc.device)
    unit_square = (torch.stack([steps, steps * _LATTICE_STEP % _LATTICE_POINTS]) + 0.5) / _LATTICE_POINTS
    z = _LATTICE_REACH * (2 * unit_square - 1).unsqueeze(-1)
    variances, root = marginals.component_variance.clamp_min(1e-300), marginals.root
    first = variances[:, 0].sqrt()
    shared = torch.zeros_like(first) if root is None else (root[:, 0] * root[:, 1]).sum(-1) / first
    own = (variances[:, 1] - shared.square()).clamp_min(1e-300).sqrt()
    values = marginals.loc + torch.stack([first * z[0], shared * z[0] + own * z[1]], -1)
    return values, (-z.square().sum((0, 2)) / 2).log_softmax(0)


def _columns(parts: _Nodes, values: Tensor) -> Tensor:
    return values.expand(parts.outcome.batch_shape + parts.outcome.event_shape).reshape(*parts.values.shape[:2], -1)


def _as_value(parts: _Nodes, y: Tensor) -> Tensor:
    return y.reshape((parts.outcome.batch_shape + parts.outcome.event_shape)[1:])


def _log_density(parts: _Nodes, y: Tensor) -> Tensor:
    return (_columns(parts, parts.outcome.log_prob(_as_value(parts, y))) + parts.log_weights).logsumexp(0)


def _moments(parts: Any) -> Tensor:
    weights = parts.log_weights.exp()
    means, variances = (_columns(parts, values) for values in outcomes.moments(parts.outcome))
    mean = (weights * means).sum(0)
    return torch.stack([mean, (weights * (means - mean).square()).sum(0), (weights * variances).sum(0)], -1)
