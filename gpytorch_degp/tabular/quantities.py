"""Numbers as people type them: ``12``, ``true``, ``12 kg``, ``$1,200``, ``45%``, ``08:30`` and durations."""

import re
import unicodedata
from collections import Counter
from datetime import timedelta
from numbers import Number
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from .cells import FEW_LEVELS, Cells, pandas, spelling_of
from .frames import Values

DURATION = "duration"
"""The unit of durations and times of day, which are read in seconds."""
_QUANTITY = re.compile(
    r"(?P<sign>[-+]?)(?P<before>[a-z]{0,2}[^\w\s.+-]|[^\W\d_]{2,20}\.? ?|) ?"
    r"(?P<digits>[-+]?((\d{1,3}(,\d{3})+|\d+)(\.\d+|\.$)?|\.\d+)(e[-+]?\d+)?) ?"
    r"(?P<after>([^\W\d_]|[%°$€£¥₹])([^\W\d_]|[/°. ]){0,14}[23]?|)",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?([ap])\.?m\.?)?")
_DAYS = re.compile(r"-?\d+ days?,? \+?\d\d?:\d\d:\d\d(\.\d+)?")  # A duration, as pandas and Python write it.
# Beside the first of these currencies, a comma groups thousands.
_POINT_CURRENCIES = {"$", "us$", "£", "¥", "₹", "usd", "gbp", "jpy", "cny", "inr", "aud", "nzd", "hkd", "sgd", "rs"}
_CURRENCIES = _POINT_CURRENCIES | {"eur", "cad", "chf", "sek", "nok", "dkk", "kr", "pln", "czk", "brl", "mxn", "zar"}
# Letter case tells mW from MW and Mb from MB. In these units, and in words, it tells nothing.
_CASELESS_UNIT = re.compile(
    r"kg|km|cm|lb|oz|ft|in|mi|h|hr|min|sec|day|yr|pc|mph|km/h|m/s|[ck]?m[23]|sq ?ft|kwh?|hp|rpm|bpm|ppm|kcal|l|°[cf]"
    r"|hour|week|year|mile|inch|feet|acre|item|unit|euro|[^\W\d_]{5,}"
)
_THOUSANDS_POINT = re.compile(r"\D*[1-9]\d{0,2}\.\d{3}\D*")
# What a person reads as an amount, such as "(1 200)", "1,5", "<0.5" and "1h 30m".
_DIGITS = r"(\d{1,3}([.,'’ ]\d\d\d?)*[.,'’ ]\d{3}|\d+)([.,]\d+)?"
_AMOUNT = re.compile(
    rf"[-+−(<>≤≥~]? ?[$€£¥₹]? ?[-−]?{_DIGITS}( ?[^\d\s.,+-]{{1,8}} ?{_DIGITS}){{0,2}} ?[^\d\s.,-]{{0,8}}-?"
    r"|\d+:\d\d\.\d+"
)
_DECIMAL_COMMA = re.compile(r"\D?-?\d+,\d+ ?\D?")
_MAX_UNITS = 6
_FIX = "Correct those cells, or read the file with na_values=, decimal= or thousands=."


class NumberFormat(TypedDict, total=False):
    """How numbers are read.

    Attributes:
        unit: What is typed beside each number, or `DURATION`. None accepts both plain numbers and durations.
        thousands: Whether the comma in ``1,200`` groups thousands.
        any_case: Whether the unit's letter case is overlooked, whatever the unit.
        two_part_times: ``08:30`` is in hours and minutes, but beside times that have seconds it could be in minutes
            and seconds. So one of the two is refused: these, or "only" those with seconds. "accepted" refuses those
            from 24:00 on, and "hours" none.
    """

    unit: str | None
    thousands: bool
    any_case: bool
    two_part_times: Literal["refused", "only", "accepted", "hours"]


def describe_numbers(column: Values, *, label: bool = False) -> NumberFormat:
    """The format that most of the cells have. With ``label``, a word before the number may be its unit."""
    if (kind := column.array.dtype.kind) in "biuf":
        return NumberFormat(unit="", thousands=False, any_case=False, two_part_times="accepted")
    if kind == "m":
        has_seconds = (np.nan_to_num(column.array / np.timedelta64(1, "s")) % 60).any()
        times: Any = "refused" if has_seconds else "accepted"
        return NumberFormat(unit=DURATION, thousands=False, any_case=False, two_part_times=times)
    return _Quantities(Cells(column)).commonest_format(label=label)


