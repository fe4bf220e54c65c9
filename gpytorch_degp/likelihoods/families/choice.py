"""The families that suit a target's values."""

import math
from typing import Any

import numpy as np
import scipy.stats
import torch

from ..._internal.scaling import Scaling
from ..packed import Observed
from .checks import Bounds, check_learnable, check_support
from .family import Family
from .piles import MIN_ROWS, is_whole, modes_of, noticed_limits

_CONSTANT_SPREAD = 1e-6  # So that a constant target is predicted as that constant.
_REACH = 20.0  # In working units. The members would not get to a target that is further out.
_MAX_WHOLE_SPREAD = 1000.0  # Past it, the mass of a whole number is its density to several digits.
_MAX_COARSE_RANGE = 100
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
    two = len(values) == 2 and exact.all() and not exposed
    if name == "binary" and exposed:
        raise ValueError(f"distribution='binary' takes no exposure, but {label} has one. Use 'count'.")
    if name == "binary" or (name == "auto" and two and (len(y) >= MIN_ROWS or values.tolist() == [0, 1])):
        return [_binary(*(values if two else (0.0, 1.0)))]
    if bounds is None:
        bounds = noticed_limits(y) if name == "auto" and exact.all() and not exposed else (-math.inf, math.inf)
    return _Target(y, observed.exposure.cpu().numpy() / (unit or 1), bounds, unit, not exact.all()).families(name)


def suits(family: Family, observed: Observed) -> bool:
    """Whether these targets lie in its support, and are not spread far more widely than those it was made for."""
    observed = observed.take(observed.informative).snapped(family.lower, family.upper)
    y = observed.values
    if ((y < family.least) | (y > family.upper) | (family.rounded(y) != y))[observed.exact].any():
        return False
    if family.base == "count":
        return bool((y <= family.high).all())
    if family.gate is None and family.floor == 0 > family.lower and not family.step and _is_inflated(y.numpy()):
        return False
    z = family.to_working(y / family.multiplier(observed.exposure))[family.from_base(y)].numpy()
    return not len(z) or Scaling.of(z[:, None], 0).scale.item() <= _MAX_GROWTH


