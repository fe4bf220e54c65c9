"""Telling which row is which, though augmentation changes its values each time that it is read."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from .._internal import processes
from .._internal.random import seeded
from .batches import Rows
from .rows import Batch, mostly_distinct, row_keys

RowIds = Callable[[Batch], Tensor | None]
"""From a batch to a whole number for each row, on the device of its targets. None means that the values will do."""

_COMPARED_BATCHES = 256
_RECURRING_SHARE = 0.9


def row_ids(data: Iterable[Batch]) -> RowIds:
    """Numbers that stay with their rows in every epoch. Exact copies of an input share one."""
    if isinstance(data, Rows) and data.size is not None:
        return _by_position(data)
    return _of_stream(data)


def ids_from(keys: Tensor) -> Tensor:
    """The rows' hashes as numbers that are small enough to be added up."""
    return keys >> 40


def _by_position(rows: Rows) -> RowIds:
    """A hash of the inputs where they are at hand, which also holds in a later fit. Otherwise a row's position."""
    assert rows.size is not None
    table = torch.arange(rows.size, device="cpu")
    if (keys := rows.keys()) is not None:
        table[rows.positions] = ids_from(keys)
    else:
        with seeded(0):
            found = [(batch.index, row_keys(batch.x)) for batch in rows if batch.index is not None]
        if found:
            positions, keys = map(torch.cat, zip(*found, strict=True))
            copies = keys.unique(return_inverse=True)[1]
            table[positions] = positions.scatter_reduce(0, copies, positions, "amin", include_self=False)[copies]
    return partial(_look_up, {table.device: processes.agree(table)})


def _look_up(tables: dict[torch.device, Tensor], batch: Batch) -> Tensor | None:
    if (index := batch.index) is None:  # The loader's collate function has dropped or added rows.
        return None
    if index.device not in tables:
        tables[index.device] = next(iter(tables.values())).to(index.device)
    return tables[index.device][index].to(batch.y.device)


def _by_target(batch: Batch) -> Tensor:
    return ids_from(row_keys(batch.y)).to(batch.y.device)


def _by_values(batch: Batch) -> None:
    return None


def _of_stream(data: Iterable[Batch]) -> RowIds:
    """A stream's rows have no positions. If a second pass has the same targets with other inputs, those name them."""
    passes = []
    for seed in range(2):
        with seeded(seed):
            keys = [(row_keys(batch.x), row_keys(batch.y)) for batch in islice(data, _COMPARED_BATCHES)]
        passes.append([torch.cat(part) for part in zip(*keys, strict=True)])
    (inputs, targets), (later_inputs, later_targets) = passes
    inputs_recur, targets_recur = (
        torch.isin(later, first).double().mean() for first, later in ((inputs, later_inputs), (targets, later_targets))
    )
    if mostly_distinct(targets):
        if inputs_recur < _RECURRING_SHARE * targets_recur:
            return _by_target
    elif inputs_recur < _RECURRING_SHARE and torch.equal(targets.sort().values, later_targets.sort().values):
        warnings.warn(
            "This stream's inputs change from one pass to the next, and nothing says which row is which. So no row can "
            "be held out from some members, and the predictions may be overconfident. Pass a Dataset that has a "
            "length, or calibrate on validation rows.",
            stacklevel=2,
        )
    return _by_values
