"""How each column of a table is read. `describe` decides that once, from the rows that `fit` learns from.

`read` then gives a matrix of floats: numbers stay as they are, a date becomes seconds, a category its position in a
list, free text a hash, and a missing value NaN. A cell's value never depends on the other rows.
"""

import re
import warnings
from collections.abc import Collection
from typing import Any, TypedDict

import numpy as np
import scipy.sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.utils import check_array

from .._legacy import columns_v2
from .cells import FEW_LEVELS, Cells
from .dates import Moments, are_dates, resemble_dates
from .frames import EXACT, Table, Values
from .levels import codes_of, levels_of, may_be_numbers, with_new_levels
from .quantities import DURATION, Quantities, read_quantities, resemble_quantities
from .text import TextModel, hashes_of, is_text

_DENSE_COLUMNS, _DENSE_CELLS, _SPARSE_COMPONENTS = 1024, 10**7, 256
_IGNORED = {"empty": "has no values", "identifier": "has a different value in nearly every row, like an ID"}


class Column(TypedDict, total=False):
    """How one column is read. A wide sparse matrix counts as one column.

    Attributes:
        kind: "number", "date", "category", "text", "sparse", "empty" or "identifier".
        unit: What is typed beside each number, or `DURATION`.
        thousands: Whether a number's commas group thousands.
        clock: A date's time zone, as `Moments.clock` gives it.
        levels: A category's.
        components: The principal components that a sparse matrix is reduced to.
        format: 2 for a column of an older pickle, which is read as it was then.
        grain: Whether dates count only by their day or month. This and the next two are set by `derive`.
        text: What free text becomes.
        place: Where the column goes among the model's inputs.
    """

    kind: str
    unit: str
    thousands: bool
    clock: Any
    levels: list[str]
    components: np.ndarray
    format: int
    grain: str | None
    text: list[TextModel]
    place: int


def describe(table: Table, categorical: Collection[int] = ()) -> list[Column]:
    """Decide how to read each column. Those at the positions ``categorical`` are categories, whatever they hold."""
    rows, width = table.shape
    if (
        scipy.sparse.issparse(table.native)
        and width > _DENSE_COLUMNS
        and rows * width > _DENSE_CELLS
        and not categorical
    ):
        matrix = check_array(table.native, accept_sparse="csr", dtype=np.float32)
        reduction = TruncatedSVD(min(_SPARSE_COMPONENTS, rows), random_state=0).fit(matrix)
        return [Column(kind="sparse", components=reduction.components_)]
    columns = [_describe(values, position in categorical) for position, values in enumerate(table)]
    for name, column in zip(table.labels, columns, strict=True):
        if column["kind"] in _IGNORED:
            warnings.warn(f"Column {name!r} {_IGNORED[column['kind']]}, so it is not used.", stacklevel=2)
    if all(column["kind"] in _IGNORED for column in columns):
        raise ValueError(f"Expected a column to learn from, but each of {table.labels} is empty or an identifier.")
    return columns


def grown(columns: list[Column], table: Table, categorical: Collection[int] = ()) -> list[Column]:
    """The columns with the new levels of these rows. One that was empty is described by its first values."""
    if columns[0]["kind"] == "sparse":
        return columns
    result = list(columns)
    for position, (column, values) in enumerate(zip(columns, table, strict=True)):
        if column["kind"] == "empty":
            result[position] = _describe(values, position in categorical)
        elif column["kind"] == "category":
            extend = columns_v2.with_new_levels if "format" in column else with_new_levels
            result[position] = column | Column(levels=extend(Cells(values), column["levels"]))
    return result


def read(columns: list[Column], table: Table, texts: dict[float, str], *, number_new: bool = False) -> np.ndarray:
    """The table as a matrix. Each free text is added to ``texts`` under its hash."""
    if columns[0]["kind"] == "sparse":
        return np.asarray(check_array(table.native, accept_sparse="csr") @ columns[0]["components"].T, float)
    parts = []
    for column, values in zip(columns, table, strict=True):
        if table.is_numeric_matrix and not _takes_numbers(column):  # There, as in a sparse one, 0 says "nothing".
            cells = np.where(values.array == 0, np.nan, values.array).astype(object)
            values = values._replace(array=cells, native=cells)
        parts.append(_read(column, values, texts, number_new))
    return np.column_stack(parts)


def width_of(column: Column) -> int:
    """How many columns `read` makes of it."""
    return len(column["components"]) if "components" in column else 1


