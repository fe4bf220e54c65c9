"""Samplers of extra measurement points: where the posterior is held to the prior away from the data."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from .._internal.checks import as_tensor, check_count, check_finite
from ..data import rows as _rows
from ..data.rows import Inputs

MeasurementSampler = Callable[[Any], Any]
"""Any callable from a batch of inputs to extra inputs of the same kind."""


class UniformSampler(nn.Module):
    """Draws points uniformly from a box.

    Args:
        low: The lower corner, broadcastable to one row of the inputs.
        high: The upper corner.
        num_points: Points per training step.
        key: Of a dict or tuple of inputs, the keyword or position that the box is for. By default, the only
            floating-point one. The other tensors are copied from random rows of the batch.

    Example:
        >>> UniformSampler(-2.0, 2.0, num_points=16)(torch.randn(8, 3)).shape
        torch.Size([16, 3])
    """

    low: Tensor
    high: Tensor
    key: str | int | None = None

    def __init__(
        self, low: Tensor | float, high: Tensor | float, *, num_points: int, key: str | int | None = None
    ) -> None:
        super().__init__()
        self.key = key
        self.num_points = check_count("num_points", num_points, minimum=0)
        for name, value in (("low", low), ("high", high)):
            corner = as_tensor(name, value).detach().clone()
            check_finite(name, corner)
            self.register_buffer(name, corner if corner.is_floating_point() else corner.float())
        if not _broadcasts(self.low.shape, self.high.shape) or (self.low > self.high).any():
            raise ValueError(f"Expected low ≤ high, of matching shapes, got low={low} and high={high}.")

    def forward(self, x: Inputs) -> Any:
        if isinstance(x, Tensor):
            return self._draw(x, None)
        drawn = [key for key, part in _rows.items(x) if part.is_floating_point()]
        if self.key is not None:
            drawn = [key for key, _ in _rows.items(x) if key == self.key]
        if len(drawn) != 1:
            raise ValueError(
                f"Expected key= to name the input that the sampler's box is for, one of "
                f"{[key for key, _ in _rows.items(x)]}, got {self.key!r}. For tokens, use DatasetSampler."
            )
        rows = torch.randint(_rows.count(x), (self.num_points,), device=_rows.first(x).device)
        parts = {key: self._draw(part, rows) if key == drawn[0] else part[rows] for key, part in _rows.items(x)}
        return parts if isinstance(x, dict) else tuple(parts.values())

    def _draw(self, x: Tensor, rows: Tensor | None) -> Tensor:
        """Points for one tensor of the batch. Any other tensors are those of ``rows``."""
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
        key: As for `UniformSampler`. A point keeps the other tensors of the row that it starts from.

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
        key: str | int | None = None,
    ) -> None:
        super().__init__(low, high, num_points=num_points, key=key)
        if move not in ("features", "line"):
            raise ValueError(f"Expected move to be 'features' or 'line', got {move!r}.")
        self.move = move

    def _draw(self, x: Tensor, rows: Tensor | None) -> Tensor:
        far = super()._draw(x, rows)
        near = x[torch.randint(len(x), (self.num_points,), device=x.device) if rows is None else rows].to(far)
        share = torch.rand(self.num_points, *[1] * (x.dim() - 1), dtype=far.dtype, device=far.device)
        if self.move == "line":
            return torch.lerp(near, far, (share / 0.7).clamp_max(1))
        return torch.where(torch.rand_like(far) < share, far, near)


class DatasetSampler(nn.Module):
    """Draws points from unlabelled inputs, such as images of another kind.

    The inputs stay where they are and are not part of the ``state_dict``.

    Args:
        inputs: Rows as a tensor, or a dict or tuple of tensors, or a `Dataset` whose items are inputs or start with
            them. Of an item that is a dict, the keys that the batch has are taken.
        num_points: Points per training step, drawn with replacement.

    Example:
        >>> unlabelled, batch = torch.randn(1000, 3), torch.randn(8, 3)
        >>> DatasetSampler(unlabelled, num_points=16)(batch).shape
        torch.Size([16, 3])
    """

    def __init__(self, inputs: Inputs | Dataset, *, num_points: int) -> None:
        super().__init__()
        self.num_points = check_count("num_points", num_points)
        self.inputs: Any = inputs if isinstance(inputs, Dataset) else _rows.as_inputs("measurement inputs", inputs)
        if not hasattr(self.inputs, "__len__") or len(self.inputs) == 0:
            raise ValueError("Expected a Dataset with a length and at least one item to sample from.")

    def forward(self, x: Inputs) -> Any:
        stored = not isinstance(self.inputs, Dataset)
        rows = torch.randint(_rows.count(self.inputs) if stored else len(self.inputs), (self.num_points,))
        if stored:
            points = _rows.take(self.inputs, rows)
        else:
            points = _rows.join([_as_row(self.inputs[row], x) for row in rows.tolist()])
        return _rows.move(points, _rows.first(x).device)


def _as_row(item: Any, like: Inputs) -> Any:
    """The inputs in a data set's item, as a batch of one row with the structure of ``like``."""
    spread = isinstance(like, tuple) and isinstance(item, tuple | list) and not isinstance(item[0], tuple | list)
    if isinstance(item, tuple | list) and not spread:
        item = item[0]
    if isinstance(like, Tensor):
        return as_tensor("measurement inputs", item).unsqueeze(0)
    keys = [key for key, _ in _rows.items(like)]
    given = dict(_rows.items(item)) if isinstance(item, Mapping | tuple | list) else {}
    if missing := [key for key in keys if key not in given]:
        raise ValueError(f"Expected the sampler's items to have the inputs {keys}, as the batch has, got no {missing}.")
    parts = {key: as_tensor("measurement inputs", given[key]).unsqueeze(0) for key in keys}
    return parts if isinstance(like, dict) else tuple(parts.values())


def _broadcasts(first: torch.Size, second: torch.Size) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))
