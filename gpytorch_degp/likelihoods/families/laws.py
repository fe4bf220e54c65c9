"""The predictive distribution of one target at some rows, in its own units and in float64."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import scipy.special
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus
from torch.special import log_ndtr

from ...distributions.outcomes import normal_cdf
from .family import Family

_NEGLIGIBLE = -25.0  # A log weight that matters to an outlier's density, but not to a probability.
_SKEW_SHARE = 0.9  # The rest of a skewed noise stays Student-t, whose tails outlast any normal's.
_BISECTIONS = 200
_MAX_LOG_VARIANCE = 2.0  # Of a count's log mean. The mean grows exponentially with it, so doubt alone would inflate it.


class Normals(NamedTuple):
    """A mixture of K normals for each of n rows. Each field broadcasts to K×n."""

    log_weight: Tensor
    loc: Tensor
    variance: Tensor

    def likely(self, least: float = _NEGLIGIBLE) -> "Normals":
        keep = self.log_weight.amax(1) > least
        if torch.compiler.is_exporting():  # A graph's shapes cannot depend on values.
            return self._replace(log_weight=self.log_weight.masked_fill(~keep.unsqueeze(1), -math.inf))
        return Normals(*(part[keep] for part in self))

    def grid(self, nodes: Tensor, log_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Points and log weights, KQ×n, from Q of each for a standard normal."""
        points = self.loc + self.variance.sqrt() * nodes.to(self.loc).view(-1, 1, 1)
        return points.flatten(0, 1), (self.log_weight + log_weights.to(self.loc).view(-1, 1, 1)).flatten(0, 1)

    def sample(self, count: int, generator: np.random.Generator) -> Tensor:
        """count×n."""
        shape = (self.loc.shape[1], count)
        ends = self.log_weight.exp().cumsum(0).T.expand(shape[0], -1).contiguous()
        chosen = torch.searchsorted(ends, ends.new_tensor(generator.random(shape))).clamp_max(len(self.loc) - 1).T
        draws = ends.new_tensor(generator.standard_normal(chosen.shape))
        return self.loc.gather(0, chosen) + self.variance.gather(0, chosen).sqrt() * draws


