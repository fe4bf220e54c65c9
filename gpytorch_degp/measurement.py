"""Samplers of extra measurement points: where the posterior is held to the prior away from the data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ._checks import as_tensor, check_count, check_finite, check_rows

MeasurementSampler = Callable[[Tensor], Tensor]
"""Any callable from a batch of inputs to extra inputs of the same kind."""


class UniformSampler(nn.Module):
    """Draws points uniformly from a box.

    Args:
        low: The lower corner, broadcastable to one row of the inputs.
        high: The upper corner.
        num_points: Points per training step.
    """

    low: Tensor
    high: Tensor

    def __init__(self, low: Tensor | float, high: Tensor | float, *, num_points: int) -> None:
        super().__init__()
        self.num_points = check_count("num_points", num_points, minimum=0)
        for name, value in (("low", low), ("high", high)):
            corner = as_tensor(name, value).detach().clone()
            check_finite(name, corner)
            self.register_buffer(name, corner if corner.is_floating_point() else corner.float())
        if not _broadcasts(self.low.shape, self.high.shape) or (self.low > self.high).any():
            raise ValueError(f"Expected low ≤ high, of matching shapes, got low={low} and high={high}.")

    def forward(self, x: Tensor) -> Tensor:
        row = x.shape[1:]
        if any(c.dim() > len(row) or not _broadcasts(c.shape, row) for c in (self.low, self.high)):
            raise ValueError(
                f"Expected the sampler's bounds to match a row of the inputs, of shape {tuple(row)}, got "
                f"{tuple(self.low.shape)} and {tuple(self.high.shape)}."
            )
        dtype = x.dtype if x.is_floating_point() else self.low.dtype
        unit = torch.rand(self.num_points, *row, dtype=dtype, device=x.device)
        return torch.lerp(self.low.to(unit), self.high.to(unit), unit)


class DatasetSampler(nn.Module):
    """Draws points from unlabelled inputs, such as images of another kind.

    The inputs stay where they are and are not part of the ``state_dict``.

    Args:
        inputs: A tensor of rows, or a `Dataset` whose items are inputs or start with one.
        num_points: Points per training step, drawn with replacement.
    """

    def __init__(self, inputs: Tensor | Dataset, *, num_points: int) -> None:
        super().__init__()
        self.num_points = check_count("num_points", num_points)
        self.inputs: Any = inputs if isinstance(inputs, Dataset) else check_rows("measurement inputs", inputs)
        if not hasattr(self.inputs, "__len__") or len(self.inputs) == 0:
            raise ValueError("Expected a Dataset with a length and at least one item to sample from.")

    def forward(self, x: Tensor) -> Tensor:
        rows = torch.randint(len(self.inputs), (self.num_points,))
        if isinstance(self.inputs, Tensor):
            return self.inputs[rows].to(x.device)
        items = (self.inputs[row] for row in rows.tolist())
        inputs = (item[0] if isinstance(item, tuple | list) else item for item in items)
        return torch.stack([as_tensor("measurement inputs", row) for row in inputs]).to(x.device)


def _broadcasts(first: torch.Size, second: torch.Size) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))
