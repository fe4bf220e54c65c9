"""What a few rows show about a user's networks."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from .._internal.modes import evaluating
from .._internal.random import seeded
from ..data import padding
from ..data import rows as _rows
from ..data.padding import Key
from ..data.rows import Inputs
from ..ensembles.last_layer import Trunk
from .inputs import Kind

_SHIFTS, _SHIFT_SIZE = 3, 30.0


@torch.no_grad()
def check_rows_apart(function: Callable[[Inputs], Tensor], x: Inputs, precision: torch.dtype) -> None:
    """Refuse a ``function`` whose outputs for a row, in evaluation mode, depend on the other rows."""
    with seeded(0):
        outputs = function(x)
        rows = slice(len(outputs) // 2, len(outputs) // 2 + 2)
        spread = (outputs - outputs.mean(0)).abs().max()
        tolerance = 0.01 * spread + 16 * torch.finfo(precision).eps * outputs.abs().max()
        apart = function(_rows.take(x, rows)).to(outputs)
        change = (apart - outputs[rows]).abs().max() if apart.shape == outputs[rows].shape else torch.inf
        if change <= tolerance or (function(_rows.take(x, rows)).to(outputs) - apart).abs().max() > tolerance:
            return  # A network that draws random numbers cannot be judged.
    raise ValueError(
        "Expected a row's outputs not to depend on the other rows of its batch, as predictions would then change with "
        "the batch. Give recurrent and attention layers batch_first=True, and batch norm its running statistics."
    )


@torch.no_grad()
def output_range(ensemble: nn.Module, x: Inputs) -> tuple[Tensor, Tensor]:
    """The least and the greatest value of each output, on the CPU, when the biases are moved far in both directions.

    Only an output with a bounded activation, such as a sigmoid or a softplus, stays in a narrow range.
    """
    biases = [parameter for name, parameter in ensemble.named_parameters() if name.endswith("bias")]
    moved = [parameter for parameter in biases or ensemble.parameters() if parameter.is_floating_point()]
    originals, outputs = [parameter.clone() for parameter in moved], []
    with evaluating(ensemble), seeded(0):
        for _ in range(_SHIFTS):
            shifts = [torch.randn_like(parameter) * (_SHIFT_SIZE if biases else 1.0) for parameter in moved]
            for sign in (1, -1):
                for parameter, original, shift in zip(moved, originals, shifts, strict=True):
                    parameter.copy_(original + sign * shift)
                outputs.append(ensemble(x).flatten(0, -2).nan_to_num().cpu())
    for parameter, original in zip(moved, originals, strict=True):
        parameter.copy_(original)
    return torch.cat(outputs).amin(0), torch.cat(outputs).amax(0)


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
        whole = trunk(x)
        if (bare := unless_refused(lambda: trunk(padding.cropped(x, real, spans[row])))) is None:  # noqa: B023
            return False
        whole = whole[:, spans[row]] if trunk.reads == "tokens" else whole
        tolerance = max(1e-4, 4 * torch.finfo(precision).eps) * whole.abs().max()
        return whole.shape == bare.shape and bool((whole - bare).abs().max() <= tolerance)
    return False


def unless_refused(call: Callable[[], Tensor]) -> Tensor | None:
    """The result, or None if a user's network rejects the shapes that it is tried on. Only running it can tell."""
    try:
        return call()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError, ValueError):
        return None


def made_up_row(batches: list[Inputs], kinds: dict[Key, Kind], padding_index: int | None) -> Inputs:
    """A row of the form of the first batch's, without padding, in which no value says anything of one training row."""
    x, generator = batches[0], torch.Generator().manual_seed(0)
    mask, named = padding.mask_key(x), [dict(_rows.items(batch)) for batch in batches]

    def made_up(key: Key) -> Tensor:
        parts = [batch[key].detach() for batch in named]
        row = torch.empty_like(parts[0][:1], device="cpu")
        if key == mask:
            return row.fill_(not str(key).endswith("padding_mask"))
        if kinds.get(key) == "text":
            reals = (padding.real_tokens(batch[key], batch.get(mask), mask, padding_index) for batch in named)
            return _made_up_tokens(row, parts, list(reals))
        low, high = min(part.min().item() for part in parts), max(part.max().item() for part in parts)
        # Whole numbers beside other inputs are indices or lengths, of which the least is valid in every column.
        if not row.is_floating_point() and len(named[0]) > 1 and kinds.get(key) != "images":
            return row.fill_(low)
        draws = torch.rand(row.shape, generator=generator, dtype=torch.float64, device="cpu")
        return row.copy_(low + (high - low) * draws)

    parts = {key: made_up(key) for key in named[0]}
    return parts[0] if isinstance(x, Tensor) else parts if isinstance(x, dict) else tuple(parts.values())


def _made_up_tokens(row: Tensor, parts: list[Tensor], reals: list[Tensor | None]) -> Tensor:
    """One token throughout, between any marks with which all rows begin and end: a network may insist on those."""
    texts = []
    for part, real in zip(parts, reals, strict=True):
        real = torch.ones_like(part, dtype=torch.bool) if real is None else real
        texts += [text[kept] for text, kept in zip(part.flatten(0, -2).cpu(), real.flatten(0, -2).cpu(), strict=True)]
    texts = [text for text in texts if len(text)] or [row.new_zeros(1)]
    tokens = torch.cat(texts).unique()
    marks = {end: texts[0][end] for end in (0, -1) if all(text[end] == texts[0][end] for text in texts)}
    row.fill_(next((token for token in tokens if token not in marks.values()), tokens[0]))
    for end, mark in marks.items():
        row[..., end] = mark
    return row
