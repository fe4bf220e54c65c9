"""The UCI regression sets with their standard 90/10 splits.

A data folder holds one NAME.npz for each set, with arrays ``x`` (n×d), ``y`` (n) and ``test_index``
(one row of test positions for each split). A split trains on all other rows.
"""

from pathlib import Path

import numpy as np

SMALL = ("boston", "concrete", "energy", "wine", "yacht")
LARGE = ("kin8nm", "naval", "power", "protein")


def load(data_dir: str | Path, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, y and each split's test positions."""
    path = Path(data_dir) / f"{name}.npz"
    if not path.exists():
        raise FileNotFoundError(f"Expected {path}, with arrays x, y and test_index. Check --data-dir.")
    with np.load(path) as arrays:
        return arrays["x"].astype(float), arrays["y"].astype(float).ravel(), arrays["test_index"]


def split_rows(x: np.ndarray, y: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, ...]:
    """x_train, y_train, x_test, y_test."""
    return np.delete(x, test, 0), np.delete(y, test, 0), x[test], y[test]
