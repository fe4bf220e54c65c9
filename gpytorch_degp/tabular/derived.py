"""From the matrix that `read` gives to the model's. What that takes is learned anew in each fresh fit."""

from typing import Any

import numpy as np

from .columns import Column, is_hashed, width_of
from .dates import floor_to, grain_of
from .sample import Sample
from .sparse import learn_sparse, read_sparse
from .text import learn_text, read_text

_LEARN: dict[str, Any] = {"text": learn_text, "sparse": learn_sparse}
_READ: dict[str, Any] = {"text": read_text, "sparse": read_sparse}


def derive(columns: list[Column], x: np.ndarray, texts: dict[float, Any]) -> np.ndarray:
    """Dates go to the start of their day or month if training told nothing finer, and a hash to its cell's features."""
    if not any("text" in column or column.get("grain") for column in columns):
        return x
    return np.hstack([_derive(column, part, texts) for column, part in zip(columns, _parts(columns, x), strict=True)])


def learn_derived(
    columns: list[Column], sample: Sample, texts: dict[float, Any], signal: np.ndarray
) -> tuple[list[Column], np.ndarray]:
    """The columns with what `derive` needs, and the model's matrix for these training rows."""
    learned, parts = [], []
    for column, part in zip(columns, _parts(columns, sample.x), strict=True):
        if column["kind"] == "date" and not column.get("keep_time"):
            column = column | Column(grain=grain_of(part))
        if is_hashed(column):
            rows, strings, codes = _texts(part, texts)
            model, own = _LEARN[column["kind"]](strings, codes, signal[rows], sample.weight[rows], sample.units()[rows])
            column, part = column | Column(text=model), _spread(own, rows)
        else:
            part = _derive(column, part, texts)
        learned.append(column)
        parts.append(part)
    return learned, np.hstack(parts)


def texts_in(columns: list[Column], x: np.ndarray, texts: dict[float, Any]) -> dict[float, Any]:
    """Those of the texts that these rows hold."""
    parts = [part for column, part in zip(columns, _parts(columns, x), strict=True) if is_hashed(column)]
    return {key: texts[key] for part in parts for key in np.unique(part).tolist() if key in texts}


def _parts(columns: list[Column], x: np.ndarray) -> list[np.ndarray]:
    return np.split(x, np.cumsum([width_of(column) for column in columns])[:-1], 1)


def _derive(column: Column, part: np.ndarray, texts: dict[float, Any]) -> np.ndarray:
    if "text" in column:
        rows, strings, codes = _texts(part, texts)
        return _spread(_READ[column["kind"]](column["text"], strings)[codes], rows)
    return floor_to(grain, part) if (grain := column.get("grain")) else part


def _texts(part: np.ndarray, texts: dict[float, Any]) -> tuple[np.ndarray, list[Any], np.ndarray]:
    """Which rows have a text, the distinct texts, and each such row's position in them."""
    rows = ~np.isnan(part[:, 0])
    hashes, codes = np.unique(part[rows, 0], return_inverse=True)
    return rows, [texts[key] for key in hashes.tolist()], codes


def _spread(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    part = np.full((len(rows), features.shape[1]), np.nan)
    part[rows] = features
    return part
