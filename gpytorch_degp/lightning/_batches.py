"""A `Trainer`'s batches as the rows that the objective and the calibration read."""

import math
from collections import deque
from collections.abc import Iterator
from copy import copy
from functools import cached_property
from itertools import islice
from typing import Any

from lightning import LightningModule
from torch.utils.data import DataLoader, IterableDataset

from .._internal import processes
from .._internal.random import seeded
from ..data.batches import Rows
from ..data.rows import Batch, split_item
from ..data.sources import as_rows

_STREAM_BATCHES = 128
"""How many batches stand for data of unknown length, which may never end."""


def present_rows(item: Any) -> Batch:
    """A collated batch without its rows of weight 0. It may have none left."""
    x, y, columns = split_item(item)
    batch = Batch(x, y).carrying(columns.get("sample_weight"), columns.get("noise"))
    return batch if batch.weight is None or batch.weight.all() else batch.take(batch.weight > 0)


class TrainerRows:
    """The `TrainingSet` behind one of a trainer's loaders. Nothing is read until it is asked for.

    Batches go through the same hooks as the trainer's. An iterator cannot be read twice, so the batches that the
    trainer has lately taken from it stand for it.

    Args:
        module: Its hooks move and transform the batches.
        loader: What the trainer was given.
        count: How many of its batches the trainer takes in an epoch.
    """

    def __init__(self, module: LightningModule, loader: Any, count: float) -> None:
        self._module, self._count = module, int(count) if math.isfinite(count) else _STREAM_BATCHES
        self._loader = loader if _is_rereadable(loader) else None
        self._recent: deque[Batch] = deque(maxlen=_STREAM_BATCHES if self._loader is None else 0)
        self._whole: Rows | None = None

    def note(self, batch: Batch) -> None:
        """The trainer has taken this batch."""
        self._recent.append(batch)

    def batches(self) -> Iterator[Batch]:
        """This process's batches, with their weights as they were given."""
        if self._loader is None:
            yield from self._recent
            return
        loader, strategy = self._loader, self._module.trainer.strategy
        if isinstance(loader, DataLoader):  # The trainer may be in the middle of a pass with persistent workers.
            loader = copy(loader)
            vars(loader).update(_iterator=None, persistent_workers=False, generator=None)
        for item in islice(loader, self._count):
            item = self._module._on_before_batch_transfer(strategy.precision_plugin.convert_input(item))
            if len((batch := present_rows(strategy.batch_to_device(item))).y):
                yield batch

    @cached_property
    def mean_weight(self) -> float:
        """Over the rows of all processes."""
        with seeded(0):
            sums = [(b.weight.double().sum().item(), len(b.y)) for b in self.batches() if b.weight is not None]
        if not (sums := [pair for share in processes.gather(sums) for pair in share]):
            raise ValueError("Expected a sample_weight above 0 for at least one row, but all are zero.")
        return sum(total for total, _ in sums) / sum(count for _, count in sums)

    @property
    def whole(self) -> Rows:
        """The rows of all processes, counted, and with weights of mean 1."""
        if self._whole is None or self._loader is None:
            with seeded(0):
                stream = DataLoader(_Items(self), batch_size=None, collate_fn=_unchanged)
                self._whole = as_rows(stream, None, self._module.device)
        return self._whole

    @property
    def num_rows(self) -> int:
        return self.whole.num_rows

    @property
    def batch_size(self) -> int:
        return self.whole.batch_size

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.whole)


def training_rows(module: LightningModule) -> TrainerRows:
    if (trainer := module._trainer) is None:  # The steps are being called by hand.
        return TrainerRows(module, None, 0)
    return TrainerRows(module, trainer.train_dataloader, trainer.num_training_batches)


def validation_rows(module: LightningModule) -> TrainerRows | None:
    """Those of the first validation loader, if there is one that can be read again."""
    loaders: Any = module.trainer.val_dataloaders
    counts = module.trainer.num_val_batches
    loaders = list(loaders.values()) if isinstance(loaders, dict) else loaders
    loader = loaders[0] if _holds_loaders(loaders) else loaders
    return TrainerRows(module, loader, counts[0]) if counts and counts[0] and _is_rereadable(loader) else None


class _Items(IterableDataset):
    def __init__(self, rows: TrainerRows) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[Any]:
        for batch in self._rows.batches():
            weight = None if batch.weight is None else batch.weight.double()
            columns = {"sample_weight": weight, "noise": batch.noise}
            yield batch.x, batch.y, {name: values for name, values in columns.items() if values is not None}


def _unchanged(item: Any) -> Any:
    return item


def _is_rereadable(given: Any) -> bool:
    return not isinstance(given, Iterator | dict | None) and not _holds_loaders(given)


def _holds_loaders(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(isinstance(part, DataLoader) for part in given)
