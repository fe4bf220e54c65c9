"""What a row is: how inputs are counted, checked, sliced, joined, moved, hashed and handed to a network.

Inputs are a tensor, a tuple of tensors (positional arguments) or a dict of tensors (keyword arguments). A dict's
integer keys are positional too, which is how ``model(ids, attention_mask=mask)`` is held.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._internal.checks import as_tensor, check_finite, check_rows

Inputs = Tensor | tuple[Tensor, ...] | dict[Any, Tensor]

COLUMNS = {"sample_weight": "weight", "noise": "noise", "groups": "group", "times": "time"}
"""What may travel with the rows: the name that users give, and the attribute of a `Batch`."""
COLUMNS_ADVICE = "Weights, noise, groups and times go last, in a dict: (x, y, {'sample_weight': w})."
TARGET_KEYS = ("labels", "label", "targets", "target", "y")
"""Where a batch that is one dict, as a tokenizer's collator gives, keeps its targets."""


class _Triple(NamedTuple):
    x: Any
    y: Tensor
    index: Tensor | None = None  # type: ignore[assignment]


class Batch(_Triple):
    """Training rows, which unpack as ``x, y, index``.

    Attributes:
        x: A tensor, or a dict or tuple of tensors.
        y: The targets.
        index: Each row's position in the data given to `fit`. A stream has none.
        weight: Each row's weight, with mean 1 over the data, or None.
        noise: Each row's known noise variance, or None.
    """

    weight: Tensor | None = None
    noise: Tensor | None = None

    def carrying(self, weight: Tensor | None, noise: Tensor | None) -> "Batch":
        self.weight, self.noise = weight, noise
        return self

    def take(self, rows: Tensor | slice) -> "Batch":
        index, weight, noise = (
            None if part is None else take(part, rows) for part in (self.index, self.weight, self.noise)
        )
        return Batch(take(self.x, rows), take(self.y, rows), index).carrying(weight, noise)

    def to(self, device: torch.device) -> "Batch":
        columns = (None if column is None else column.to(device) for column in (self.weight, self.noise))
        return Batch(move(self.x, device), self.y.to(device), self.index).carrying(*columns)

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        y, index, weight, noise = (
            None if getattr(batches[0], name) is None else torch.cat([getattr(batch, name) for batch in batches])
            for name in ("y", "index", "weight", "noise")
        )
        assert y is not None
        return cls(join([batch.x for batch in batches]), y, index).carrying(weight, noise)


def as_inputs(name: str, value: Any) -> Inputs:
    """Check that ``value`` holds finite rows, as many in each tensor. A lone 1-D tensor becomes a column."""
    if isinstance(value, Tensor) or not (isinstance(value, Mapping) or _is_tuple_of_arrays(value)):
        rows = check_rows(name, value)
        return rows.unsqueeze(-1) if rows.dim() == 1 else rows
    parts = {key: check_rows(f"{name}[{key!r}]", part) for key, part in items(value)}
    if len({len(part) for part in parts.values()}) != 1:
        counts = {key: len(part) for key, part in parts.items()}
        raise ValueError(f"Expected one or more tensors with the same number of rows in {name}, got {counts} rows.")
    return parts if isinstance(value, Mapping) else tuple(parts.values())


def _is_tuple_of_arrays(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(part, Tensor | np.ndarray) and part.ndim for part in value)


def items(x: Any) -> Iterator[tuple[Any, Tensor]]:
    """Each tensor with its position or keyword."""
    if isinstance(x, Tensor):
        return enumerate((x,))
    return iter(x.items()) if isinstance(x, Mapping) else enumerate(x)


def tensors(x: Inputs) -> list[Tensor]:
    return [part for _, part in items(x)]


def first(x: Inputs) -> Tensor:
    return x if isinstance(x, Tensor) else next(items(x))[1]


def count(x: Inputs) -> int:
    return first(x).shape[0]


def apply(function: Callable[[Tensor], Tensor], x: Any) -> Any:
    """The same structure, with ``function`` of each tensor."""
    if isinstance(x, Tensor):
        return function(x)
    return {key: function(part) for key, part in x.items()} if isinstance(x, dict) else tuple(map(function, x))


def take(x: Any, rows: Tensor | slice) -> Any:
    """A tensor on the CPU, such as a batch's index, can be indexed only from there."""
    return apply(lambda part: part[rows.cpu() if part.is_cpu and isinstance(rows, Tensor) else rows], x)


def move(x: Any, device: torch.device) -> Any:
    return apply(lambda part: part.to(device), x)


def chunks(x: Any, size: int) -> Iterator[Any]:
    return (take(x, slice(start, start + size)) for start in range(0, count(x), size))


def row_shapes(x: Inputs) -> Any:
    """The shape of one row: a tuple for a tensor, else one for each position or keyword."""
    return tuple(x.shape[1:]) if isinstance(x, Tensor) else {key: tuple(part.shape[1:]) for key, part in items(x)}


def join(parts: Sequence[Any]) -> Any:
    """One set of rows from several of the same shape."""
    if len(parts) == 1:
        return parts[0]
    if any(row_shapes(part) != row_shapes(parts[0]) for part in parts):
        raise ValueError("This needs all rows at once, but their shapes differ between batches. Pad them alike.")
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts))
    joined = {key: torch.cat([part[key] for part in parts]) for key, _ in items(parts[0])}
    return joined if isinstance(parts[0], dict) else tuple(joined.values())


