"""The expected log likelihood that trains the members, for R runs at once that may each have other families."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..packed import Observed
from . import negative_binomial
from .family import Family
from .gates import log_chances

DEG_FREE = 8.0
"""The Student-t's in training. At an even number its CDF, which intervals need, is elementary."""
_T_CONSTANT = math.lgamma((DEG_FREE + 1) / 2) - math.lgamma(DEG_FREE / 2) - math.log(DEG_FREE * math.pi) / 2
_FAR, _NEVER = 1e6, -1e4


class Encoded(NamedTuple):
    """One target as training reads it. Values are working values, or the counts themselves.

    Attributes:
        hidden: The variance that rounding hides.
        zero: 1 if the target may be 0.
        inexact: 1 if only the interval from ``low`` to ``high`` is known.
    """

    value: Tensor
    hidden: Tensor
    zero: Tensor
    present: Tensor
    exposure: Tensor
    inexact: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, family: Family, observed: Observed) -> "Encoded":
        observed = observed.snapped(family.lower, family.upper)
        present, (low, high) = observed.informative, family.interval(observed)
        value, inexact, hidden = observed.values.where(present, 0), present & (low != high), torch.zeros_like(low)
        zero, relative = (observed.low <= 0) & (observed.high >= 0), family.relative(observed.exposure)
        if family.base == "count":  # Finite, as a run of another family beside it computes with them too.
            low, high = low.clamp_min(0), high.clamp_max(negative_binomial.ENDLESS)
        else:
            multiplier, half = family.multiplier(observed.exposure), family.step / 2
            hidden = ((family.to_working(value + half) - family.to_working(value - half)).square() / 12).clamp_max(1)
            low = low.masked_fill(low <= family.floor, -math.inf)
            value, low, high = (family.to_working(y / multiplier) for y in (value, low - half, high + half))
            low, high = low.clamp_min(-_FAR), high.clamp_max(_FAR)
        ends = low.where(inexact, 0), high.where(inexact, 1)
        return cls(value, hidden, zero.to(value), present.to(value), relative, inexact.to(value), *ends)