def are_numbers(cells: Cells) -> bool:
    """Whether the column is one of numbers. Amounts that cannot be read without a guess are an error."""
    quantities = _Quantities(cells)
    form = quantities.commonest_format()
    good = quantities.readable(form)
    if form["unit"] not in ("", DURATION, *_POINT_CURRENCIES) and good.all() and not form["thousands"]:
        points, doubtful = np.array(["." in key for key in cells.keys]), cells.match(_THOUSANDS_POINT)
        if doubtful.any() and not points.all() and (doubtful == points).all():
            cells.refuse("numbers", "points that could mark decimals or thousands", doubtful, _FIX)
    if not good.all() and (_has_strays(cells, good) or _are_amounts(cells, quantities.are_amounts)):
        fix = f"Give every cell one unit. {_FIX} If it is a category, name it in categorical_features."
        cells.refuse(_plural(form), "text, dates or other units", ~good, fix)
    return bool(good.all())


def read_quantities(column: Values, form: NumberFormat) -> np.ndarray:
    """A column of numbers as floats, with NaN where one is missing."""
    kind = column.array.dtype.kind
    if kind in "biuf" and not form["unit"]:
        return column.array.astype(np.float64)
    if kind == "m" and form["unit"] in (None, DURATION):
        return column.array / np.timedelta64(1, "s")
    cells = Cells(column)
    if column.categorical and cells.typed.any():
        cells.refuse("numbers", "text or dates", cells.typed, "Give the column the type that it had in fit.")
    quantities = _Quantities(cells, any_case=form["any_case"])
    if (bad := ~quantities.readable(form)).any():
        fix = f"Give every cell one unit, in fit and afterwards. {_FIX}"
        cells.refuse(_plural(form), "text, dates or other units", bad, fix)
    quantities.check_times(form)
    return cells.spread(quantities.values)


def unit_of(column: Values) -> str:
    return describe_numbers(column)["unit"] or ""


def read_amounts(column: Values, unit: str | None = None) -> np.ndarray:
    """Targets, weights or exposures in this unit, or in any one. Their size counts, so ``3:45`` is refused."""
    form = describe_numbers(column) | NumberFormat(two_part_times="refused")
    if unit is not None:
        form["unit"] = unit
    return read_quantities(column._replace(categorical=False), form)


class _Quantity(NamedTuple):
    """One cell. ``commas`` is "sure" if they group thousands, "unsure" if one could be a decimal comma, else ""."""

    value: float
    unit: str = ""
    commas: str = ""
    label: bool = False
    two_parts: bool = False


class _Quantities:
    """What each distinct value of a column is as a number."""

    def __init__(self, cells: Cells, *, any_case: bool = False) -> None:
        self._cells = cells
        parts = [_quantity(value, key, any_case) for value, key in zip(cells.values, cells.keys, strict=True)]
        self.values = np.array([part.value for part in parts], float)
        self._units = np.array([part.unit for part in parts], object)
        self._commas = np.array([part.commas for part in parts], object)
        self._labels = np.array([part.label for part in parts], bool)
        self._two_parts = np.array([part.two_parts for part in parts], bool)
        self.are_amounts = ~np.isnan(self.values) & ~self._labels
        self._have_seconds = self._units == DURATION
        self._have_seconds[self._have_seconds] = self.values[self._have_seconds] % 60 != 0

    def commonest_format(self, *, label: bool = False) -> NumberFormat:
        counts, counted = Counter[str](), self.are_amounts | (self._labels & label)
        for unit, count in zip(self._units[counted], self._cells.counts[counted], strict=True):
            counts[unit] += count
        return NumberFormat(
            unit=max(sorted(counts), key=counts.__getitem__, default=""),
            thousands=bool((self._commas == "sure").any()),
            any_case=False,
            two_part_times="refused" if self._have_seconds.any() else "only" if self._two_parts.any() else "accepted",
        )

    def readable(self, form: NumberFormat) -> np.ndarray:
        """Which values are numbers in this format. A typed 0 needs no unit."""
        bare_zero = (self.values == 0) & (self._units == "") & self._cells.typed
        in_unit = np.isin(self._units, ["", DURATION] if form["unit"] is None else [form["unit"]])
        return ~np.isnan(self.values) & (in_unit | bare_zero) & ((self._commas != "unsure") | form["thousands"])

    def check_times(self, form: NumberFormat) -> None:
        rule = form["two_part_times"]
        bad = self._two_parts & (rule != "hours") & ((self.values > 24 * 3600) | (rule == "refused"))
        fix = "Write all times as h:mm:ss, in fit and afterwards, or convert them with pandas.to_timedelta."
        if bad.any():
            self._cells.refuse("durations", "times that could be h:mm or m:ss", bad, fix)
        if rule == "only" and self._have_seconds.any():
            self._cells.refuse("hours and minutes, as in fit", "times with seconds", self._have_seconds, fix)


