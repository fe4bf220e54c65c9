"""Numbers as people type them: ``12``, ``true``, ``12 kg``, ``$1,200``, ``45%``, ``08:30`` and durations."""

import re
import unicodedata
from collections import Counter
from datetime import timedelta
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from .cells import FEW_LEVELS, Cells, pandas
from .frames import Values

DURATION = "duration"
"""The unit of durations and times of day, which are read in seconds."""
_CLOCK = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?([ap])m)?")
_DAYS = re.compile(r"-?\d+ days?,? \+?\d\d?:\d\d:\d\d(\.\d+)?")  # A duration, as pandas and Python write it.
_QUANTITY = re.compile(
    r"(?P<sign>[-+]?)(?P<before>[a-z]{0,2}[^\w\s.+-]|[a-z]{2,3}\.? ?|) ?"
    r"(?P<digits>[-+]?(\d{1,3}(,\d{3})+|\d+|(?=\.))(\.\d+)?(e[-+]?\d+)?) ?"
    r"(?P<after>([^\W\d_]|[%°$€£¥₹])([^\W\d_]|[/°. ]){0,14}[23]?|)"
)
# Beside the first of these currencies, a comma groups thousands.
_POINT_CURRENCIES = {"$", "us$", "£", "¥", "₹", "usd", "gbp", "jpy", "cny", "inr", "aud", "nzd", "hkd", "sgd", "rs"}
_CURRENCIES = _POINT_CURRENCIES | {"eur", "cad", "chf", "sek", "nok", "dkk", "kr", "pln", "czk", "brl", "mxn", "zar"}
_THOUSANDS_POINT = re.compile(r"\D*[1-9]\d{0,2}\.\d{3}\D*")
_DRESSED = re.compile(r"[-+−(]?[$€£¥]? ?[-−]?\d[\d.,'’ ]*(e[-+]?\d+)? ?[%$€£]?[-)]?")
_DECIMAL_COMMA = re.compile(r"\D?-?\d+,\d+ ?\D?")
_FIX = "Correct those cells, or read the file with na_values=, decimal= or thousands=."


class Quantity(NamedTuple):
    """One cell. ``commas`` is "sure" if they group thousands, "unsure" if one could be a decimal comma, else ""."""

    value: float
    unit: str = ""
    commas: str = ""