class TargetTerms:
    """The outputs are R×n×O, where output ``slot``·C + c belongs to target c. Only the terms in use are computed."""

    def __init__(self, lineups: Sequence[Sequence[Family]]) -> None:
        self.lineups, every = lineups, [family for lineup in lineups for family in lineup]
        self._num_modes = max(len(family.each_mode) for family in every)
        self._any_count, self._all_counts = (test(f.base == "count" for f in every) for test in (any, all))
        self._any_gate = any(family.gate is not None for family in every)
        self._any_exposure = any(family.exposure is not None for family in every)
        self._any_interval = self._any_count_interval = self._any_absent = False

    def encode(self, y: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """R×n×C×8, from plain or packed targets. The terms then expect rows from among these."""

        def table(read: Callable[[Family], float | list[float]]) -> Tensor:
            return torch.tensor([[read(f) for f in run] for run in self.lineups], dtype=dtype, device=y.device)[:, None]

        def mode(family: Family, k: int) -> list[float]:
            return family.each_mode[k] if k < len(family.each_mode) else [_NEVER, 0.0, 0.0]

        self._counts, self._gated = table(lambda f: f.base == "count") > 0, table(lambda f: f.gate is not None) > 0
        self._center, self._gate = table(lambda f: f.center * (f.base == "count")), table(lambda f: f.gate or 0.0)
        self._modes = torch.stack([table(lambda f, k=k: mode(f, k)) for k in range(self._num_modes)]).unbind(-1)  # type: ignore[misc]
        observed = Observed.of(y)
        columns = [
            torch.stack([torch.stack(Encoded.of(family, observed.column(c)), -1) for c, family in enumerate(lineup)], 1)
            for lineup in self.lineups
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
            weighted: Whether to weight the gradient as `HeteroscedasticLikelihood` does, so that no row is given
                up on early.
        """
        targets, count = Encoded(*y.unbind(-1)), y.shape[-2]

        def slot(values: Tensor, position: int) -> Tensor:
            return values if values.shape[-1] == count else values[..., position * count : (position + 1) * count]

        def points(position: int) -> Tensor:
            """The mean and one standard deviation to each side, which match q's first three moments."""
            center = slot(mean, position)
            if predictive:
                return center[None]
            spread = (slot(variance, position) + 1e-12).sqrt()
            return torch.stack([center - spread, center + spread])

        def mode(k: int) -> Tensor:
            center, own = slot(mean, 2 * k), slot(noise, 2 * k)
            if self._num_modes > 1:
                center, own = center + self._modes[1][k], own * self._modes[2][k].exp()
            return self._student_t(targets, center, slot(variance, 2 * k), own, predictive)

        result = None if self._all_counts else mode(0)
        if result is not None and self._num_modes == 1 and weighted:
            weight = slot(noise, 0).detach().sqrt()
            result = torch.lerp(result.detach(), result, weight / weight.mean(-2, keepdim=True))
        for k in range(1, self._num_modes):
            assert result is not None
            shut, opened = (part.mean(0) for part in log_chances(points(2 * k - 1) + self._modes[0][k]))
            result = torch.logaddexp(result + shut, mode(k) + opened)
        if self._any_count:
            masses = self._count(targets, points(0), slot(noise, 0)).to(mean.dtype)
            result = masses if result is None else torch.where(self._counts, masses, result)
        assert result is not None
        if self._any_gate:
            chances = targets.exposure.where(~self._counts, 1) if self._any_exposure else None
            shut, opened = (part.mean(0) for part in log_chances(points(1) + self._gate, chances))
            through = result + opened
            at_zero = torch.where(self._counts | (targets.inexact > 0), torch.logaddexp(shut, through), shut)
            result = torch.where(self._gated, torch.where(targets.zero > 0, at_zero, through), result)
        return result * targets.present if self._any_absent else result

    def _student_t(self, targets: Encoded, mean: Tensor, variance: Tensor, noise: Tensor, predictive: bool) -> Tensor:
        squares = (targets.value - mean).square() + targets.hidden
        squares, noise = (squares, noise + variance) if predictive else (squares + variance, noise)
        result = _T_CONSTANT - noise.log() / 2 - (DEG_FREE + 1) / 2 * (squares / (DEG_FREE * noise)).log1p()
        if not self._any_interval:
            return result
        low, high, steepness = targets.low - mean, targets.high - mean, (DEG_FREE * noise).rsqrt()
        if predictive:
            masses = _t_log_mass(low * steepness, high * steepness)
        else:
            spread = (variance + 1e-12).sqrt()
            shifts = torch.stack([spread, -spread], -1)
            masses = _t_log_mass(*((end[..., None] + shifts) * steepness[..., None] for end in (low, high))).mean(-1)
        return torch.where(targets.inexact > 0, masses, result)

    def _count(self, targets: Encoded, z: Tensor, dispersion: Tensor) -> Tensor:
        log_mean = z + (self._center + targets.exposure.log() if self._any_exposure else self._center)
        size = 1 / dispersion.clamp(1e-4, 1e3).unsqueeze(-4).double()
        masses = negative_binomial.log_mass((targets.value * self._counts).double(), log_mean, size)
        if self._any_count_interval:
            rows = ((targets.inexact > 0) & self._counts).expand_as(masses)
            parts = (part.expand_as(masses)[rows] for part in (targets.low, targets.high, log_mean, size))
            masses = masses.masked_scatter(rows, negative_binomial.log_interval_mass(*parts))
        return masses.mean(-4)


def _t_log_mass(low: Tensor, high: Tensor) -> Tensor:
    """log P(low < T / √8 < high) for a Student-t with 8 degrees of freedom.

    With x = tanh asinh t, P(T / √8 > t) = (1 − x)⁴ (16 + 29x + 20x² + 5x³) / 32.
    """
    ends = torch.stack([low, high])
    angles = torch.where(low + high < 0, -ends.flip(0), ends).asinh()  # Only the upper tail can be told from 0.
    x = angles.tanh()
    near, far = ((8 + x * (14.5 + x * (10 + 2.5 * x))).log() - 4 * softplus(2 * angles)).unbind()
    return near + (-(far - near).clamp_max(-1e-12).expm1()).log()
