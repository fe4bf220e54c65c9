"""Which rows are held out."""

import math

import torch
from torch import Tensor

from ..training.rows import Rows

MIN_ROWS = 30
"""With fewer rows than this, too few can be held out to learn anything from."""
_REFIT_BELOW = 5000
_WANTED_HELD_OUT, _MAX_FOLDS = 150, 3
_MAX_COPIES = 10  # A more common input is likely to come again in use, so it belongs on both sides of a split.


def split(rows: Rows, size: int, seed: int, fold: int = 0, eligible: Tensor | None = None) -> tuple[Rows, Rows]:
    """Training rows and about ``size`` held-out ones, from the ``eligible``. Folds hold out different rows."""
    candidates = torch.arange(rows.num_rows) if eligible is None else eligible.nonzero()[:, 0]
    pool = rows if eligible is None else rows.subset(candidates)
    generator = torch.Generator().manual_seed(seed)
    units = _units(pool, generator)
    chosen = _some_rows(pool, size, generator, fold) if units is None else _some_units(units, size, fold)
    held_out = torch.zeros(rows.num_rows, dtype=torch.bool).index_fill(0, candidates[chosen], True)
    if held_out.all() or not held_out.any():
        raise ValueError("Expected at least 2 groups or times among the rows with a weight, got a single one.")
    return rows.subset((~held_out).nonzero()[:, 0]), rows.subset(held_out.nonzero()[:, 0])


def _some_rows(rows: Rows, size: int, generator: torch.Generator, fold: int) -> Tensor:
    """Rows with the same input stay together, unless the cut falls among them.

    A held-out copy of a training row would reward memorising, and calibrate the noise away.
    """
    places = torch.randperm(rows.num_rows, generator=generator).argsort()
    first = rows.first_copies()
    places = torch.where(first.bincount()[first] <= _MAX_COPIES, places[first], places)
    return places.argsort(stable=True).roll(-fold * size)[:size]


def _units(rows: Rows, generator: torch.Generator) -> Tensor | None:
    """Number the sets of rows that stay together, in the order in which they are held out."""
    groups, times = rows.column("groups"), rows.column("times")
    if groups is None:
        return None if times is None else (-times).unique(return_inverse=True)[1]
    distinct, groups = groups.unique(return_inverse=True)
    order = torch.randperm(len(distinct), generator=generator)
    if times is not None:  # The groups that begin latest.
        starts = times.new_zeros(len(distinct)).scatter_reduce(0, groups, times, "amin", include_self=False)
        order = order[starts[order].argsort(descending=True, stable=True)]
    else:  # A group with most of the rows would leave too few to train on.
        order = order[(2 * groups.bincount()[order] > rows.num_rows).argsort(stable=True)]
    return order.argsort()[groups]


def _some_units(units: Tensor, size: int, fold: int) -> Tensor:
    ends, start, stop = units.bincount().cumsum(0), 0, 0
    for _ in range(fold + 1):
        start = stop % len(ends)
        wanted = size + (ends[start - 1] if start else 0)
        stop = start + 1 + int((ends[start:] - wanted).abs().argmin())
        stop -= stop - start == len(ends) > 1
    return ((units >= start) & (units < stop)).nonzero()[:, 0]


def make_folds(rows: Rows, seed: int, eligible: Tensor | None = None) -> tuple[list[tuple[Rows, Rows]], bool]:
    """The splits to search on, and whether to train on all rows afterwards: if they are scarce, or the latest."""
    groups, by_time = rows.column("groups"), "times" in rows.columns
    scarce, pool = rows.num_rows < _REFIT_BELOW, rows.num_rows if eligible is None else int(eligible.sum())
    size = rows.num_rows // 5 if scarce else min(rows.num_rows // 10, 2000)
    size = size if scarce or groups is None else rows.num_rows // 10
    size = min(size, pool // 2)
    # A group's rows err together, so it is groups that count towards a steady calibration.
    units = pool if groups is None else len((groups if eligible is None else groups[eligible]).unique())
    count = min(_MAX_FOLDS, pool // size, units, math.ceil(_WANTED_HELD_OUT * pool / (size * units)))
    count = 1 if by_time or not (scarce or groups is not None) else count
    return [split(rows, size, seed, fold, eligible) for fold in range(count)], scarce or by_time or count > 1


def unseen(rows: Rows, seen_keys: Tensor | None) -> Tensor | None:
    """Which rows are new to weights that have seen these, as are their groups and times. None if that is unknown."""
    if seen_keys is None or (keys := rows.keys()) is None:
        return None
    seen = torch.isin(keys, seen_keys)
    if (groups := rows.column("groups")) is not None:
        seen = torch.isin(groups, groups[seen])
    if (times := rows.column("times")) is not None and seen.any():
        seen = times <= times[seen].max()
    return ~seen
