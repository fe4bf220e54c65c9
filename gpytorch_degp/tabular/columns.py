"""Reading a table into a matrix of floats, with errors that name the column.

Numbers stay as they are, a date becomes seconds, a category its position in a list, and a missing value NaN.
"""

import warnings
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from .._internal.checks import require
from .cells import Cells, to_seconds

UNSEEN = -1
"""The code of a category that was not in the training rows."""
_WORDS = HashingVectorizer(n_features=2**13, token_pattern=r"\w+", alternate_sign=False, binary=True)
_TOPICS = 24
_DENSE_COLUMNS, _DENSE_CELLS, _SPARSE_COMPONENTS = 1024, 10**7, 256
_IGNORED = {"empty": "has no values", "identifier": "has a different value in nearly every row, like an ID"}


class Column(TypedDict, total=False):
    """How one column is read. A wide sparse matrix counts as one column of the kind "sparse"."""

    kind: str
    levels: list[str]
    components: np.ndarray


def read_table(estimator: Any, table: Any, *, reset: bool = False, grow: bool = False) -> np.ndarray:
    """With ``reset``, the table's columns become those that the estimator expects. ``grow`` admits new categories."""
    names = list(table.columns) if hasattr(table, "columns") else None
    if names is None:
        table = _check_matrix(estimator, table)
    else:
        _check_frame(table, names, None if reset else estimator._column_names)
    validate_data(estimator, table, reset=reset, skip_check_array=True)
    if reset:
        estimator._column_names = names
    labels = names or list(range(table.shape[1]))
    forced = _positions(estimator.categorical_features, labels) if reset else set()
    if reset and _is_wide_and_sparse(table) and not forced:
        estimator._columns = [Column(kind="sparse", components=_components(table, _SPARSE_COMPONENTS))]
    elif reset:
        parts = enumerate(zip(labels, _split(table), strict=True))
        estimator._columns = [_describe(name, values, position in forced) for position, (name, values) in parts]
        if all(column["kind"] in _IGNORED for column in estimator._columns):
            raise ValueError(f"Expected a column to learn from, but each of {labels} is empty or an identifier.")
    if estimator._columns[0]["kind"] == "sparse":
        return np.asarray(check_array(table, accept_sparse="csr") @ estimator._columns[0]["components"].T, float)
    if grow:
        estimator._columns = list(map(_with_new_levels, estimator._columns, labels, _split(table)))
    try:
        return np.column_stack(list(map(_read, estimator._columns, labels, _split(table))))
    except ValueError:
        # MAPIE tries an estimator on one row of zeros, whatever its columns hold. That row is taken for an empty one.
        if isinstance(table, np.ndarray) and len(table) == 1 and table.dtype == float and not table.any():
            return np.full((1, len(matrix_layout(estimator._columns))), np.nan)
        raise


def matrix_layout(columns: list[Column]) -> list[Column]:
    """The description of each column of the matrix that `read_table` gives."""
    layout = []
    for column in columns:
        layout += [Column(kind=column["kind"])] * len(column["components"]) if "components" in column else [column]
    return layout


def read_numbers(name: str, values: Any, *, dates: bool = False) -> np.ndarray:
    """One column of numbers, or of dates if those are allowed, with NaN where a value is missing."""
    array = _as_array(values)
    if array.dtype.kind in "biufm" or (dates and array.dtype.kind == "M"):
        return to_seconds(array) if array.dtype.kind in "mM" else array.astype(np.float64)
    cells = Cells(name, _as_objects(array))
    return cells.seconds() if dates and cells.kind() == "date" else cells.numbers()


def _check_matrix(estimator: BaseEstimator, table: Any) -> Any:
    if isinstance(table, list | tuple) and np.asarray(table).dtype.kind in "US":
        table = np.array(table, dtype=object)  # NumPy would turn the numbers among the text into text.
    return check_array(table, accept_sparse="csc", dtype=None, ensure_all_finite=False, estimator=estimator)


def _check_frame(table: Any, names: list[Any], expected: list[Any] | None) -> None:
    if 0 in table.shape:
        raise ValueError(f"Expected at least one row and one column, got a table of shape {table.shape}.")
    if len(names) == 1 and expected != names and (found := [mark for mark in ";\t|" if mark in str(names[0])]):
        raise ValueError(
            f"Got a table of one column, named {names[0]!r}. Its file seems to be separated by {found[0]!r}: read it "
            f"with sep={found[0]!r}."
        )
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


def _positions(chosen: Any, labels: list[Any]) -> set[int]:
    positions = set()
    for name in () if chosen is None else [chosen] if isinstance(chosen, str) else chosen:
        if isinstance(name, bool | np.bool_) or (name not in labels and name not in range(len(labels))):
            raise ValueError(f"Expected categorical_features to hold columns' names or positions, got {name!r}.")
        positions.add(labels.index(name) if name in labels else int(name))
    return positions


def _is_wide_and_sparse(table: Any) -> bool:
    rows, width = table.shape
    return scipy.sparse.issparse(table) and width > _DENSE_COLUMNS and rows * width > _DENSE_CELLS


def _split(table: Any) -> Iterator[Any]:
    if scipy.sparse.issparse(table):
        table = table.toarray()
    if isinstance(table, np.ndarray):
        return iter(table.T)
    if hasattr(table, "iloc"):
        return (table.iloc[:, position] for position in range(table.shape[1]))
    return (table[name] for name in table.columns)


