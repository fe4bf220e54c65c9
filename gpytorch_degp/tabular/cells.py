"""One column as its distinct values, so that the work of parsing does not grow with the rows."""

import re
import unicodedata
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from .._internal.checks import require
from .frames import Values

pandas = require("pandas", "sklearn")

GAPS = frozenset(
    {"", "#n/a", "#n/a n/a", "#na", "-nan", "<na>", "n/a", "na", "nan", "nat", "none", "null"}
    | {sign + name for sign in ("", "-") for name in ("1.#ind", "1.#qnan")}
)
"""What pandas' readers take for a missing value, in lower case."""
BLANKS, NO_GAPS = frozenset({""}), frozenset[str]()
FEW_LEVELS = 20
"""A column with more distinct values than this is unlikely to be a list of choices."""


class Cells:
    """The distinct values of a column.

    Args:
        column: The column.
        gaps: The keys that stand for a missing value.

    Attributes:
        values: Each distinct value that is not missing.
        keys: Each as text, without regard to letter case and spaces. 1, 1.0 and "1" are all "1".
        typed: Which of them came as text.
        counts: How many rows hold each.
        codes: Each row's position in ``keys``, or -1 where it is missing.
    """

    def __init__(self, column: Values, gaps: frozenset[str] = GAPS) -> None:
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

    @cached_property
    def spellings(self) -> np.ndarray:
        """Each value as text in its own letter case, without stray spaces."""
        return np.array([spelling_of(value) for value in self.values], dtype=object)

    @property
    def are_varied(self) -> bool:
        """Whether there are too many distinct values, or too few repeats, for a list of choices."""
        return len(self.keys) > np.clip(self.counts.sum() / 2, 5, FEW_LEVELS)

    def spread(self, values: np.ndarray, missing: float = np.nan) -> np.ndarray:
        """From a value for each key to a value for each row."""
        return np.concatenate([values, np.full((1, *values.shape[1:]), missing)])[self.codes]

    def are(self, kind: Any) -> np.ndarray:
        return np.array([isinstance(value, kind) for value in self.values], dtype=bool)

    def match(self, pattern: re.Pattern[str]) -> np.ndarray:
        """Which values are text whose key has this form."""
        return np.array([pattern.fullmatch(key) is not None for key in self.keys], dtype=bool) & self.typed

    def share(self, keys: np.ndarray) -> float:
        """Of the rows that have a value."""
        return self.counts[keys].sum() / max(self.counts.sum(), 1)

    def refuse(self, expected: str, got: str, bad: np.ndarray, fix: str) -> NoReturn:
        """Raise an error that names the first cell with one of the ``bad`` keys."""
        self.column.refuse(expected, got, self.spread(bad, 0) > 0, fix)


def text_of(value: Any) -> str:
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def spelling_of(value: Any) -> str:
    return " ".join(unicodedata.normalize("NFC", text_of(value)).split())


def key_of(value: Any) -> str:
    return " ".join(unicodedata.normalize("NFKC", text_of(value)).casefold().split())


def _as_objects(array: np.ndarray) -> np.ndarray:
    return (array.astype(f"{array.dtype.kind}8[us]") if array.dtype.kind in "mM" else array).astype(object)
