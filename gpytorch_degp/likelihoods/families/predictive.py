"""The predictive distribution of all of a `TargetLikelihood`'s targets, in their own units."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Cauchy, Distribution, constraints

from ...distributions.outcomes import Support
from ...distributions.zero_inflated import ZeroInflated, zero_inflated_log_prob
from ..packed import Observed
from .base import FamilyPredictive, Outputs, takes_second_part
from .continuous import Warped
from .counts import Count
from .family import Family
from .mixtures import MixingWeight, Moments

WRONG_GUESS = 1e-6
"""The probability that a target ignores a support that was only guessed. It is too small to move an interval."""


class TargetPredictive(Distribution):
    """C independent targets at n rows. `predictive` and ``forward`` of a `TargetLikelihood` build it.

    Args:
        families: One for each target.
        f: The posterior over all outputs, in float64. Output k·C + c belongs to target c.
        deg_free: Of the Student-t noise.
        exposure: n×C. At 0 a target is 0.
        like: Has the shape and dtype of arguments and results. Its elements are those of n×C.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]

    def __init__(
        self, families: Sequence[Family], f: Outputs, deg_free: Tensor, exposure: Tensor, like: Tensor
    ) -> None:
        self._families, self._f, self._exposure, self._dtype = families, f, exposure, like.dtype
        self._columns = [
            _predictive(family, outputs_of(families, c, f), deg_free, exposure[:, c])
            for c, family in enumerate(families)
        ]
        super().__init__(like.shape, validate_args=False)

    def _each(self, function: Callable[..., Tensor], *values: Tensor) -> Tensor:
        """``function`` of each target's distribution and its column of the ``values``, n×C."""
        columns = [self._as_columns(value) for value in values]
        return torch.stack([function(own, *(v[:, c] for v in columns)) for c, own in enumerate(self._columns)], 1)

    def _as_columns(self, value: Tensor) -> Tensor:
        return value.expand(self.batch_shape).double().reshape(self._exposure.shape)

    def _result(self, columns: Tensor, without_exposure: Tensor | float = 0.0) -> Tensor:
        return columns.where(self._exposure > 0, without_exposure).reshape(self.batch_shape).to(self._dtype)

    @property
    def support(self) -> Any:
        own = support_of(self._families)
        return (constraints.integer_interval if own.whole else constraints.interval)(own.lower, own.upper)

    def moments(self) -> Moments:
        mean, epistemic, aleatoric = self._each(lambda own: torch.stack(own.moments(), -1)).unbind(-1)
        return self._result(mean), self._result(epistemic), self._result(aleatoric)

    @property
    def mean(self) -> Tensor:
        return self.moments()[0]

    @property
    def variance(self) -> Tensor:
        return torch.add(*self.moments()[1:])

    def log_prob(self, value: Tensor) -> Tensor:
        return self.interval_log_prob(value, value)

    def interval_log_prob(self, low: Tensor, high: Tensor) -> Tensor:
        """log P(low ≤ y ≤ high), or the log density of an exact real value. A missing target counts 0."""
        known = low == low
        low, high = low.where(known, 1), high.where(known, 1)
        log_probs = self._each(_interval_log_prob, low, high)
        return self._result(log_probs, self._as_columns((low <= 0) & (high >= 0)).log()).where(known, 0)

    def cdf(self, value: Tensor) -> Tensor:
        return self._result(self._each(_cdf, value).clamp(0, 1), self._as_columns(value >= 0))

    def icdf(self, value: Tensor) -> Tensor:
        return self._result(self._each(lambda own, level: own.icdf(level), value))

    def draw(self, values: Tensor, noise: Tensor, random: np.random.Generator) -> Tensor:
        """Targets, D×n×C, for D functions that were drawn from the posterior, and their noise. Both are D×n×O."""
        columns = []
        for c, own in enumerate(self._columns):
            functions = outputs_of(self._families, c, Outputs(values, self._f.variance, noise))
            # The level drifts for all rows at once.
            functions.loc[..., ::2] += values.new_tensor(random.normal(0, own.family.drift**0.5, (len(values), 1, 1)))
            columns.append(own.draw(functions, random))
        return torch.stack(columns, -1).masked_fill_(self._exposure == 0, 0)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Independent draws for each row."""
        random, f = np.random.default_rng(int(torch.randint(2**62, ()))), self._f
        component = random.integers(len(f.loc), size=math.prod(sample_shape))
        values = torch.normal(f.loc[component], f.variance.sqrt())
        return self.draw(values, f.noise[component], random).reshape(*sample_shape, *self.batch_shape).to(self._dtype)


def support_of(families: Sequence[Family]) -> Support:
    """The smallest that holds all targets."""
    lower, upper = min(family.least for family in families), max(family.upper for family in families)
    return Support(lower, upper, whole=all(family.whole for family in families))


def outputs_of(families: Sequence[Family], column: int, f: Outputs) -> Outputs:
    """One target's part of the posterior over all outputs."""
    return Outputs.of(families[column], *(part[..., column :: len(families)] for part in f))


