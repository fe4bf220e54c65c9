"""Class labels, in the type that they came in."""

from typing import Any

import numpy as np
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from .cells import key_of, pandas, spelling_of
from .frames import Table, Values, as_frame
from .metadata import check_target_rows, missing_labels
from .spellings import SIGNIFICANCE, has_mixed_case, numbers_in, p_value


def read_labels(y: Any, count: int) -> np.ndarray:
    """One label for each of ``count`` rows: numbers, flags, strings, or other objects that can be sorted."""
    check_target_rows(missing_labels(y), count)
    labels = _label_column(y).array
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


def classes_of(y: Any, labels: np.ndarray, table: Table | None = None) -> np.ndarray:
    """The classes among the `read_labels` of ``y``. Spellings of one word are one class, under the commonest of them.

    Labels of a categorical type all stay apart. Others that differ in letter case alone are refused if they may mean
    different things: they are short codes such as ``Aa`` and ``AA``, or their rows of the ``table`` differ.
    """
    column = _label_column(y)
    classes, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if column.categorical or not isinstance(classes[0], str):
        return classes
    _, groups = np.unique([key_of(label) for label in classes], return_inverse=True)
    spellings, cases = np.unique([spelling_of(label) for label in classes], return_inverse=True)
    several = np.bincount(groups[np.unique(cases, return_index=True)[1]])[groups] > 1
    if (rows := several[codes]).any():
        words = any(_is_word(key_of(label)) for label in classes[several])
        numbers = numbers_in(() if table is None else table, len(labels))[rows]
        differ = p_value(groups[codes][rows], cases[codes][rows], numbers) < SIGNIFICANCE
        if differ or not words or sum(has_mixed_case(text) for text in spellings[cases[several]]) > 1:
            Values("y", labels).refuse(
                "one spelling of each class",
                f"labels that differ only in letter case, {classes[several].tolist()[:8]},",
                rows,
                "If they are one class, spell them alike. If not, give y a categorical type: pd.Categorical(y).",
            )
    commonest_first = np.argsort(-counts, kind="stable")
    return classes[np.sort(commonest_first[np.unique(groups[commonest_first], return_index=True)[1]])]


def positions_in(classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each label's position among the classes, or -1. Where those differ in more, case and spaces do not count."""
    known = {label: position for position, label in enumerate(classes.tolist())}
    keys = {key_of(label): position for label, position in known.items() if isinstance(label, str)}
    distinct, codes = np.unique(labels, return_inverse=True)
    loose = keys if len(keys) == len(known) and isinstance(distinct[0], str) else {}
    return np.array([known.get(label, loose.get(key_of(label), -1)) for label in distinct.tolist()], np.int64)[codes]


def _is_word(key: str) -> bool:
    """Whether it has too many different letters for a code in which case matters."""
    return key in ("no", "ok") or len(set(filter(str.isalpha, key))) > 2


def _label_column(y: Any) -> Values:
    if (frame := as_frame(y)) is not None and frame.shape[1] == 1:
        column = Values.of("y", frame[:, 0].to_native())
        return column._replace(array=column.array[:, None])
    return Values.of("y", pandas.Series(y) if isinstance(y, pandas.Categorical | pandas.CategoricalIndex) else y)
