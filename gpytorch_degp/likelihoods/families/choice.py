"""The families that suit a target's values."""

import math
from typing import Any

import numpy as np
import scipy
import torch

from ..._internal.scaling import Scaling
from ..packed import Observed
from .checks import Bounds, check_learnable, check_support
from .family import Family
from .histogram import MIN_ROWS, guessed_limits, is_whole, modes_of

_CONSTANT_SPREAD = 1e-6  # So that a constant target is predicted as that constant.
_REACH = 20.0  # In working units. The members would not get to a target that is further out.
_MAX_SQUEEZE = 50.0  # A scale that reaches the furthest target may be this many times the spread of the others.
_GUESS_THE_SUPPORT = ("auto", "zero_inflated", "multimodal")
_MAX_WHOLE_SPREAD = 1000.0  # Past it, the mass of a whole number is its density to several digits.
_MAX_COARSE_RANGE = 100
# A few small amounts would make a logarithm's Student-t heavy on both sides, and the variance rests on the upper one.
_MIN_LOG_DEG_FREE = 8.0
_MAX_GROWTH = 3.0
_CENSORED_REACH = 10.0  # Censored values may lie well above all that were seen.


def candidates(
    observed: Observed, name: str, label: Any = "y", bounds: Bounds | None = None, *, exposed: bool = False
) -> list[Family]:
    """The families to try for one target, the likeliest first. All of them put mass on the same values."""
    check_support(observed, name, label, bounds)
    check_learnable(observed, name, label)
    observed = observed.take(observed.informative).snapped(*bounds or ())
    y, exact = observed.values.cpu().numpy(), observed.exact.cpu().numpy()
    unit = float(observed.exposure.mean()) if exposed else None
    values = np.unique(y)
    if name == "binary" and exposed:
        raise ValueError(f"distribution='binary' takes no exposure, but {label} has one. Use 'count'.")
    declared = limits = bounds or (-math.inf, math.inf)
    may_guess, two = name == "auto" and exact.all() and not exposed, len(values) == 2
    if name == "binary" or (may_guess and two and (len(y) >= MIN_ROWS or values.tolist() == [0, 1])):
        families = [_binary(*(values if two else (0.0, 1.0)))]
    else:
        if may_guess and bounds is None:
            limits = guessed_limits(y)
        relative = observed.exposure.cpu().numpy() / (unit or 1)
        families = _Target(y, relative, limits, unit, not exact.all(), label).families(name)
    if name not in _GUESS_THE_SUPPORT:
        return families
    return [f._replace(declared=list(declared)) if f.whole or (f.least, f.upper) != declared else f for f in families]


def suits(family: Family, observed: Observed) -> bool:
    """Whether these targets lie in its support, and are not spread far more widely than those it was made for."""
    observed = observed.take(observed.informative).snapped(family.lower, family.upper)
    y = observed.values
    if ((y < family.least) | (y > family.upper) | (family.rounded(y) != y))[observed.exact].any():
        return False
    if family.base == "count":
        return bool((y <= family.high).all())
    if (
        family.nonzero_logit is None
        and family.floor == 0 > family.lower
        and not family.step
        and _is_inflated(y.numpy())
    ):
        return False
    z = family.to_working(y / family.multiplier(observed.exposure))[family.from_base(y)].numpy()
    return not len(z) or Scaling.of(z[:, None], 0).scale.item() <= _MAX_GROWTH