def _predictive(family: Family, f: Outputs, deg_free: Tensor, exposure: Tensor) -> FamilyPredictive:
    def base(multiplier: Tensor) -> FamilyPredictive:
        return Count(family, f, multiplier) if family.base == "count" else Warped(family, f, multiplier, deg_free)

    relative = family.relative(exposure)
    if family.nonzero_logit is None:
        return base(relative)
    weight = MixingWeight(f.output(1))
    if family.exposure is None or family.base == "count":
        return _ZeroInflated(base(relative), weight, None)
    # More exposure makes an amount likelier. The multiplier does the rest, to keep the mean in proportion.
    exposed = MixingWeight(f.output(1), relative)
    return _ZeroInflated(base(relative * (weight.log_second - exposed.log_second).exp()), exposed, relative)


class _ZeroInflated(ZeroInflated, FamilyPredictive):
    base: FamilyPredictive

    def __init__(self, base: FamilyPredictive, weight: MixingWeight, exposure: Tensor | None) -> None:
        super().__init__(base, weight.log_first - weight.log_second)
        self.family, self._weight, self._exposure = base.family, weight, exposure

    def _base_cdf(self, value: Tensor) -> Tensor:
        return self.base.cdf(value)

    def moments(self) -> Moments:
        zero = torch.zeros_like(self.zero_logits)
        return self._weight.moments((zero, zero, zero), self.base.moments())

    def interval_log_prob(self, low: Tensor, high: Tensor) -> Tensor:
        holds_zero, is_mass = (low <= 0) & (high >= 0), (low != high) | self.family.whole
        return zero_inflated_log_prob(self.base.interval_log_prob(low, high), self.log_weights, holds_zero, is_mass)

    def draw(self, functions: Outputs, random: np.random.Generator) -> Tensor:
        drawn = takes_second_part(functions.loc[..., 1], random, self._exposure)
        return self.base.draw(functions, random).where(drawn, 0)


def _interval_log_prob(own: FamilyPredictive, low: Tensor, high: Tensor) -> Tensor:
    family = own.family
    low, high, _ = Observed(low, high, low).snapped(family.lower, family.upper)
    outside = (high < family.least) | (low > family.upper)
    result = own.interval_log_prob(low.clamp_max(family.upper), high.clamp_min(family.least))
    result = result.masked_fill(outside, -math.inf)
    if family.declared is None:
        return result
    possible = outside & (low >= family.declared[0]) & (low <= family.declared[1])
    density = _any_value(family, low).log_prob(low).masked_fill(~possible, -math.inf)
    below = _any_value_cdf(family, low).masked_fill(low <= family.declared[0], 0)
    if_wrong = density.where(low == high, (_any_value_cdf(family, high) - below).log())
    return torch.logaddexp(result + math.log1p(-WRONG_GUESS), if_wrong + math.log(WRONG_GUESS))


def _cdf(own: FamilyPredictive, y: Tensor) -> Tensor:
    below = own.cdf(y)
    return below if own.family.declared is None else below.lerp(_any_value_cdf(own.family, y), WRONG_GUESS)


def _any_value(family: Family, like: Tensor) -> Cauchy:
    """What a target follows if the guess at its support was wrong: a Cauchy as wide as the training targets."""
    low, middle, high = family.from_working(like.new_tensor([-1.0, 0.0, 1.0]))
    return Cauchy(middle, (high - low) / 2, validate_args=False)


def _any_value_cdf(family: Family, y: Tensor) -> Tensor:
    """The limits that were declared hold all the same."""
    assert family.declared is not None
    lower, upper = family.declared
    return torch.where(y >= upper, 1, _any_value(family, y).cdf(y) * (y >= lower))
