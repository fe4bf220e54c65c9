"""Many sparse features as a few numbers: ridge regressions on the targets, and principal components."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.utils.extmath import randomized_svd

from ..data.folds import Fold, Splitter, ranks

_FOLDS = 5
_ROWS_TO_A_COMPONENT = 10  # As many components as rows would hold the rows themselves.


def inner_folds(units: np.ndarray) -> list[Fold]:
    """Folds for cross-fitting. The members would trust a feature too much if it had seen its own row's target."""
    return Splitter(ranks([units])).partition(0, _FOLDS) if len(units) else []


def cross_fit(
    ridges: Sequence[Ridge], matrix: Any, signal: np.ndarray, weight: np.ndarray, folds: list[Fold]
) -> tuple[np.ndarray, np.ndarray]:
    """The T×d weights of the regression that is best on the first fold, and each row's n×T out-of-fold scores."""
    if not folds:
        return np.zeros((signal.shape[1], matrix.shape[1])), np.zeros_like(signal)
    weight, (training, held_out) = weight / weight.mean(), folds[0]

    def error(ridge: Ridge) -> float:
        predicted = clone(ridge).fit(matrix[training], signal[training], weight[training]).predict(matrix[held_out])
        return weight[held_out] @ np.square(predicted.reshape(len(held_out), -1) - signal[held_out]).sum(1)

    ridge = clone(min(ridges, key=error)).fit(matrix, signal, weight)
    with config_context(enable_metadata_routing=False):
        scores = cross_val_predict(ridge, matrix, signal, cv=folds, params={"sample_weight": weight})
    return ridge.coef_.reshape(signal.shape[1], -1), scores.reshape(signal.shape) - ridge.intercept_


def principal_components(matrix: Any, count: int) -> np.ndarray:
    """``count``×d directions. Those that the rows are too few for are 0."""
    components = np.zeros((count, matrix.shape[1]))
    if found := min(count, matrix.shape[0] // _ROWS_TO_A_COMPONENT, matrix.shape[1]):
        components[:found] = randomized_svd(matrix, found, n_iter=2, random_state=0)[2]
    return components
