"""How each column of a table is read. `describe` decides that once, from the rows that `fit` learns from.

`read` then gives a matrix of floats: numbers stay as they are, a date becomes seconds, a category its position in a
list, free text or a wide sparse row a hash, and a missing value NaN. A cell's value never depends on the other rows.
"""

import re
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import scipy.stats
from sklearn.utils import check_array

from .cells import BLANKS, FEW_LEVELS, GAPS, NO_GAPS, Cells, pandas
from .dates import DateFormat, are_dates, describe_dates, read_dates
from .frames import EXACT, Table, Values
from .levels import (
    Levels,
    describe_levels,
    gaps_differ,
    may_be_numbers,
    read_levels,
    with_new_levels,
    with_rare_levels_hashed,
)
from .quantities import NumberFormat, are_numbers, describe_numbers, read_quantities
from .sparse import is_too_wide, packed_rows
from .spellings import SIGNIFICANCE, Outcomes, has_mixed_case
from .text import correlates, hashes_of, is_prose, predicts, project_words

_IGNORED = {"empty": "has no values", "identifier": "is like an ID, whose spelling tells nothing of the targets"}
_NUMBERED = re.compile(r"(\D*)(\d{1,30})(\D*)")
_LABELLED_AMOUNT = re.compile(r"([^\W\d_]{2,20}\.? )?-?(0|[1-9]\d{0,30})(\.\d+)?")


class Column(Levels, NumberFormat, DateFormat, total=False):
    """How one column is read, with the options of its kind. A wide sparse matrix counts as one column.

    Attributes:
        kind: "number", "date", "category", "text", "words", "sparse", "empty" or "identifier".
        keep_case: Whether text is read in its own letter case.
        gap_words: Whether a text such as "none" is read, and not taken for a gap.
        keep_time: Whether a date's time of day counts, even if the training rows had none.
        components: A fixed projection of a sparse matrix, or of the hashed "words" of a text.
        grain: Whether dates count only by their day or month. This and the next are set in `derived`.
        text: The models that turn free text, or a sparse matrix, into a few numbers.
    """

    kind: str
    keep_case: bool
    gap_words: bool
    keep_time: bool
    components: np.ndarray
    grain: str | None
    text: list[Any]


def describe(table: Table, categorical: Collection[int], signal: np.ndarray) -> list[Column]:
    """Decide how to read each column.

    Args:
        table: The training rows.
        categorical: The positions of the columns that are categories, whatever they hold.
        signal: The rows' centred targets, n×T. They show what would be lost by merging spellings or dropping a column.
    """
    if is_too_wide(table) and not categorical:
        return [Column(kind="sparse")]
    outcomes = Outcomes(signal, contents := list(table))
    columns = [_describe(values, position in categorical, outcomes) for position, values in enumerate(contents)]
    for name, column in zip(table.labels, columns, strict=True):
        if column["kind"] in _IGNORED:
            warnings.warn(f"Column {name!r} {_IGNORED[column['kind']]}, so it is not used.", stacklevel=2)
    if all(column["kind"] in _IGNORED for column in columns):
        raise ValueError(f"Expected a column to learn from, but each of {table.labels} is empty or an identifier.")
    return columns


def grown(columns: list[Column], table: Table, categorical: Collection[int], signal: np.ndarray) -> list[Column]:
    """The columns with the new levels of these rows. One that was empty is described by its first values."""
    if columns[0]["kind"] == "sparse":
        return columns
    result, outcomes = list(columns), Outcomes(signal, contents := list(table))
    for position, (column, values) in enumerate(zip(columns, contents, strict=True)):
        if column["kind"] == "empty":
            result[position] = _describe(values, position in categorical, outcomes)
        elif column["kind"] == "category":
            result[position] = _with(column, with_new_levels(values, column, outcomes))
    return result


def read(columns: list[Column], table: Table, texts: dict[float, Any], *, number_new: bool = False) -> np.ndarray:
    """The table as a matrix. Each free text or wide sparse row is added to ``texts`` under its hash."""
    if columns[0]["kind"] == "sparse":
        if "components" in columns[0]:
            return np.asarray(check_array(table.native, accept_sparse="csr") @ columns[0]["components"].T, float)
        return _hashed(packed_rows(table), texts)[:, None]
    parts = []
    for column, values in zip(columns, table, strict=True):
        if table.is_numeric_matrix and not _takes_numbers(column):  # There, as in a sparse one, 0 says "nothing".
            values = values._replace(array=np.where(values.array == 0, np.nan, values.array).astype(object))
        parts.append(_read(column, values, texts, number_new))
    return np.column_stack(parts)


