"""Reading what `fit` is told about each row besides its cells and targets."""

from hashlib import blake2b
from typing import Any

import numpy as np

from .cells import Cells
from .columns import read_numbers


def read_metadata(
    count: int, sample_weight: Any = None, groups: Any = None, times: Any = None
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """Weights, groups and times as numbers."""
    return (
        read_weights(sample_weight, count),
        None if groups is None else _read_groups(_one_each("groups", groups, count)),
        None
        if times is None
        else _finite("times", read_numbers("times", _one_each("times", times, count), dates=True)),
    )


def read_weights(sample_weight: Any, count: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(count)
    values = np.full(count, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = _finite("sample_weight", read_numbers("sample_weight", _one_each("sample_weight", values, count)))
    if len(bad := np.flatnonzero(weights < 0)):
        raise ValueError(f"Expected sample_weight of at least 0, got {weights[bad[0]]:g} at position {bad[0]}.")
    if not weights.any():
        raise ValueError("Expected some sample_weight above zero, but all weights are zero.")
    return weights


def read_validation_mask(validation: Any, count: int) -> np.ndarray:
    mask = (
        np.asarray(validation) if np.ndim(validation[0] if isinstance(validation, tuple) else 0) == 0 else np.empty(0)
    )
    if mask.dtype != bool or mask.shape != (count,):
        raise ValueError(
            f"Expected validation to be (X, y), (X, y, sample_weight), or {count} booleans that mark the rows to hold "
            f"out, got a {type(validation).__name__}."
        )
    if mask.all() or not mask.any():
        raise ValueError(f"Expected validation to mark some rows but not all, got {mask.sum()} of {count}.")
    return mask


def _one_each(name: str, values: Any, count: int) -> Any:
    values = values if hasattr(values, "iloc") else np.asarray(values)
    if values.shape != (count,):
        raise ValueError(f"Expected {name} to have one value for each of {count} rows, got the shape {values.shape}.")
    return values


def _finite(name: str, values: np.ndarray) -> np.ndarray:
    if len(bad := np.flatnonzero(~np.isfinite(values))):
        raise ValueError(f"Expected {name} for every row, got {len(bad)} missing or infinite, the first at {bad[0]}.")
    return values


def _read_groups(groups: Any) -> np.ndarray:
    """Labels are hashed, so that a group has the same number in every call of `partial_fit`."""
    cells = Cells("groups", groups)
    hashes = [int.from_bytes(blake2b(key.encode(), digest_size=6).digest()) for key in cells.keys]
    return _finite("groups", cells.spread(np.array(hashes, dtype=float)))
