"""How the estimators of pickle formats 1 and 2 read a column that they were fitted on.

They know no units, read every time in UTC, match a level by its spelling alone, and reduce text to principal
components of its hashed words.
"""

import re
from datetime import date, timedelta
from numbers import Number
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer

from ..tabular.cells import Cells, pandas
from ..tabular.frames import Values

_WORDS = HashingVectorizer(n_features=2**13, token_pattern=r"\w+", alternate_sign=False, binary=True)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[- ]{_MONTH}[- ]\d{{4}}|{_MONTH} \d\d?,? \d{{4}})([t ]\d\d?:.*)?"
    rf"|\d{{4}}-(0[1-9]|1[0-2])|{_MONTH} \d{{4}}"
)
_CLOCK = re.compile(r"\d\d?:[0-5]\d(:[0-5]\d(\.\d+)?)?")


def read(column: Any, values: Values) -> np.ndarray:
    kind, array = column["kind"], values.array
    if array.dtype.kind in {"date": "M", "number": "biufm"}.get(kind, ""):
        return _seconds(array) if array.dtype.kind in "mM" else array.astype(np.float64)
    cells = _cells(values)
    if kind == "text":
        return cells.spread(_WORDS.transform([*cells.keys, ""])[:-1] @ column["components"].T, 0)
    if kind == "category":
        return _codes(cells, column["levels"])
    return _dates(cells) if kind == "date" else _numbers(cells)


def with_new_levels(cells: Cells, levels: list[str]) -> list[str]:
    _codes(cells := _cells(cells.column), levels)
    return levels + sorted(set(cells.keys).difference(levels))


def _cells(values: Values) -> Cells:
    """pandas' nullable numbers and flags went through float64, and other numbers and bytes through Python's types."""
    native, array = values.native, values.array
    if hasattr(native, "iloc") and not isinstance(native.dtype, np.dtype) and native.dtype.kind in "biuf":
        array = native.to_numpy(np.float64, na_value=np.nan)
    elif native is not None and not hasattr(native, "iloc"):
        array = np.asarray(native)
    if array.dtype.kind != "M":
        array = np.fromiter((str(cell) if isinstance(cell, bytes) else cell for cell in array.tolist()), object)
    return Cells(values._replace(array=array))


def _codes(cells: Cells, levels: list[str]) -> np.ndarray:
    positions = {level: position for position, level in enumerate(levels)}
    codes = np.array([positions.get(key, -1) for key in cells.keys], dtype=float)
    unpadded = (level for level in levels if not level.isdigit() or level == str(int(level)))
    numeric = any(level.lstrip("-").replace(".", "").isdigit() for level in unpadded)
    if len(codes) and (codes < 0).all() and not (cells.typed.any() or numeric):
        raise ValueError(
            f"Expected categories such as {levels[0]!r} in column {cells.column.name!r}, as in fit, got values such "
            f"as {cells.keys[0]}. Give the column the type that it had then."
        )
    return cells.spread(codes)


def _dates(cells: Cells) -> np.ndarray:
    clear = cells.are(date | np.datetime64 | pandas.Period) | cells.match(_DATE)
    values = [value.to_timestamp() if hasattr(value, "to_timestamp") else value for value in cells.values[clear]]
    stamps = pandas.to_datetime(values, format="mixed", utc=True, errors="coerce")
    clear[clear] = ~stamps.isna()
    if not clear.all():
        cells.refuse("dates such as 2024-01-31", "other values", ~clear, "Convert it with pandas.to_datetime.")
    return cells.spread(_seconds(stamps.tz_localize(None).to_numpy()))


def _numbers(cells: Cells) -> np.ndarray:
    numbers = np.array([_number(*pair) for pair in zip(cells.values, cells.keys, strict=True)], dtype=float)
    if (bad := np.isnan(numbers) | (cells.typed & cells.column.categorical)).any():
        cells.refuse("numbers", "text or dates", bad, "Correct those cells.")
    return cells.spread(numbers)


def _number(value: Any, key: str) -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Number | np.bool_):
        return float(value)  # type: ignore[arg-type]
    if _CLOCK.fullmatch(key):
        return sum(float(part) * unit for part, unit in zip(key.split(":"), (3600, 60, 1), strict=False))
    try:
        return np.nan if "_" in key else float({"true": "1", "false": "0"}.get(key, key))
    except ValueError:
        return np.nan


def _seconds(values: np.ndarray) -> np.ndarray:
    return (values - np.datetime64(0, "s") if values.dtype.kind == "M" else values) / np.timedelta64(1, "s")
