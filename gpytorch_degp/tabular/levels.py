"""A category's levels. One level may come as 2, 2.0, "2" or "02", by what else its file holds."""

import re
from collections import Counter, defaultdict
from fractions import Fraction
from hashlib import blake2b
from typing import Literal, TypedDict

import numpy as np

from .cells import BLANKS, FEW_LEVELS, GAPS, NO_GAPS, Cells, pandas, spelling_of, text_of
from .frames import EXACT, Values
from .spellings import SIGNIFICANCE, Outcomes, has_mixed_case

UNSEEN = -1
"""The code of a category that was not in the training rows."""
_NUMBER = re.compile(r"[-+]?(\d{1,99}\.?\d{0,99}|\.\d{1,99})(e[-+]?\d{1,3})?")
_PADDING = re.compile(r"(-?\d+)\.0+|(\d{4}-\d\d-\d\d)[ t]00:00:00|(.*[^\W\d])\.")
_DIGESTS = re.compile(r"(#[\da-f]{16})(#[\da-f]{16})?")  # Of a level's name, and of its value if it is a number.
_CODE = re.compile(r"[^\s\d]*\d\S*")
_ALSO_NAMES = {"na", "none"}  # Spellings of a gap that are common names of a level too.
_RARE_AMONG_FEW, _RARE_AMONG_MANY = 3, 10  # A level with fewer rows may be one person's.


class Levels(TypedDict, total=False):
    """How a category is read.

    Attributes:
        levels: Their names. A spelling of a gap, such as "na", is a level only if it is among them.
        spelling: What a cell is matched by. "loose" overlooks letter case, spaces and a final "." or ".0", and
            "caseless" only the first two. "exact" overlooks spaces, unless a level's name has them.
        rare: The positions of the levels that few rows hold.
        aliases: The positions of further keys.
        rounded: Whether whole numbers are rounded to float64 first.
    """

    levels: list[str]
    spelling: Literal["loose", "caseless", "exact"]
    rare: list[int]
    aliases: dict[str, int]
    rounded: bool


def describe_levels(column: Values, outcomes: Outcomes) -> Levels:
    """The values of a categorical type all stay apart. Other spellings are merged where that loses nothing."""
    cells = Cells(column, NO_GAPS)
    _check_digits(cells)
    if column.categorical:
        exact = len(set(loose_names(cells))) < len(cells.keys)
    else:
        cells = Cells(column, BLANKS if _gaps_are_names(cells, outcomes) else GAPS)
        exact = _p_value_of_merging(cells, outcomes) < SIGNIFICANCE or _are_case_sensitive_codes(cells)
    return _extended(Levels(levels=[], spelling="exact" if exact else "loose", rare=[]), cells)


def with_new_levels(column: Values, known: Levels, outcomes: Outcomes) -> Levels:
    """The known levels, and then those that only these rows have."""
    cells = Cells(column)
    # The test is repeated at every update of a stream, so it has to be stricter than in `describe_levels`.
    if known["spelling"] != "exact" and _p_value_of_merging(cells, outcomes) < SIGNIFICANCE**2:
        names = pandas.Series(loose_names(cells))
        cells.refuse(
            "spellings of one level to have alike targets",
            "spellings that differ in theirs",
            names.duplicated(keep=False).to_numpy(),
            "The earlier rows did not tell them apart. Spell them alike, or call fit on all rows.",
        )
    return _extended(known, cells)


def read_levels(column: Values, known: Levels, *, number_new: bool = False) -> np.ndarray:
    """Each row's position in the levels. Others are `UNSEEN`, or with ``number_new`` count on from the last level."""
    cells = Cells(column, NO_GAPS)
    codes = _positions(cells, known)
    if number_new:
        new = codes == UNSEEN
        codes[new] = len(known["levels"]) + pandas.factorize(_names(cells, known)[new])[0]
    return cells.spread(codes)


def gaps_differ(cells: Cells, outcomes: Outcomes) -> bool:
    """Whether the spellings of a gap differ in their targets, as "none" and an empty cell may."""
    gaps = np.array([key in GAPS for key in cells.keys], dtype=bool)
    if not gaps.any():
        return False
    spellings = np.where(cells.spread(cells.keys == "", 1) > 0, -1, _row_codes(cells, cells.spellings))
    return outcomes.p_value(np.where(cells.spread(gaps, 1) > 0, 0, -1), spellings) < SIGNIFICANCE


def loose_names(cells: Cells) -> np.ndarray:
    """Text that differs in more than a final "." or ".0" stays apart, as the versions 1.1 and 1.10 must."""
    matches = [(key, _PADDING.fullmatch(key)) for key in cells.keys]
    return np.array([key if m is None else m[1] or m[2] or m[3] for key, m in matches], dtype=object)


def may_be_numbers(known: Levels) -> bool:
    return any(_name_and_value(level)[1] is not None for level in known["levels"])


def with_rare_levels_hashed(known: Levels) -> Levels:
    """Levels that match the same cells, with a digest in place of each rare name."""
    levels = list(known["levels"])
    for position in known["rare"]:
        if not _DIGESTS.fullmatch(levels[position]):
            levels[position] = "".join(_digest(text) for text in _name_and_value(levels[position]) if text is not None)
    return known | Levels(levels=levels)