class _Target:
    """One target's values, with their exposures relative to the mean one, ``unit``."""

    def __init__(
        self, y: np.ndarray, relative: np.ndarray, bounds: Bounds, unit: float | None, censored: bool, label: Any
    ) -> None:
        self.y, self.relative, self.unit, self.censored, self.label = y, relative, unit, censored, label
        self.lower, self.upper = bounds
        self.whole = is_whole(y) and Scaling.of(y[:, None]).scale.item() <= _MAX_WHOLE_SPREAD

    def families(self, name: str) -> list[Family]:
        y, floor = self.y, 0.0 if self.y.min() >= 0 else -math.inf
        if name == "symmetric" or (name == "auto" and self.unit is None and (len(y) < MIN_ROWS or np.ptp(y) == 0)):
            return [self.symmetric(may_compress=name == "auto")]
        if name in ("skewed", "positive"):
            return [self.continuous(name, self.blank(floor if name == "positive" else -math.inf, False))]
        if name == "count":
            return [self.count()]
        blank = self.blank(floor, self.whole and self.unit is None)
        if name == "multimodal":
            return self.multimodal(self.shapes(blank), at_least=2)
        zeros = y == 0
        counts = self.whole and floor == 0 and not _has_far_values(y[~zeros])
        if self.unit is not None and is_whole(y) and floor == 0:  # Exposures spread counts over orders of magnitude.
            counts = counts or np.quantile(y[~zeros], 0.05) <= 10
        inflated = name == "zero_inflated" or (_is_inflated(y) and self.upper != 0 and not zeros.all())
        logit = math.log((np.sum(~zeros) + 0.5) / (zeros.sum() + 0.5))
        inflated_count = [self.count()._replace(nonzero_logit=max(logit, 0) + 1)] if counts and inflated else []
        if counts and self.unit is not None:
            return inflated_count if name == "zero_inflated" else [self.count(), *inflated_count]
        if not inflated or (self.whole and not counts and name == "auto" and zeros.mean() < 0.3):
            shapes = self.shapes(blank)
            return shapes + ([self.count()] if counts and _may_be_counts(y) else []) + self.multimodal(shapes)
        inflated_shapes = self.shapes(blank._replace(nonzero_logit=logit))
        # Zeros that cut off a spread of values, and are no group apart, mark a floor.
        cut = floor == 0 and self.unit is None and (blank.lower == 0 or y[~zeros].min() < 0.1 * y.std())
        floored = self.continuous("symmetric", blank._replace(lower=0.0))
        amount = min(inflated_shapes, key=lambda family: family.base != "positive")
        if not counts:
            return [amount, floored] if name == "auto" and cut and scipy.stats.skew(y[~zeros]) < 2 else inflated_shapes
        inflated_shapes = [*inflated_count, amount]
        return inflated_shapes if name == "zero_inflated" else [self.count(), floored, *inflated_shapes]

    def symmetric(self, may_compress: bool) -> Family:
        """With no guess at the support or at the shape of the noise."""
        blank = self.blank(-math.inf, False)._replace(may_skew=False)
        plain = self.continuous("symmetric", blank)
        if self.resolves(plain):
            return plain
        if may_compress:
            return self.continuous("skewed", blank)
        raise ValueError(
            f"distribution='symmetric' has one scale for all of {self.label}, and its value "
            f"{self.y[np.abs(self.rates(plain) - plain.center).argmax()]:g} lies so far out that the others could not "
            "be told apart on it. Correct that value, or if it is real, use 'auto' or 'skewed'."
        )

    def resolves(self, family: Family) -> bool:
        """Whether the bulk of the targets can still be told apart on its scale."""
        return not _has_far_values(family.to_working(torch.from_numpy(self.rates(family))).numpy())

    def blank(self, floor: float, whole: bool) -> Family:
        """What all of the target's families share."""
        lower, upper = map(float, (np.ceil(self.lower), np.floor(self.upper)) if whole else (self.lower, self.upper))
        coarse = whole and bool(np.ptp(self.y) <= _MAX_COARSE_RANGE)
        support: dict[str, Any] = {"floor": floor, "whole": whole, "lower": lower, "upper": upper, "coarse": coarse}
        return Family("symmetric", 0.0, **support, may_skew=True, skew_share=0.97, exposure=self.unit)

    def rates(self, family: Family) -> np.ndarray:
        """The values that the base family has to describe."""
        multiplier = family.multiplier(torch.from_numpy(self.relative * (self.unit or 1))).numpy()
        return (self.y / multiplier)[family.from_base(self.y)]

    def shapes(self, blank: Family) -> list[Family]:
        """The target as it is and, if it has a long tail, compressed."""
        plain, y = self.continuous("symmetric", blank), self.rates(blank)
        z = (y - plain.center) / plain.scale
        if len(np.unique(y)) < 3 or z.std() < 1e-6:
            return [plain]
        # Far from 0 a logarithm is nearly straight, and would change nothing. Censoring can hide the tail.
        logarithmic = 0 <= y.min() < y.max() / 2 and (self.censored or scipy.stats.skew(z) > 0.2)
        compressed = self.continuous("positive" if logarithmic else "skewed", blank)
        if not self.resolves(plain):
            skewed = self.continuous("skewed", blank)
            return [compressed, skewed] if logarithmic and self.resolves(compressed) else [skewed]
        if logarithmic:
            return [compressed, plain] if self.censored or scipy.stats.skew(z) > 1 else [plain, compressed]
        return [plain, compressed] if scipy.stats.kurtosis(z) > 2 else [plain]

    def continuous(self, base: str, blank: Family) -> Family:
        family, y = blank._replace(base=base), self.rates(blank)
        if base == "positive":
            knee = _blurred(np.quantile(y[y > 0], 0.01), y.mean()) / (2 if family.whole else 8)
            high = _blurred(y.max(), y.mean()) * (_CENSORED_REACH if self.censored else 1)
            knee = _unskewing_knee(y, knee) if is_whole(y) and not self.censored else knee
            family = family._replace(knee=knee, low=0.0, high=high, min_deg_free=_MIN_LOG_DEG_FREE)
        elif base == "skewed" and np.ptp(y) > 0:
            origin, distances = float(scipy.stats.trim_mean(y, 0.25)), np.abs(y - np.median(y))
            knee = 2 * _blurred(np.median(distances[distances > 0]), distances.mean())
            low, high = origin - _blurred(origin - y.min(), knee), origin + _blurred(y.max() - origin, knee)
            family = family._replace(origin=origin, knee=knee, low=low, high=high)
        u = family.to_working(torch.from_numpy(y)).numpy()
        center, scale = (value.item() for value in Scaling.of(u[:, None], _CONSTANT_SPREAD))
        return family._replace(center=center, scale=max(scale, _blurred(np.abs(u - center).max(), scale) / _REACH))

    def count(self) -> Family:
        blank = self.blank(0.0, True)._replace(base="count", may_skew=False, coarse=False)
        center = math.log((self.y.sum() + 0.5) / self.relative.sum())
        return blank._replace(center=center)

    def multimodal(self, shapes: list[Family], at_least: int = 1) -> list[Family]:
        """The shape in which the values fall most clearly into groups, with a mode for each, if there is one."""
        found = []
        for family in shapes if not self.censored or at_least > 1 else ():
            inside = (self.y > family.lower) & (self.y < family.upper)
            rates = torch.from_numpy(self.rates(family)[inside])
            cell = family.step * float(family.jacobian(rates).max()) if inside.any() else 0.0
            if modes := modes_of(family.to_working(rates).numpy(), cell, at_least):
                found.append(family._replace(modes=modes, may_skew=False))
        return found[:1]


