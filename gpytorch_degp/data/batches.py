"""The labelled rows of a run, and the kinds that are read by position."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from .._internal import processes
from .._internal.random import derive_seed, seeded
from . import rows as _rows
from .order import order_by_value
from .rows import Batch, Inputs
from .sampling import sample_rows


def default_batch_size(num_rows: int) -> int:
    return 64 if num_rows < 4000 else 128 if num_rows < 100_000 else 256


class Rows:
    """A set of labelled rows, as batches on a device. Iterating gives all of them once, in every process.

    Attributes:
        num_rows: How many are trained on.
        size: How many the data set has, if they can be told apart by position.
        batch_size: The most rows in a batch.
        steps: Batches that this process gets in an epoch.
        targets: All targets, if they are at hand without loading the data.
        splittable: Whether `subset` works.
        sampler: What decides on the batches, if the user's loader does.
        columns: What travels with the rows, by position in the data set. Weights have mean 1, and groups and times
            are numbered in their order.
    """

    num_rows: int
    size: int | None = None
    batch_size: int
    steps: int
    targets: Tensor | None = None
    splittable = True
    sampler: Any = None
    columns: dict[str, Any]
    _index: Tensor
    _device: torch.device

    def __iter__(self) -> Iterator[Batch]:
        raise NotImplementedError

    def epoch(self, seed: int, number: int) -> Iterator[Batch]:
        """This process's share of one shuffled pass. The same arguments give the same order."""
        raise NotImplementedError

    def subset(self, positions: Tensor) -> "Rows":
        raise NotImplementedError

    def sample(self, size: int) -> "Rows":
        """At most so many of these rows, drawn uniformly, or all of them if they have no positions."""
        return self.subset(sample_rows(self.num_rows, size)) if self.splittable and self.num_rows > size else self

    def in_batches_of(self, size: int | None) -> "Rows":
        """The same rows in batches of at most this size, or of the default one. A loader keeps its own."""
        return self

    def attach(self, columns: dict[str, Any]) -> None:
        """Add what travels with the rows."""
        if twice := columns.keys() & self.columns.keys():
            raise ValueError(f"Got {sorted(twice)} both as an argument and with the rows. Pass each once.")
        assert self.size is not None
        for name, values in _rows.check_columns(columns, self.size).items():
            if name == "sample_weight":
                values = values.double().cpu()
                if not values[self._index].any():
                    raise ValueError("Expected a sample_weight above 0 for at least one row, but all are zero.")
                self._leave_out(values == 0)
                values = values / values[self._index].mean()
            self.columns[name] = _rows.ranks(name, values) if isinstance(values, np.ndarray) else values.cpu()

    def _leave_out(self, unwanted: Tensor) -> None:
        """Stop training on these rows of the data set, unless a loader decides on them."""

    @property
    def positions(self) -> Tensor:
        """These rows' own, in the data set."""
        return self._index

    def column(self, name: str) -> Tensor | None:
        """These rows' own values."""
        return self.columns[name][self._index] if name in self.columns else None

    def _batch(self, x: Inputs, y: Tensor, index: Tensor) -> Batch:
        if not self.columns:
            return Batch(_rows.move(x, self._device), y.to(self._device), index)
        weight, noise = (self.columns[n][index] if n in self.columns else None for n in ("sample_weight", "noise"))
        return Batch(x, y, index).carrying(None if weight is None else weight.float(), noise).to(self._device)

    def keys(self) -> Tensor | None:
        """A hash of each row's inputs, if they are at hand."""
        return None

    def each_target(self) -> Iterable[Tensor]:
        """These rows' targets, in one or more parts."""
        return (batch.y for batch in self) if self.targets is None else [self.targets[self._index]]

    def in_order(self) -> "Rows":
        """The same rows, in an order that their values decide if those are at hand."""
        return self

    def outline(self) -> str:
        """A few words about the data, for a checkpoint."""
        return f"{self.size or self.num_rows} rows"

    def digest(self) -> str:
        """A hash of the inputs and targets, by which a checkpoint tells other data apart."""
        raise NotImplementedError


class _IndexedRows(Rows):
    """Rows with random access. Batches are of nearly equal size, so none has an outsize KL per row."""

    def __init__(self, size: int, batch_size: int | None, device: torch.device) -> None:
        self._index, self._device, self.size, self.columns = torch.arange(size, device="cpu"), device, size, {}
        self.batch_size = batch_size or default_batch_size(size)
        self._count()

    def _count(self) -> None:
        self.num_rows = len(self._index)
        self.steps = math.ceil(math.ceil(self.num_rows / processes.row_shares()) / self.batch_size)

    def _leave_out(self, unwanted: Tensor) -> None:
        self._index = self._index[~unwanted[self._index]]
        self._count()

    def _fetch(self, index: Tensor) -> Batch:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Batch]:
        return map(self._fetch, self._index.split(max(self.batch_size, 256)))

    def epoch(self, seed: int, number: int) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(derive_seed(seed, number))
        order = self._index[torch.randperm(self.num_rows, generator=generator, device="cpu")]
        if (world := processes.row_shares()) > 1:  # Wrap around, so that all ranks take as many steps.
            padded = math.ceil(self.num_rows / world) * world
            order = order[torch.arange(processes.row_share(), padded, world, device="cpu") % self.num_rows]
        return map(self._fetch, order.tensor_split(self.steps))

    def subset(self, positions: Tensor) -> Rows:
        part = copy(self)
        part._index = self._index[positions]
        part._count()
        return part

    def in_batches_of(self, size: int | None) -> Rows:
        rows = copy(self)
        rows.batch_size = size or default_batch_size(self.num_rows)
        rows._count()
        return rows


