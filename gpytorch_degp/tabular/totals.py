"""Rows of totals, which a spreadsheet or a report leaves among the rows that they sum."""

import re
from collections.abc import Iterator

import numpy as np

from .cells import Cells
from .columns import Column, width_of
from .frames import Table

_TOTAL = re.compile(r"(.*\W)?((sub)?totals?|sum|all)\W*|totals? .*")
_ROUNDING = 1e-3
_MIN_TERMS = 5  # Distinct ones. Fewer could add up by chance.


def refuse_totals(table: Table, columns: list[Column], x: np.ndarray, y: np.ndarray | None) -> None:
    """Raise an error if some rows add up to the others, in the n×C numeric targets or in most columns of numbers."""
    kinds = np.repeat([column["kind"] for column in columns], [width_of(column) for column in columns])
    numbers, targets = x[:, kinds == "number"], np.empty((len(x), 0)) if y is None else y
    for rows in _candidates(table, columns, numbers, targets):
        if not 0 < rows.sum() <= len(rows) / 2:
            continue
        in_columns = np.count_nonzero(_add_up(numbers, rows))
        if _add_up(targets, rows).any() or in_columns >= max(2, numbers.shape[1] / 2):
            raise ValueError(
                f"Expected one observation in each row, but {rows.sum()} row(s), the first at position "
                f"{table.position(int(rows.argmax()))}, hold the sums of the others. Drop the rows of totals."
            )


def _candidates(table: Table, columns: list[Column], numbers: np.ndarray, targets: np.ndarray) -> Iterator[np.ndarray]:
    """The rows with the largest values, and those whose cell in some column is a word such as "Total", or empty."""
    largest = [np.nan_to_num(np.abs(values)).argmax(0) for values in (targets, numbers) if values.shape[1]]
    for row in {np.bincount(rows).argmax() for rows in largest}:
        yield np.arange(len(numbers)) == row
    if columns[0]["kind"] != "sparse" and not table.is_numeric_matrix:
        for column, values in zip(columns, table, strict=True):
            if column["kind"] != "number":
                cells = Cells(values)
                yield cells.spread(cells.match(_TOTAL), 0) > 0
                yield cells.codes < 0


def _add_up(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """In which columns these rows hold the largest value, and sum to what the others do."""
    values = np.nan_to_num(values) / len(values)  # The sums of the values themselves could overflow.
    totals, terms = values[rows], values[~rows]
    depths = (1,) if len(totals) == 1 else (1, 2, 3)  # Subtotals beside a grand total count each row twice.
    equal = np.any([np.isclose(totals.sum(0), depth * terms.sum(0), _ROUNDING, 0) for depth in depths], 0)
    # In 1, 2, 4, 8 and so on, each term is about the sum of those before it.
    equal &= np.abs(totals).max(0) > (2.1 if len(totals) == 1 else 1) * np.abs(terms).max(0)
    equal[equal] = [len(np.unique(column[column != 0])) >= _MIN_TERMS for column in terms.T[equal]]
    return equal
