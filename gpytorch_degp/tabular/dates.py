"""Dates as seconds since 1970 on the column's own clock, so that 8 o'clock is 8 o'clock all year.

pandas parses each cell. The patterns here keep it from guessing a year, a zone, or the order of day and month.
"""

import re
from datetime import date
from typing import Any, NamedTuple, TypedDict

import numpy as np

from .cells import Cells, pandas
from .frames import Values

_MONTHS = "january february march april may june july august september october november december"
_MONTH = rf"(?<![a-z])({'|'.join(f'{name}|{name[:3]}' for name in _MONTHS.split())}|sept)(?![a-z])\.?"
_YEAR_LAST = re.compile(r"(?<![\d:])(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4})(?!\d)")
_NUMERIC_MONTH = re.compile(r"\d{4}[-/]\d\d|\d\d?/\d{4}")
_QUARTER = re.compile(r"\d{4}[- ]?q[1-4]|q[1-4][- ]\d{4}")
# A year of four digits, with a month. pandas would make up what a cell lacks.
_DATED = re.compile(
    rf"(?=.{{6,60}}$)(?=.*?\d{{4}}).*?(\d{{4}}[-/. ]\d\d?[-/. ]\d|{_YEAR_LAST.pattern}|{_MONTH}|\d{{8}}t\d).*"
    rf"|{_NUMERIC_MONTH.pattern}|{_QUARTER.pattern}"
)
# Whole dates that may need a guess, most of them for their century.
_DAY = re.compile(
    rf"([a-z]+,? )?({_YEAR_LAST.pattern}|\d\d?/\d\d?/\d\d|[0-3]\d[-.][0-3]\d[-.]\d\d|\d{{4}}-\d\d-\d\d"
    rf"|(\d\d?[- ]?{_MONTH}|{_MONTH} \d\d?,?)[- ]?'?\d\d)([ ,t].{{0,30}})?"
)
# "1. März 2021", "2021年3月1日", "2021-W05" and "Mar 05". A few of them make a fair category.
_FOREIGN_OR_PARTIAL = re.compile(
    r"\d\d?\.?[- ](de )?[^\W\d]{3,}\.?[- ](de )?(19|20)\d\d|(19|20)\d\d ?[^\W\d] ?\d\d? ?[^\W\d]( ?\d\d? ?[^\W\d])?"
    rf"|\d{{4}}-?w\d\d|{_MONTH}[- ]'?\d\d?|\d\d?[- ]{_MONTH}"
)
# "CST" is one of several zones, and parsers disagree on the sign of "GMT+1".
_UNCLEAR_ZONE = re.compile(r".*:\d\d(\.\d+)?( ?[ap]m)? ?((?!(utc|gmt|z|[ap]m)\b)[a-z]|(utc|gmt)[-+]0*[1-9]).*")
_FIX = "Convert the column with pandas.to_datetime, giving its format, or name it in categorical_features."
_RULES_END = np.array(["1700", "2200"], "M8[s]").astype(float)  # Outside them, a zone's offset is that at the end.
_HOUR = 3600.0


class DateFormat(TypedDict, total=False):
    """How dates are read.

    Attributes:
        clock: A time zone's name, or the offsets from UTC that are read as written, or None if `fit` saw no zone.
        dayfirst: Whether ``01/02/2024`` is in February, or None if the training rows did not show it.
        any_zone: Whether a time without a zone is read on the clock, and one with a zone in UTC if there is no clock.
    """

    clock: str | list[float] | None
    dayfirst: bool | None
    any_zone: bool


def are_dates(cells: Cells) -> bool:
    """Whether the column is one of dates, which includes those that cannot be read without a guess."""
    sure = _are_objects(cells) | cells.match(_DAY)
    if cells.are_varied:
        sure |= cells.match(_FOREIGN_OR_PARTIAL)
    possible = cells.match(_DATED) & ~sure
    if cells.share(sure | possible) <= 0.8:
        return False
    sure[possible] = [_parse(key, None) is not None for key in cells.keys[possible]]
    seasons = cells.match(_NUMERIC_MONTH) & ~sure  # Beside 2012-13, 2010-11 is no month.
    return cells.share(sure) > 0.8 and not seasons.any()


def describe_dates(column: Values) -> DateFormat:
    dayfirst = _dayfirst(column)
    return DateFormat(clock=_Times.of(column, dayfirst).clock(), dayfirst=dayfirst, any_zone=False)


def read_dates(column: Values, form: DateFormat) -> np.ndarray:
    """What the column's clock showed at each row's time."""
    times, clock = _Times.of(column, form["dayfirst"], any_zone=form["any_zone"]), form["clock"]
    zoned, fix = ~np.isnan(times.offsets), "Give the column one named time zone, in fit and afterwards."
    if isinstance(clock, str):
        offsets = _offsets(times.seconds, clock)
    else:
        offsets = np.where(np.isin(times.offsets, clock or []), times.offsets, (clock or [0])[0])
    if not form["any_zone"]:
        if clock is None and (bad := zoned & (times.offsets != 0)).any():
            column.refuse("times without a zone, as in fit", "times with one", bad, fix)
        if (bad := ~zoned & ~np.isnan(times.seconds) & (offsets != 0)).any():
            column.refuse("times with a zone", "times without one", bad, fix)
    return times.seconds + np.where(zoned, offsets, 0)


def seconds_of(column: Values) -> np.ndarray:
    """Each row's time in UTC, or as it is written if it has no zone."""
    return _Times.of(column, _dayfirst(column)).seconds


