"""How a likelihood's settings are stored: its unit, and the families of a `TargetLikelihood`."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_FAMILY = "setting_family_"
_BASES = ("symmetric", "skewed", "positive", "count", "binary")
_FLAGS = ("whole", "may_skew", "coarse")
_OPTIONAL_SHAPES = {"nonzero_logit": (), "exposure": (), "declared": (2,), "skew": (3, 3), "modes": (3, 3)}
"""The largest shape of each field that may be None. Its entry is padded to that, and has its length first."""
_INFINITE = 1e300  # Stands for infinity, which averaging two state dicts could turn into NaN.
_RENAMED_IN_4 = {"gate": "nonzero_logit", "widest": "max_log_variance"}


def add_log_unit(state: dict[str, Any], prefix: str) -> None:
    """Up to version 2, likelihoods took the targets as they came."""
    state.setdefault(f"{prefix}setting_log_unit", torch.zeros((), dtype=torch.float64))


def upgrade_family(fields: dict[str, Any]) -> dict[str, Any]:
    """A family's fields under today's names. Those that an older version lacks are off by default."""
    return {_RENAMED_IN_4.get(name, name): value for name, value in fields.items()}


def family_entries(families: Sequence[dict[str, Any]], prefix: str) -> dict[str, torch.Tensor]:
    """For each field a float64 tensor with a row for each target. No shape depends on what was fitted."""
    rows = {name: np.array([_as_numbers(name, fields[name]) for fields in families]) for name in families[0]}
    return {prefix + _FAMILY + name: torch.from_numpy(row.clip(-_INFINITE, _INFINITE)) for name, row in rows.items()}


def pop_families(state: dict[str, Any], prefix: str) -> list[dict[str, Any]]:
    """Take each target's fields out of a state dict. The list is empty if it holds none."""
    start = prefix + _FAMILY
    entries = {key.removeprefix(start): state.pop(key) for key in list(state) if key.startswith(start)}
    if (texts := state.pop(f"{prefix}setting_families", None)) is not None:  # Version 3 stored the bytes of JSON.
        return [upgrade_family(json.loads(bytes(text))) for text in texts.round().long().tolist()]
    columns = [[_from_numbers(name, row) for row in rows.cpu().double().numpy()] for name, rows in entries.items()]
    return [dict(zip(entries, values, strict=True)) for values in zip(*columns, strict=True)]


def _as_numbers(name: str, value: Any) -> np.ndarray:
    if name not in _OPTIONAL_SHAPES:
        return np.array(_BASES.index(value) if name == "base" else value, dtype=np.float64)
    numbers, given = np.zeros(1 + math.prod(_OPTIONAL_SHAPES[name])), np.ravel([] if value is None else value)
    numbers[: 1 + len(given)] = len(given), *given
    return numbers


def _from_numbers(name: str, numbers: np.ndarray) -> Any:
    numbers = np.where(np.abs(numbers) > _INFINITE / 2, np.copysign(np.inf, numbers), numbers)
    if name == "base":
        return _BASES[round(numbers.item())]
    if name not in _OPTIONAL_SHAPES:
        return numbers.item() > 0.5 if name in _FLAGS else numbers.item()
    shape, given = _OPTIONAL_SHAPES[name], numbers[1 : 1 + round(numbers[0])]
    if not len(given):
        return None
    return given.reshape(-1, *shape[1:]).tolist() if shape else given.item()