class Quantities:
    """What each distinct value of a column is as a number.

    Args:
        cells: The column.
        thousands: Whether the comma in ``1,200`` groups thousands. By default the other cells have to show it.

    Attributes:
        values: NaN where a value is not a number.
        unit: The commonest unit, which is "" for plain numbers.
    """

    def __init__(self, cells: Cells, thousands: bool | None = None) -> None:
        parts = [_quantity(value, key) for value, key in zip(cells.values, cells.keys, strict=True)]
        commas = np.array([part.commas for part in parts], dtype=str)
        self.thousands = bool((commas == "sure").any()) if thousands is None else thousands
        self.values = np.array([part.value for part in parts], dtype=float)
        self.values[(commas == "unsure") & (not self.thousands)] = np.nan
        self._cells, self._units = cells, np.array([part.unit for part in parts], dtype=str)
        counts = Counter[str]()
        for unit, count in zip(
            self._units[self.values == self.values].tolist(), cells.counts[self.values == self.values], strict=True
        ):
            counts[unit] += count
        self.unit = max(sorted(counts), key=counts.__getitem__, default="")

    def in_unit(self, unit: str) -> np.ndarray:
        """Which values are numbers in this unit. A typed 0 needs none."""
        bare_zero = (self.values == 0) & (self._units == "") & self._cells.typed
        return ~np.isnan(self.values) & ((self._units == unit) | bare_zero)

    def read(self, unit: str) -> np.ndarray:
        """Each row's number, or an error."""
        if (bad := ~self.in_unit(unit)).any():
            if unit or (self._units[bad] == DURATION).all():
                got = "values of another kind or unit"
                self._cells.refuse(_plural(unit), got, bad, "Give every cell the same unit, in fit and afterwards.")
            self._cells.refuse("numbers", "text or dates", bad, _FIX)
        return self._cells.spread(self.values)

    def fill_the_column(self) -> bool:
        """Whether it is a column of numbers. Numbers that cannot be read without a guess are an error."""
        cells, good = self._cells, self.in_unit(self.unit)
        if self.unit not in ("", DURATION, *_POINT_CURRENCIES) and good.all() and not self.thousands:
            points, doubtful = np.array(["." in key for key in cells.keys]), cells.match(_THOUSANDS_POINT)
            if doubtful.any() and not points.all() and (doubtful == points).all():
                cells.refuse("numbers", "points that could mark decimals or thousands", doubtful, _FIX)
        if good.all():
            return True
        dressed = cells.share(good | cells.match(_DRESSED)) > 0.9
        if dressed and (len(cells.keys) > FEW_LEVELS or cells.match(_DECIMAL_COMMA).any()):
            spoilt = True
        elif good.sum() > FEW_LEVELS:
            spoilt = cells.share(good) > 0.9 or (~good).sum() <= 5
        else:  # "1", "2" and "3+" are a category.
            spoilt = cells.share(good) > 0.5 and cells.counts[~good].sum() <= max(1, cells.counts.sum() // 100)
        if spoilt:
            fix = f"{_FIX} If it is a category, name it in categorical_features."
            cells.refuse(_plural(self.unit), "text or dates", ~good, fix)
        return False


def resemble_quantities(cells: Cells) -> bool:
    """Whether text that is not read as numbers seems to hold amounts, as ``2 kg`` beside ``500 g`` does."""
    if cells.share(cells.match(_DRESSED)) > 0.9:
        return True
    if cells.share(cells.match(re.compile(r"(-?\d+([.,]\d+)? ?[^\d\s.,+-]{1,8} ?){1,3}"))) > 0.9:
        return len(cells.keys) > FEW_LEVELS or all(" " in key for key in cells.keys)
    # After a word, numbers that leave few gaps are labels: "store 1", "store 2" and so on.
    parts = [re.fullmatch(r"(\D+ )(\d+\.?\d*)", key) for key in cells.keys]
    if len(parts) <= FEW_LEVELS or not all(parts) or len({part[1] for part in parts if part}) > 1:
        return False
    numbers = np.array([float(part[2]) for part in parts if part])
    return bool((numbers % 1).any() or np.ptp(numbers) > 1.5 * len(numbers))


def unit_of(column: Values) -> str:
    kind = column.array.dtype.kind
    return "" if kind in "biuf" else DURATION if kind == "m" else Quantities(Cells(column)).unit


def read_quantities(column: Values, unit: str | None = None, thousands: bool | None = None) -> np.ndarray:
    """A column of numbers as floats, with NaN where one is missing. By default any one unit is accepted."""
    kind = column.array.dtype.kind
    if kind in "biuf" and not unit:
        return column.array.astype(np.float64)
    if kind == "m" and unit in (None, DURATION):
        return column.array / np.timedelta64(1, "s")
    cells = Cells(column)
    if column.categorical and unit is not None and cells.typed.any():
        cells.refuse("numbers", "text or dates", cells.typed, "Give the column the type that it had in fit.")
    quantities = Quantities(cells, thousands)
    return quantities.read(quantities.unit if unit is None else unit)


def _plural(unit: str) -> str:
    return "durations" if unit == DURATION else f"numbers in {unit!r}" if unit else "numbers"


def _quantity(value: Any, key: str) -> Quantity:
    if isinstance(value, timedelta | np.timedelta64):
        return Quantity(pandas.Timedelta(value).total_seconds(), DURATION)
    if isinstance(value, Number | np.bool_):
        return Quantity(float(value))  # type: ignore[arg-type]
    key = {"true": "1", "false": "0"}.get(key, key).replace("−", "-")
    if clock := _CLOCK.fullmatch(key):
        hours = float(clock[1]) % 12 + 12 * (clock[4] == "p") if clock[4] else float(clock[1])
        return Quantity(3600 * hours + 60 * float(clock[2]) + float(clock[3] or 0), DURATION)
    if _DAYS.fullmatch(key):
        return Quantity(pandas.Timedelta(key).total_seconds(), DURATION)
    try:
        return Quantity(np.nan if "_" in key else float(key))
    except ValueError:
        return _with_unit(key)


def _with_unit(key: str) -> Quantity:
    """Any word after a number is its unit. Before it only a currency is, since "A 12" and "lot 7" are labels."""
    if (match := _QUANTITY.fullmatch(key)) is None or not match["digits"].strip("+-")[:1].strip("e"):
        return Quantity(np.nan)
    before, digits = match["before"].rstrip(". "), match["digits"]
    if before and before not in _CURRENCIES and unicodedata.category(before[-1]) != "Sc":
        return Quantity(np.nan)
    after = match["after"].rstrip(".")
    after = after.removesuffix("s") if len(after) > 2 and after.isalpha() else after  # 1 day, 2 days.
    if after in ("st", "nd", "rd", "th"):
        return Quantity(np.nan)
    sure = digits.count(",") > 1 or "." in digits or (before or after) in _POINT_CURRENCIES
    value = float(digits.replace(",", "")) * (-1 if match["sign"] == "-" else 1)
    return Quantity(value, f"{before} {after}".strip(), "" if "," not in digits else "sure" if sure else "unsure")
