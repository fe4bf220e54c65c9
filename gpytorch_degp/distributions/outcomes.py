"""What torch's distributions over targets leave out: their support as numbers, moments and CDFs."""

import math
from dataclasses import dataclass
from typing import Any

import scipy
import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import Distribution, constraints

from .._internal.random import seeded
from .negative_binomial import NegativeBinomial

_MAX_SUMMED = 10**5
_NUM_DRAWS = 64


def unwrapped(outcome: Distribution) -> Distribution:
    """Without `Independent`, so that each target has its own log probability."""
    return unwrapped(outcome.base_dist) if isinstance(outcome, td.Independent) else outcome


@dataclass(frozen=True)
class Support:
    """The values that a target can take."""

    lower: float = -math.inf
    upper: float = math.inf
    whole: bool = False
    open: bool = False

    @classmethod
    def of(cls, outcome: Distribution) -> "Support":
        """A bound that depends on f counts as none, unless it is the most that a count can be."""
        try:
            constraint: Any = outcome.support
        except NotImplementedError:
            return cls()
        while hasattr(constraint, "base_constraint"):
            constraint = constraint.base_constraint
        if constraint is constraints.boolean:
            return cls(0, 1, whole=True)
        lower, upper = getattr(constraint, "lower_bound", -math.inf), getattr(constraint, "upper_bound", math.inf)
        whole = bool(getattr(constraint, "is_discrete", False))
        if isinstance(upper, Tensor):
            upper = upper.max().item() if whole else math.inf
        lower = -math.inf if isinstance(lower, Tensor) else lower
        # torch counts in the ends of Beta and Gamma, where their densities are zero or infinite.
        is_open = isinstance(constraint, constraints.greater_than) or isinstance(outcome, td.Beta | td.Gamma)
        return cls(lower, upper, whole, is_open)

    @property
    def is_real_line(self) -> bool:
        return self == Support()

    @property
    def inside(self) -> float:
        """Some value that it holds."""
        if math.isfinite(self.lower):
            return self.lower if self.whole else min(self.lower + 1, (self.lower + self.upper) / 2)
        return min(0.0, self.upper - 1)

    def holds(self, y: Tensor) -> Tensor:
        within = (y > self.lower) & (y < self.upper) if self.open else (y >= self.lower) & (y <= self.upper)
        return within & (y == y.round()) if self.whole else within

    def __str__(self) -> str:
        numbers = "whole numbers" if self.whole else "numbers"
        if math.isfinite(self.upper):
            return f"{numbers} {'strictly ' * self.open}between {self.lower:g} and {self.upper:g}"
        return f"{numbers} {'above' if self.open else 'of at least'} {self.lower:g}"


def moments(outcome: Distribution) -> tuple[Tensor, Tensor]:
    """The mean and the variance, from fixed draws where the distribution does not know them."""
    try:
        return outcome.mean, outcome.variance
    except NotImplementedError:
        draws = _draws(outcome)
        return draws.mean(0), draws.var(0)


def cdf(outcome: Any, y: Tensor) -> Tensor:
    """P(Y ≤ y) for any ``y``, also outside the support."""
    support = Support.of(outcome)
    y = y.floor() if support.whole else y
    below = y <= support.lower if support.open else y < support.lower
    outside = below | (y >= support.upper) | (y != y)
    inside = _cdf(outcome, y.masked_fill(outside, support.inside), support)
    return inside.where(~outside, (~below).to(inside))


def _cdf(outcome: Any, y: Tensor, support: Support) -> Tensor:
    def special(function: Any, *tensors: Tensor) -> Tensor:
        return torch.from_numpy(function(*(t.detach().cpu().numpy() for t in tensors))).to(y)

    def incomplete_beta(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
        return special(scipy.special.betainc, a, b, x)

    if isinstance(outcome, td.Normal | td.MultivariateNormal | td.LowRankMultivariateNormal):
        return normal_cdf((y - outcome.mean) / outcome.stddev)
    if isinstance(outcome, td.LogNormal):
        return normal_cdf((y.log() - outcome.loc) / outcome.scale)
    if isinstance(outcome, td.StudentT):
        return special(scipy.special.stdtr, outcome.df, (y - outcome.loc) / outcome.scale)
    if isinstance(outcome, td.Beta):
        return incomplete_beta(outcome.concentration1, outcome.concentration0, y)
    if isinstance(outcome, td.Poisson):
        return torch.special.gammaincc(y + 1, outcome.rate)
    if isinstance(outcome, td.NegativeBinomial):
        size = outcome.total_count.clamp_min(1e-300)
        return NegativeBinomial(outcome.logits + size.log(), size).cdf(y)
    if isinstance(outcome, td.Binomial):
        return incomplete_beta((outcome.total_count - y).clamp_min(1e-300), y + 1, (-outcome.logits).sigmoid())
    try:
        return outcome.cdf(y)
    except NotImplementedError:
        pass
    if support.whole and y.max() - support.lower <= _MAX_SUMMED:
        values = range(int(support.lower), int(y.max()) + 1)
        masses = (outcome.log_prob(torch.full_like(y, value)).exp() * (value <= y) for value in values)
        return sum(masses, y.new_zeros(()))
    return (_draws(outcome) <= y).to(y).mean(0)


def normal_cdf(z: Tensor) -> Tensor:
    """Accurate far into the lower tail, where torch's rounds to 0."""
    return torch.special.erfc(z * -math.sqrt(0.5)) / 2


def _draws(outcome: Distribution) -> Tensor:
    with seeded(0):
        return outcome.sample(torch.Size([_NUM_DRAWS]))
