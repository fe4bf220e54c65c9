"""From a flat list of positions back to the images or sequences that they came from."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._internal.checks import check_rows


@dataclass
class Grid:
    """The shape, rows and then positions, of each batch of a dense prediction. Batches may differ in length.

    Attributes:
        dim: Where a position's channels go in a row's shape, or None if it has only one.
    """

    dim: int | None = None
    batches: list[tuple[int, ...]] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of all rows, with the most positions of any batch."""
        counts, *sizes = zip(*self.batches, strict=True)
        return sum(counts), *map(max, sizes)

    def _corners(self) -> list[tuple[slice, ...]]:
        corners, start = [], 0
        for count, *positions in self.batches:
            corners.append((slice(start, start + count), *map(slice, positions)))
            start += count
        return corners

    def spread(self, flat: Tensor, *, channels: bool = False) -> Tensor:
        """Give N×… values their positions, with NaN past a shorter batch's end. ``channels`` moves the last axis."""
        if len(self.batches) == 1:
            result = flat.unflatten(0, self.batches[0])
        else:
            result = flat.new_full((*self.shape, *flat.shape[1:]), math.nan if flat.is_floating_point() else 0)
            parts = flat.split([math.prod(batch) for batch in self.batches])
            for corner, batch, part in zip(self._corners(), self.batches, parts, strict=True):
                result[corner] = part.unflatten(0, batch)
        return result.movedim(-1, self.dim + 1) if channels and self.dim is not None else result

    def gather(self, values: Tensor) -> Tensor:
        """The inverse of `spread`, for targets: with or without the channels, and any dimensions of size 1."""
        shape, values = self.shape, torch.as_tensor(values)
        if [size for size in values.shape if size != 1] == [size for size in shape if size != 1]:
            values = values.reshape(shape)
        elif self.dim is not None and values.dim() == len(shape) + 1:
            values = values.movedim(self.dim + 1, -1)
        if values.shape[: len(shape)] != shape:
            raise ValueError(f"Expected targets of shape {shape}, one for each position, got {tuple(values.shape)}.")
        flat = torch.cat([values[corner].flatten(0, len(shape) - 1) for corner in self._corners()])
        return check_rows("targets", flat, missing=True)
