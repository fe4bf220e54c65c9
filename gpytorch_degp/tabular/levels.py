"""A category's levels. One level may come as 2, 2.0, "2" or "02", by what else its file holds."""

import re
from collections import defaultdict
from decimal import Decimal

import numpy as np

from .cells import Cells
from .frames import EXACT

UNSEEN = -1
"""The code of a category that was not in the training rows."""
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?")
_PADDING = re.compile(r"(-?\d+)\.0+|(\d{4}-\d\d-\d\d)[ t]00:00:00|(.*[^\W\d])\.")


def levels_of(cells: Cells) -> list[str]:
    """Text that differs in more than a final "." or ".0" stays apart, as the versions 1.1 and 1.10 must."""
    _check_digits(cells)
    return sorted(set(map(_trimmed, cells.keys)))


def codes_of(cells: Cells, levels: list[str], *, number_new: bool = False) -> np.ndarray:
    """Each row's position in ``levels``. Others are `UNSEEN`, or with ``number_new`` count on from the last level."""
    _check_digits(cells)
    spelt = {level: position for position, level in enumerate(levels)}
    by_value = defaultdict[Decimal | None, list[int]](list)
    for position, level in enumerate(levels):
        if (value := _value(level)) is not None:
            by_value[value].append(position)
    if len(cells.keys) and not (by_value or cells.typed.any() or any(_trimmed(key) in spelt for key in cells.keys)):
        raise ValueError(
            f"Expected categories such as {levels[0]!r} in column {cells.column.name!r}, as in fit, got values such "
            f"as {cells.keys[0]}. Give the column the type that it had then."
        )
    keys, new = [_trimmed(key) for key in cells.keys], dict[str, int]()
    matches = [
        [spelt[key]] if key in spelt and typed else by_value.get(_value(key)) or [spelt.get(key, UNSEEN)]
        for key, typed in zip(keys, cells.typed, strict=True)
    ]
    if (unsure := np.array([len(found) > 1 for found in matches], bool)).any():
        alike = [levels[position] for position in matches[unsure.argmax()]]
        cells.refuse("one level in each cell", "numbers", unsure, f"It could be any of {alike}. Read it as text.")
    codes = [
        new.setdefault(key, len(levels) + len(new)) if number_new and code == UNSEEN else code
        for key, (code,) in zip(keys, matches, strict=True)
    ]
    return cells.spread(np.array(codes, dtype=float))


def with_new_levels(cells: Cells, levels: list[str]) -> list[str]:
    unseen = np.unique(cells.codes[codes_of(cells, levels) == UNSEEN])
    return levels + sorted(set(map(_trimmed, cells.keys[unseen])))


def may_be_numbers(levels: list[str]) -> bool:
    return any(_value(level) is not None for level in levels)


def _trimmed(key: str) -> str:
    return key if (match := _PADDING.fullmatch(key)) is None else match[1] or match[2] or match[3]


def _value(key: str) -> Decimal | None:
    key = {"true": "1", "false": "0"}.get(key, key)
    return Decimal(key) if _NUMBER.fullmatch(key) else None


def _check_digits(cells: Cells) -> None:
    floats = cells.are(float | np.floating)
    floats[floats] = [
        abs(value) > (2**24 if isinstance(value, np.float32) else EXACT) for value in cells.values[floats]
    ]
    if floats.any():
        got = "floats too large to keep their last digits"
        cells.refuse("codes that can be told apart", got, floats, "Read it as text, or with dtype='Int64'.")
