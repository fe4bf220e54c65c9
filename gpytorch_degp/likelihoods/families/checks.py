"""Targets that no family can hold, or that look like a slip."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from ..packed import Observed, refuse
from .family import Family

NAMES = ("auto", "symmetric", "skewed", "positive", "count", "zero_inflated", "binary", "multimodal")
Bounds = tuple[float, float]


def described(count: int, distribution: Any, bounds: Any) -> list[tuple[str, str, Bounds | None]]:
    """For each of ``count`` targets: the name of its family, its label in messages and its bounds."""
    names = list(distribution) if isinstance(distribution, list | tuple) else [distribution] * count
    if len(names) != count:
        raise ValueError(f"Expected one distribution for each of {count} target(s), got {distribution!r}.")
    listed = isinstance(bounds, Sequence | np.ndarray) and any(np.ndim(part) for part in bounds)
    pairs = list(bounds) if listed else [bounds] * count
    if len(pairs) != count:
        raise ValueError(f"Expected one pair of bounds for each of {count} target(s), got {bounds!r}.")
    return [(str(names[c]), "y" if count == 1 else f"y[:, {c}]", _read_bounds(pairs[c])) for c in range(count)]


def _read_bounds(pair: Any) -> Bounds | None:
    if pair is None:
        return None
    if np.shape(pair) == (2,) and all(isinstance(end, Real | None) for end in pair):
        lower, upper = -math.inf if pair[0] is None else pair[0], math.inf if pair[1] is None else pair[1]
        if lower < upper:
            return float(lower), float(upper)
    raise ValueError(f"Expected bounds to be (low, high), with low below high and None for no limit, got {pair!r}.")


def check_support(observed: Observed, name: str, label: Any, bounds: Bounds | None) -> None:
    """Raise for what the named family cannot hold. Targets that say nothing are let through."""
    if name not in NAMES:
        raise ValueError(
            f"Expected distribution to be one of {NAMES}, or a list with one for each target, got {name!r}."
        )
    y, counted = observed.values, observed.informative
    rules = {
        "positive": ((y <= 0) & observed.exact, "above 0"),
        "count": ((y < 0) | (y != y.round()), "that are whole and not negative"),
    }
    if name in rules and len(bad := (rules[name][0] & counted).nonzero()):
        raise ValueError(
            f"distribution={name!r} needs targets {rules[name][1]}, but {label} has {y[bad[0, 0]]:g} at position "
            f"{bad[0, 0]}. Use 'auto', or 'zero_inflated' for amounts that are often 0."
        )
    if bounds is not None:
        observed = observed.snapped(*bounds)
        outside = counted & ((observed.high < bounds[0]) | (observed.low > bounds[1]))
        advice = " Correct it, or if it stands for a value at the limit, clip it."
        refuse(f"{label} within its bounds, {bounds[0]:g} to {bounds[1]:g}", y, outside, advice)


def check_guess(observed: Observed, family: Family, label: Any) -> None:
    """Raise for training targets beyond a guessed limit. The members could not learn from them."""
    if family.declared is not None:
        observed = observed.snapped(family.lower, family.upper)
        outside = observed.informative & ((observed.high < family.least) | (observed.low > family.upper))
        expected = f"{label} from {family.least:g} to {family.upper:g}, as the likelihood's own targets suggested"
        refuse(expected, observed.values, outside, " Build the TargetLikelihood from all the training targets.")


def check_learnable(observed: Observed, name: str, label: Any) -> None:
    """Raise for training targets that say too little as a whole."""
    if not observed.informative.any():
        raise ValueError(f"Expected some values of {label} with an exposure above 0, got none.")
    observed = observed.take(observed.informative)
    y = observed.values
    if observed.high.isinf().all() or observed.low.isinf().all():
        raise ValueError(
            f"Every value of {label} is censored, so nothing says how far beyond them the real values lie. censored "
            "is true where the event was not seen: if it marks the events, pass its opposite."
        )
    if name in ("zero_inflated", "positive") and not y.any():
        raise ValueError(f"distribution={name!r} needs some targets other than 0, but {label} has none.")
    values = y.unique()
    two = len(values) == 2 or set(values.tolist()) <= {0, 1}
    if name == "binary" and not (two and observed.exact.all()):
        raise ValueError(
            f"distribution='binary' needs a target with two values, none censored, but {label} has "
            f"{len(values)} values. Use 'auto'."
        )
