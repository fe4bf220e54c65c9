"""Any data frame, array or sparse matrix as columns of NumPy values."""

from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse

EXACT = 2**53
"""Whole numbers past it lose digits as floats."""


class Values(NamedTuple):
    """One column.

    Attributes:
        name: What to call it in a message.
        array: Its cells, in a numeric or date type wherever the column's own type says so, and else as objects.
        categorical: Whether its type says that it holds categories.
        zone: The time zone of a date type that has one. The array is then in UTC.
        positions: Where its rows are in the user's table, if some were left out.
    """

    name: Any
    array: np.ndarray
    categorical: bool = False
    zone: str | None = None
    positions: np.ndarray | None = None

    @classmethod
    def of(cls, name: Any, column: Any, positions: np.ndarray | None = None) -> "Values":
        series = nw.from_native(column, series_only=True, pass_through=True)
        if not isinstance(series, nw.Series):
            return cls(name, _tightened(as_array(column)), positions=positions)
        dtype = series.dtype
        if dtype.is_float():
            return cls(name, series.to_numpy(), positions=positions)
        categorical, zone = dtype in (nw.Categorical, nw.Enum), getattr(dtype, "time_zone", None)
        if zone is not None and ("(" in zone or "tzfile" in zone):  # No name that a later table could be read in.
            array, zone = _objects(series), None
        elif categorical or (dtype.is_integer() and series.null_count() and _has_long_numbers(series)):
            array = _objects(series)
        else:
            array = (series.cast(nw.Float64) if dtype == nw.Boolean and series.null_count() else series).to_numpy()
        return cls(name, _tightened(array), categorical, zone, positions)

    def position(self, row: int) -> int:
        return int(row if self.positions is None else self.positions[row])

    def refuse(self, expected: str, got: str, rows: np.ndarray, fix: str) -> NoReturn:
        """Raise an error that names the column, and the first cell of the rows that are marked."""
        first = int(rows.argmax())
        cell = self.array[first]
        shown = repr(str(cell)) if isinstance(cell, str) else str(cell)
        raise ValueError(
            f"Expected {expected}, but column {self.name!r} holds {got} in {rows.sum()} row(s), the first of them "
            f"{shown:.80} at position {self.position(first)}. {fix}"
        )


class Table:
    """A data frame of any library, or a checked array or sparse matrix.

    Attributes:
        names: A frame's column names, else None.
    """

    def __init__(self, native: Any, positions: np.ndarray | None = None) -> None:
        self.native, self._positions, self._frame = native, positions, as_frame(native)
        self.names: list[Any] | None = None if self._frame is None else list(self._frame.columns)
        self.shape: tuple[int, int] = native.shape if self._frame is None else self._frame.shape

    @property
    def labels(self) -> list[Any]:
        """What messages call the columns."""
        return self.names or list(range(self.shape[1]))

    @property
    def is_numeric_matrix(self) -> bool:
        return self._frame is None and self.native.dtype.kind in "biuf"

    def position(self, row: int) -> int:
        """Where a row is in the user's table."""
        return int(row if self._positions is None else self._positions[row])

    def take(self, rows: np.ndarray) -> "Table":
        return self if len(rows) == self.shape[0] else Table(take_rows(self.native, rows), rows)

    def __iter__(self) -> Iterator[Values]:
        if self._frame is not None:
            columns = self._frame.iter_columns()
        else:
            columns = iter((self.native.toarray() if scipy.sparse.issparse(self.native) else self.native).T)
        return (Values.of(name, column, self._positions) for name, column in zip(self.labels, columns, strict=True))


def as_frame(table: Any) -> Any:
    """The table in narwhals' interface, or None if it is not a data frame."""
    frame = nw.from_native(table, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"Expected a table that is in memory, got a {type(table).__name__}. Collect it first.")
    return frame if isinstance(frame, nw.DataFrame) else None


def as_array(values: Any) -> np.ndarray:
    """As `numpy.asarray`, which would drop a mask, and turn the numbers and gaps in a list with text into text."""
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        return np.ma.filled(values.astype(float if values.dtype.kind in "biuf" else object), np.nan)
    array = np.asarray(values)
    return np.array(values, dtype=object) if array.dtype.kind in "US" and isinstance(values, list | tuple) else array


def shape_of(values: Any) -> tuple[int, ...]:
    return tuple(values.shape) if hasattr(values, "shape") else as_array(values).shape


def take_rows(values: Any, rows: np.ndarray) -> Any:
    """These rows of a frame, series, array or list, in the type that they have there."""
    wrapped = nw.from_native(values, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.DataFrame | nw.Series):
        return wrapped[rows].to_native()
    if isinstance(values, list | tuple):
        return [values[row] for row in rows]
    return values.tocsr()[rows] if scipy.sparse.issparse(values) else as_array(values)[rows]


def _tightened(array: np.ndarray) -> np.ndarray:
    """Floats that are held as objects need not be parsed one by one."""
    floats = array.dtype == object and array.ndim == 1 and all(type(cell) is float for cell in array)
    return array.astype(float) if floats else array


def _objects(series: Any) -> np.ndarray:
    return np.fromiter(series.to_list(), object, len(series))


def _has_long_numbers(series: Any) -> bool:
    known = series.drop_nulls()
    return len(known) > 0 and max(int(known.max()), -int(known.min())) >= EXACT