def _has_strays(cells: Cells, good: np.ndarray) -> bool:
    """Whether a few other cells spoil a column of numbers. "1", "2" and "3+" are a category."""
    if good.sum() > FEW_LEVELS:
        return bool(cells.share(good) > 0.9 or (~good).sum() <= 5)
    return bool(cells.share(good) > 0.5 and cells.counts[~good].sum() <= max(1, cells.counts.sum() // 100))


def _are_amounts(cells: Cells, parsed: np.ndarray) -> bool:
    """Whether it holds amounts in several units or forms, which would lose their order as a category."""
    amounts = parsed | cells.match(_AMOUNT)
    if cells.share(amounts) <= 0.9 or not (cells.are_varied or cells.match(_DECIMAL_COMMA).any()):
        return False
    units = {re.sub(r"[\d\W]", "", key) for key in cells.keys[amounts]}
    return len(units) <= _MAX_UNITS and not units & {"a", "th"}  # Seats such as 12A, and 12th, are labels.


def _plural(form: NumberFormat) -> str:
    unit = form["unit"]
    return "durations" if unit == DURATION else f"numbers in {unit!r}" if unit else "numbers"


def _quantity(value: Any, key: str, any_case: bool) -> _Quantity:
    if isinstance(value, timedelta | np.timedelta64):
        return _Quantity(pandas.Timedelta(value).total_seconds(), DURATION)
    if isinstance(value, Number | np.bool_):
        return _Quantity(float(value))  # type: ignore[arg-type]
    if key in ("true", "false"):
        return _Quantity(float(key == "true"))
    if _DAYS.fullmatch(key):
        return _Quantity(pandas.Timedelta(key).total_seconds(), DURATION)
    if clock := _CLOCK.fullmatch(key):
        hours = float(clock[1]) % 12 + 12 * (clock[4] == "p") if clock[4] else float(clock[1])
        seconds = 3600 * hours + 60 * float(clock[2]) + float(clock[3] or 0)
        return _Quantity(seconds, DURATION, two_parts=not (clock[3] or clock[4]))
    # Unicode's normal form would make 102 of 10².
    text = unicodedata.normalize("NFKC", re.sub(r"(?<=\d)(?=[⁰¹²³⁴-⁹])", "^", spelling_of(value)))
    match = _QUANTITY.fullmatch(text.replace("−", "-"))
    return _Quantity(np.nan) if match is None else _with_unit(match, any_case)


def _with_unit(match: re.Match[str], any_case: bool) -> _Quantity:
    """Any word after a number is its unit. Before it only a currency is, since "lot 7" is a label."""
    before, digits, after = match["before"].rstrip(". ").casefold(), match["digits"], match["after"].rstrip(". ")
    word = after.casefold()
    word = word.removesuffix("s") if len(word) > 2 and word.isalpha() else word  # 1 day, 2 days.
    if any_case or word in _CURRENCIES or _CASELESS_UNIT.fullmatch(word):
        after = word
    currency = before in _CURRENCIES or (before != "" and unicodedata.category(before[-1]) == "Sc")
    label = (before != "" and not currency) or word in ("st", "nd", "rd", "th")
    sure = digits.count(",") > 1 or "." in digits or (before or after) in _POINT_CURRENCIES
    value = float(digits.replace(",", "")) * (-1 if match["sign"] == "-" else 1)
    commas = "" if "," not in digits else "sure" if sure else "unsure"
    return _Quantity(value, f"{before} {after}".strip(), commas, label)
