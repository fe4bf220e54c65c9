"""The expected log likelihood that trains the members, for R runs at once that may each have other families."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...distributions.negative_binomial import ENDLESS, NegativeBinomial
from ...distributions.noise import noise_log_prob
from ...distributions.zero_inflated import zero_inflated_log_prob
from ..noise_output import weighted_by_noise
from ..packed import Observed
from .family import Family
from .mixtures import log_weights

_DEG_FREE = 8.0  # The Student-t's in training. At an even number its CDF, which intervals need, is elementary.
_NOISE_WEIGHTING = 0.5
_FAR = 1e6


class Encoded(NamedTuple):
    """One target as training reads it. Values are working values, or the counts themselves.

    Attributes:
        rounding: The variance that rounding hides.
        zero: 1 if the target may be 0.
        inexact: 1 if only the interval from ``low`` to ``high`` is known.
    """

    value: Tensor
    rounding: Tensor
    zero: Tensor
    present: Tensor
    exposure: Tensor
    inexact: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, family: Family, observed: Observed) -> "Encoded":
        observed = observed.snapped(family.lower, family.upper)
        present, (low, high) = observed.informative, family.unclipped(observed.low, observed.high)
        value, inexact, rounding = observed.values.where(present, 0), present & (low != high), torch.zeros_like(low)
        zero, relative = (observed.low <= 0) & (observed.high >= 0), family.relative(observed.exposure)
        if family.base == "count":  # Finite, as a run of another family beside it computes with them too.
            value, low, high = (part.clamp(0, ENDLESS) for part in (value, low, high))
        else:
            multiplier, half = family.multiplier(observed.exposure), family.step / 2
            rounding = ((family.to_working(value + half) - family.to_working(value - half)).square() / 12).clamp_max(1)
            low = low.masked_fill(low <= family.floor, -math.inf)
            value, low, high = (family.to_working(y / multiplier) for y in (value, low - half, high + half))
            low, high = low.clamp_min(-_FAR), high.clamp_max(_FAR)
        ends = low.where(inexact, 0), high.where(inexact, 1)
        return cls(value, rounding, zero.to(value), present.to(value), relative, inexact.to(value), *ends)


class TargetTerms:
    """Each of R runs has a family for each of C targets, and O outputs. Output k·C + c belongs to target c.

    A term that any of the families needs is computed for all, and a mask picks it. The other terms cost nothing.
    """

    def __init__(self, runs: Sequence[Sequence[Family]], num_outputs: int) -> None:
        self._runs, self._width = runs, num_outputs // len(runs[0])
        every = [family for run in runs for family in run]
        self._num_modes = max(family.num_modes for family in every)
        self._any_count, self._all_counts = (test(f.base == "count" for f in every) for test in (any, all))
        self._any_inflated = any(family.nonzero_logit is not None for family in every)
        self._any_exposure = any(family.exposure is not None for family in every)
        self._any_interval = self._any_count_interval = self._any_absent = False

    def encode(self, y: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """R×n×C×8, from plain or packed targets. The terms then expect rows from among these."""

        def table(read: Callable[[Family], Any]) -> Tensor:
            return torch.tensor([[read(f) for f in run] for run in self._runs], dtype=dtype, device=y.device)[:, None]

        self._counts, self._modes = table(lambda f: f.base == "count") > 0, table(lambda f: f.num_modes)
        self._inflated = table(lambda f: f.nonzero_logit is not None) > 0
        self._offsets, self._noise_factors = (
            table(lambda f: f.offsets(self._width)).movedim(2, -1).flatten(-2).unbind(2)
        )
        observed = Observed.of(y)
        columns = [
            torch.stack([torch.stack(Encoded.of(family, observed.column(c)), -1) for c, family in enumerate(run)], 1)
            for run in self._runs
        ]
        result = torch.stack(columns).to(dtype)
        targets = Encoded(*result.unbind(-1))
        self._any_interval |= bool((targets.inexact * ~self._counts).any())
        self._any_count_interval |= bool((targets.inexact * self._counts).any())
        self._any_absent |= not targets.present.all()
        return result

    def __call__(
        self,
        y: Tensor,
        mean: Tensor,
        variance: Tensor,
        noise: Tensor,
        *,
        predictive: bool = False,
        weighted: bool = False,
    ) -> Tensor:
        """E_q log p(y | f), or a lower bound on it, …×R×n×C. The noise, …×R×n×O, may have leading dimensions.

        Args:
            y: Encoded targets.
            mean: Of f.
            variance: Of f.
            noise: The noise's squared scale, or for counts the dispersion.
            predictive: Whether to give a quick predictive log probability instead.
            weighted: Whether to weight each row's gradient by its noise, as `HeteroscedasticLikelihood` does.
        """
        targets, count = Encoded(*y.unbind(-1)), y.shape[-2]
        if self._any_count or self._any_inflated or self._num_modes > 1:
            mean = mean + self._offsets
        if self._num_modes > 1:
            noise = noise * self._noise_factors

        def output(values: Tensor, k: int) -> Tensor:
            return values if self._width == 1 else values[..., k * count : (k + 1) * count]

        def points(k: int) -> Tensor:
            """One standard deviation to each side of the mean. These two points match q's first three moments."""
            if predictive:
                return output(mean, k)[None]
            center, stddev = output(mean, k), (output(variance, k) + 1e-12).sqrt()
            return torch.stack([center - stddev, center + stddev])

        def mode(k: int) -> Tensor:
            return self._student_t(targets, output(mean, k), output(variance, k), output(noise, k), predictive)

        def mixing(k: int, exposure: Tensor | None = None) -> tuple[Tensor, Tensor]:
            log_first, log_second = log_weights(points(k), exposure)
            return log_first.mean(0), log_second.mean(0)

        result = self._count(targets, points(0), output(noise, 0)) if self._all_counts else mode(0)
        if weighted and self._num_modes == 1 and not self._all_counts:
            result = weighted_by_noise(result, output(noise, 0), _NOISE_WEIGHTING, -2)
        for k in range(1, self._num_modes):
            log_first, log_second = mixing(2 * k - 1)
            result = torch.logaddexp(result + log_first, mode(2 * k) + log_second).where(self._modes > k, result)
        if self._any_count and not self._all_counts:
            result = self._count(targets, points(0), output(noise, 0)).where(self._counts, result)
        if self._any_inflated:
            weights = mixing(1, targets.exposure.where(~self._counts, 1) if self._any_exposure else None)
            is_mass = self._counts | (targets.inexact > 0)
            result = zero_inflated_log_prob(result, weights, targets.zero > 0, is_mass).where(self._inflated, result)
        return result * targets.present if self._any_absent else result

    def _student_t(self, targets: Encoded, mean: Tensor, variance: Tensor, noise: Tensor, predictive: bool) -> Tensor:
        squares = (targets.value - mean).square() + targets.rounding
        squares, noise = (squares, noise + variance) if predictive else (squares + variance, noise)
        result = noise_log_prob(squares, noise, _DEG_FREE)
        if not self._any_interval:
            return result
        low, high, steepness = targets.low - mean, targets.high - mean, (_DEG_FREE * noise).rsqrt()
        if predictive:
            masses = _t_log_mass(low * steepness, high * steepness)
        else:
            stddev = (variance + 1e-12).sqrt()
            shifts = torch.stack([stddev, -stddev], -1)
            masses = _t_log_mass(*((end[..., None] + shifts) * steepness[..., None] for end in (low, high))).mean(-1)
        return torch.where(targets.inexact > 0, masses, result)

    def _count(self, targets: Encoded, log_means: Tensor, dispersion: Tensor) -> Tensor:
        size = 1 / dispersion.clamp(1e-4, 1e3).unsqueeze(-4).double()
        given = NegativeBinomial(log_means + targets.exposure.log() if self._any_exposure else log_means, size)
        value = (targets.value * self._counts).double()
        if self._any_count_interval:
            wide = (targets.inexact > 0) & self._counts
            masses = given.interval_log_prob(targets.low.where(wide, value), targets.high.where(wide, value))
        else:
            masses = given.log_prob(value)
        return masses.mean(-4).to(log_means.dtype)


def _t_log_mass(low: Tensor, high: Tensor) -> Tensor:
    """log P(low < T / √8 < high) for a Student-t with 8 degrees of freedom.

    With x = tanh asinh t, P(T / √8 > t) = (1 − x)⁴ (16 + 29x + 20x² + 5x³) / 32.
    """
    ends = torch.stack([low, high])
    angles = torch.where(low + high < 0, -ends.flip(0), ends).asinh()  # Only the upper tail can be told from 0.
    x = angles.tanh()
    near, far = ((8 + x * (14.5 + x * (10 + 2.5 * x))).log() - 4 * softplus(2 * angles)).unbind()
    return near + (-(far - near).clamp_max(-1e-12).expm1()).log()
