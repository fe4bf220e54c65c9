"""What the cells of one column are: numbers, dates, categories or text, however they were typed."""

import re
import unicodedata
from collections import Counter
from datetime import date, timedelta
from numbers import Number
from typing import Any

import numpy as np

from .._internal.checks import require

# What pandas' readers take for a missing value, in lower case.
_MISSING = {"", "#n/a", "#n/a n/a", "#na", "-nan", "<na>", "n/a", "na", "nan", "nat", "none", "null"} | {
    sign + name for sign in ("", "-") for name in ("1.#ind", "1.#qnan")
}
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLEAR_DATE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[- ]{_MONTH}[- ]\d{{4}}|{_MONTH} \d\d?,? \d{{4}})([t ]\d\d?:.*)?"
)
_UNCLEAR_DATE = re.compile(rf"(\d\d?([-/.])\d\d?\2\d{{4}}|\d\d?/\d\d?/\d\d|\d\d?-{_MONTH}-\d\d)( \d\d?:.*)?")
_WHOLE_MONTH = re.compile(rf"\d{{4}}-(0[1-9]|1[0-2])|{_MONTH} \d{{4}}")
_CLOCK = re.compile(r"\d\d?:[0-5]\d(:[0-5]\d(\.\d+)?)?")
_DRESSED_NUMBER = re.compile(r"[-+−(]?[$€£¥]? ?[-−]?\d[\d.,'’ ]*(e[-+]?\d+)? ?[%$€£]?[-)]?")
_FEW_LEVELS = 20
_MIN_ROWS = 20  # In fewer, a column of distinct strings may still be a category.


class Cells:
    """One column as its distinct values, so that the work of parsing does not grow with the rows.

    Attributes:
        keys: Each distinct value as text, without regard to letter case and spaces. 1, 1.0 and "1" are all "1".
        codes: Each row's position in ``keys``, or -1 where it is missing.
    """

    def __init__(self, name: Any, values: Any) -> None:
        self.name, self._pandas = name, require("pandas", "sklearn")
        try:
            codes, distinct = self._pandas.factorize(np.asarray(values, dtype=object))
        except TypeError as error:
            raise TypeError(
                f"Expected one value in each cell of column {name!r}: an argument must be a string, a date or a "
                f"number, got {error}. Spread it over several columns, or drop it."
            ) from error
        keys = np.array([_key(value) for value in distinct], dtype=object)
        present = np.array([key not in _MISSING for key in keys], dtype=bool)
        self.keys, self._values = keys[present], distinct[present]
        self.codes = np.append(np.where(present, present.cumsum() - 1, -1), -1)[codes]
        self._counts = np.bincount(self.codes[self.codes >= 0], minlength=len(self.keys))
        self._typed = np.array([isinstance(value, str | bytes) for value in self._values], dtype=bool)
        self._numbers = np.array([_number(*pair) for pair in zip(self._values, self.keys, strict=True)], dtype=float)

    @property
    def has_text(self) -> bool:
        return bool(self._typed.any())

    def spread(self, values: np.ndarray, missing: float = np.nan) -> np.ndarray:
        """From a value for each key to a value for each row."""
        return np.concatenate([values, np.full((1, *values.shape[1:]), missing)])[self.codes]

    def kind(self) -> str:
        """What the column holds. Numbers or dates that cannot be read without a guess are an error."""
        total, parsed = self._counts.sum(), ~np.isnan(self._numbers)
        if not total:
            return "empty"
        if self._share(self._are_dates() | self._match(_UNCLEAR_DATE)) > 0.8:
            return "date"
        if parsed.all():
            coded = self._typed.all() and self._match(re.compile(r"\d+")).all()
            if not (coded and (len(self.keys) <= _FEW_LEVELS or self._match(re.compile(r"0\d+")).any())):
                return "number"
        elif self._are_spoilt_numbers(parsed):
            self._refuse("numbers", ~parsed, _FIX_NUMBERS + " If it is a category, name it in categorical_features.")
        distinct = len(set(self.keys)) / total if total >= _MIN_ROWS else 0
        if distinct > 0.5 and np.mean([key.count(" ") for key in self.keys]) >= 1:
            return "text"
        return "identifier" if distinct > 0.98 else "category"

    def numbers(self, *, parse: bool = True) -> np.ndarray:
        if (bad := np.isnan(self._numbers) | (self._typed & (not parse))).any():
            self._refuse("numbers", bad, _FIX_NUMBERS)
        return self.spread(self._numbers)

    def seconds(self) -> np.ndarray:
        """Since 1970, in UTC where a time zone is given."""
        clear = self._are_dates()
        values = [value.to_timestamp() if hasattr(value, "to_timestamp") else value for value in self._values[clear]]
        stamps = self._pandas.to_datetime(values, format="mixed", utc=True, errors="coerce")
        clear[clear] = ~stamps.isna()
        if not clear.all():
            fix = "Convert the column with pandas.to_datetime, giving the format where day and month could be swapped."
            self._refuse("dates such as 2024-01-31", ~clear, fix)
        return self.spread(to_seconds(stamps.tz_localize(None).to_numpy()))

    def _are_dates(self) -> np.ndarray:
        objects = [isinstance(v, date | np.datetime64 | self._pandas.Period) for v in self._values]
        # Among other values, 2010-11 is more likely a season than a month.
        return np.array(objects, dtype=bool) | self._match(_CLEAR_DATE) | self._match(_WHOLE_MONTH).all()

    def _are_spoilt_numbers(self, parsed: np.ndarray) -> bool:
        """Numbers with a few stray cells, or with decimal commas or units. "1", "2" and "3+" are a category."""
        share, dressed = self._share(parsed), parsed | self._match(_DRESSED_NUMBER)
        if self._share(dressed) > 0.9 and (len(self.keys) > _FEW_LEVELS or self._match(re.compile(r"-?\d+,\d+")).any()):
            return True
        if parsed.sum() > _FEW_LEVELS:
            return share > 0.9 or (~parsed).sum() <= 5
        return share > 0.5 and self._counts[~parsed].sum() <= max(1, self._counts.sum() // 100)

    def _match(self, pattern: re.Pattern[str]) -> np.ndarray:
        return np.array([pattern.fullmatch(key) is not None for key in self.keys], dtype=bool) & self._typed

    def _share(self, keys: np.ndarray) -> float:
        return self._counts[keys].sum() / self._counts.sum()

    def _refuse(self, expected: str, bad: np.ndarray, fix: str) -> None:
        rows = np.flatnonzero(self.spread(bad, 0))
        what = "text or dates" if expected == "numbers" else "other values"
        raise ValueError(
            f"Expected {expected}, but column {self.name!r} holds {what} in {len(rows)} row(s), the first of them "
            f"{self._values[self.codes[rows[0]]]!r} at position {rows[0]}. {fix}"
        )


_FIX_NUMBERS = "Correct those cells, or read the file with na_values=, decimal= or thousands=."


def to_seconds(values: np.ndarray) -> np.ndarray:
    """NumPy's dates or durations as floats, with NaN for NaT."""
    return (values - np.datetime64(0, "s") if values.dtype.kind == "M" else values) / np.timedelta64(1, "s")


def spelt_alike(values: np.ndarray) -> list[Any]:
    """Those of some distinct values that differ from another only in letter case or spaces."""
    counts = Counter(map(_key, values))
    return [value for value in values.tolist() if counts[_key(value)] > 1]


def _key(value: Any) -> str:
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    return " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())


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
