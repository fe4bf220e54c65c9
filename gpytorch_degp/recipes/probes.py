"""What a few rows show about a user's networks."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch import Tensor

from .._internal.random import seeded
from ..data import padding
from ..data import rows as _rows
from ..data.rows import Inputs
from ..ensembles.last_layer import Trunk

_RESHAPES = ("View", "Reshape", "Squeeze", "Unsqueeze", "UnsafeView", "Stack", "ToCopy", "Clone", "Alias", "Select")
_BOUNDED = ("Sigmoid", "Tanh", "Softplus", "Relu", "Exp", "Softmax", "Hardtanh", "Clamp", "Abs")


@torch.no_grad()
def warn_if_rows_mix(function: Callable[[Inputs], Tensor], x: Inputs, outputs: Tensor, precision: torch.dtype) -> None:
    """``outputs`` is ``function(x)`` in evaluation mode, with the rows first."""
    rows = slice(len(outputs) // 2, len(outputs) // 2 + 2)
    spread = (outputs - outputs.mean(0)).abs().max()
    tolerance = 0.01 * spread + 16 * torch.finfo(precision).eps * outputs.abs().max()
    with seeded(0):
        apart = function(_rows.take(x, rows)).to(outputs)
        change = (apart - outputs[rows]).abs().max() if apart.shape == outputs[rows].shape else torch.inf
        if change <= tolerance or (function(_rows.take(x, rows)).to(outputs) - apart).abs().max() > tolerance:
            return  # A network that draws random numbers cannot be judged.
    warnings.warn(
        "A row's outputs depend on the other rows of its batch, so predictions will change with the batch. Give "
        "recurrent and attention layers batch_first=True, and batch norm its running statistics.",
        stacklevel=5,
    )


def final_activation(outputs: Tensor) -> str:
    """The function that bounds these outputs, such as ``"sigmoid"``, from their graph. Without one it is "none"."""
    node = outputs.grad_fn
    while node is not None and (name := node.name().partition("Backward")[0]) in _RESHAPES:
        node = node.next_functions[0][0]
    return name.lower() if node is not None and name in _BOUNDED else "none"


@torch.no_grad()
def ignores_padding(trunk: Trunk, batches: Iterable[Inputs], precision: torch.dtype) -> bool:
    """Whether the first batch with any padding has a shortest row whose features are the same without it."""
    for x in batches:
        if (real := trunk.real_positions(x)) is None:
            return False
        spans = padding.spans(real)
        row = min(range(len(spans)), key=lambda row: spans[row].stop - spans[row].start)
        if spans[row] == slice(0, real.shape[-1]):
            continue
        x = _rows.take(x, slice(row, row + 1))
        with suppress(RuntimeError, IndexError, ValueError):  # The network may insist on one length.
            whole, bare = trunk(x), trunk(padding.cropped(x, real, spans[row]))
            whole = whole[:, spans[row]] if trunk.reads == "tokens" else whole
            tolerance = max(1e-4, 4 * torch.finfo(precision).eps) * whole.abs().max()
            return whole.shape == bare.shape and bool((whole - bare).abs().max() <= tolerance)
        return False
    return False


def made_up_row(x: Inputs) -> Inputs:
    """A row of the form of the first of ``x``, with noise for its real values and one token for those in its middle."""
    generator, mask = torch.Generator().manual_seed(0), padding.mask_key(x)

    def made_up(key: padding.Key, part: Tensor) -> Tensor:
        row = part[:1].detach().cpu().clone()
        if key == mask or row.dim() < 2:
            return row
        if row.is_floating_point():
            low, high = part.cpu().double().aminmax(dim=0)
            return torch.lerp(low, high, torch.rand(row.shape, generator=generator, dtype=torch.float64)).to(row)
        # Tokens that every row has are the tokenizer's marks, on which a network may insist.
        values = part.flatten(1).cpu()
        marks = torch.stack([(values == token).any(1).all() for token in row.flatten()]).view(row.shape)
        return row.where(marks, values.max())

    parts = {key: made_up(key, part) for key, part in _rows.items(x)}
    return parts[0] if isinstance(x, Tensor) else parts if isinstance(x, dict) else tuple(parts.values())