def _as_array(values: Any) -> np.ndarray:
    """The column in a numeric or date type of NumPy's wherever its own type says so."""
    if hasattr(values, "iloc") and not isinstance(values.dtype, np.dtype):
        if values.dtype.kind in "biuf":
            return values.to_numpy(np.float64, na_value=np.nan)
        return values.to_numpy("datetime64[us]" if values.dtype.kind == "M" else object)
    return np.asarray(values)


def _as_objects(array: np.ndarray) -> np.ndarray:
    return (array.astype("datetime64[us]") if array.dtype.kind == "M" else array).astype(object)


def _cells(name: Any, values: Any) -> Cells:
    return Cells(name, _as_objects(_as_array(values)))


def _is_categorical(values: Any) -> bool:
    return str(values.dtype).startswith(("category", "Categorical", "Enum", "dictionary"))


def _describe(name: Any, values: Any, forced: bool) -> Column:
    array, declared = _as_array(values), forced or _is_categorical(values)
    if array.dtype.kind == "c" or array.ndim > 1:
        raise ValueError(f"Expected one real number, date or string in each cell of column {name!r}, got {array[0]!r}.")
    if array.dtype.kind in "biufmM" and not declared and not np.isnan(array).all():
        return Column(kind="date" if array.dtype.kind == "M" else "number")
    cells = Cells(name, _as_objects(array))
    kind = "category" if declared and len(cells.keys) else cells.kind()
    if kind in _IGNORED:
        warnings.warn(f"Column {name!r} {_IGNORED[kind]}, so it is not used.", stacklevel=2)
    if kind == "text":
        return Column(kind=kind, components=_components(_WORDS.transform(sorted(cells.keys)), _TOPICS))
    return Column(kind=kind, levels=sorted(set(cells.keys))) if kind == "category" else Column(kind=kind)


def _components(matrix: Any, count: int) -> np.ndarray:
    matrix = check_array(matrix, accept_sparse="csr", dtype=np.float32)
    return TruncatedSVD(min(count, *matrix.shape), random_state=0).fit(matrix).components_


def _with_new_levels(column: Column, name: Any, values: Any) -> Column:
    if column["kind"] != "category":
        return column
    _read(column, name, values)
    new = set(_cells(name, values).keys).difference(column["levels"])
    return Column(kind="category", levels=column["levels"] + sorted(new))


def _read(column: Column, name: Any, values: Any) -> np.ndarray:
    kind = column["kind"]
    if kind in _IGNORED:
        return np.zeros(len(values))
    if kind in ("number", "date"):
        return _read_scale(kind, name, values)
    cells = _cells(name, values)
    if kind == "text":
        return cells.spread(_WORDS.transform([*cells.keys, ""])[:-1] @ column["components"].T, 0)
    positions = {level: position for position, level in enumerate(column["levels"])}
    codes = np.array([positions.get(key, UNSEEN) for key in cells.keys], dtype=float)
    numeric = any(level.lstrip("-").replace(".", "").isdigit() for level in map(_unpadded, column["levels"]))
    if len(codes) and (codes == UNSEEN).all() and not (cells.has_text or numeric):
        raise ValueError(
            f"Expected categories such as {column['levels'][0]!r} in column {name!r}, as in fit, got values such as "
            f"{cells.keys[0]}. Give the column the type that it had then."
        )
    return cells.spread(codes)


def _unpadded(level: str) -> str:
    """Blank for a code such as "007", which a column of numbers can no longer match."""
    return "" if level.isdigit() and level != str(int(level)) else level


def _read_scale(kind: str, name: Any, values: Any) -> np.ndarray:
    array = _as_array(values)
    if array.dtype.kind in ("M" if kind == "date" else "biufm"):
        numbers = read_numbers(name, array, dates=True)
    else:
        cells = Cells(name, _as_objects(array))
        numbers = cells.seconds() if kind == "date" else cells.numbers(parse=not _is_categorical(values))
    if len(bad := np.flatnonzero(np.isinf(numbers))):
        raise ValueError(
            f"Expected finite or missing values, but column {name!r} contains infinity in {len(bad)} row(s), the first "
            f"at position {bad[0]}. Replace it with NaN or a number."
        )
    return numbers


def missing_labels(y: Any) -> np.ndarray:
    """Which rows have no label. Text such as "NA" is a label like any other."""
    values = np.atleast_1d(np.asarray(y))
    missing = require("pandas", "sklearn").isna(values) if values.dtype == object else values != values
    return missing.any(tuple(range(1, missing.ndim)))


def empty_rows(columns: list[Column], x: np.ndarray, y: Any) -> np.ndarray:
    """Which rows have neither a target nor a cell, as a spreadsheet leaves them between and below the others."""
    missing = missing_labels(y)
    if len(missing) != len(x):
        return np.zeros(len(x), bool)
    zero_if_missing = [column["kind"] not in ("number", "date", "category") for column in matrix_layout(columns)]
    missing[missing] = np.where(zero_if_missing, x[missing] == 0, np.isnan(x[missing])).all(1)
    return missing


def check_target_rows(missing: np.ndarray, count: int) -> None:
    if len(missing) != count:
        raise ValueError(f"Found inconsistent numbers of samples: X has {count} rows, and y has {len(missing)}.")
    if missing.any():
        raise ValueError(
            f"Input y contains NaN: the target is missing in {missing.sum()} row(s), the first at position "
            f"{missing.argmax()}. Drop those rows."
        )
