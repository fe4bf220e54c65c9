"""The estimators' training rows, with their weights, groups and times."""

from typing import Any, NamedTuple

import numpy as np

from ..data.folds import MAX_COPIES, copies, ranks
from ..likelihoods.packed import is_packed, pack_targets


class Sample(NamedTuple):
    """Rows as `columns.read` reads them. Groups and times are numbers."""

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    groups: np.ndarray | None = None
    times: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Sample":
        parts: list[Any] = [None if part is None else part[rows] for part in self]
        return Sample(*parts)

    def present(self) -> "Sample":
        """Without the rows of weight 0."""
        return self.take(np.flatnonzero(self.weight))

    def join(self, other: "Sample") -> "Sample":
        """The targets are packed if either side's are, as when only some rows can be censored."""
        packed = is_packed(self.y) or is_packed(other.y)
        sides = [s._replace(y=pack_targets(s.y).numpy()) if packed and not is_packed(s.y) else s for s in (self, other)]
        parts: list[Any] = [
            None if a is None or b is None else np.concatenate([a, b]) for a, b in zip(*sides, strict=True)
        ]
        return Sample(*parts)

    def canonical(self) -> "Sample":
        """Sorted, and with a few copies of a row merged into one, so that a weight of 2 is the same as two rows.

        The weights get a mean of 1.
        """
        rows = self.present()
        extras = [part for part in (rows.groups, rows.times) if part is not None]
        places = ranks([*rows.x.T, *rows.y.reshape(len(rows.y), -1).T, *extras])
        order = np.argsort(places, kind="stable")
        places, rows = places[order], rows.take(order)
        starts = np.flatnonzero((np.diff(places, prepend=-1) > 0) | (np.bincount(places)[places] > MAX_COPIES))
        weight = np.add.reduceat(rows.weight / rows.weight.max(), starts)
        return rows.take(starts)._replace(weight=weight / weight.mean())

    def units(self, replicates: bool = False) -> np.ndarray:
        """A number for each row, shared by the rows that belong on one side of a split.

        Those are a group, or else the copies of an input: a held-out copy would reward memorising. With
        ``replicates``, as in a table of only categories, equal inputs are the rule and may be parted.
        """
        if self.groups is not None:
            return ranks([self.groups])
        return np.arange(len(self.x)) if replicates else copies(ranks(self.x.T))