def grain_of(seconds: np.ndarray) -> str | None:
    """NumPy's name for days or months, if these dates tell nothing finer. A few, such as 9999-12-31, may differ."""
    days, times = np.divmod(np.unique(seconds[~np.isnan(seconds)]), 86_400)
    if not len(days) or np.unique(times, return_counts=True)[1].max() < 0.95 * len(days):
        return None
    for start in (days.astype(np.int64).astype("M8[D]") + shift for shift in (0, 1)):  # A month's first or last day.
        if np.mean(start - start.astype("M8[M]") == np.timedelta64(0)) >= 0.95:
            return "M"
    return "D"


def floor_to(grain: str, seconds: np.ndarray) -> np.ndarray:
    """The start of each date's day or month."""
    starts = np.floor(np.nan_to_num(seconds)).astype(np.int64).astype("M8[s]").astype(f"M8[{grain}]")
    return np.where(np.isnan(seconds), np.nan, starts.astype("M8[s]").astype(float))


class _Times(NamedTuple):
    """Each row's time: ``seconds`` is in UTC where the ``offsets`` from it are known, and as written elsewhere."""

    seconds: np.ndarray
    offsets: np.ndarray
    zone: str | None = None

    @classmethod
    def of(cls, column: Values, dayfirst: bool | None, *, any_zone: bool = False) -> "_Times":
        if column.array.dtype.kind == "M":
            seconds = (column.array.astype("M8[us]") - np.datetime64(0, "s")) / np.timedelta64(1, "s")
            offsets = np.full(len(seconds), np.nan) if column.zone is None else _offsets(seconds, column.zone)
            return cls(seconds, offsets, column.zone)
        cells = Cells(column)
        if not any_zone and (bad := cells.match(_UNCLEAR_ZONE)).any():
            cells.refuse("offsets such as +01:00", "ambiguous time zones", bad, _FIX)
        stamps, objects, texts = np.full(len(cells.keys), None), _are_objects(cells), cells.match(_DATED)
        stamps[objects] = [_timestamp(value) for value in cells.values[objects]]
        stamps[texts] = [_parse(key, dayfirst) for key in cells.keys[texts]]
        if (bad := pandas.isna(stamps)).any():
            cells.refuse("dates such as 2024-01-31", "ambiguous dates or other values", bad, _FIX)
        seconds = np.array([stamp.asm8 for stamp in stamps], "M8[us]").astype(float) / 1e6
        offsets = np.array([np.nan if stamp.tz is None else stamp.utcoffset().total_seconds() for stamp in stamps])
        zones = {_zone_name(printed) for printed in {str(stamp.tz) for stamp in stamps}}
        return cls(cells.spread(seconds), cells.spread(offsets), zones.pop() if len(zones) == 1 else None)

    def clock(self) -> str | list[float] | None:
        """The zone, or else the offsets from the commonest on, and those that summer time would make of them."""
        offsets, counts = np.unique(self.offsets[~np.isnan(self.offsets)], return_counts=True)
        seen = offsets[np.argsort(-counts, kind="stable")].tolist()
        shifted = {offset + shift for offset in seen if offset for shift in (-_HOUR, _HOUR)}
        return self.zone or seen + sorted(shifted.difference(seen, [0])) or None


def _are_objects(cells: Cells) -> np.ndarray:
    return cells.are(date | np.datetime64 | pandas.Period)


def _timestamp(value: Any) -> Any:
    return value.start_time if isinstance(value, pandas.Period) else pandas.Timestamp(value)


def _parse(key: str, dayfirst: bool | None) -> Any:
    """A timestamp, or None if the text is no date or needs a guess."""
    if _QUARTER.fullmatch(key):
        return pandas.Period("".join(sorted(re.findall(r"\d{4}|q\d", key)))).start_time
    if numeric := _YEAR_LAST.search(key):
        if dayfirst is None and (dayfirst := _day_comes_first(numeric)) is None and int(numeric[1]) != int(numeric[2]):
            return None
        key = key.replace(numeric[0], numeric.expand(r"\3-\2-\1" if dayfirst else r"\3-\1-\2"))
    try:
        stamp = pandas.Timestamp(key.upper())
    except (ValueError, OverflowError):
        return None
    return stamp if f"{stamp.year:04}" in key else None


def _dayfirst(column: Values) -> bool | None:
    """The order that most of the cells show, by a day above 12. A cell in the other order is then refused."""
    keys = [] if column.array.dtype.kind == "M" else Cells(column).keys
    orders = [_day_comes_first(numeric) for key in keys if (numeric := _YEAR_LAST.search(key))]
    return orders.count(True) >= orders.count(False) if {True, False} & set(orders) else None


def _day_comes_first(numeric: re.Match[str]) -> bool | None:
    return True if int(numeric[1]) > 12 else False if int(numeric[2]) > 12 else None


def _zone_name(printed: str) -> str | None:
    """The name that zoneinfo's and pytz's zones print as, such as Europe/Berlin. A fixed offset has none."""
    return printed if re.fullmatch(r"\w+(/[\w+-]+)+", printed) else None


def _offsets(seconds: np.ndarray, zone: str) -> np.ndarray:
    moments = np.floor(np.nan_to_num(seconds).clip(*_RULES_END)).astype(np.int64).astype("M8[s]")
    local = pandas.DatetimeIndex(moments, tz="UTC").tz_convert(zone).tz_localize(None).to_numpy()
    return np.where(np.isnan(seconds), np.nan, (local - moments) / np.timedelta64(1, "s"))