def _unskewing_knee(y: np.ndarray, knee: float) -> float:
    """The least knee from this one up at which the targets are not clearly skewed to the left, as in Box-Cox.

    The noise of a count does not shrink in proportion to it, so a logarithm would make outliers of the small ones.
    """
    while knee < np.median(y) and np.ptp(y) > 0 and scipy.stats.skew(np.arcsinh(y / knee)) < -math.sqrt(6 / len(y)):
        knee *= math.sqrt(2)
    return knee


def _blurred(distance: float, unit: float) -> float:
    """A distance that rests on one target, rounded to within a tenth, so that the target cannot be read from it."""
    return float(unit * 2 ** (round(4 * math.log2(distance / unit)) / 4)) if distance > 0 else 0.0


def _has_far_values(values: np.ndarray) -> bool:
    if not len(values):
        return False
    center, scale = (value.item() for value in Scaling.of(values[:, None]))
    return bool(np.abs(values - center).max() > _REACH * _MAX_SQUEEZE * scale)


def _binary(lower: float, upper: float) -> Family:
    """Whether z plus noise is above 0. At this scale the noise makes z about the mean of a target of −1 and 1."""
    lower, upper = float(lower), float(upper)
    whole = upper - lower == 1 and lower == round(lower)
    return Family(
        "binary", (lower + upper) / 2, (upper - lower) / 2, whole=whole, lower=lower, upper=upper, coarse=True
    )


def _may_be_counts(y: np.ndarray) -> bool:
    return y.var() > 0.5 * y.mean() and len(np.unique(y)) > 2


def _is_inflated(y: np.ndarray) -> bool:
    return bool(np.sum(y == 0) >= max(3, 0.01 * len(y)))
