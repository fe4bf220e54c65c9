"""The families that a target can follow, and which of them suit its values."""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
import torch
from torch import Tensor

from ..._internal.scaling import Scaling

NAMES = ("auto", "symmetric", "skewed", "positive", "count", "zero_inflated")
_CONSTANT_SPREAD = 1e-6  # So that a constant target is predicted as that constant.
_REACH = 20.0  # In working units. The members would not get to a target that is further out.
_MAX_WHOLE_SPREAD = 1000.0  # Past it, the mass of a whole number is its density to several digits.
_MIN_ROWS = 30  # Fewer say too little about the support.
_STRAY_GAP = 50.0
_MAX_GROWTH = 3.0


class Family(NamedTuple):
    """How one target arises from its working value z, which is what the members model. It holds plain values only.

    For counts, z is the log of the mean of a negative binomial, less ``center``. Otherwise z plus noise gives
    u = ``center`` + ``scale``·z, and the target is u or, with a ``knee``, ``origin`` + ``knee``·sinh u. That is
    exponential far from the origin, and goes on in a straight line outside ``low`` to ``high``, so that the mean
    stays finite under heavy tails.

    Attributes:
        base: "symmetric", "skewed", "positive" or "count".
        floor: Lower values are raised to it.
        whole: Whether values are rounded.
        gate: If the target is zero-inflated, the log odds of the base family when the gate's output is 0.
        skew: The weights, means and standard deviations of a mixture of normals that the noise follows, if any.
        may_skew: Whether such a mixture may be fitted.
        drift: A variance that is added to z's, for the change of its level over time.
    """

    base: str
    center: float
    scale: float = 1.0
    origin: float = 0.0
    knee: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    floor: float = -math.inf
    whole: bool = False
    gate: float | None = None
    skew: list[list[float]] | None = None
    may_skew: bool = False
    drift: float = 0.0

    @property
    def name(self) -> str:
        if self.gate is not None:
            return "zero_inflated"
        return "skewed" if self.base == "symmetric" and self.skew else self.base

    def to_working(self, y: Tensor) -> Tensor:
        if self.base == "count":
            return (y + 0.5).log() - self.center
        if self.knee:
            inside = y.clamp(self.low, self.high)
            y = ((inside - self.origin) / self.knee).asinh() + (y - inside) * self.slope(y) * self.scale
        return (y - self.center) / self.scale

    def from_working(self, z: Tensor) -> Tensor:
        u = self.center + self.scale * z
        if not self.knee:
            return u
        inside = u.clamp(*(math.asinh((end - self.origin) / self.knee) for end in (self.low, self.high)))
        rising = inside.exp()
        return self.origin + self.knee / 2 * ((1 + u - inside) * rising - (1 - u + inside) / rising)

    def slope(self, y: Tensor) -> Tensor:
        """dz/dy."""
        if not self.knee:
            return torch.full_like(y, 1 / self.scale)
        return (
            (((y.clamp(self.low, self.high) - self.origin) / self.knee).square() + 1).rsqrt() / self.knee / self.scale
        )

    def from_base(self, y: np.ndarray) -> np.ndarray:
        """Which targets come from the base family: all but the zeros of a zero-inflated one."""
        return (y != 0) | (self.gate is None)

    def suits(self, y: np.ndarray) -> bool:
        """Whether these targets lie in its support, and are not spread far more widely than those it was made for."""
        if (y < self.floor).any() or (self.whole and not _is_whole(y)):
            return False
        if self.gate is None and self.floor == 0 and not self.whole and _is_inflated(y):
            return False
        z = self.to_working(torch.tensor(y[self.from_base(y)])).numpy()
        return self.base == "count" or not len(z) or Scaling.of(z[:, None], 0).scale.item() <= _MAX_GROWTH


def candidates(y: np.ndarray, name: str, label: Any = "y") -> list[Family]:
    """The families to try for a target, the likeliest first. All of them put mass on the same values."""
    check_support(y, name, label)
    zeros, whole = y == 0, _is_whole(y) and Scaling.of(y[:, None]).scale.item() <= _MAX_WHOLE_SPREAD
    if name == "symmetric" or (name == "auto" and (len(y) < _MIN_ROWS or np.ptp(y) == 0)):
        return [_continuous("symmetric", y)]
    support: dict[str, Any] = {"floor": 0.0 if y.min() >= 0 else -math.inf, "whole": whole, "may_skew": True}
    if name in ("skewed", "positive"):
        return [_continuous(name, y, **support | {"whole": False} | ({"floor": -math.inf} if name == "skewed" else {}))]
    if name == "count":
        return [_count(y)]
    counts = whole and y.min() >= 0
    inflated = name == "zero_inflated" or _is_inflated(y)
    if not inflated or (whole and not counts and name == "auto" and zeros.mean() < 0.3):
        return _shapes(y, support) + ([_count(y)] if counts and _may_be_counts(y) else [])
    gate = math.log((np.sum(~zeros) + 0.5) / (zeros.sum() + 0.5))
    gated = [family._replace(gate=gate) for family in _shapes(y[~zeros], support)]
    if not counts:
        return gated
    gated = [_count(y)._replace(gate=max(gate, 0) + 1), min(gated, key=lambda family: family.base != "positive")]
    return gated if name == "zero_inflated" else [_count(y), _continuous("symmetric", y, **support), *gated]