class _Target:
    """One target's values, with their exposures relative to the mean one, ``unit``."""

    def __init__(self, y: np.ndarray, relative: np.ndarray, bounds: Bounds, unit: float | None, censored: bool) -> None:
        self.y, self.relative, self.unit, self.censored = y, relative, unit, censored
        self.lower, self.upper = bounds
        self.whole = is_whole(y) and Scaling.of(y[:, None]).scale.item() <= _MAX_WHOLE_SPREAD

    def families(self, name: str) -> list[Family]:
        y, floor = self.y, 0.0 if self.y.min() >= 0 else -math.inf
        if name == "symmetric" or (name == "auto" and self.unit is None and (len(y) < MIN_ROWS or np.ptp(y) == 0)):
            return [self.continuous("symmetric", self.blank(-math.inf, False)._replace(may_skew=False))]
        if name in ("skewed", "positive"):
            return [self.continuous(name, self.blank(floor if name == "positive" else -math.inf, False))]
        if name == "count":
            return [self.count()]
        blank = self.blank(floor, self.whole and self.unit is None)
        if name == "multimodal":
            return self.multimodal(self.shapes(blank), at_least=2)
        zeros, counts = y == 0, self.whole and floor == 0
        if self.unit is not None and is_whole(y) and floor == 0:  # Exposures spread counts over orders of magnitude.
            counts = counts or np.quantile(y[~zeros], 0.05) <= 10
        inflated = name == "zero_inflated" or (_is_inflated(y) and self.upper != 0 and not zeros.all())
        gate = math.log((np.sum(~zeros) + 0.5) / (zeros.sum() + 0.5))
        inflated_count = [self.count()._replace(gate=max(gate, 0) + 1)] if counts and inflated else []
        if counts and self.unit is not None:
            return inflated_count if name == "zero_inflated" else [self.count(), *inflated_count]
        if not inflated or (self.whole and not counts and name == "auto" and zeros.mean() < 0.3):
            shapes = self.shapes(blank)
            return shapes + ([self.count()] if counts and _may_be_counts(y) else []) + self.multimodal(shapes)
        gated = self.shapes(blank._replace(gate=gate))
        # Zeros that cut off a spread of values, and are no group apart, mark a floor.
        cut = floor == 0 and self.unit is None and (blank.lower == 0 or y[~zeros].min() < 0.1 * y.std())
        floored = self.continuous("symmetric", blank._replace(lower=0.0))
        amount = min(gated, key=lambda family: family.base != "positive")
        if not counts:
            return [amount, floored] if name == "auto" and cut and scipy.stats.skew(y[~zeros]) < 2 else gated
        gated = [*inflated_count, amount]
        plain = floored if math.isfinite(self.upper) else self.continuous("symmetric", blank)
        return gated if name == "zero_inflated" else [self.count(), plain, *gated]

    def blank(self, floor: float, whole: bool) -> Family:
        """What all of the target's families share."""
        lower, upper = map(float, (np.ceil(self.lower), np.floor(self.upper)) if whole else (self.lower, self.upper))
        coarse = whole and bool(np.ptp(self.y) <= _MAX_COARSE_RANGE)
        support: dict[str, Any] = {"floor": floor, "whole": whole, "lower": lower, "upper": upper, "coarse": coarse}
        return Family("symmetric", 0.0, **support, may_skew=True, skew_share=0.97, exposure=self.unit)

    def rates(self, family: Family) -> np.ndarray:
        """The values that the base family has to describe."""
        multiplier = family.multiplier(torch.tensor(self.relative * (self.unit or 1))).numpy()
        return (self.y / multiplier)[family.from_base(self.y)]

    def shapes(self, blank: Family) -> list[Family]:
        """The target as it is and, if it has a long tail, compressed."""
        plain, y = self.continuous("symmetric", blank), self.rates(blank)
        z = (y - plain.center) / plain.scale
        if len(np.unique(y)) < 3 or z.std() < 1e-6:
            return [plain]
        # Far from 0 a logarithm is nearly straight, and would change nothing. Censoring can hide the tail.
        if 0 <= y.min() < y.max() / 2 and (self.censored or scipy.stats.skew(z) > 0.2):
            return [plain, self.continuous("positive", blank)][:: -1 if self.censored or scipy.stats.skew(z) > 1 else 1]
        return [plain, self.continuous("skewed", blank)] if scipy.stats.kurtosis(z) > 2 else [plain]

    def continuous(self, base: str, blank: Family) -> Family:
        family, y = blank._replace(base=base), self.rates(blank)
        median = float(np.median(y))
        if base == "positive":
            knee = float(np.quantile(y[y > 0], 0.01)) / (2 if family.whole else 8)
            family = family._replace(
                knee=knee, low=0.0, high=float(y.max()) * (_CENSORED_REACH if self.censored else 1)
            )
        elif base == "skewed" and np.ptp(y) > 0:
            knee = 2 * float(np.median(np.abs(y - median)[y != median]))
            family = family._replace(origin=median, knee=knee, low=float(y.min()), high=float(y.max()))
        u = family.to_working(torch.tensor(y)).numpy()
        center, scale = (value.item() for value in Scaling.of(u[:, None], _CONSTANT_SPREAD))
        return family._replace(center=center, scale=max(scale, float(np.abs(u - center).max()) / _REACH))

    def count(self) -> Family:
        blank = self.blank(0.0, True)._replace(base="count", may_skew=False, coarse=False)
        center = math.log((self.y.sum() + 0.5) / self.relative.sum())
        return blank._replace(center=center)

    def multimodal(self, shapes: list[Family], at_least: int = 1) -> list[Family]:
        """The shape in which the values fall most clearly into groups, with a mode for each, if there is one."""
        found = []
        for family in shapes if not self.censored or at_least > 1 else ():
            inside = (self.y > family.lower) & (self.y < family.upper)
            rates = torch.tensor(self.rates(family)[inside])
            cell = family.step * float(family.slope(rates).max()) if inside.any() else 0.0
            if modes := modes_of(family.to_working(rates).numpy(), cell, at_least):
                found.append(family._replace(modes=modes, may_skew=False))
        return found[:1]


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
