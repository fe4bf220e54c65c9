"""Predictive distributions over real targets."""

import math
from collections.abc import Callable
from copy import deepcopy

import scipy.special
import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor
from torch.distributions import Beta, Distribution, Normal

from .._checks import check_fraction, match_targets
from .noise import AdditiveNoise

_CHUNK_ELEMENTS = 2**19
_Components = tuple[Distribution, Tensor]


class RegressionPrediction:
    """Each row's predictive distribution. Tensors have shape n for one target and n×C for several.

    Attributes:
        mean: The predictive mean.
        epistemic_variance: The variance that comes from not knowing f. More data would reduce it.
        aleatoric_variance: The variance of the noise.
    """

    def __init__(self, loc: Tensor, variance: Tensor, noise: AdditiveNoise | Likelihood) -> None:
        """f is an equal mixture of normals with means ``loc`` (S×n×C) and ``variance`` (n×C)."""
        self._loc, self._variance = loc, variance
        if isinstance(noise, AdditiveNoise):
            self._noise: AdditiveNoise | Likelihood = noise
            moments = additive_moments(loc, variance, noise)
        else:
            self._noise = deepcopy(noise).double().requires_grad_(False)
            moments = self._map(lambda rows, *parts: _mixture_moments(*parts)).unbind(-1)
        self.mean, self.epistemic_variance, self.aleatoric_variance = (m.squeeze(-1) for m in moments)

    @property
    def variance(self) -> Tensor:
        """The sum of the epistemic and the aleatoric variance."""
        return self.epistemic_variance + self.aleatoric_variance

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    def log_prob(self, y: Tensor) -> Tensor:
        """The log density of each row's targets, of shape n. Several targets count as independent."""
        targets = self._columns(y)
        return self._map(lambda rows, parts, weights: (parts.log_prob(targets[rows]) + weights).logsumexp(0)).sum(-1)

    def cdf(self, y: Tensor) -> Tensor:
        """The probability of a target below ``y``."""
        targets = self._columns(y)
        return self._map(lambda rows, *parts: _cdf(*_drop_negligible(*parts), targets[rows])).squeeze(-1)

    def quantile(self, probability: float) -> Tensor:
        """The value that a target stays below with this probability."""
        probability = check_fraction("probability", probability)
        mean, stddev = self._columns(self.mean), self._columns(self.stddev)

        def solve(rows: slice, parts: Distribution, log_weights: Tensor) -> Tensor:
            return _quantile(*_drop_negligible(parts, log_weights), probability, mean[rows], stddev[rows])

        return self._map(solve).squeeze(-1)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval that holds a target with probability ``level``."""
        tail = (1 - check_fraction("level", level)) / 2
        lower = self.quantile(tail)
        if len(self._loc) == 1 and isinstance(self._noise, AdditiveNoise):
            return lower, 2 * self.mean - lower
        return lower, self.quantile(1 - tail)

    def _columns(self, y: Tensor) -> Tensor:
        return match_targets(y, self.mean.detach().double()).reshape(self._variance.shape)

    def _map(self, function: Callable[[slice, Distribution, Tensor], Tensor]) -> Tensor:
        """Apply ``function`` to the mixture's components (K×rows×C) and log weights, a few rows at a time."""
        if isinstance(self._noise, AdditiveNoise):
            nodes, log_weights = self._noise.mixing()
        else:  # Any other likelihood is integrated over f.
            count = 1025 if self._variance.any() else 1
            nodes = torch.linspace(-8, 8, count, dtype=torch.float64, device=self._loc.device)
            log_weights = (-nodes.square() / 2).log_softmax(0)
        num_components, num_rows, num_outputs = self._loc.shape
        log_weights = (log_weights - math.log(num_components)).repeat_interleave(num_components).view(-1, 1, 1)
        step = max(1, _CHUNK_ELEMENTS // (len(log_weights) * num_outputs))
        result = None
        for start in range(0, num_rows, step):
            rows = slice(start, start + step)
            values = function(rows, self._components(rows, nodes.view(-1, 1, 1, 1)), log_weights)
            if result is None:  # Filled in place: small results kept between large temporaries pin their memory.
                result = self._loc.new_empty(num_rows, *values.shape[1:])
            result[rows] = values
        assert result is not None
        return result

    def _components(self, rows: slice, nodes: Tensor) -> Distribution:
        loc, variance = self._loc[:, rows].double(), self._variance[rows].double()
        if not isinstance(self._noise, AdditiveNoise):
            return self._noise((loc + nodes * variance.sqrt()).flatten(0, 1))
        scale = (variance + nodes * self._noise.squared_scale.expand(self._loc.shape)[:, rows]).sqrt()
        return Normal(loc.expand(scale.shape).flatten(0, 1), scale.flatten(0, 1), validate_args=False)


def additive_moments(loc: Tensor, variance: Tensor, noise: AdditiveNoise) -> tuple[Tensor, ...]:
    """The mean, the epistemic variance and the aleatoric variance, each n×C."""
    mean = loc.mean(0)
    return (
        mean,
        variance + (loc - mean).square().mean(0),
        noise.variance.expand(loc.shape).mean(0).to(loc.dtype),
    )


def _mixture_moments(parts: Distribution, log_weights: Tensor) -> Tensor:
    weights = log_weights.exp()
    mean = (weights * parts.mean).sum(0)
    return torch.stack([mean, (weights * (parts.mean - mean).square()).sum(0), (weights * parts.variance).sum(0)], -1)


def _drop_negligible(parts: Distribution, log_weights: Tensor) -> _Components:
    """Far-out nodes matter to an outlier's density, but not to a probability."""
    if not isinstance(parts, Normal):
        return parts, log_weights
    keep = log_weights.flatten() > -25
    return Normal(parts.loc[keep], parts.scale[keep], validate_args=False), log_weights[keep]


def _cdf(parts: Distribution, log_weights: Tensor, y: Tensor) -> Tensor:
    if isinstance(parts, Beta):  # torch has no CDF for it.
        arrays = (t.detach().cpu().numpy() for t in (parts.concentration1, parts.concentration0, y.clamp(0, 1)))
        probabilities = torch.from_numpy(scipy.special.betainc(*arrays)).to(y)
    else:
        probabilities = parts.cdf(y)
    return (log_weights.exp() * probabilities).sum(0)


def _quantile(parts: Distribution, log_weights: Tensor, probability: float, mean: Tensor, stddev: Tensor) -> Tensor:
    """Newton's method, kept inside a bracket that starts from Cantelli's inequality."""
    guess = mean + stddev * float(scipy.special.ndtri(probability))
    if isinstance(parts, Normal) and len(log_weights) == 1:
        return guess
    low = mean - stddev * math.sqrt((1 - probability) / probability)
    high = mean + stddev * math.sqrt(probability / (1 - probability))
    for _ in range(100):
        excess = _cdf(parts, log_weights, guess) - probability
        if excess.abs().max() < 1e-7 * min(probability, 1 - probability) + 1e-9:
            break
        low, high = torch.where(excess < 0, guess, low), torch.where(excess < 0, high, guess)
        step = (low + high) / 2
        if isinstance(parts, Normal):
            newton = guess - excess / (parts.log_prob(guess) + log_weights).exp().sum(0)
            step = torch.where((low <= newton) & (newton <= high), newton, step)
        guess = step
    return guess