def strays(y: np.ndarray) -> np.ndarray:
    """The positions of a target or two that lie many times further out than all others, as a slip of the hand does."""
    distances = np.abs(y - np.median(y))
    order = np.argsort(-distances)[: 2 + len(y) // 1000]
    if np.count_nonzero(distances) < _MIN_ROWS:
        return order[:0]
    gaps = np.flatnonzero(distances[order[:-1]] > _STRAY_GAP * distances[order[1:]])
    return order[: gaps.max(initial=-1) + 1]


def ends_in_total(y: np.ndarray) -> bool:
    """Whether the last target is the sum of so many others that chance is no explanation."""
    if np.count_nonzero(y) <= 10 or abs(y[-1]) <= np.abs(y[:-1]).max():
        return False
    return math.isclose(y[-1], y[:-1].sum(), rel_tol=1e-4)


def _shapes(y: np.ndarray, support: dict[str, Any]) -> list[Family]:
    """The target as it is and, if it has a long tail, compressed."""
    plain = _continuous("symmetric", y, **support)
    z = (y - plain.center) / plain.scale
    if len(np.unique(y)) < 3 or z.std() < 1e-6:
        return [plain]
    # Far from 0 a logarithm is nearly straight, and would change nothing.
    if 0 <= y.min() < y.max() / 2 and scipy.stats.skew(z) > 0.2:
        return [plain, _continuous("positive", y, **support)][:: -1 if scipy.stats.skew(z) > 1 else 1]
    return [plain, _continuous("skewed", y, **support)] if scipy.stats.kurtosis(z) > 2 else [plain]


def _continuous(base: str, y: np.ndarray, **support: Any) -> Family:
    family, median = Family(base, 0.0, **support), float(np.median(y))
    if base == "positive":
        knee = float(np.quantile(y[y > 0], 0.01)) / (2 if family.whole else 8)
        family = family._replace(knee=knee, low=0.0, high=float(y.max()))
    elif base == "skewed" and np.ptp(y) > 0:
        knee = 2 * float(np.median(np.abs(y - median)[y != median]))
        family = family._replace(origin=median, knee=knee, low=float(y.min()), high=float(y.max()))
    u = family.to_working(torch.tensor(y)).numpy()
    center, scale = (value.item() for value in Scaling.of(u[:, None], _CONSTANT_SPREAD))
    return family._replace(center=center, scale=max(scale, float(np.abs(u - center).max()) / _REACH))


def _count(y: np.ndarray) -> Family:
    return Family("count", math.log((y.sum() + 0.5) / len(y)), high=float(y.max()), floor=0.0, whole=True)


def _may_be_counts(y: np.ndarray) -> bool:
    return y.var() > 0.5 * y.mean() and len(np.unique(y)) > 2


def _is_inflated(y: np.ndarray) -> bool:
    return bool(np.sum(y == 0) >= max(3, 0.01 * len(y)))


def _is_whole(y: np.ndarray) -> bool:
    return bool((y == y.round()).all())


def check_support(y: np.ndarray, name: str, label: Any) -> None:
    if name not in NAMES:
        raise ValueError(
            f"Expected distribution to be one of {NAMES}, or a list with one for each target, got {name!r}."
        )
    rules = {"positive": (y <= 0, "above 0"), "count": ((y < 0) | (y != y.round()), "that are whole and not negative")}
    if name in rules and len(bad := np.flatnonzero(rules[name][0])):
        raise ValueError(
            f"distribution={name!r} needs targets {rules[name][1]}, but {label} has {y[bad[0]]:g} at position "
            f"{bad[0]}. Use 'auto', or 'zero_inflated' for amounts that are often 0."
        )
    if name == "zero_inflated" and not y.any():
        raise ValueError(f"distribution='zero_inflated' needs some targets other than 0, but {label} has none.")
