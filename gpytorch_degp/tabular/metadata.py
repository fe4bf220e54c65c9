"""Reading what `fit` is told about each row besides its cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .cells import BLANKS, Cells, pandas
from .dates import are_dates, seconds_of
from .frames import Table, Values, as_array, as_frame, shape_of, take_rows
from .levels import loose_names
from .quantities import read_amounts, unit_of
from .text import hashes_of


def read_numbers(name: str, values: Any, *, dates: bool = False) -> np.ndarray:
    """One column of numbers, or of dates if those are allowed, with NaN where a value is missing."""
    column = Values.of(name, values)
    kind = column.array.dtype.kind
    if dates and (kind == "M" or (kind not in "biufm" and are_dates(Cells(column)))):
        return seconds_of(column)
    return read_amounts(column)


def read_targets(y: Any, units: Sequence[str] = ()) -> tuple[np.ndarray, list[str]]:
    """Numeric targets as n×C, and each one's unit. A unit other than that in ``units``, from `fit`, is refused.

    Plain numbers are always accepted, since predictions are plain numbers in that unit.
    """
    table = Table(y if as_frame(y) is not None else as_array(y).reshape(shape_of(y)[0], -1))
    columns = [values._replace(name="y" if table.shape[1] == 1 else values.name) for values in table]
    found = [unit_of(values) for values in columns]
    wanted = (
        [before if own else "" for own, before in zip(found, units, strict=True)] if len(units) == len(found) else found
    )
    numbers = [read_amounts(values, unit) for values, unit in zip(columns, wanted, strict=True)]
    return np.column_stack(numbers), found


def read_each(name: str, values: Any, count: int, *, dates: bool = False) -> np.ndarray:
    """A finite number for each of ``count`` rows. One number stands for all."""
    values = np.full(count, values) if np.isscalar(values) else values
    return _finite(name, read_numbers(name, _one_each(name, values, count), dates=dates))


def read_flags(name: str, values: Any, count: int) -> np.ndarray:
    numbers = read_each(name, values, count)
    if len(bad := np.flatnonzero((numbers != 0) & (numbers != 1))):
        raise ValueError(f"Expected {name} to be true or false, got {numbers[bad[0]]:g} at position {bad[0]}.")
    return numbers == 1


def read_weights(sample_weight: Any, count: int) -> np.ndarray:
    weights = np.ones(count) if sample_weight is None else read_each("sample_weight", sample_weight, count)
    if len(bad := np.flatnonzero(weights < 0)):
        raise ValueError(f"Expected sample_weight of at least 0, got {weights[bad[0]]:g} at position {bad[0]}.")
    return weights


def read_groups(groups: Any, count: int) -> np.ndarray:
    """Labels are hashed, so that a group has the same number in every call of `partial_fit`. "NA" is a label."""
    cells = Cells(Values.of("groups", _one_each("groups", groups, count)), BLANKS)
    return _finite("groups", cells.spread(hashes_of(loose_names(cells))))


def read_validation_mask(validation: Any, count: int) -> np.ndarray:
    nested = isinstance(validation, tuple | list) and len(validation) > 0 and not np.isscalar(validation[0])
    mask = np.empty(0) if nested else np.asarray(validation)
    if mask.dtype != bool or mask.shape != (count,):
        raise ValueError(
            f"Expected validation to be (X, y), (X, y, sample_weight), or {count} booleans that mark the rows to hold "
            f"out, got a {type(validation).__name__}."
        )
    return mask


def weights_of_rows(table: Table, y: Any, sample_weight: Any) -> np.ndarray:
    """Each row's weight. It is 0 where there is no target and no cell, as a spreadsheet leaves rows below the rest."""
    count, blank = table.shape[0], np.asarray(_missing(y).all(1))
    if len(blank) != count:
        return read_weights(sample_weight, count)
    if blank.any():
        blank[blank] = np.all([Cells(values).codes < 0 for values in table.take(np.flatnonzero(blank))], 0)
    return read_weights(standing_in(sample_weight, ~blank), count) * ~blank


def standing_in(values: Any, present: np.ndarray) -> Any:
    """Per-row values, with a neighbour's at absent rows. Those then raise no error, and positions stay true."""
    if present.all() or not present.any() or values is None or shape_of(values)[:1] != present.shape:
        return values
    return take_rows(values, np.maximum.accumulate(np.where(present, np.arange(len(present)), present.argmax())))


def missing_labels(y: Any) -> np.ndarray:
    """Which rows lack a target. Text such as "NA" is a label like any other."""
    return np.asarray(_missing(y).any(1))


def check_target_rows(missing: np.ndarray, count: int) -> None:
    if len(missing) != count:
        raise ValueError(f"Found inconsistent numbers of samples: X has {count} rows, and y has {len(missing)}.")
    if missing.any():
        raise ValueError(
            f"Input y contains NaN: the target is missing in {missing.sum()} row(s), the first at position "
            f"{missing.argmax()}. Drop those rows."
        )


def _missing(y: Any) -> np.ndarray:
    if as_frame(y) is not None:  # Its columns may have no type in common.
        return np.hstack([_missing(values.array) for values in Table(y)])
    values = np.atleast_1d(as_array(y))
    missing = pandas.isna(values) | (np.char.strip(values.astype(str)) == "" if values.dtype.kind in "OU" else False)
    return missing.reshape(len(missing), int(np.prod(missing.shape[1:])))


def _one_each(name: str, values: Any, count: int) -> Any:
    if (shape := shape_of(values)) != (count,):
        raise ValueError(f"Expected {name} to have one value for each of {count} rows, got the shape {shape}.")
    return values


def _finite(name: str, values: np.ndarray) -> np.ndarray:
    if len(bad := np.flatnonzero(~np.isfinite(values))):
        raise ValueError(f"Expected {name} for every row, got {len(bad)} missing or infinite, the first at {bad[0]}.")
    return values
