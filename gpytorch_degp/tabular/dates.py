"""Dates as seconds since 1970 on the column's own clock, so that 8 o'clock is 8 o'clock all year."""

import re
import warnings
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from .cells import FEW_LEVELS, Cells, pandas
from .frames import Values

_MONTH = (
    r"((jan|febr)uary|march|april|june|july|august|(septem|octo|novem|decem)ber"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec)\.?)"
)
_WEEKDAY, _DAY = r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?", r"\d\d?(st|nd|rd|th|\.)?"
_TIME = r"((,? |t|, at | at )\d\d?(:| ?[ap]m).*)?"
_NAMED = rf"({_DAY}( of |[-/ ])?{_MONTH}|{_MONTH}[-/ ]{_DAY}),?[-/ ]?"
# With a year of four digits, and the month by name or after the year, there is nothing to guess.
_CLEAR = re.compile(
    rf"{_WEEKDAY}((\d{{4}}[-/. ](\d\d?|{_MONTH})[-/. ]\d\d?|{_NAMED}\d{{4}}){_TIME}"
    rf"|{_MONTH} \d\d? [\d:]+ ([a-z]+ |[-+]\d{{4}} )?\d{{4}}|\d{{8}}t\d{{4}}.*)"
)
_UNCLEAR = re.compile(
    rf"{_WEEKDAY}(\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d|[0-3]\d[-.][0-3]\d[-.]\d\d|{_NAMED}(?<!\d)'?\d\d){_TIME}"
)
_PERIOD = re.compile(rf"\d{{4}}[-/](0[1-9]|1[0-2])|{_MONTH},?[- ]\d{{4}}|\d{{4}}-?q[1-4]")
_DATE_LIKE = re.compile(
    rf"(\D{{0,12}}\d\d?)?\D{{0,12}}(?<!\d)(19|20)\d\d(\D.{{0,24}})?|{_MONTH}[- ]'?\d\d?|\d\d?[- ]{_MONTH}"
)
# "CST" is one of several zones, and parsers disagree on the sign of "GMT+1".
_UNCLEAR_ZONE = re.compile(r".*:\d\d(\.\d+)?( ?[ap]m)? ?((?!(utc|gmt|z|[ap]m)\b)[a-z]|(utc|gmt)[-+]0*[1-9]).*")
_FIX = "Convert the column with pandas.to_datetime, giving the format where day, month and year could be swapped."
_RULES_END = np.array(["1700", "2200"], "M8[s]").astype(float)  # Outside them, a zone's offset is that at the end.


class Moments(NamedTuple):
    """Each row's time: ``seconds`` is in UTC where the ``offsets`` from it are known, and as written elsewhere."""

    seconds: np.ndarray
    offsets: np.ndarray
    zone: str | None = None

    @classmethod
    def of(cls, column: Values) -> "Moments":
        if column.array.dtype.kind == "M":
            seconds = (column.array.astype("M8[us]") - np.datetime64(0, "s")) / np.timedelta64(1, "s")
            offsets = np.full(len(seconds), np.nan) if column.zone is None else _offsets(seconds, column.zone)
            return cls(seconds, offsets, column.zone)
        cells = Cells(column)
        dates = _are_objects(cells) | (cells.match(_CLEAR) & ~cells.match(_UNCLEAR_ZONE)) | cells.match(_PERIOD)
        values = np.where(cells.typed, np.array([key.upper() for key in cells.keys], object), cells.values)
        stamps: list[Any] = [_stamp(value) if is_date else None for value, is_date in zip(values, dates, strict=True)]
        if (bad := np.array([stamp is None for stamp in stamps], bool)).any():
            cells.refuse("dates such as 2024-01-31", "other values", bad, _FIX)
        seconds = np.array([stamp.asm8 for stamp in stamps], "M8[us]").astype(float) / 1e6
        offsets = np.array([np.nan if stamp.tz is None else stamp.utcoffset().total_seconds() for stamp in stamps])
        zones = {getattr(stamp.tz, "key", getattr(stamp.tz, "zone", None)) for stamp in stamps}
        return cls(cells.spread(seconds), cells.spread(offsets), zones.pop() if len(zones) == 1 else None)

    def clock(self) -> Any:
        """The clock that these rows are on: a zone's name, a list of offsets from UTC, or None if they do not say."""
        offsets, counts = np.unique(self.offsets[~np.isnan(self.offsets)], return_counts=True)
        return self.zone or offsets[np.argsort(-counts, kind="stable")].tolist() or None

    def on(self, clock: Any, column: Values) -> np.ndarray:
        """What that clock showed at each row's time."""
        zoned = ~np.isnan(self.offsets)
        if clock is None:
            _warn(column, zoned & (self.offsets != 0), "has a time zone, and had none in fit", "in UTC")
            return self.seconds
        if isinstance(clock, str):
            offsets = _offsets(self.seconds, clock)
        else:
            known = np.isin(self.offsets, clock)
            offsets, where = np.where(known, self.offsets, clock[0]), f"at UTC{clock[0] / 3600:+g}"
            if clock != [0]:  # Summer time, or the same moment told from elsewhere?
                _warn(column, zoned & ~known, "has an offset from UTC that fit did not see", where)
        _warn(column, ~zoned & (np.nan_to_num(offsets) != 0), "has no time zone, and had one in fit", "as local time")
        return self.seconds + np.where(zoned, offsets, 0)


def are_dates(cells: Cells) -> bool:
    """Whether the column is one of dates, which includes those that `Moments` will refuse to guess at."""
    # Among other values, 2010-11 is more likely a season than a month.
    dates = _are_objects(cells) | cells.match(_CLEAR) | cells.match(_UNCLEAR) | cells.match(_PERIOD).all()
    return cells.share(dates) > 0.8


def resemble_dates(cells: Cells) -> bool:
    """Whether text that is not read as dates seems to hold some, as ``1. März 2021`` and ``2021-W05`` do."""
    return len(cells.keys) > FEW_LEVELS and cells.share(cells.match(_DATE_LIKE)) > 0.9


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


def _are_objects(cells: Cells) -> np.ndarray:
    return cells.are(date | np.datetime64 | pandas.Period)


def _stamp(value: Any) -> Any:
    try:
        return value.start_time if isinstance(value, pandas.Period) else pandas.Timestamp(value)
    except ValueError:
        return None


def _offsets(seconds: np.ndarray, zone: str) -> np.ndarray:
    moments = np.floor(np.nan_to_num(seconds).clip(*_RULES_END)).astype(np.int64).astype("M8[s]")
    local = pandas.DatetimeIndex(moments, tz="UTC").tz_convert(zone).tz_localize(None).to_numpy()
    return np.where(np.isnan(seconds), np.nan, (local - moments) / np.timedelta64(1, "s"))


def _warn(column: Values, rows: np.ndarray, problem: str, reading: str) -> None:
    if rows.any():
        warnings.warn(
            f"Column {column.name!r} {problem}, first at position {column.position(int(rows.argmax()))}. Such times "
            f"are read {reading}. To be sure, give the column one named time zone, in fit and afterwards.",
            stacklevel=2,
        )