class Law(Protocol):
    """Arguments and results have one value for each row."""

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the epistemic variance and the aleatoric variance."""

    def log_prob(self, y: Tensor) -> Tensor: ...

    def cdf(self, y: Tensor) -> Tensor: ...

    def quantile(self, probability: Tensor) -> Tensor: ...

    def sample(self, count: int, generator: np.random.Generator) -> Tensor: ...


def law(family: Family, f: Normals, noise: Tensor, mixing: tuple[Tensor, Tensor], gate: Normals | None) -> Law:
    """A family's law, from the posterior over its working value.

    Args:
        family: The target's.
        f: The posterior.
        noise: The noise's squared scale, or for counts the dispersion, shaped as ``f.loc``.
        mixing: The Student-t as a scale mixture of normals: variances and log weights.
        gate: The posterior over the gate's output, which only a zero-inflated family reads.
    """
    f = f._replace(variance=f.variance + family.drift)
    base: Law = Counts(family, f, noise) if family.base == "count" else Warped(family, f, noise, mixing)
    if family.gate is None or gate is None:
        return base
    return ZeroInflated(base, gate._replace(loc=gate.loc + family.gate), whole=family.whole)


class Warped:
    """f plus noise, put through the family's increasing map, its floor and its rounding."""

    def __init__(self, family: Family, f: Normals, noise: Tensor, mixing: tuple[Tensor, Tensor]) -> None:
        variances, log_weights = mixing
        shifts = torch.zeros_like(variances)
        if family.skew is not None:
            weights, means, spreads = variances.new_tensor(family.skew)
            shifts = torch.cat([shifts + weights @ means, means])
            variances = torch.cat([variances, spreads.square()])
            log_weights = torch.cat([log_weights + math.log(1 - _SKEW_SHARE), (_SKEW_SHARE * weights).log()])
        shifts, variances, log_weights = (part.view(-1, 1, 1) for part in (shifts, variances, log_weights))
        parts = log_weights + f.log_weight, f.loc + shifts * noise.sqrt(), f.variance + variances * noise
        self._family, self._f, self._z = family, f, Normals(*(part.flatten(0, 1) for part in parts))

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        family, (center, spread), known = self._family, _moments(self._z), _moments(self._f)[1]
        if not family.knee and family.floor == -math.inf:
            return family.from_working(center), known * family.scale**2, (spread - known) * family.scale**2
        z = self._z.likely(-14)
        nodes, log_weights = (part.to(center) for part in _hermite(20))
        values = (
            family.from_working(z.grid(nodes, log_weights)[0]).clamp_min(family.floor).unflatten(0, (len(nodes), -1))
        )
        weights, mixture = log_weights.exp(), z.log_weight.softmax(0)
        mean = (mixture * torch.tensordot(weights, values, 1)).sum(0)
        values = values - mean
        variance = (mixture * torch.tensordot(weights, values.square(), 1)).sum(0)
        # By Stein's lemma this is the map's mean slope, which carries f's variance into the target's units.
        slope = (mixture * torch.tensordot(weights * nodes, values, 1) / z.variance.sqrt()).sum(0)
        epistemic = torch.minimum(known * slope.square(), variance)
        return mean, epistemic, variance - epistemic

    def log_prob(self, y: Tensor) -> Tensor:
        family, z = self._family, self._z
        if not family.whole:
            squares = (family.to_working(y) - z.loc).square() / z.variance
            log_densities = z.log_weight - (squares + (2 * math.pi * z.variance).log()) / 2
            return (log_densities.logsumexp(0) + family.slope(y).log()).masked_fill(y < family.floor, -math.inf)
        low, high = ((family.to_working(y + half) - z.loc) / z.variance.sqrt() for half in (-0.5, 0.5))
        low = torch.where(y == family.floor, high.clamp_max(0) - 40, low)
        mirrored = low + high > 0  # Only the lower tail can be told from 0.
        low, high = log_ndtr(torch.where(mirrored, -high, low)), log_ndtr(torch.where(mirrored, -low, high))
        log_masses = z.log_weight + high + (-(low - high).clamp_max(-1e-300).expm1()).log()
        return log_masses.logsumexp(0).masked_fill(y < family.floor, -math.inf)

    def cdf(self, y: Tensor) -> Tensor:
        family = self._family
        return _cdf(self._z.likely(), family.to_working(y.floor() + 0.5 if family.whole else y)) * (y >= family.floor)

    def quantile(self, probability: Tensor) -> Tensor:
        """Newton's method, kept inside a bracket that starts from Cantelli's inequality."""
        z, tail = self._z.likely(), torch.minimum(probability, 1 - probability)
        side = torch.where(probability > 0.5, -1, 1)  # The upper tail is solved as a lower one, to keep its digits.
        z = z._replace(loc=side * z.loc)
        center, spread = _moments(z)
        low, high = center - (spread * (1 - tail) / tail).sqrt(), center + (spread * tail / (1 - tail)).sqrt()
        guess = center + spread.sqrt() * torch.special.ndtri(tail)
        scale, weight = z.variance.rsqrt(), z.log_weight.exp()
        for _ in range(_BISECTIONS):
            standard = (guess - z.loc) * scale
            excess = (weight * normal_cdf(standard)).sum(0) - tail
            if (done := excess.abs() < 1e-9 * tail).all():
                break
            low, high = torch.where(excess < 0, guess, low), torch.where(excess < 0, high, guess)
            newton = guess - excess * math.sqrt(2 * math.pi) / (weight * scale * (-standard.square() / 2).exp()).sum(0)
            guess = torch.where(done, guess, torch.where((low < newton) & (newton < high), newton, (low + high) / 2))
        return self._to_target(side * guess)

    def sample(self, count: int, generator: np.random.Generator) -> Tensor:
        return self._to_target(self._z.sample(count, generator))

    def _to_target(self, z: Tensor) -> Tensor:
        y = self._family.from_working(z).clamp_min(self._family.floor)
        return y.round() if self._family.whole else y