def arguments(x: Inputs) -> tuple[list[Tensor], dict[str, Tensor]]:
    """The positional and the keyword arguments."""
    pairs = list(items(x))
    return [part for key, part in pairs if isinstance(key, int)], {k: v for k, v in pairs if not isinstance(k, int)}


def call(network: Callable[..., Any], x: Inputs) -> Any:
    if isinstance(x, Tensor):
        return network(x)
    positional, keywords = arguments(x)
    return network(*positional, **keywords)


def flat(x: Inputs) -> Tensor:
    """The floating-point tensors flattened and side by side, n×d. If there are none, the first tensor."""
    floats = [part for _, part in items(x) if part.is_floating_point()] or [first(x)]
    return torch.cat([part.reshape(len(part), -1) for part in floats], 1)


def row_hashes(rows: Tensor) -> list[bytes]:
    """A digest of each row of an n×d tensor on the CPU."""
    return [hashlib.sha256(row).digest() for row in rows.contiguous().view(torch.uint8).numpy()]


def row_keys(x: Inputs) -> Tensor:
    """An int64 for each row, equal for rows that are equal in float32, whatever their dtype and device."""
    keys = []
    for chunk in chunks(x, max(1, 2**22 // first(x)[0].numel())):
        ordered = sorted(items(chunk), key=lambda pair: str(pair[0]))
        table = torch.cat([part.detach().reshape(len(part), -1).float().cpu() for _, part in ordered], 1)
        keys.append(np.frombuffer(b"".join(row_hashes(table)), np.int64)[::4])
    return torch.from_numpy(np.concatenate(keys))


def mostly_distinct(keys: Tensor) -> bool:
    """Whether these `row_keys` tell rows apart. If values often recur, an equal key does not mean the same row."""
    return len(keys.unique()) >= 0.9 * len(keys)


def digest(*values: Any) -> str:
    """A hash of every value in these tensors or inputs."""
    hasher = hashlib.sha256()
    for key, part in (pair for value in values for pair in items(value)):
        hasher.update(f"{key}{tuple(part.shape)}".encode())
        for piece in part.detach().reshape(-1).split(2**20):
            hasher.update(piece.double().cpu().numpy().tobytes())
    return hasher.hexdigest()[:16]


def check_columns(columns: Mapping[str, Any], num_rows: int) -> dict[str, Any]:
    """Check what travels with the rows. Weights and noise become tensors, and groups and times arrays."""
    if unknown := sorted(set(columns) - set(COLUMNS)):
        raise ValueError(f"Expected the rows' extra columns to be among {list(COLUMNS)}, got {unknown}.")
    checked: dict[str, Any] = {}
    for name, given in columns.items():
        if given is None:
            continue
        if name in ("groups", "times"):
            values: Any = np.asarray(given.cpu() if isinstance(given, Tensor) else given)
        else:
            values = as_tensor(name, given).detach()
            check_finite(name, values)
            if (values < 0).any():
                raise ValueError(f"Expected {name} to be at least 0, got the negative value {values.min().item():g}.")
        if tuple(values.shape) not in ((num_rows,), (num_rows, 1)):
            raise ValueError(f"Expected {name} with one value for each of {num_rows} rows, got {tuple(values.shape)}.")
        checked[name] = values.reshape(num_rows)
    return checked


def ranks(name: str, values: np.ndarray) -> Tensor:
    """Number the distinct groups or times in their order."""
    try:
        if (missing := np.flatnonzero(values != values)).size:
            raise ValueError(f"Expected {name} for every row, got a missing value in row {missing[0]}.")
        distinct, positions = np.unique(values, return_inverse=True)
    except TypeError as error:
        raise TypeError(f"Expected {name} of one type and without missing values: {error}") from error
    if name == "times" and isinstance(distinct[0], str):
        raise TypeError(f"Expected times as numbers or dates, got text such as {distinct[0]!r}. Parse it first.")
    if len(distinct) < 2:
        raise ValueError(f"Expected at least 2 different {name}, so that some can be held out, got a single one.")
    return torch.from_numpy(positions.reshape(-1))


def split_item(item: Any) -> tuple[Inputs, Any, dict[str, Any]]:
    """The inputs, the targets and the extra columns of a collated batch of training data."""
    columns: Mapping[str, Any] = {}
    if isinstance(item, Mapping) and (key := next((key for key in TARGET_KEYS if key in item), None)):
        columns = {name: item[name] for name in COLUMNS if name in item}
        item = {name: part for name, part in item.items() if name != key and name not in COLUMNS}, item[key]
    elif isinstance(item, tuple | list) and len(item) > 2 and isinstance(item[-1], Mapping):
        *item, columns = item
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise TypeError(
            "Expected the data's items to be (input, target) pairs, or dicts with the targets under 'labels', got "
            f"{repr(item)[:80]}."
        )
    x = as_inputs("inputs", uncollated(item[0]) if len(item) == 2 else tuple(item[:-1]))
    y = check_rows("targets", item[-1], missing=True)
    if len(y) != count(x):
        raise ValueError(f"Expected one target for each input, got {count(x)} inputs and {len(y)} targets.")
    return x, y, check_columns(columns, len(y))


def uncollated(x: Any) -> Any:
    """Collation turns a tuple of tensors into a list."""
    return tuple(x) if isinstance(x, list) and all(isinstance(part, Tensor) for part in x) else x
