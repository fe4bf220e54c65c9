"""The estimators' training rows, with their weights, groups and times, and how some of them are held out."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

_REFIT_BELOW = 5000
_MAX_FOLDS, _MAX_HELD_OUT = 3, 5000
_MAX_COPIES = 10  # A more common input is likely to come again in use, so it belongs on both sides of a split.


class Fold(NamedTuple):
    """Positions of the rows that one model is trained on, and of those that it is scored on."""

    training: np.ndarray
    held_out: np.ndarray


class Sample(NamedTuple):
    """Rows as `read_table` reads them. Groups and times are numbers."""

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    groups: np.ndarray | None = None
    times: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Sample":
        parts: list[Any] = [None if part is None else part[rows] for part in self]
        return Sample(*parts)

    def join(self, other: "Sample") -> "Sample":
        parts: list[Any] = [
            None if a is None or b is None else np.concatenate([a, b]) for a, b in zip(self, other, strict=True)
        ]
        return Sample(*parts)

    def canonical(self) -> "Sample":
        """Sorted, and with a few copies of a row merged into one, so that a weight of 2 is the same as two rows."""
        rows = self.take(np.flatnonzero(self.weight))
        extras = [part for part in (rows.groups, rows.times) if part is not None]
        ranks = _ranks([*rows.x.T, *rows.y.reshape(len(rows.y), -1).T, *extras])
        order = np.argsort(ranks, kind="stable")
        ranks, rows = ranks[order], rows.take(order)
        starts = np.flatnonzero((np.diff(ranks, prepend=-1) > 0) | (np.bincount(ranks)[ranks] > _MAX_COPIES))
        return rows.take(starts)._replace(weight=np.add.reduceat(rows.weight, starts))

    def units(self, replicates: bool = False) -> np.ndarray:
        """A number for each row, shared by the rows that belong on one side of a split.

        Those are a group, or else the copies of an input: a held-out copy would reward memorising. With
        ``replicates``, as in a table of only categories, equal inputs are the rule and may be parted.
        """
        if self.groups is not None:
            return _ranks([self.groups])
        if replicates:
            return np.arange(len(self.x))
        _, first, ranks, copies = np.unique(
            _ranks(self.x.T), return_index=True, return_inverse=True, return_counts=True
        )
        # They are numbered as they come, so that the order of the columns plays no part.
        return _ranks([np.where(copies[ranks] > _MAX_COPIES, np.arange(len(ranks)), first[ranks])])


def make_folds(
    sample: Sample, units: np.ndarray, seed: int, wanted: int, strata: np.ndarray | None
) -> tuple[list[Fold], bool]:
    """Splits that hold out about ``wanted`` rows in all, and whether to train on all rows as well."""
    count = len(sample.x)
    for name, values in (("groups", sample.groups), ("times", sample.times)):
        if values is not None and np.ptp(values) == 0:
            raise ValueError(f"Expected at least two different {name}, so that some can be held out, got a single one.")
    scarce = count < _REFIT_BELOW
    size = count // 5 if scarce else min(max(count // 10, _REFIT_BELOW // 5), _MAX_HELD_OUT)
    if sample.times is not None:
        return [_latest(sample, min(count // 5, _MAX_HELD_OUT))], True
    places = np.random.default_rng(seed).random(units.max() + 1)
    if strata is not None and sample.groups is None:  # Each class is spread evenly, so a rare one is on both sides.
        classes = np.zeros(len(places), int)
        classes[units] = strata
        sizes, order = np.bincount(classes), np.lexsort([places, classes])
        places[order] = (np.arange(len(order)) - (sizes.cumsum() - sizes)[classes[order]] + 0.5) / sizes[classes[order]]
    order = places.argsort(kind="stable")
    sizes = np.bincount(units)[order]
    parts = np.empty(len(order), int)
    parts[order] = np.unique((sizes.cumsum() - sizes / 2) // size, return_inverse=True)[1]
    parts = parts[units]
    independent = size if sample.groups is None else size * len(order) / count  # A group's rows tell much the same.
    number = min(_MAX_FOLDS, math.ceil(wanted / independent), parts.max() + 1) if scarce else 1
    return [Fold(np.flatnonzero(parts != part), np.flatnonzero(parts == part)) for part in range(number)], scarce


def _latest(sample: Sample, size: int) -> Fold:
    """The latest rows, without splitting a moment. With groups, each counts at the time when it starts."""
    assert sample.times is not None
    times, ties = sample.times, []
    if sample.groups is not None:
        units = sample.units()
        starts = np.full(units.max() + 1, np.inf)
        np.minimum.at(starts, units, times)
        times, ties = starts[units], [units]
    ranks = _ranks([times, *ties])
    later = np.bincount(ranks)[::-1].cumsum()[::-1]
    cut = 1 + np.abs(later[1:] - size).argmin()
    return Fold(np.flatnonzero(ranks < cut), np.flatnonzero(ranks >= cut))


def _ranks(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Each row's rank among the distinct rows, in dictionary order."""
    ranks: Any = 0
    for column in columns:
        ranks = np.unique(ranks * len(column) + np.unique(column, return_inverse=True)[1], return_inverse=True)[1]
        if ranks.max() == len(column) - 1:
            break
    return ranks