class Counts:
    """A negative binomial with the variance μ + dμ², for the dispersion d, averaged over the posterior of log μ."""

    def __init__(self, family: Family, f: Normals, dispersion: Tensor) -> None:
        f = f._replace(variance=f.variance.clamp_max(_MAX_LOG_VARIANCE))
        nodes = torch.linspace(-5, 5, 41, dtype=torch.float64)
        log_mean, self._log_weight = f.grid(nodes, (-nodes.square() / 2).log_softmax(0))
        self._log_mean = (log_mean + family.center).clamp(-30, math.log(2 * family.high + 2))
        # Blurring each node by the gap to the next keeps the sum smooth where counts are large.
        self._size = 1 / (dispersion + f.variance / 100 + 1e-7).repeat(len(nodes), 1)

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        means, weight = self._log_mean.exp(), self._log_weight.exp()
        mean = (weight * means).sum(0)
        return mean, (weight * (means - mean).square()).sum(0), (weight * (means + means.square() / self._size)).sum(0)

    def log_prob(self, y: Tensor) -> Tensor:
        log_masses = negative_binomial(y.clamp_min(0), self._log_mean, self._size)
        return (self._log_weight + log_masses).logsumexp(0).masked_fill(y < 0, -math.inf)

    def cdf(self, y: Tensor) -> Tensor:
        parts = self._size, y.floor().clamp_min(0) + 1, (self._size.log() - self._log_mean).sigmoid()
        chances = y.new_tensor(scipy.special.betainc(*(part.cpu().numpy() for part in parts)))
        return (self._log_weight.exp() * chances).sum(0) * (y >= 0)

    def quantile(self, probability: Tensor) -> Tensor:
        mean, *variances = self.moments()
        high = (mean + (sum(variances) * probability / (1 - probability)).sqrt()).ceil()
        return _least_whole(lambda y: self.cdf(y) >= probability, high)

    def sample(self, count: int, generator: np.random.Generator) -> Tensor:
        nodes = torch.arange(len(self._size)).to(self._size).unsqueeze(1).expand(self._size.shape)
        chosen = Normals(self._log_weight, nodes, torch.zeros_like(nodes)).sample(count, generator).long()
        size, mean = (part.gather(0, chosen).cpu().numpy() for part in (self._size, self._log_mean.exp()))
        return nodes.new_tensor(generator.poisson(generator.gamma(size, mean / size)))


class ZeroInflated:
    """The base law with the probability σ(gate), and otherwise 0."""

    def __init__(self, base: Law, gate: Normals, *, whole: bool) -> None:
        logits, log_weights = gate.grid(*_hermite(20))
        self._log_open, self._log_shut = ((log_weights + logsigmoid(side * logits)).logsumexp(0) for side in (1, -1))
        self._base, self._whole, self._open = base, whole, self._log_open.exp()
        self._doubt = (log_weights.exp() * (logits.sigmoid() - self._open).square()).sum(0)

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        (mean, epistemic, aleatoric), share = self._base.moments(), self._open
        square, coin = share.square() + self._doubt, (share * (1 - share) - self._doubt).clamp_min(0)
        return (
            share * mean,
            square * epistemic + self._doubt * mean.square(),
            share * aleatoric + coin * (mean.square() + epistemic),
        )

    def log_prob(self, y: Tensor) -> Tensor:
        through = self._log_open + self._base.log_prob(y)
        return torch.where(y == 0, torch.logaddexp(self._log_shut, through) if self._whole else self._log_shut, through)

    def cdf(self, y: Tensor) -> Tensor:
        return self._open * self._base.cdf(y) + (1 - self._open) * (y >= 0)

    def quantile(self, probability: Tensor) -> Tensor:
        below = self._open * self._base.cdf(torch.full_like(probability, -1e-300))
        above = probability > below + 1 - self._open
        inner = torch.where(above, 1 - (1 - probability) / self._open, probability / self._open)
        outside = above | (probability < below)
        return torch.where(outside, self._base.quantile(torch.where(outside, inner, 0.5).clamp(1e-300, 1 - 1e-16)), 0)

    def sample(self, count: int, generator: np.random.Generator) -> Tensor:
        values = self._base.sample(count, generator)
        return torch.where(values.new_tensor(generator.random(values.shape)) < self._open, values, 0)


def negative_binomial(y: Tensor, log_mean: Tensor, size: Tensor) -> Tensor:
    """The log mass of ``y``."""
    log_odds = log_mean - size.log()
    return (y + size).lgamma() - size.lgamma() - (y + 1).lgamma() + y * log_odds - (y + size) * softplus(log_odds)


def _cdf(normals: Normals, z: Tensor) -> Tensor:
    return (normals.log_weight.exp() * normal_cdf((z - normals.loc) / normals.variance.sqrt())).sum(0)


def _moments(normals: Normals) -> tuple[Tensor, Tensor]:
    weight = normals.log_weight.exp()
    mean = (weight * normals.loc).sum(0)
    return mean, (weight * (normals.variance + (normals.loc - mean).square())).sum(0)


def _least_whole(enough: Callable[[Tensor], Tensor], high: Tensor) -> Tensor:
    """The least whole number from 0 to ``high`` that is enough."""
    low = torch.zeros_like(high)
    for _ in range(int(high.max()).bit_length()):
        middle = ((low + high) / 2).floor()
        reached = enough(middle)
        low, high = torch.where(reached, low, torch.minimum(middle + 1, high)), torch.where(reached, middle, high)
    return high


def _hermite(count: int) -> tuple[Tensor, Tensor]:
    """Gauss-Hermite nodes and log weights for a standard normal."""
    nodes, weights = _hermite_arrays(count)
    return torch.tensor(nodes), torch.tensor(np.log(weights / weights.sum()))


_hermite_arrays = lru_cache(np.polynomial.hermite_e.hermegauss)
