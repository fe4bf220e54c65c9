"""Tensors, `Dataset`s and `DataLoader`s behind one interface."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from .._internal import processes
from . import rows as _rows
from .batches import DatasetRows, Rows, TensorRows
from .loaders import LoaderRows, StreamRows, is_indexed


def as_rows(data: Any, batch_size: int | None, device: torch.device, columns: dict[str, Any] | None = None) -> Rows:
    """``columns`` holds weights, noise, groups or times, with a value for each row of the data or its data set."""
    rows: Rows
    if type(data) is TensorDataset:
        data = data.tensors
    if isinstance(data, IterableDataset):
        data = DataLoader(data, batch_size or 64)
    if isinstance(data, DataLoader):
        rows = LoaderRows(data, device) if is_indexed(data) else StreamRows(data, device)
    elif isinstance(data, Dataset):
        rows = DatasetRows(data, batch_size, device)
    elif hasattr(data, "keys") or (isinstance(data, tuple | list) and _holds_columns(data)):
        rows = TensorRows(data, batch_size, device)
    else:
        raise TypeError(f"Expected data as (x, y), a Dataset or a DataLoader, got {type(data).__name__}.")
    if rows.steps == 0:
        raise ValueError("Expected at least one batch of data, got an empty data set.")
    rows.attach({name: values for name, values in (columns or {}).items() if values is not None})
    _check_ranks_agree(rows)
    return rows


def _holds_columns(data: tuple[Any, ...] | list[Any]) -> bool:
    """A list of many rows is not meant, as its last row would be taken for the targets."""
    parts = data[:-1] if data and isinstance(data[-1], dict) else data
    return len(parts) == 2 or (isinstance(data, tuple) and all(isinstance(p, Tensor | np.ndarray) for p in parts))


def _check_ranks_agree(rows: Rows) -> None:
    if processes.count() == 1:
        return
    advice = "Give every rank all the data, or DataLoaders with a DistributedSampler."
    sizes = processes.gather((rows.num_rows, rows.steps))
    if len(set(sizes)) > 1:
        raise ValueError(f"Expected as many rows and steps on each rank, got {sizes}. {advice}")
    if len(set(processes.gather(None if rows.targets is None else _rows.digest(rows.targets)))) > 1:
        warnings.warn(f"The ranks have different data, and each takes its own for the whole. {advice}", stacklevel=2)
