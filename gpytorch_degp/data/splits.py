"""The rows of `fit`, split into folds."""

import numpy as np
import torch
from torch import Tensor

from .batches import Rows
from .folds import REFIT_BELOW, Fold, Splitter, copies, ranks

_WANTED_HELD_OUT = 150


def split(rows: Rows, size: int, seed: int, eligible: Tensor | None = None) -> tuple[Rows, Rows]:
    """Training rows and about ``size`` held-out ones, from the ``eligible``."""
    return _parted(rows, _splitter(rows, eligible).fold(seed, size))


def make_folds(rows: Rows, seed: int, eligible: Tensor | None = None) -> tuple[list[tuple[Rows, Rows]], bool]:
    """The splits to search on, and whether to train on all rows afterwards: if they are scarce, or the latest."""
    folds, refit = _splitter(rows, eligible).folds(seed, _WANTED_HELD_OUT)
    return [_parted(rows, fold) for fold in folds], refit


def _parted(rows: Rows, fold: Fold) -> tuple[Rows, Rows]:
    return rows.subset(torch.from_numpy(fold.training)), rows.subset(torch.from_numpy(fold.held_out))


def _splitter(rows: Rows, eligible: Tensor | None) -> Splitter:
    given = rows.column("groups"), rows.column("times"), eligible
    groups, times, allowed = (None if part is None else part.numpy() for part in given)
    if groups is not None or times is not None:
        return Splitter(
            np.arange(rows.num_rows) if groups is None else groups, groups is not None, times, None, allowed
        )
    units = np.arange(rows.num_rows) if (keys := rows.keys()) is None else copies(keys.numpy())
    return Splitter(units, classes=_classes(rows), eligible=allowed)


def _classes(rows: Rows) -> np.ndarray | None:
    """Targets that take few values. A large data set is not read for them, as chance splits it evenly enough."""
    if rows.targets is None and rows.num_rows >= REFIT_BELOW:
        return None
    parts = []
    for y in rows.each_target():
        if y.numel() != len(y):
            return None
        parts.append(y.flatten().cpu().double())
    classes = ranks([torch.cat(parts).numpy()])
    return classes if len(classes) == rows.num_rows >= 2 * (classes.max() + 1) else None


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