def matrix_layout(columns: list[Column]) -> list[Column]:
    """The description of each column of the model's matrix. The kind "score" is what text says of the targets."""
    layout = []
    for column in columns:
        for model in column.get("text", ()):
            kinds = ["score"] * model["scores"] + ["text"] * (len(model["projection"]) - model["scores"])
            layout += [Column(kind=kind, place=column.get("place", 0)) for kind in kinds]
        layout += [] if "text" in column else [column] * width_of(column)
    return layout


def _describe(values: Values, forced: bool) -> Column:
    array, kind = values.array, values.array.dtype.kind
    if kind in "cV" or array.ndim > 1:
        raise ValueError(
            f"Expected one real number, date or string in each cell of column {values.name!r}, got {array[0]!r}."
        )
    declared = forced or values.categorical
    if kind in "biufmM" and not declared and not np.isnan(array).all() and not _are_long_codes(array):
        if kind == "M":
            return Column(kind="date", clock=Moments.of(values).clock())
        return Column(kind="number", unit=DURATION if kind == "m" else "", thousands=False)
    cells = Cells(values)
    if not len(cells.keys):
        return Column(kind="empty")
    if declared:
        return Column(kind="category", levels=levels_of(cells))
    if are_dates(cells):
        return Column(kind="date", clock=Moments.of(values).clock())
    if _are_codes(cells):
        return _describe_words(cells)
    if (quantities := Quantities(cells)).fill_the_column():
        return Column(kind="number", unit=quantities.unit, thousands=quantities.thousands)
    column = _describe_words(cells)
    meant = "dates" if resemble_dates(cells) else "numbers" if resemble_quantities(cells) else None
    if meant and column["kind"] not in _IGNORED:
        cells.warn(
            f"what may be {meant}",
            cells.typed,
            f"It is read as {'text' if column['kind'] == 'text' else 'a category'}, with no order. Convert it to "
            f"{meant}, or name it in categorical_features.",
        )
    return column


def _describe_words(cells: Cells) -> Column:
    levels, total = levels_of(cells), cells.counts.sum()
    distinct = len(levels) / total if total >= FEW_LEVELS else 0  # In fewer rows, a category may never repeat.
    if is_text(levels, distinct):
        return Column(kind="text")
    return Column(kind="identifier") if distinct > 0.98 else Column(kind="category", levels=levels)


def _are_codes(cells: Cells) -> bool:
    """Digits that name things: a few that came as text, some with a leading zero, or more than a float can hold."""
    if not all(key.isdecimal() and len(key) < 100 for key in cells.keys):
        return False
    if cells.typed.all() and (len(cells.keys) <= FEW_LEVELS or cells.match(re.compile(r"0\d+")).any()):
        return True
    return not cells.are(float).any() and _are_long_codes(np.array([int(key) for key in cells.keys], object))


def _are_long_codes(numbers: np.ndarray) -> bool:
    """Whether whole numbers differ only in digits that a float would lose or blur."""
    if numbers.dtype.kind not in "iuO":
        return False
    return int(numbers.max()) > max(EXACT, 10**12 * (int(numbers.max()) - int(numbers.min())))


def _takes_numbers(column: Column) -> bool:
    if column["kind"] == "category":
        return may_be_numbers(column["levels"])
    return column["kind"] == "number" and not column.get("unit")


def _read(column: Column, values: Values, texts: dict[float, str], number_new: bool) -> np.ndarray:
    kind = column["kind"]
    if kind in _IGNORED:
        return np.zeros(len(values.array))
    if "format" in column:
        numbers = columns_v2.read(column, values)
    elif kind == "category":
        return codes_of(Cells(values), column["levels"], number_new=number_new)
    elif kind == "text":
        cells = Cells(values)
        texts.update(zip((hashes := hashes_of(cells.keys)).tolist(), cells.keys, strict=True))
        return cells.spread(hashes)
    elif kind == "date":
        return Moments.of(values).on(column["clock"], values)
    else:
        numbers = read_quantities(values, column.get("unit", ""), column.get("thousands", False))
    if len(bad := np.flatnonzero(np.isinf(numbers))):
        raise ValueError(
            f"Expected finite or missing values, but column {values.name!r} contains infinity in {len(bad)} row(s), "
            f"the first at position {values.position(bad[0])}. Replace it with NaN or a number."
        )
    return numbers
