"""Reading a user's `DataLoader` in an order of our own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

_KEPT = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "worker_init_fn",
    "multiprocessing_context",
    "timeout",
    "prefetch_factor",
    "persistent_workers",
)


def rows_of(batch: Any) -> list[Any]:
    """The rows that one item of a sampler or batch sampler stands for."""
    batch = batch.tolist() if isinstance(batch, Tensor | np.ndarray | np.generic) else batch
    if not isinstance(batch, list | range):
        return [batch]
    return [row.item() if isinstance(row, Tensor | np.generic) else row for row in batch]


def batches_of(loader: DataLoader) -> Any:
    """The sampler that gives one item for each of the loader's batches."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def sampler_of(loader: DataLoader) -> Any:
    """The sampler that decides on the rows, under any that groups them into batches."""
    return getattr(batches_of(loader), "sampler", batches_of(loader))


def with_batches(loader: DataLoader, batches: list[Any], generator: torch.Generator | None = None) -> DataLoader:
    """A loader like this one that gives exactly these batches, and leaves the global random state alone."""
    order: Any = (
        {"batch_sampler": batches} if loader.batch_sampler is not None else dict(sampler=batches, batch_size=None)
    )
    options = {name: getattr(loader, name) for name in _KEPT}
    return DataLoader(loader.dataset, generator=generator or torch.Generator(), **order, **options)
