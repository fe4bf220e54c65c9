"""Recognising rows that are exactly equal."""

import hashlib

import torch
from torch import Tensor


def row_hashes(rows: Tensor) -> list[bytes]:
    """A digest of each row of an n×d tensor on the CPU."""
    return [hashlib.sha256(row).digest() for row in rows.contiguous().view(torch.uint8).numpy()]
