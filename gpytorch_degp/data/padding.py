"""Which positions of a batch of sequences are real, and which only pad it."""

import torch
from torch import Tensor

from . import rows as _rows
from .rows import Inputs

Key = str | int


def mask_key(x: Inputs) -> Key | None:
    """Where inputs keep their padding mask: under a name that ends in ``mask``, or in their only Boolean matrix."""
    named = [key for key, part in _rows.items(x) if str(key).endswith("mask") and part.dim() in (2, 3)]
    flags = (key for key, part in _rows.items(x) if part.dtype == torch.bool and part.dim() == 2)
    return "attention_mask" if "attention_mask" in named else next(iter(named), next(flags, None))


def real_tokens(tokens: Tensor, mask: Tensor | None, name: Key | None, padding_index: int | None) -> Tensor | None:
    """Which positions are not padding, if that is known. PyTorch's ``…padding_mask`` marks the others."""
    if mask is not None and mask.shape == tokens.shape:
        return (mask == 0) if str(name).endswith("padding_mask") else (mask != 0)
    return None if padding_index is None else tokens != padding_index


def real_positions(x: Inputs, padding_index: int | None) -> Tensor | None:
    """n×T, or n×K×T for K choices: by a mask, else by the padding token, else by steps that are not all zero."""
    parts, name = dict(_rows.items(x)), mask_key(x)
    if name is not None:
        return real_tokens(parts[name], parts[name], name, None)
    largest = max(parts.values(), key=Tensor.dim)
    if largest.is_floating_point():
        return (largest != 0).any(-1) if largest.dim() == 3 else None
    return real_tokens(largest, None, None, padding_index) if largest.dim() > 1 else None


def spans(real: Tensor) -> list[slice]:
    """For each row, the positions from its first real one to its last. A row with none keeps them all."""
    steps = real.reshape(len(real), -1, real.shape[-1]).any(1).byte()
    starts, stops = steps.argmax(1), steps.shape[1] - steps.flip(1).argmax(1)
    return [slice(*ends) for ends in zip(starts.tolist(), stops.tolist(), strict=True)]


def cropped(x: Inputs, real: Tensor, span: slice) -> Inputs:
    """``x`` with only these positions of each tensor that has one value or vector for each position of ``real``."""
    index = (slice(None),) * (real.dim() - 1) + (span,)
    return _rows.apply(lambda part: part[index] if part.shape[1 : real.dim()] == real.shape[1:] else part, x)
