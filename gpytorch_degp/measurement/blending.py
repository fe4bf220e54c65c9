"""Measurement points made from the batch itself, for inputs that no box describes: images, tokens and features."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._internal.checks import as_tensor, check_count, check_finite
from ..data import rows as _rows
from ..data.padding import Key, mask_key, real_tokens
from ..data.rows import Inputs


def _random_rows(x: Inputs, count: int) -> Any:
    return _rows.take(x, torch.randint(_rows.count(x), (count,), device=_rows.first(x).device))


def _replaced(x: Inputs, key: Key, part: Tensor) -> Inputs:
    if isinstance(x, Tensor):
        return part
    return {**x, key: part} if isinstance(x, dict) else tuple(part if i == key else p for i, p in enumerate(x))


def _find(x: Inputs, key: Key | None, suits: Callable[[Tensor], bool], what: str) -> tuple[Key, Tensor]:
    """The named tensor of ``x``, or else the first that suits."""
    for name, part in _rows.items(x):
        if key in (None, name) and suits(part):
            return name, part
    found = {name: (part.dtype, tuple(part.shape)) for name, part in _rows.items(x)}
    raise ValueError(f"Expected {what}{'' if key is None else f' under {key!r}'} in the inputs, got {found}.")


class BlendSampler(nn.Module):
    """Makes images from the batch: the difference of two of its images, each turned, zoomed and shifted at random.

    They have the data's strokes and textures but belong to no class.

    Args:
        num_points: Images per training step.
        black: The value of a black pixel after normalisation: a number, or one for each channel. By default it
            is each channel's least value in the batch.
        key: Which tensor of a dict or tuple holds the images, if not the first with four dimensions. The other
            tensors come from random rows.

    Example:
        >>> BlendSampler(4)(torch.rand(16, 3, 8, 8)).shape
        torch.Size([4, 3, 8, 8])
    """

    black: Tensor | None

    def __init__(
        self, num_points: int, black: Tensor | Sequence[float] | float | None = None, *, key: Key | None = None
    ) -> None:
        super().__init__()
        self.num_points, self.key = check_count("num_points", num_points), key
        if black is not None:
            black = as_tensor("black", black).detach().float().reshape(-1, 1, 1).clone()
            check_finite("black", black)
        self.register_buffer("black", black, persistent=False)

    def forward(self, x: Inputs) -> Inputs:
        key, images = _find(x, self.key, lambda part: part.dim() == 4, "images of shape n×channels×height×width")
        images = images if images.is_floating_point() else images.float()
        black = images.amin((0, 2, 3)).view(-1, 1, 1) if self.black is None else self.black.to(images)
        if len(black) not in (1, images.shape[1]):
            raise ValueError(f"Expected black to have 1 or {images.shape[1]} values, one a channel, got {len(black)}.")
        count = 2 * self.num_points
        images = _random_rows(images, count) - black
        angle = images.new_empty(count).uniform_(0, 2 * torch.pi)
        rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).view(-1, 2, 2)
        zoom, shift = (images.new_empty(count, 2, 1).uniform_(*limits) for limits in ((0.8, 1.6), (-0.3, 0.3)))
        grid = F.affine_grid(torch.cat([zoom * rotation, shift], -1), list(images.shape), align_corners=False)
        first, second = F.grid_sample(images, grid, align_corners=False).chunk(2)
        blends = (first - second).abs() + black
        return blends if isinstance(x, Tensor) else _replaced(_random_rows(x, self.num_points), key, blends)


class TokenBlendSampler(nn.Module):
    """Makes token sequences from the batch: one of its rows, with most of the tokens taken from other rows.

    They have the data's words but no topic. A token keeps its position. A row keeps its padding, and its last token
    wherever that occurs, so a tokenizer's marks stay where they are, also between the sentences of a pair.

    Args:
        num_points: Sequences per training step.
        padding_index: The token that pads a row, for inputs without a mask such as ``attention_mask``.
        key: Which tensor of a dict or tuple holds the tokens, if not the first matrix of integers.

    Example:
        >>> batch = {"input_ids": torch.randint(100, (16, 12)), "attention_mask": torch.ones(16, 12).long()}
        >>> TokenBlendSampler(4)(batch)["input_ids"].shape
        torch.Size([4, 12])
    """

    def __init__(self, num_points: int, *, padding_index: int | None = None, key: Key | None = None) -> None:
        super().__init__()
        self.num_points, self.key = check_count("num_points", num_points), key
        self.padding_index = None if padding_index is None else check_count("padding_index", padding_index, 0)

    def forward(self, x: Inputs) -> Inputs:
        parts, mask = dict(_rows.items(x)), mask_key(x)

        def holds_tokens(part: Tensor) -> bool:
            return part.dim() in (2, 3) and not part.is_floating_point() and part is not parts.get(mask)

        key, given = _find(x, self.key, holds_tokens, "integer tokens of shape n×length")
        real = real_tokens(given, parts.get(mask), mask, self.padding_index)  # type: ignore[arg-type]
        real = torch.ones_like(given, dtype=torch.bool) if real is None else real
        last = (real * torch.arange(given.shape[-1], device=given.device)).argmax(-1, keepdim=True)
        tokens, free = given.flatten(1), (real & (given != given.gather(-1, last))).flatten(1)
        shape, device = (self.num_points, tokens.shape[1]), tokens.device
        rows, donors = (torch.randint(len(tokens), size, device=device) for size in (shape[:1], shape))
        share = torch.empty(self.num_points, 1, device=device).uniform_(0.5, 1)
        swap = (torch.rand(shape, device=device) < share) & free[rows] & free.gather(0, donors)
        blends = tokens.gather(0, donors).where(swap, tokens[rows])
        return _replaced(_rows.take(x, rows), key, blends.view(-1, *given.shape[1:]))


class ShuffleSampler(nn.Module):
    """Makes rows from the batch: one of its rows, with a random share of the values taken from other rows.

    Each value is one that its position has in the data, but together they break the data's correlations.

    Args:
        num_points: Rows per training step.
        stretch: A row's distance from the batch's mean is multiplied by a random factor from 1 to this.

    Example:
        >>> ShuffleSampler(4)(torch.randn(16, 20, 3)).shape
        torch.Size([4, 20, 3])
    """

    def __init__(self, num_points: int, *, stretch: float = 1.0) -> None:
        super().__init__()
        self.num_points = check_count("num_points", num_points)
        if not 1 <= stretch < torch.inf:
            raise ValueError(f"Expected stretch to be a finite number of at least 1, got {stretch!r}.")
        self.stretch = float(stretch)

    def forward(self, x: Inputs) -> Inputs:
        points, mask = _random_rows(x, self.num_points), mask_key(x)
        for key, part in sorted(_rows.items(x), key=lambda pair: str(pair[0])):
            if part.is_floating_point() and key != mask:
                own = dict(_rows.items(points))[key]
                share, factor = torch.rand(2, len(own), *[1] * (own.dim() - 1), dtype=own.dtype, device=own.device)
                others = part.gather(0, torch.randint(len(part), own.shape, device=part.device))
                mixed = others.where(torch.rand_like(own) < share, own)
                if self.stretch > 1:
                    mixed = mixed + (self.stretch - 1) * factor * (mixed - part.mean(0))
                points = _replaced(points, key, mixed)
        return points
