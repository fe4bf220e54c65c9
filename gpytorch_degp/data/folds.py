"""Which rows are held out, and an order of rows that does not depend on how they came."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

MIN_ROWS = 30
"""With fewer rows than this, too few can be held out to learn anything from."""
REFIT_BELOW = 5000
"""With fewer rows than this, none can be spared, so the final run is on all of them."""
MAX_COPIES = 10
"""A more common input is likely to come again in use, so it belongs on both sides of a split."""
_MAX_FOLDS, _MAX_HELD_OUT = 3, 5000


class Fold(NamedTuple):
    """Positions of the rows that one model is trained on, and of those that it is scored on."""

    training: np.ndarray
    held_out: np.ndarray


def ranks(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Each row's rank among the distinct rows, in dictionary order. A column's unit and origin do not affect it."""
    first, *others = columns
    order = np.argsort(first, kind="stable")
    starts = np.append(True, _differ(first[order]))
    for column in others:
        # Only rows that are still tied are sorted again, so wide rows cost little more than narrow ones.
        tied = np.flatnonzero(~(starts & np.append(starts[1:], True)))
        if not len(tied):
            break
        if (_differ(values := column[order[tied]]) & ~starts[tied[1:]]).any():
            within = np.lexsort([values, starts[tied].cumsum()])
            order[tied] = order[tied][within]
            starts[tied[1:]] |= _differ(values[within])
    result = np.empty(len(order), int)
    result[order] = starts.cumsum() - 1
    return result


def _differ(values: np.ndarray) -> np.ndarray:
    """Whether each value differs from the one before. Missing values are alike."""
    return (values[1:] != values[:-1]) & ((values[1:] == values[1:]) | (values[:-1] == values[:-1]))


def copies(keys: np.ndarray) -> np.ndarray:
    """Number the rows so that a few copies of an input share a number: a held-out copy would reward memorising."""
    _, first, inverse, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    return ranks([np.where(counts[inverse] > MAX_COPIES, np.arange(len(keys)), first[inverse])])


class Splitter(NamedTuple):
    """What is known of the rows, with a value for each.

    Attributes:
        units: Numbers from 0 on, shared by the rows that belong on one side of a split.
        grouped: Whether those are the user's groups. A group's rows err together, so they count as one.
        times: If they are given, the latest rows are held out.
        classes: Each is spread evenly over the folds, so that a rare one is on both sides.
        eligible: Whether a row may be held out. By default all may.
    """

    units: np.ndarray
    grouped: bool = False
    times: np.ndarray | None = None
    classes: np.ndarray | None = None
    eligible: np.ndarray | None = None

    def folds(self, seed: int, wanted: int) -> tuple[list[Fold], bool]:
        """Splits that hold out about ``wanted`` independent rows in all, and whether to train on all rows as well."""
        count, pool = len(self.units), self._pool()
        scarce = count < REFIT_BELOW
        size = count // 5 if scarce or self.times is not None else max(count // 10, REFIT_BELOW // 5)
        size = min(size, _MAX_HELD_OUT, len(pool) // 2)
        if self.times is not None:
            return [self.fold(seed, size)], True
        independent = size * len(np.unique(self.units[pool])) / len(pool) if self.grouped else size
        parts, number = self._parts(seed, size), min(_MAX_FOLDS, math.ceil(wanted / independent))
        sizes = np.bincount(parts[parts >= 0])[: number if scarce or self.grouped else 1]
        folds = [_fold(parts == part) for part, rows in enumerate(sizes) if part == 0 or 2 * rows <= count]
        return folds, scarce or len(folds) > 1

    def fold(self, seed: int, size: int) -> Fold:
        """One split that holds out about ``size`` rows."""
        return _fold(self._parts(seed, size) == 0)

    def partition(self, seed: int, count: int) -> list[Fold]:
        """Up to ``count`` splits that hold out each eligible row exactly once, for cross-fitting."""
        if len(pool := self._pool()) < 2:
            return []
        parts = np.minimum(self._parts(seed, len(pool) / count), count - 1)
        return [_fold(parts == part) for part in range(parts.max() + 1)]

    def _pool(self) -> np.ndarray:
        return np.arange(len(self.units)) if self.eligible is None else np.flatnonzero(self.eligible)

    def _parts(self, seed: int, size: float) -> np.ndarray:
        """Cut the eligible rows into parts of about ``size``, numbered from 0. Other rows get -1."""
        pool = self._pool()
        units = ranks([self.units[pool] if self.grouped or self.times is None else self.times[pool]])
        if not units.any():
            if self.grouped or self.times is not None:
                name = "groups" if self.grouped else "times"
                raise ValueError(
                    f"Expected at least two different {name} among the rows with a weight, so that some can be held "
                    "out, got a single one."
                )
            units = np.arange(len(pool))
        order = self._order(units, pool, np.random.default_rng(seed))
        sizes = np.bincount(units)[order]
        numbers = ranks([(sizes.cumsum() - sizes / 2) // size])
        numbers[-1] = max(numbers[-1], 1 if self.eligible is None else 0)  # Something has to be left to train on.
        parts = np.full(len(self.units), -1)
        parts[pool] = numbers[order.argsort()][units]
        return parts

    def _order(self, units: np.ndarray, pool: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """The units in the order in which they are held out."""
        places = generator.random(units.max() + 1)
        if self.times is not None:  # A group counts at the time when it starts.
            starts = np.full(len(places), len(pool))
            np.minimum.at(starts, units, ranks([self.times[pool]]))
            return np.lexsort([places, -starts])
        if self.classes is not None and not self.grouped:
            classes = np.zeros(len(places), int)
            classes[units] = ranks([self.classes[pool]])
            sizes, order = np.bincount(classes), np.lexsort([places, classes])
            offsets = generator.random(len(sizes)) - (sizes.cumsum() - sizes)
            places[order] = (np.arange(len(order)) + offsets[classes[order]]) / sizes[classes[order]]
        # A group with most of the rows would leave too few to train on.
        return np.lexsort([places, 2 * np.bincount(units) > len(units)])


def _fold(held_out: np.ndarray) -> Fold:
    return Fold(np.flatnonzero(~held_out), np.flatnonzero(held_out))
