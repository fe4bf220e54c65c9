"""Samplers of extra measurement points: where the posterior is held to the prior away from the data."""

from collections.abc import Callable
from typing import Any, Literal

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


class NearDataSampler(UniformSampler):
    """Draws points between the rows of the batch and uniform points of a box.

    In many dimensions a uniform point is far from all data, and teaches the members nothing about how their
    spread should grow beside an observation. These points lie at every distance from the data.

    Args:
        low: The lower corner, broadcastable to one row of the inputs.
        high: The upper corner.
        num_points: Points per training step.
        move: With ``"features"``, a random share of a row's features is redrawn, which fills the gaps of a table.
            With ``"line"``, a row moves part of the way to a uniform point, and three in ten all the way.

    Example:
        >>> NearDataSampler(-1.0, 1.0, num_points=16)(torch.zeros(5, 3)).shape
        torch.Size([16, 3])
    """

    def __init__(
        self,
        low: Tensor | float,
        high: Tensor | float,
        *,
        num_points: int,
        move: Literal["features", "line"] = "features",
    ) -> None:
        super().__init__(low, high, num_points=num_points)
        if move not in ("features", "line"):
            raise ValueError(f"Expected move to be 'features' or 'line', got {move!r}.")
        self.move = move

    def forward(self, x: Tensor) -> Tensor:
        far = super().forward(x)
        near = x[torch.randint(len(x), (self.num_points,), device=x.device)].to(far)
        share = torch.rand(self.num_points, *[1] * (x.dim() - 1), dtype=far.dtype, device=far.device)
        if self.move == "line":
            return torch.lerp(near, far, (share / 0.7).clamp_max(1))
        return torch.where(torch.rand_like(far) < share, far, near)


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