def _gaps_are_names(cells: Cells, outcomes: Outcomes) -> bool:
    """Whether words such as "NA" are levels: one stands alone, or their targets differ from those of other gaps."""
    spelt = GAPS.intersection(cells.keys)
    alone = len(spelt) == 1 and spelt <= _ALSO_NAMES and (cells.codes >= 0).all()
    return alone or gaps_differ(cells, outcomes)


def _p_value_of_merging(cells: Cells, outcomes: Outcomes) -> float:
    if len(set(names := loose_names(cells))) == len(names):
        return 1.0
    return outcomes.p_value(_row_codes(cells, names), _row_codes(cells, cells.spellings))


def _are_case_sensitive_codes(cells: Cells) -> bool:
    """Whether a code with digits has several spellings that nobody types by accident, as ``aB3x`` and ``Ab3X``."""
    mixed = {(key, text) for key, text in zip(cells.keys, cells.spellings, strict=True) if has_mixed_case(text)}
    return any(count > 1 and _CODE.fullmatch(key) for key, count in Counter(key for key, _ in mixed).items())


def _row_codes(cells: Cells, names: np.ndarray) -> np.ndarray:
    """A number for each row, shared by the rows with one name, and -1 at a gap."""
    return cells.spread(pandas.factorize(names)[0], -1)


def _names(cells: Cells, known: Levels) -> np.ndarray:
    """What each value would be called as a new level."""
    if known["spelling"] == "exact":
        texts = np.array([text_of(value) for value in cells.values], dtype=object)
        return texts if cells.column.categorical else cells.spellings
    names = loose_names(cells) if known["spelling"] == "loose" else cells.keys
    if known.get("rounded"):
        names = np.array([text_of(float(name)) if name.lstrip("-").isdecimal() else name for name in names], object)
    return names


def _extended(known: Levels, cells: Cells) -> Levels:
    levels, counts = known["levels"], Counter[str]()
    new = _positions(cells, known) == UNSEEN if levels else np.ones(len(cells.keys), bool)
    for name, count in zip(_names(cells, known)[new], cells.counts[new], strict=True):
        counts[name] += count
    names = sorted(counts)
    least = _RARE_AMONG_MANY if len(levels) + len(names) > FEW_LEVELS else _RARE_AMONG_FEW
    rare = [position for position, name in enumerate(names, len(levels)) if counts[name] < least]
    return known | Levels(levels=levels + names, rare=known["rare"] + rare)


def _positions(cells: Cells, known: Levels) -> np.ndarray:
    """Each distinct value's position in the levels, or `UNSEEN`, or NaN for a gap."""
    if not known.get("rounded"):
        _check_digits(cells)
    index, positions = _Index(known), np.full(len(cells.keys), np.nan)
    texts = [text_of(value) for value in cells.values] if known["spelling"] == "exact" else _names(cells, known)
    for place, (text, key, typed) in enumerate(zip(texts, cells.keys, cells.typed, strict=True)):
        named = index.named(text) or index.named(spelling_of(text))
        # A reader that made a number of the cell has lost its spelling: 1 may have been "1" or "01".
        found = (named or index.valued(key)) if typed else (index.valued(key) or named)
        if len(found) > 1:
            alike = [known["levels"][position] for position in found]
            bad = np.arange(len(positions)) == place
            cells.refuse("one level in each cell", "numbers", bad, f"It could be any of {alike}. Read it as text.")
        positions[place] = found[0] if found else np.nan if key in GAPS else UNSEEN
    if len(positions) and (positions == UNSEEN).all() and not (cells.typed.any() or may_be_numbers(known)):
        raise ValueError(
            f"Expected categories such as {known['levels'][0]!r} in column {cells.column.name!r}, as in fit, got "
            f"values such as {cells.keys[0]}. Give the column the type that it had then."
        )
    return positions


class _Index:
    """The positions of the levels with a name or with a numeric value, whether or not they are stored as digests."""

    def __init__(self, known: Levels) -> None:
        self._by_name = {key: [position] for key, position in known.get("aliases", {}).items()}
        self._by_value = defaultdict[str, list[int]](list)
        for position, level in enumerate(known["levels"]):
            name, value = _name_and_value(level)
            self._by_name[name] = [position]
            if value is not None and known["spelling"] != "caseless":
                self._by_value[value].append(position)

    def named(self, name: str) -> list[int]:
        return self._by_name.get(name) or self._by_name.get(_digest(name), [])

    def valued(self, key: str) -> list[int]:
        value = _value(key)
        return [] if value is None else self._by_value.get(value, []) + self._by_value.get(_digest(value), [])


def _name_and_value(level: str) -> tuple[str, str | None]:
    digests = _DIGESTS.fullmatch(level)
    return (level, _value(level.casefold())) if digests is None else (digests[1], digests[2])


def _value(key: str) -> str | None:
    """One spelling for all those of a number."""
    key = {"true": "1", "false": "0"}.get(key, key)
    return f"={Fraction(key)}" if _NUMBER.fullmatch(key) else None


def _digest(text: str) -> str:
    return "#" + blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def _check_digits(cells: Cells) -> None:
    floats = cells.are(float | np.floating)
    floats[floats] = [
        abs(value) > (2**24 if isinstance(value, np.float32) else EXACT) for value in cells.values[floats]
    ]
    if floats.any():
        got = "floats too large to keep their last digits"
        cells.refuse("codes that can be told apart", got, floats, "Read it as text, or with dtype='Int64'.")
