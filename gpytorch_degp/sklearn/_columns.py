"""Reading a table: scikit-learn's validation, with errors that name the column."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data


def read_table(estimator: BaseEstimator, table: Any, *, reset: bool) -> np.ndarray:
    """The table as finite floats. With ``reset``, its columns become the ones the estimator expects."""
    names = list(table.columns) if hasattr(table, "columns") else None
    if names is not None:
        if not reset:
            _check_order(names, estimator._column_names)
        for position, name in enumerate(names):
            _check_numeric(name, table.iloc[:, position] if hasattr(table, "iloc") else table[name])
    try:
        values = validate_data(estimator, table, reset=reset, dtype=[np.float64, np.float32], ensure_all_finite=False)
    except ValueError as error:
        if names is None and "could not convert string" in str(error):
            for position, column in enumerate(np.asarray(table, dtype=object).T):
                _check_numeric(position, column, parse=True)
        raise
    for position, column in enumerate(values.T):
        if len(bad := np.flatnonzero(~np.isfinite(column))):
            raise ValueError(
                f"Expected finite values, but column {position if names is None else names[position]!r} contains "
                f"NaN or infinity in {len(bad)} row(s), the first at position {bad[0]}. Drop those rows, or put a "
                "SimpleImputer before the estimator."
            )
    if reset:
        estimator._column_names = names
    return values


def _check_order(names: list[Any], expected: list[Any] | None) -> None:
    if expected is None or names == expected:
        return
    unseen, missing = [n for n in names if n not in expected], [n for n in expected if n not in names]
    if unseen or missing or len(names) != len(expected):
        problem = f"Columns not seen in fit: {unseen}. Columns missing: {missing}."
    else:
        position = next(i for i, pair in enumerate(zip(names, expected, strict=True)) if pair[0] != pair[1])
        problem = f"Expected column {expected[position]!r} at position {position}, got {names[position]!r}."
    raise ValueError(
        f"The feature names should match those that were passed during fit. {problem} Pass the same columns in "
        "the same order."
    )


def _check_numeric(name: Any, column: Any, *, parse: bool = False) -> None:
    """Refuse text and dates. Text that reads as a number, such as a postcode, passes only with ``parse``."""
    values = np.asarray(column)
    if values.dtype.kind not in "OUSMm":
        return
    for value in values:
        if _is_text_or_date(value, parse):
            raise ValueError(
                f"Expected numbers, but column {name!r} holds text or dates, such as {value!r}. Convert it, or "
                "encode it with OneHotEncoder in a ColumnTransformer."
            )


def _is_text_or_date(value: Any, parse: bool) -> bool:
    if parse and isinstance(value, str):
        try:
            float(value)
        except ValueError:
            return True
        return False
    return isinstance(value, str | bytes | np.datetime64 | np.timedelta64) or hasattr(value, "isoformat")
