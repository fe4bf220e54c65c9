"""The descriptions of a table's columns in an estimator's pickle.

Version 4 states every choice of how a column is read as an option. An older column gets the options under which it
reads each cell as it did.
"""

import ast
import re
from typing import Any

import numpy as np

_BYTES = re.compile(r"b'([^'\\]|\\x[\da-f]{2})*'")
_DECIMAL = re.compile(r"-?\d+\.\d+(e-\d+)?")


def upgrade(state: dict[str, Any], version: int) -> None:
    """Turn the columns in an estimator's state of version 1, 2 or 3 into those of version 4."""
    if "_columns" in state:
        state["_columns"] = [_upgraded(dict(column), version) for column in state["_columns"]]


def _upgraded(column: dict[str, Any], version: int) -> dict[str, Any]:
    column.pop("place", None)  # The encoder holds the order that it gave.
    # A pickle of version 3 marks the columns that it took over from an older one.
    if min(version, column.pop("format", version)) <= 2:
        column |= _options_of_version_2(column)
    added: dict[str, dict[str, Any]] = {
        "number": {"any_case": True, "two_part_times": "hours"},
        "date": {"dayfirst": None, "any_zone": True},
        "category": {"spelling": "loose", "rare": []},
        "text": {"keep_case": False},
    }
    return added.get(column["kind"], {}) | column


def _options_of_version_2(column: dict[str, Any]) -> dict[str, Any]:
    """It knew no units, read times in UTC, matched a level by its spelling alone, and projected a text's words."""
    if column["kind"] == "category":
        levels = column["levels"]
        whole = [int(level) for level in levels if re.fullmatch(r"-?\d{1,300}", level)]
        rounded = any(abs(number) > 2**53 for number in whole) and all(float(number) == number for number in whole)
        return {"spelling": "caseless", "aliases": _aliases(levels), "rounded": rounded}
    options: dict[str, dict[str, Any]] = {
        "number": {"unit": None, "thousands": False},
        "date": {"clock": None, "keep_time": True},
        "text": {"kind": "words"},
    }
    return options.get(column["kind"], {})


def _aliases(levels: list[str]) -> dict[str, int]:
    """It spelt bytes as Python prints them, float32 in the digits of float64, and nullable flags as 0 and 1."""
    aliases = {}
    for position, level in enumerate(levels):
        if _BYTES.fullmatch(level) and level.isascii():
            aliases[ast.literal_eval(level).decode(errors="replace").casefold().strip()] = position
        elif _DECIMAL.fullmatch(level) and float(np.float32(level)) == float(level):
            aliases[str(np.float32(level))] = position
        elif set(levels) <= {"0", "1"}:
            aliases["true" if level == "1" else "false"] = position
    return aliases
