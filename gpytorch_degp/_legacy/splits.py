"""The held-out rows of checkpoints of versions 1 and 2, which a resumed search has to find again."""

import math

import numpy as np
import torch
from torch import Tensor

from ..data.folds import MAX_COPIES, REFIT_BELOW
from ..training.rows import Rows, TensorRows

_WANTED_HELD_OUT, _MAX_FOLDS = 150, 3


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
    """Rows with the same input stay together, unless the cut falls among them."""
    places = torch.randperm(rows.num_rows, generator=generator).argsort()
    keys = rows.keys() if isinstance(rows, TensorRows) else torch.arange(rows.num_rows)
    _, starts, inverse = np.unique(keys.numpy(), return_index=True, return_inverse=True)
    first = torch.from_numpy(starts[inverse])
    places = torch.where(first.bincount()[first] <= MAX_COPIES, places[first], places)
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
    scarce, pool = rows.num_rows < REFIT_BELOW, rows.num_rows if eligible is None else int(eligible.sum())
    size = rows.num_rows // 5 if scarce else min(rows.num_rows // 10, 2000)
    size = size if scarce or groups is None else rows.num_rows // 10
    size = min(size, pool // 2)
    # A group's rows err together, so it is groups that count towards a steady calibration.
    units = pool if groups is None else len((groups if eligible is None else groups[eligible]).unique())
    count = min(_MAX_FOLDS, pool // size, units, math.ceil(_WANTED_HELD_OUT * pool / (size * units)))
    count = 1 if by_time or not (scarce or groups is not None) else count
    return [split(rows, size, seed, fold, eligible) for fold in range(count)], scarce or by_time or count > 1
