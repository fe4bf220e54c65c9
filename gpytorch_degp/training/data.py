"""Tensors, `Dataset`s and `DataLoader`s behind one interface."""

import hashlib
import math
from collections.abc import Iterator
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
)

from .._checks import check_rows
from .._hashing import row_hashes
from .._random import derive_seed
from ..models import Batch
from . import distributed


class Rows:
    """A set of labelled rows, as batches on a device. Iterating gives all of them, once.

    Attributes:
        num_rows: How many there are.
        batch_size: The most rows in a batch.
        steps: Batches that this process gets in an epoch.
        targets: All targets, if they are at hand without loading the data.
        splittable: Whether `subset` works.
    """

    num_rows: int
    batch_size: int
    steps: int
    targets: Tensor | None = None
    splittable = True

    def __iter__(self) -> Iterator[Batch]:
        raise NotImplementedError

    def epoch(self, seed: int, number: int) -> Iterator[Batch]:
        """This process's share of one shuffled pass. The same arguments give the same order."""
        raise NotImplementedError

    def subset(self, positions: Tensor) -> "Rows":
        raise NotImplementedError

    def first_copies(self) -> Tensor:
        """For each row, the position of the first row with the same input, as far as the inputs are at hand."""
        return torch.arange(self.num_rows)

    def fingerprint(self) -> str:
        """Tells other data apart when a checkpoint is resumed."""
        return f"{self.num_rows} rows"


class _IndexedRows(Rows):
    """Rows with random access. Batches are of nearly equal size, so none has an outsize KL per row."""

    def __init__(self, num_rows: int, batch_size: int | None, device: torch.device) -> None:
        self._index, self._device = torch.arange(num_rows), device
        self.batch_size = batch_size or (64 if num_rows < 4000 else 128)
        self._count()

    def _count(self) -> None:
        self.num_rows = len(self._index)
        self.steps = math.ceil(math.ceil(self.num_rows / distributed.world_size()) / self.batch_size)

    def _fetch(self, index: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _batch(self, index: Tensor) -> Batch:
        x, y = self._fetch(index)
        return Batch(x.to(self._device), y.to(self._device), index)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._batch, self._index.split(max(self.batch_size, 256)))

    def epoch(self, seed: int, number: int) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(derive_seed(seed, number))
        order = self._index[torch.randperm(self.num_rows, generator=generator)]
        if (world := distributed.world_size()) > 1:  # Wrap around, so that all ranks take as many steps.
            padded = math.ceil(self.num_rows / world) * world
            order = order[torch.arange(distributed.rank(), padded, world) % self.num_rows]
        return map(self._batch, order.tensor_split(self.steps))

    def subset(self, positions: Tensor) -> Rows:
        part = copy(self)
        part._index = self._index[positions]
        part._count()
        return part


class _TensorRows(_IndexedRows):
    def __init__(self, x: Any, y: Any, batch_size: int | None, device: torch.device) -> None:
        x, self._y = check_rows("inputs", x).detach(), check_rows("targets", y).detach()
        if len(x) != len(self._y):
            raise ValueError(f"Expected one target for each input, got {len(x)} inputs and {len(y)} targets.")
        self._x, self.targets = x.unsqueeze(-1) if x.dim() == 1 else x, self._y
        super().__init__(len(x), batch_size, device)

    def _fetch(self, index: Tensor) -> tuple[Tensor, Tensor]:
        return self._x[index], self._y[index]

    def first_copies(self) -> Tensor:
        chunks = (self._x[index].reshape(len(index), -1).cpu() for index in self._index.split(1024))
        digests = (digest for chunk in chunks for digest in row_hashes(chunk))
        first: dict[bytes, int] = {}
        return torch.tensor([first.setdefault(digest, position) for position, digest in enumerate(digests)])

    def fingerprint(self) -> str:
        stride = max(1, self._x.numel() // 2**20)
        sample = b"".join(t[::stride].double().cpu().numpy().tobytes() for t in (self._x, self._y))
        return f"{self.num_rows} rows, hash {hashlib.sha256(sample).hexdigest()[:12]}"


class _DatasetRows(_IndexedRows):
    def __init__(self, dataset: Any, batch_size: int | None, device: torch.device) -> None:
        self._dataset = dataset
        super().__init__(len(dataset), batch_size, device)

    def _fetch(self, index: Tensor) -> tuple[Tensor, Tensor]:
        return _pair(torch.utils.data.default_collate([self._dataset[row] for row in index.tolist()]))


class _LoaderRows(Rows):
    """The user's loader decides on batches, order and sharding."""

    def __init__(self, loader: Any, device: torch.device) -> None:
        self._loader, self._device = loader, device
        if isinstance(loader.dataset, IterableDataset) or loader.batch_size is None:
            sizes = [len(_pair(batch)[0]) for batch in loader]
            self.num_rows, self.steps, self.batch_size = sum(sizes), len(sizes), max(sizes, default=0)
        else:
            self.num_rows, self.steps, self.batch_size = len(loader.dataset), len(loader), loader.batch_size
        plain_order = type(loader.sampler) in (RandomSampler, SequentialSampler)
        self.splittable = plain_order and loader.batch_size is not None and len(loader.sampler) == self.num_rows

    def __iter__(self) -> Iterator[Batch]:
        return (Batch(*(part.to(self._device) for part in _pair(batch))) for batch in self._loader)

    def epoch(self, seed: int, number: int) -> Iterator[Batch]:
        loader = self._loader
        for source in (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", loader.sampler)):
            if isinstance(getattr(source, "generator", None), torch.Generator):
                source.generator.manual_seed(derive_seed(seed, number, distributed.rank()))
            if hasattr(source, "set_epoch"):
                source.set_epoch(number)
        return iter(self)

    def subset(self, positions: Tensor) -> Rows:
        kept = ("batch_size", "num_workers", "collate_fn", "pin_memory", "worker_init_fn")
        loader = DataLoader(
            Subset(self._loader.dataset, positions.tolist()),
            shuffle=isinstance(self._loader.sampler, RandomSampler),
            drop_last=self._loader.drop_last and len(positions) >= self.batch_size,
            **{name: getattr(self._loader, name) for name in kept},
        )
        return _LoaderRows(loader, self._device)


def as_rows(data: Any, batch_size: int | None, device: torch.device) -> Rows:
    rows: Rows
    if type(data) is TensorDataset:
        data = data.tensors
    if isinstance(data, DataLoader):
        rows = _LoaderRows(data, device)
    elif isinstance(data, IterableDataset):
        rows = _LoaderRows(DataLoader(data, batch_size or 64), device)
    elif isinstance(data, Dataset):
        rows = _DatasetRows(data, batch_size, device)
    elif isinstance(data, tuple | list) and len(data) == 2:
        rows = _TensorRows(data[0], data[1], batch_size, device)
    else:
        raise TypeError(f"Expected data as (x, y), a Dataset or a DataLoader, got {type(data).__name__}.")
    if rows.steps == 0:
        raise ValueError("Expected at least one batch of data, got an empty data set.")
    return rows


def _pair(batch: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(batch, tuple | list) or len(batch) != 2 or not all(isinstance(t, Tensor) for t in batch):
        raise TypeError(f"Expected the data's items to be (input, target) pairs, got {repr(batch)[:80]}.")
    return (batch[0].unsqueeze(-1) if batch[0].dim() == 1 else batch[0]), batch[1]
