"""Rows whose batches, order and sharding a user's `DataLoader` decides."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
)

from .._internal.random import derive_seed
from ..data import rows as _rows
from ..data.rows import Batch
from ..data.samplers import options_of, rows_of, sampler_of, with_batches
from . import distributed
from .rows import Rows, digest_of, gather_columns, keys_of

_MAX_TRIAL_EPOCHS = 20
_MAX_SPARE_BYTES = 2**27
"""How much of a stream is kept while it is counted, in case it turns out that it cannot be read again."""


def is_indexed(loader: DataLoader) -> bool:
    """Whether each batch is a list of positions in the data set, which the loader only collates."""
    sampler = loader.batch_sampler
    if type(loader).__iter__ is not DataLoader.__iter__ or isinstance(loader.dataset, IterableDataset):
        return False
    if sampler is None or any(isinstance(part, Iterator) for part in (sampler, sampler_of(loader))):
        return False
    return all(isinstance(row, int) for batch in islice(sampler, 1) for row in rows_of(batch))


def _start_epoch(loader: DataLoader, seed: int, number: int) -> None:
    sources: Any = {
        id(s): s for s in (loader, loader.dataset, loader.sampler, loader.batch_sampler, sampler_of(loader))
    }
    for source in sources.values():
        if isinstance(getattr(source, "generator", None), torch.Generator) and source is not loader.dataset:
            source.generator.manual_seed(derive_seed(seed, number, distributed.rank()))
        if hasattr(source, "set_epoch"):
            source.set_epoch(number)


class LoaderRows(Rows):
    """N counts the rows that the loader can draw in any process, which may be fewer than its data set has."""

    def __init__(self, loader: Any, device: torch.device) -> None:
        self._loader = self._source = loader
        self._device, self.columns, self.sampler = device, {}, loader.batch_sampler
        batches, sampler = [rows_of(batch) for batch in loader.batch_sampler], sampler_of(loader)
        self.steps, self.batch_size = len(batches), loader.batch_size or max(map(len, batches), default=0)
        if not batches:
            return
        self._index = torch.from_numpy(np.unique(np.concatenate(distributed.gather(self._drawn(batches)))))
        self.num_rows = len(self._index)
        self.size = len(loader.dataset) if hasattr(loader.dataset, "__len__") else int(self._index[-1]) + 1
        plain = type(sampler) in (RandomSampler, SequentialSampler) and loader.batch_size is not None
        self.splittable = plain and len(sampler) == len(sampler.data_source) == self.size
        self.attach(
            gather_columns(self._items, torch.tensor(batches[0]), torch.arange(self.size).split(self.batch_size))
        )

    def _drawn(self, batches: list[list[int]]) -> np.ndarray:
        sampler = sampler_of(self._loader)
        if isinstance(sampler, WeightedRandomSampler):
            return sampler.weights.nonzero()[:, 0].cpu().numpy()
        if type(sampler) is RandomSampler or (type(sampler) is DistributedSampler and distributed.world_size() > 1):
            return np.arange(len(getattr(sampler, "data_source", self._loader.dataset)))
        drawn, whole = set(chain.from_iterable(batches)), getattr(self._loader.dataset, "__len__", lambda: -1)()
        for number in range(1, _MAX_TRIAL_EPOCHS):  # Some samplers draw other rows in each epoch.
            if (before := len(drawn)) == whole:
                break
            _start_epoch(self._loader, 0, number)
            drawn.update(chain.from_iterable(map(rows_of, self._loader.batch_sampler)))
            if len(drawn) == before and (number > 3 or not getattr(self._loader.batch_sampler, "drop_last", False)):
                break
        return np.array(sorted(drawn))

    def _items(self, indices: Sequence[Tensor], generator: torch.Generator | None = None) -> DataLoader:
        """Through the loader's own workers, as a data set may be unable to open its files anywhere else."""
        return with_batches(self._source, [part.tolist() for part in indices], generator)

    def _batches(self, indices: Sequence[Tensor], generator: torch.Generator | None = None) -> Iterator[Batch]:
        for index, item in zip(indices, self._items(indices, generator), strict=True):
            x, y, _ = _rows.split_item(item)
            if len(y) == len(index):
                yield self._batch(x, y, index)
            elif not self.columns:
                yield Batch(x, y).to(self._device)
            else:
                raise ValueError(
                    f"Expected the loader's collate_fn to keep all {len(index)} rows of a batch, so that they match "
                    f"their {sorted(self.columns)}, got {len(y)}."
                )

    def __iter__(self) -> Iterator[Batch]:
        return self._batches(self._index.split(self.batch_size))

    def epoch(self, seed: int, number: int) -> Iterator[Batch]:
        _start_epoch(self._source, seed, number)
        if not self.columns.keys() & {"sample_weight", "noise"}:
            return (Batch(*_rows.split_item(item)[:2]).to(self._device) for item in self._loader)
        indices = [torch.tensor(rows_of(batch)) for batch in self._loader.batch_sampler]
        indices = indices if self._loader is self._source else [self._index[part] for part in indices]
        return self._batches(indices, torch.Generator().manual_seed(derive_seed(seed, number, distributed.rank())))

    def subset(self, positions: Tensor) -> Rows:
        part, source = copy(self), self._source
        part._index = self._index[positions]
        part._loader = DataLoader(
            Subset(source.dataset, part._index.tolist()),
            source.batch_size,
            shuffle=isinstance(source.sampler, RandomSampler),
            drop_last=source.drop_last and len(positions) >= self.batch_size,
            **options_of(source),
        )
        part.num_rows, part.steps = len(positions), len(part._loader)
        return part

    def keys(self) -> Tensor | None:
        return keys_of(self._source.dataset, self._index) if self._source.collate_fn is default_collate else None

    def outline(self) -> str:
        return super().outline() if self._source.batch_size else f"{self.num_rows} rows"

    def digest(self) -> str:
        return digest_of(lambda: self._items(self._index.split(self.batch_size)))