def without_rare_names(columns: list[Column]) -> list[Column]:
    """Columns that read every table alike, and that can be stored without the text of a cell that few rows hold."""
    return [_with(c, with_rare_levels_hashed(c)) if c["kind"] == "category" else c for c in columns]


def is_hashed(column: Column) -> bool:
    """Whether `read` gives a hash of each cell."""
    return column["kind"] in ("text", "sparse") and "components" not in column


def width_of(column: Column) -> int:
    """How many columns `read` makes of it."""
    return len(column["components"]) if "components" in column else 1


def matrix_layout(columns: list[Column]) -> list[Column]:
    """The description of each column of the model's matrix. The kind "score" is a regression on the targets."""
    layout = []
    for column in columns:
        for model in column.get("text", ()):
            kinds = ["score"] * model["scores"] + ["number"] * (len(model["projection"]) - model["scores"])
            layout += [Column(kind=kind) for kind in kinds]
        layout += [] if "text" in column else [column] * width_of(column)
    return layout


def _with(column: Column, options: Any) -> Column:
    return column | options


def _describe(values: Values, forced: bool, outcomes: Outcomes) -> Column:
    array, kind = values.array, values.array.dtype.kind
    if kind in "cV" or array.ndim > 1:
        raise ValueError(
            f"Expected one real number, date or string in each cell of column {values.name!r}, got {array[0]!r}."
        )
    declared = forced or values.categorical
    if kind in "biufmM" and not declared and not np.isnan(array).all() and not _are_long_codes(array):
        return _dates(values) if kind == "M" else _numbers(values)
    named_gaps = gaps_differ(Cells(values, NO_GAPS), outcomes)
    cells = Cells(values, NO_GAPS if values.categorical else BLANKS if named_gaps else GAPS)
    if not len(cells.keys):
        return Column(kind="empty")
    if declared:
        return _category(values, outcomes)
    if named_gaps:
        _check_gap_words(cells)
    elif are_dates(cells):
        return _dates(values)
    elif not _are_codes(cells) and are_numbers(cells) and not _are_versions(cells, outcomes):
        return _numbers(values)
    column = _describe_strings(cells, outcomes)
    return column | Column(gap_words=True) if named_gaps and column["kind"] == "text" else column


def _describe_strings(cells: Cells, outcomes: Outcomes) -> Column:
    """Strings that repeat are a category. Others are text, or an ID if their spelling tells nothing."""
    keep_case = bool(np.mean([has_mixed_case(text) and " " not in text for text in cells.spellings]) > 0.25)
    texts, places = np.unique(cells.spellings if keep_case else cells.keys, return_inverse=True)
    total = cells.counts.sum()
    distinct = len(texts) / total if total >= FEW_LEVELS else 0  # In fewer rows, a category may never repeat.
    if distinct > 0.5 and _are_labelled_amounts(cells, outcomes.signal):
        return _numbers(cells.column, label=True)
    if is_prose([text.casefold() for text in texts], distinct):
        return Column(kind="text", keep_case=keep_case)
    if distinct > 0.5 and not _are_serial_numbers(texts):
        present = cells.codes >= 0
        codes = places[cells.codes[present]]
        sums = np.column_stack([np.bincount(codes, target) for target in outcomes.signal[present].T])
        if predicts(texts.tolist(), sums / np.bincount(codes)[:, None]):
            return Column(kind="text", keep_case=keep_case)
    return Column(kind="identifier") if distinct > 0.98 else _category(cells.column, outcomes)


def _dates(values: Values) -> Column:
    return _with(Column(kind="date"), describe_dates(values))


def _numbers(values: Values, *, label: bool = False) -> Column:
    return _with(Column(kind="number"), describe_numbers(values, label=label))


def _category(values: Values, outcomes: Outcomes) -> Column:
    return _with(Column(kind="category"), describe_levels(values, outcomes))


