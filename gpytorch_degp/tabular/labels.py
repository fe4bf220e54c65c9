"""Class labels, in the type that they came in."""

from typing import Any

import numpy as np
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from .cells import pandas
from .frames import Values, as_frame
from .metadata import check_target_rows, missing_labels


def read_labels(y: Any, count: int) -> np.ndarray:
    """One label for each of ``count`` rows: numbers, flags, strings, or other objects that can be sorted."""
    check_target_rows(missing_labels(y), count)
    if (frame := as_frame(y)) is not None and frame.shape[1] == 1:
        y = Values.of("y", frame[:, 0].to_native()).array[:, None]
    labels = Values.of("y", y).array
    if labels.ndim != 1:
        labels = column_or_1d(labels, warn=True)
    if labels.dtype == object:
        inferred = pandas.Series(labels, dtype=object).infer_objects()
        if inferred.dtype.kind in "biuf":
            labels = inferred.to_numpy()
        elif len(kinds := {"str" if isinstance(label, str) else type(label).__name__ for label in labels}) > 1:
            raise ValueError(f"Expected labels of one type, got {sorted(kinds)}. Convert them, as with y.astype(str).")
        elif isinstance(y, list | tuple) and kinds == {"str"}:
            labels = labels.astype(str)
    if labels.dtype.kind in "fc":
        check_classification_targets(labels)
    return labels


def positions_in(classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each label's position among the classes, or -1."""
    known = {label: position for position, label in enumerate(classes.tolist())}
    distinct, codes = np.unique(labels, return_inverse=True)
    return np.array([known.get(label, -1) for label in distinct.tolist()], dtype=np.int64)[codes]
