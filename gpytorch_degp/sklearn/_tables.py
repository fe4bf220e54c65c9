"""scikit-learn's conventions for ``X``: its shape, its feature names, and columns chosen by name or position."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from ..tabular.frames import Table, as_array, as_frame


def check_table(estimator: Any, X: Any, *, reset: bool = False) -> Table:
    """With ``reset``, the table's columns become those that the estimator expects."""
    if as_frame(X) is None:
        records = isinstance(X, list | tuple) and len(X) > 0 and isinstance(X[0], Mapping)
        if records or (isinstance(X, Mapping) and not issparse(X)) or (isinstance(X, np.ndarray) and X.dtype.names):
            raise ValueError("Expected a data frame or a 2D array, got named records or columns. Pass pd.DataFrame(X).")
        X = as_array(X) if isinstance(X, list | tuple | np.ma.MaskedArray) else X
        X = check_array(X, accept_sparse="csc", dtype=None, ensure_all_finite=False, estimator=estimator)
    table = Table(X)
    problem = "" if table.names is None else _check_frame(table, None if reset else estimator._column_names)
    try:
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    except ValueError as error:
        raise ValueError(f"{error}{problem}") from None
    if problem:  # scikit-learn compares only names that are strings.
        raise ValueError(f"The feature names should match those that were passed during fit. {problem}")
    if reset:
        estimator._column_names = table.names
    return table


def positions_of(chosen: Any, labels: list[Any]) -> set[int]:
    """Where the columns that ``categorical_features`` gives by name, position or mask are."""
    chosen = [] if chosen is None else [chosen] if isinstance(chosen, str) else list(chosen)
    if len(chosen) == len(labels) and all(isinstance(name, bool | np.bool_) for name in chosen):
        return set(np.flatnonzero(chosen).tolist())
    for name in chosen:
        if isinstance(name, bool | np.bool_) or (name not in labels and name not in range(len(labels))):
            raise ValueError(f"Expected categorical_features to hold columns' names or positions, got {name!r}.")
    return {labels.index(name) if name in labels else int(name) for name in chosen}


def _check_frame(table: Table, expected: list[Any] | None) -> str:
    """How its columns differ from the expected ones, if they do."""
    shape, names = table.shape, table.labels
    if 0 in shape:
        raise ValueError(f"Expected at least one row and one column, got a table of shape {shape}.")
    if len(names) == 1 and expected != names and (found := [mark for mark in ";\t|" if mark in str(names[0])]):
        raise ValueError(
            f"Got a table of one column, named {names[0]!r}. Its file seems to be separated by {found[0]!r}: read it "
            f"with sep={found[0]!r}."
        )
    if expected is None or names == expected:
        return ""
    unseen, missing = [n for n in names if n not in expected], [n for n in expected if n not in names]
    if unseen or missing or len(names) != len(expected):
        problem = f"Columns not seen in fit: {unseen}. Columns missing: {missing}."
    else:
        position = next(i for i, pair in enumerate(zip(names, expected, strict=True)) if pair[0] != pair[1])
        problem = f"Expected column {expected[position]!r} at position {position}, got {names[position]!r}."
    return f"{problem} Pass the same columns in the same order."
