"""A frozen network's features, kept for each distinct row."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..data import padding
from ..data import rows as _rows
from ..data.rows import Inputs

_MAX_BYTES = 2**29
_BYTES_PER_ENTRY = 768
"""What a key, a tensor and their place in a dict take besides the values. Few features take less than that."""


def _digest(x: Inputs) -> bytes:
    hasher = hashlib.sha256()
    for key, part in sorted(_rows.items(x), key=lambda pair: str(pair[0])):
        hasher.update(f"{key}{part.dtype}{part.shape}".encode())
        hasher.update(part.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return hasher.digest()


def unpadded_rows(x: Inputs, real: Tensor | None) -> tuple[list[Inputs], list[slice]]:
    """Each row on its own, cropped to its ``real`` positions if those are given, and the positions that it kept."""
    rows = list(_rows.chunks(x, 1))
    if real is None:
        return rows, [slice(None)] * len(rows)
    spans = padding.spans(real)
    return [padding.cropped(row, real, span) for row, span in zip(rows, spans, strict=True)], spans


class FeatureCache:
    """For rows on a CPU, where a network costs far more than a hash. Copies and pickles of it are empty."""

    def __init__(self) -> None:
        self._features: dict[bytes, Tensor] = {}
        self._bytes = 0
        self._writes: Any = None
        self._weights: bytes | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def forget_if_changed(self, tensors: tuple[Tensor, ...]) -> None:
        """``tensors`` are the network's. `fit` loads the same ones again, so a write alone is no reason to forget."""
        writes = [(tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]
        if writes != self._writes:
            if (weights := _digest(tensors)) != self._weights:
                self._features, self._bytes = {}, 0
            self._writes, self._weights = writes, weights

    def __call__(
        self, compute: Callable[[Inputs], Tensor], x: Inputs, real: Tensor | None, *, by_position: bool, share: float
    ) -> Tensor:
        """``compute(x)``, which runs only on the rows that are new.

        Args:
            compute: From rows to their features.
            x: The rows.
            real: Which positions are not padding, if a row's features do not depend on how much it is padded.
            by_position: Whether each position has features of its own, which are zero where it is padding.
            share: How much of the cache these rows may fill.
        """
        rows, spans = unpadded_rows(x, real)
        keys, known = list(map(_digest, rows)), self._features
        missing = {key: row for row, key in enumerate(keys) if key not in known}
        new = {}
        if missing:
            features = compute(x if len(missing) == len(keys) else _rows.take(x, torch.tensor([*missing.values()])))
            for (key, row), own in zip(missing.items(), features, strict=True):
                new[key] = (own[spans[row]] if by_position else own).clone()
                if self._bytes + (size := new[key].nbytes + _BYTES_PER_ENTRY) <= share * _MAX_BYTES:
                    known[key], self._bytes = new[key], self._bytes + size
        found = [new[key] if key in new else known[key] for key in keys]
        if real is None or not by_position:
            return torch.stack(found)
        padded = found[0].new_zeros(*real.shape, found[0].shape[-1])
        for place, span, own in zip(padded, spans, found, strict=True):
            place[span] = own
        return padded
