"""The rows that `predict` is given, in order and in chunks."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, SequentialSampler

from ..data import rows as _rows
from ..data.rows import Inputs
from ..data.samplers import batches_of, rows_of, sampler_of, with_batches
from ..ensembles import BaseEnsemble

Chunk = tuple[Inputs, Tensor | None]
"""Rows, and their known noise if it came with them."""


def input_chunks(x: Any, batch_size: int, model: nn.Module) -> Iterator[Chunk]:
    if isinstance(x, Dataset):
        x = DataLoader(x, batch_size, generator=torch.Generator())
    if not isinstance(x, DataLoader):
        return ((chunk, None) for chunk in _rows.chunks(_rows.as_inputs("inputs", x), batch_size))
    ensemble = next((module for module in model.modules() if isinstance(module, BaseEnsemble)), None)
    return (_inputs_of(batch, ensemble) for batch in _in_order(x))


def _in_order(loader: DataLoader) -> DataLoader:
    refusal = "Expected a DataLoader with shuffle=False and drop_last=False, to keep every row in order"
    if not getattr(loader, "in_order", True) or loader.drop_last or isinstance(loader.sampler, RandomSampler):
        raise ValueError(f"{refusal}.")
    if isinstance(loader.dataset, IterableDataset):
        if loader.num_workers > 1:
            raise ValueError(f"{refusal}, but several workers interleave or repeat a stream. Use num_workers=0.")
        return loader
    batches = list(batches_of(loader))
    order = list(chain.from_iterable(map(rows_of, batches)))
    # A list of rows is the user's own choice of them, and of their order.
    sampler = sampler_of(loader)
    listed = isinstance(sampler, Sequence | np.ndarray | Tensor) and not getattr(loader.batch_sampler, "drop_last", 0)
    if not listed and order != list(range(len(loader.dataset))):  # type: ignore[arg-type]
        name = type(loader.batch_sampler if isinstance(sampler, SequentialSampler) else sampler).__name__
        raise ValueError(f"{refusal}, but its {name} reorders or leaves out rows. For some rows only, use a Subset.")
    return with_batches(loader, batches)


def _inputs_of(batch: Any, ensemble: BaseEnsemble | None) -> Chunk:
    """A batch's inputs, without any targets that come with them."""
    columns: Mapping[str, Any] = {}
    if isinstance(batch, Mapping):
        columns = batch if any(key in batch for key in _rows.TARGET_KEYS) else {}
        others = (*_rows.TARGET_KEYS, *(_rows.COLUMNS if columns else ()))
        batch = {key: value for key, value in batch.items() if key not in others}
    elif isinstance(batch, tuple | list):
        if len(batch) > 1 and isinstance(batch[-1], Mapping) and batch[-1].keys() <= _rows.COLUMNS.keys():
            *batch, columns = batch
        count = _num_inputs(batch, ensemble)
        batch = _rows.uncollated(batch[0]) if count == 1 else tuple(batch[:count])
    x = _rows.as_inputs("inputs", batch)
    return x, _rows.check_columns({"noise": columns.get("noise")}, _rows.count(x)).get("noise")


def _num_inputs(parts: Sequence[Any], ensemble: BaseEnsemble | None) -> int:
    """How many of a batch's tensors are inputs: all of them, or all but the targets."""
    given = len(parts)
    if given == 1 or not isinstance(parts[0], Tensor):
        return 1
    fewest, most = (1, 1) if ensemble is None else ensemble.positional_inputs()
    if given > most + 1:
        warnings.warn(f"The data's items have {given} parts, and only the first {most} are used.", stacklevel=2)
    if given > most or given <= fewest:
        return min(given, most)
    assert ensemble is not None
    if ensemble.inputs_in_training in (given - 1, given):
        return ensemble.inputs_in_training
    raise ValueError(
        f"Expected items whose inputs can be told from their targets, but the last of these {given} parts could be "
        "either. Make the items ((a, b), y) or ((a, b),)."
    )