def _are_codes(cells: Cells) -> bool:
    """Digits that name things: a few that came as text, some with a leading zero, or more than a float can hold."""
    if not all(key.isdecimal() and len(key) < 100 for key in cells.keys):
        return False
    if cells.typed.all() and (len(cells.keys) <= FEW_LEVELS or cells.match(re.compile(r"0\d+")).any()):
        return True
    return not cells.are(float).any() and _are_long_codes(np.array([int(key) for key in cells.keys], object))


def _are_versions(cells: Cells, outcomes: Outcomes) -> bool:
    """Whether repeated strings with equal values differ in their targets, as the versions 1.1 and 1.10 may."""
    if not cells.typed.all() or 10 * len(cells.keys) > cells.counts.sum():
        return False
    values, distinct = pandas.factorize(pandas.to_numeric(cells.keys, errors="coerce"))
    return len(distinct) < len(values) and outcomes.p_value(cells.spread(values, -1), cells.codes) < SIGNIFICANCE


def _check_gap_words(cells: Cells) -> None:
    """A word such as "none" that is no gap can be a level or a text, but has no place among numbers or dates."""
    others = Cells(cells.column)
    if others.are_varied and (are_dates(others) or (not _are_codes(others) and are_numbers(others))):
        words = np.array([key in GAPS for key in cells.keys])
        fix = "Replace them with a value, or empty them and mark them in a column of their own."
        cells.refuse("numbers or dates", "words whose targets differ from those of its gaps", words, fix)


def _are_long_codes(numbers: np.ndarray) -> bool:
    """Whether whole numbers differ only in digits that a float would lose or blur."""
    if numbers.dtype.kind not in "iuO":
        return False
    return int(numbers.max()) > max(EXACT, 10**12 * (int(numbers.max()) - int(numbers.min())))


def _are_labelled_amounts(cells: Cells, signal: np.ndarray) -> bool:
    """Whether cells such as ``Ksh 700`` or ``week 12`` have one word, and a number that goes with the targets."""
    if not all(_LABELLED_AMOUNT.fullmatch(key) for key in cells.keys):
        return False
    words, _, numbers = zip(*(key.rpartition(" ") for key in cells.keys), strict=True)
    if len(set(words)) > 1 or len(set(map(float, numbers))) < len(set(numbers)):
        return False
    present = cells.codes >= 0
    order = scipy.stats.rankdata(np.array(numbers, float)[cells.codes[present]])[:, None]
    return correlates(order, signal[present]) or correlates(-order, signal[present])


def _are_serial_numbers(texts: np.ndarray) -> bool:
    """Whether they count the rows, as ``u1``, ``u2`` and so on. In a sorted file that would seem to tell the target."""
    parts = [match for text in texts if (match := _NUMBERED.fullmatch(text))]
    if len(parts) < len(texts) or len({(part[1], part[3]) for part in parts}) > 1:
        return False
    numbers = [int(part[2]) for part in parts]
    return max(numbers) - min(numbers) < 3 * len(numbers)


def _takes_numbers(column: Column) -> bool:
    if column["kind"] == "category":
        return may_be_numbers(column)
    return column["kind"] == "number" and not column["unit"]


def _read(column: Column, values: Values, texts: dict[float, Any], number_new: bool) -> np.ndarray:
    kind = column["kind"]
    if kind in _IGNORED:
        return np.zeros(len(values.array))
    if kind == "category":
        return read_levels(values, column, number_new=number_new)
    if kind == "date":
        return read_dates(values, column)
    if kind == "number":
        numbers = read_quantities(values, column)
        if (bad := np.isinf(numbers)).any():
            values.refuse("finite or missing values", "infinity", bad, "Replace it with NaN or a number.")
        return numbers
    cells = Cells(values, BLANKS if column.get("gap_words") else GAPS)
    if kind == "words":
        return cells.spread(project_words(column["components"], cells.keys.tolist()), 0)
    return cells.spread(_hashed(cells.spellings if column["keep_case"] else cells.keys, texts))


def _hashed(contents: Any, texts: dict[float, Any]) -> np.ndarray:
    hashes = hashes_of(contents)
    texts.update(zip(hashes.tolist(), contents, strict=True))
    return hashes
