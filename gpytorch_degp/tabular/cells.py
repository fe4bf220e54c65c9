"""One column as its distinct values, so that the work of parsing does not grow with the rows."""

import re
import unicodedata
import warnings
from collections import Counter
from typing import Any, NoReturn

import numpy as np

from .._internal.checks import require
from .frames import Values

pandas = require("pandas", "sklearn")

# What pandas' readers take for a missing value, in lower case.
_GAPS = frozenset(
    {"", "#n/a", "#n/a n/a", "#na", "-nan", "<na>", "n/a", "na", "nan", "nat", "none", "null"}
    | {sign + name for sign in ("", "-") for name in ("1.#ind", "1.#qnan")}
)
FEW_LEVELS = 20
"""A column with more distinct values than this is unlikely to be a list of choices."""


class Cells:
    """The distinct values of a column.

    Args:
        column: The column.
        gaps: The spellings of a missing value.

    Attributes:
        values: Each distinct value that is not missing.
        keys: Each as text, without regard to letter case and spaces. 1, 1.0 and "1" are all "1".
        typed: Which of them came as text.
        counts: How many rows hold each.
        codes: Each row's position in ``keys``, or -1 where it is missing.
    """

    def __init__(self, column: Values, gaps: frozenset[str] = _GAPS) -> None:
        self.column, array = column, column.array
        try:
            codes, distinct = pandas.factorize(array if array.dtype.kind in "biuf" else _as_objects(array))
        except TypeError as error:
            raise TypeError(
                f"Expected one value in each cell of column {column.name!r}: an argument must be a string, a date or "
                f"a number, got {error}. Spread it over several columns, or drop it."
            ) from error
        keys = np.array([key_of(value) for value in distinct], dtype=object)
        present = np.array([key not in gaps for key in keys], dtype=bool)
        self.keys, self.values = keys[present], distinct[present]
        self.codes = np.append(np.where(present, present.cumsum() - 1, -1), -1)[codes]
        self.counts = np.bincount(self.codes[self.codes >= 0], minlength=len(self.keys))
        self.typed = self.are(str | bytes)

    def spread(self, values: np.ndarray, missing: float = np.nan) -> np.ndarray:
        """From a value for each key to a value for each row."""
        return np.concatenate([values, np.full((1, *values.shape[1:]), missing)])[self.codes]

    def are(self, kind: Any) -> np.ndarray:
        return np.array([isinstance(value, kind) for value in self.values], dtype=bool)

    def match(self, pattern: re.Pattern[str]) -> np.ndarray:
        """Which values are text of this form."""
        return np.array([pattern.fullmatch(key) is not None for key in self.keys], dtype=bool) & self.typed

    def share(self, keys: np.ndarray) -> float:
        """Of the rows that have a value."""
        return self.counts[keys].sum() / max(self.counts.sum(), 1)

    def example(self, keys: np.ndarray) -> str:
        """The first cell with one of these keys, and where it is."""
        row = int(self.spread(keys, 0).argmax())
        value = self.values[self.codes[row]]
        return (
            f"{value.item() if isinstance(value, np.generic) else value!r:.80} at position {self.column.position(row)}"
        )

    def refuse(self, expected: str, got: str, bad: np.ndarray, fix: str) -> NoReturn:
        raise ValueError(
            f"Expected {expected}, but column {self.column.name!r} holds {got} in {self.counts[bad].sum()} row(s), "
            f"the first of them {self.example(bad)}. {fix}"
        )

    def warn(self, got: str, keys: np.ndarray, consequence: str) -> None:
        warnings.warn(
            f"Column {self.column.name!r} holds {got}, such as {self.example(keys)}. {consequence}", stacklevel=2
        )


def key_of(value: Any) -> str:
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def spelt_alike(values: np.ndarray) -> list[Any]:
    """Those of some distinct values that differ from another only in letter case or spaces."""
    counts = Counter(map(key_of, values))
    return [value for value in values.tolist() if counts[key_of(value)] > 1]


def _as_objects(array: np.ndarray) -> np.ndarray:
    return (array.astype(f"{array.dtype.kind}8[us]") if array.dtype.kind in "mM" else array).astype(object)
