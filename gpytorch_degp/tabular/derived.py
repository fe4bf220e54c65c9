"""From the matrix that `read` gives to the model's. What that takes is learned anew in each fresh fit."""

import numpy as np

from .columns import Column, width_of
from .dates import floor_to, grain_of
from .sample import Sample
from .text import learn_text, read_text


def derive(columns: list[Column], x: np.ndarray, texts: dict[float, str]) -> np.ndarray:
    """Dates go to the start of their day or month if training told nothing finer, and a text's hash to its features."""
    if not any("text" in column or column.get("grain") for column in columns):
        return x
    return np.hstack([_derive(column, part, texts) for column, part in zip(columns, _parts(columns, x), strict=True)])


def learn_derived(
    columns: list[Column], sample: Sample, texts: dict[float, str], signal: np.ndarray
) -> tuple[list[Column], np.ndarray]:
    """The columns with what `derive` needs, and the model's matrix for these training rows."""
    learned, parts = [], []
    for column, part in zip(columns, _parts(columns, sample.x), strict=True):
        if column["kind"] == "date" and "format" not in column:
            column = column | Column(grain=grain_of(part))
        if column["kind"] == "text" and "format" not in column:
            rows, strings, codes = _texts(part, texts)
            model, own = learn_text(strings, codes, signal[rows], sample.weight[rows], sample.units()[rows])
            column, part = column | Column(text=model), _spread(own, rows)
        else:
            part = _derive(column, part, texts)
        learned.append(column)
        parts.append(part)
    return learned, np.hstack(parts)


def in_canonical_order(columns: list[Column], sample: Sample) -> tuple[list[Column], Sample]:
    """The columns with their places, and the rows sorted: both by what they hold, and not by where they stood."""
    widths = [width_of(column) for column in columns]
    keys = _column_keys(sample)[np.cumsum(widths) - 1]
    places = np.argsort(np.argsort(keys, kind="stable"))
    columns = [column | Column(place=int(place)) for column, place in zip(columns, places, strict=True)]
    return columns, sorted_rows(columns, sample)


def sorted_rows(columns: list[Column], sample: Sample) -> Sample:
    """`Sample.canonical` by the columns' places, with weights whose mean is 1."""
    places = np.repeat([column.get("place", 0) for column in columns], [width_of(column) for column in columns])
    order = np.argsort(places, kind="stable")
    sample = sample._replace(x=sample.x[:, order], weight=sample.weight / sample.weight.max()).canonical()
    return sample._replace(x=sample.x[:, np.argsort(order)], weight=sample.weight / sample.weight.mean())


def texts_in(columns: list[Column], x: np.ndarray, texts: dict[float, str]) -> dict[float, str]:
    """Those of the texts that these rows hold."""
    parts = [part for column, part in zip(columns, _parts(columns, x), strict=True) if column["kind"] == "text"]
    return {key: texts[key] for part in parts for key in np.unique(part).tolist() if key in texts}


def _column_keys(sample: Sample) -> np.ndarray:
    """A number for each column that no change of unit, origin, order of rows or order of columns alters.

    It is the mean product of two random numbers, one for a cell's rank and one for its row. A row's number comes
    from its targets, and in a second round, which parts columns that the targets cannot, from all its cells too.
    """
    draws, share = np.random.default_rng(0).normal(size=len(sample.x) + 1), sample.weight / sample.weight.max()

    def by_rank(values: np.ndarray) -> np.ndarray:
        return draws[np.unique(values, return_inverse=True)[1]]

    cells = np.column_stack([by_rank(values) for values in sample.x.T])
    rows = np.cos(sum(by_rank(values) for values in sample.y.reshape(len(share), -1).T))
    rows = np.cos(rows + cells @ np.cos(cells.T @ (share * rows) / share.sum()))
    keys = cells.T @ (share * rows) / share.sum()
    for position, values in enumerate(sample.x.T):  # Two columns can have the same ranks, as x and x³ do.
        if (known := ~np.isnan(values)).any() and (reach := np.ptp(values[known] / 2)) > 0:
            keys[position] += share[known] @ ((values[known] / 2 - values[known].min() / 2) / reach) / share.sum()
    return keys


def _parts(columns: list[Column], x: np.ndarray) -> list[np.ndarray]:
    return np.split(x, np.cumsum([width_of(column) for column in columns])[:-1], 1)


def _derive(column: Column, part: np.ndarray, texts: dict[float, str]) -> np.ndarray:
    if "text" in column:
        rows, strings, codes = _texts(part, texts)
        return _spread(read_text(column["text"], strings)[codes], rows)
    return floor_to(grain, part) if (grain := column.get("grain")) else part


def _texts(part: np.ndarray, texts: dict[float, str]) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Which rows have a text, the distinct texts, and each such row's position in them."""
    rows = ~np.isnan(part[:, 0])
    hashes, codes = np.unique(part[rows, 0], return_inverse=True)
    return rows, [texts[key] for key in hashes.tolist()], codes


def _spread(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    part = np.full((len(rows), features.shape[1]), np.nan)
    part[rows] = features
    return part