class StreamRows(Rows):
    """Batches that come as they are. They are counted in one pass, and kept if they cannot be read again."""

    splittable = False

    def __init__(self, loader: Any, device: torch.device) -> None:
        self._loader, self._device, self.columns, self._mean_weight = loader, device, {}, 1.0
        sources = (loader.dataset, loader.sampler, loader.batch_sampler, sampler_of(loader))
        once = not loader.num_workers and any(isinstance(source, Iterator) for source in sources)
        sizes: list[int] = []
        kept: list[Batch] | None = []
        first_digests, spare, weight = [], float("inf") if once else _MAX_SPARE_BYTES, 0.0
        for batch in self._read():
            sizes.append(len(batch.y))
            weight += 0.0 if batch.weight is None else batch.weight.sum().item()
            first_digests += [_rows.digest(batch.x, batch.y)] if len(sizes) <= 2 else []
            spare -= sum(part.nbytes for _, part in _rows.items(batch.x)) + batch.y.nbytes
            kept = kept if spare >= 0 else None
            if kept is not None:
                kept.append(batch)
        self._kept = None
        if sizes and (once or next(iter(loader), None) is None):
            if kept is None:
                raise ValueError(
                    "Expected data that can be read again, but the stream was empty after the pass that counted it. "
                    "Make its __iter__ start from the first row each time."
                )
            self._kept = kept
        if loader.num_workers > 1 and len(first_digests) == 2 and len(set(first_digests)) == 1:
            raise ValueError(
                f"Each of the loader's {loader.num_workers} workers reads the whole stream, so every row would count "
                "that many times. Split it by torch.utils.data.get_worker_info(), or use num_workers=1."
            )
        counts = distributed.gather((sum(sizes), weight, tuple(first_digests)))
        self._sharded = len(set(counts)) > 1
        shares = counts if self._sharded else counts[:1]
        self.num_rows, weight = sum(share[0] for share in shares), sum(share[1] for share in shares)
        self.steps, self.batch_size = len(sizes), max(sizes, default=0)
        if "sample_weight" in self.columns:
            if not weight:
                raise ValueError("Expected a sample_weight above 0 for at least one row, but all are zero.")
            self._mean_weight = weight / self.num_rows

    def _read(self) -> Iterator[Batch]:
        for item in self._loader:
            x, y, columns = _rows.split_item(item)
            self.columns.update(dict.fromkeys(columns))
            yield Batch(x, y).carrying(columns.get("sample_weight"), columns.get("noise"))

    def _own(self) -> Iterator[Batch]:
        for batch in self._read() if self._kept is None else self._kept:
            weight = None if batch.weight is None else batch.weight / self._mean_weight
            yield Batch(*batch).carrying(weight, batch.noise)

    def __iter__(self) -> Iterator[Batch]:
        batches = self._own()
        if self._sharded:  # Ranks take as many steps, so they can swap one batch at a time.
            batches = chain.from_iterable(map(distributed.gather, batches))
        return (batch.to(self._device) for batch in batches)

    def epoch(self, seed: int, number: int) -> Iterator[Batch]:
        _start_epoch(self._loader, seed, number)
        return (batch.to(self._device) for batch in self._own())

    def attach(self, columns: dict[str, Any]) -> None:
        if columns:
            raise ValueError(
                f"Cannot match {sorted(columns)} to rows that have no position, as a stream's. {_rows.COLUMNS_ADVICE}"
            )

    def digest(self) -> str:
        if self._kept is not None:
            return _rows.digest(*(part for batch in self._kept for part in batch[:2]))

        def first_epoch() -> Iterator[Any]:
            _start_epoch(self._loader, 0, 0)
            return iter(self._loader)

        return digest_of(first_epoch)