class TensorRows(_IndexedRows):
    def __init__(self, data: Any, batch_size: int | None, device: torch.device) -> None:
        x, y, columns = _rows.split_item(data)
        self._x, self._y = _rows.apply(Tensor.detach, x), y.detach()
        self.targets = self._y
        self._keys: list[Tensor] = []  # Shared with subsets, and filled on first use.
        self._resident: list[tuple[Inputs, Tensor]] = []  # Likewise.
        super().__init__(len(y), batch_size, device)
        self.attach(columns)

    def _fetch(self, index: Tensor) -> Batch:
        if not self._resident:
            data = self._x, self._y
            moves = _has_room(self._device, [*dict(_rows.items(self._x)).values(), self._y])
            self._resident.append((_rows.move(self._x, self._device), self._y.to(self._device)) if moves else data)
        x, y = self._resident[0]
        # From ordinary memory even these few numbers would make the host wait for the device.
        where = index.pin_memory().to(y.device, non_blocking=True) if y.is_cuda and _rows.first(x).is_cuda else index
        return self._batch(_rows.take(x, where), y[where], index)

    def keys(self) -> Tensor:
        if not self._keys:
            self._keys.append(_rows.row_keys(self._x))
        return self._keys[0][self._index]

    def in_order(self) -> Rows:
        named = [*_rows.items(self._x), *self.columns.items()]
        parts = [self._y, *(part for _, part in sorted(named, key=lambda pair: str(pair[0])))]
        return self.subset(
            order_by_value(*(part if self.num_rows == self.size else part[self._index] for part in parts))
        )

    def outline(self) -> str:
        x = _rows.first(self._x)
        sample = b"".join(t[:: max(1, x.numel() // 2**20)].double().cpu().numpy().tobytes() for t in (x, self._y))
        return f"{self.size} rows, hash {hashlib.sha256(sample).hexdigest()[:12]}"

    def digest(self) -> str:
        return _rows.digest(self._x, self._y)


def _has_room(device: torch.device, tensors: list[Tensor]) -> bool:
    """Whether these take at most a quarter of a GPU's free memory."""
    return device.type == "cuda" and 4 * sum(t.nbytes for t in tensors) <= torch.cuda.mem_get_info(device)[0]


class DatasetRows(_IndexedRows):
    def __init__(self, dataset: Any, batch_size: int | None, device: torch.device) -> None:
        self._dataset = dataset
        super().__init__(len(dataset), batch_size, device)
        if self.size:
            self.attach(gather_columns(self._items, self._index[:1], self._index.split(self.batch_size)))

    def _read(self, index: Tensor) -> Any:
        items = [self._dataset[row] for row in index.tolist()]
        try:
            return default_collate(items)
        except RuntimeError as error:
            error.add_note("For rows of different lengths, pass a DataLoader whose collate_fn pads them.")
            raise

    def _items(self, batches: Sequence[Tensor]) -> Iterable[Any]:
        return map(self._read, batches)

    def _fetch(self, index: Tensor) -> Batch:
        return self._batch(*_rows.split_item(self._read(index))[:2], index)

    def keys(self) -> Tensor | None:
        return keys_of(self._dataset, self._index)

    def digest(self) -> str:
        return digest_of(lambda: self._items(self._index.split(self.batch_size)))


Reader = Callable[[Sequence[Tensor]], Iterable[Any]]
"""From batches of positions in a data set to its collated items."""


def keys_of(dataset: Any, index: Tensor) -> Tensor | None:
    """A hash of the inputs at these positions of a `TensorDataset`, or of a `Subset` of one."""
    if type(dataset) is Subset:
        return keys_of(dataset.dataset, torch.as_tensor(dataset.indices, device="cpu")[index])
    if type(dataset) is not TensorDataset:
        return None
    return torch.cat([_rows.row_keys(_rows.split_item(dataset[part])[0]) for part in index.split(1024)])


def gather_columns(read: Reader, sample: Tensor, batches: Sequence[Tensor]) -> dict[str, Any]:
    """The weights, noise, groups and times that come with a data set's items. If ``sample`` has none, none is read."""
    names = _rows.split_item(*read([sample]))[2].keys()
    parts = [_rows.split_item(item)[2] for item in read(batches)] if names else []
    joined = {name: [part[name] for part in parts] for name in names}
    return {name: torch.cat(v) if isinstance(v[0], Tensor) else np.concatenate(v) for name, v in joined.items()}


def digest_of(read: Callable[[], Iterable[Any]]) -> str:
    """A hash of the rows in these collated items, whatever their order and batches.

    Each part, such as the inputs or the targets, counts only if two passes under one seed agree on it. Augmentation
    with a generator of its own thus leaves the targets to tell data apart.
    """

    def totals() -> Counter[str]:
        sums: Counter[str] = Counter()
        with seeded(0):
            for item in read():
                x, y, columns = _rows.split_item(item)
                numbers = {name: part for name, part in columns.items() if name in ("sample_weight", "noise")}
                parts: dict[str, Any] = {"rows": {**dict(_rows.items(x)), "": y}, "targets": y, **numbers}
                for name, part in parts.items():
                    sums[name] += sum(_rows.row_keys(part).tolist())
        return sums

    repeated = sorted(totals().items() & totals().items())
    return hashlib.sha256(repr(repeated).encode()).hexdigest()[:16]
