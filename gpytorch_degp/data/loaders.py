"""Rows whose batches, order and sharding a user's `DataLoader` decides."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from copy import copy
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from .._internal import processes
from .._internal.random import derive_seed, seeded
from . import rows as _rows
from .batches import Rows, digest_of, gather_columns, keys_of
from .rows import Batch
from .samplers import rows_of, sampler_of, with_batches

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


def _iterate(loader: DataLoader) -> Iterator[Any]:
    with torch.device("cpu"):  # It draws its workers' seed on the default device, from a generator on the CPU.
        return iter(loader)


def _start_epoch(loader: DataLoader, seed: int, number: int) -> None:
    sources: Any = {
        id(s): s for s in (loader, loader.dataset, loader.sampler, loader.batch_sampler, sampler_of(loader))
    }
    for source in sources.values():
        if isinstance(getattr(source, "generator", None), torch.Generator) and source is not loader.dataset:
            source.generator.manual_seed(derive_seed(seed, number, processes.row_share()))
        if hasattr(source, "set_epoch"):
            source.set_epoch(number)


class LoaderRows(Rows):
    """N counts the rows that the loader can draw in any process, which may be fewer than its data set has.

    The loader's sampler gives each epoch's positions, and its workers and collate function read them. A subset skips
    the positions that it lacks, so rows can be held out under any sampler. Iterating gives each row once, with how
    often it is drawn as part of its weight.
    """

    def __init__(self, loader: Any, device: torch.device) -> None:
        self._source, self._device, self.columns, self.sampler = loader, device, {}, loader.batch_sampler
        self._included: Tensor | None = None
        batches = self._draw()
        self.steps, self.batch_size = len(batches), loader.batch_size or max(map(len, batches), default=0)
        if not batches:
            return
        draws = sum(processes.gather(self._count_draws(batches)), Counter())
        self._index = torch.tensor(sorted(draws), device="cpu")
        self.num_rows = len(self._index)
        self.size = len(loader.dataset) if isinstance(loader.dataset, Sized) else int(self._index[-1]) + 1
        self._frequency = None
        if len(set(draws.values())) > 1 and not isinstance(sampler_of(loader), DistributedSampler):
            self._frequency = torch.zeros(self.size or 0, dtype=torch.float64, device="cpu")
            self._frequency[self._index] = self._frequency.new_tensor([draws[row] for row in sorted(draws)])
        # One loader serves all epochs, so that persistent workers persist. Each epoch refills its list of batches.
        self._epoch_batches: list[list[int]] = []
        self._epoch_loader = with_batches(loader, self._epoch_batches)
        self.attach(
            gather_columns(self._items, batches[0], torch.arange(self.size, device="cpu").split(self.batch_size))
        )

    def _draw(self) -> list[Tensor]:
        """The positions in each batch of one epoch."""
        loader, included = self._source, self._included
        if included is None or loader.batch_size is None:
            batches = [torch.tensor(rows_of(batch), dtype=torch.long, device="cpu") for batch in loader.batch_sampler]
            return batches if included is None else [kept for batch in batches if len(kept := batch[included[batch]])]
        order = torch.tensor(list(chain.from_iterable(map(rows_of, loader.sampler))), device="cpu")
        batches = [batch for batch in order[included[order]].split(loader.batch_size) if len(batch)]
        short = loader.drop_last and len(batches) > 1 and len(batches[-1]) < loader.batch_size
        return batches[:-1] if short else batches

    def _count_draws(self, batches: list[Tensor]) -> Counter[int]:
        """The rows that can be drawn, with numbers in proportion to how often they are."""
        loader, sampler = self._source, sampler_of(self._source)
        if isinstance(sampler, WeightedRandomSampler):
            return +Counter(dict(enumerate(sampler.weights.tolist())))
        if type(sampler) is RandomSampler:
            return Counter(range(len(sampler.data_source)))
        if type(sampler) is DistributedSampler and processes.row_shares() > 1:
            return Counter(range(len(loader.dataset)))
        draws = Counter(torch.cat(batches).tolist())
        repeats, whole = max(draws.values()) > 1, len(loader.dataset) if isinstance(loader.dataset, Sized) else None
        drops = loader.drop_last or getattr(loader.batch_sampler, "drop_last", False)
        for number in range(1, _MAX_TRIAL_EPOCHS):  # Some samplers draw other rows in each epoch.
            if (before := len(draws)) == whole and not repeats:
                break
            _start_epoch(loader, 0, number)
            draws.update(torch.cat(self._draw()).tolist())
            if len(draws) == before and not repeats and (number > 3 or not drops):
                break
        return draws if repeats else Counter(draws.keys())

    def _items(self, indices: Sequence[Tensor]) -> Iterable[Any]:
        """Through the loader's own workers, as a data set may be unable to open its files anywhere else."""
        return _iterate(with_batches(self._source, [part.tolist() for part in indices]))

    def _batches(self, indices: Sequence[Tensor], items: Iterable[Any]) -> Iterator[Batch]:
        for index, item in zip(indices, items, strict=True):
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
        indices = self._index.split(self.batch_size)
        weights = None if self._frequency is None else self._frequency * self.columns.get("sample_weight", 1)
        weights = None if weights is None else (weights / weights[self._index].mean()).float()
        for batch in self._batches(indices, self._items(indices)):
            if weights is not None and batch.index is not None:
                batch.weight = weights[batch.index].to(self._device)
            yield batch

    def epoch(self, seed: int, number: int) -> Iterator[Batch]:
        _start_epoch(self._source, seed, number)
        indices = self._draw()
        if self._included is not None:  # Ranks take as many steps as each other, and no more than a schedule expects.
            indices = indices[: min(self.steps, *processes.gather(len(indices)))]
        self._epoch_batches[:] = [part.tolist() for part in indices]
        self._epoch_loader.generator.manual_seed(derive_seed(seed, number, processes.row_share()))
        return self._batches(indices, _iterate(self._epoch_loader))

    def subset(self, positions: Tensor) -> Rows:
        part = copy(self)
        part._index, part.num_rows = self._index[positions], len(positions)
        part._included = torch.zeros(self.size or 0, dtype=torch.bool, device="cpu").index_fill(0, part._index, True)
        with seeded(0):
            _start_epoch(self._source, 0, 0)
            part.steps = max(1, min(processes.gather(len(part._draw()))))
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
        counts = processes.gather((sum(sizes), weight, tuple(first_digests)))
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
            batches = chain.from_iterable(map(processes.gather, batches))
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
