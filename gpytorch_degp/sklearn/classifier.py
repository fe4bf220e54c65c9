"""Classification with calibrated probabilities."""

from typing import Any, Self

import numpy as np
import torch
from gpytorch.likelihoods import Likelihood
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from ..likelihoods import TemperedSoftmaxLikelihood
from ._base import DEGPEstimator
from ._columns import read_table


class DEGPClassifier(ClassifierMixin, DEGPEstimator):
    """A DE-GP for class labels of any type. It takes the same arguments as `DEGPRegressor`.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
    """

    _regression = False

    def fit(self, X: Any, y: Any) -> Self:
        """Train on a numeric table ``X`` (n×d) and labels ``y`` (n)."""
        return self._fit(X, y, None)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn from more rows, without forgetting: up to 20,000 earlier rows are kept and trained on too.

        Give all ``classes`` on the first call if its rows may lack some.
        """
        if not self.__sklearn_is_fitted__():
            return self._fit(X, y, classes)
        if classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"Expected the same classes as on the first call, {self.classes_}, got {classes}.")
        with self._all_or_nothing():
            x = read_table(self, X, reset=False)
            self._update(x, self._positions(self._read_labels(x, y)))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label."""
        positions = self.predict_proba(X).argmax(-1)
        return self.classes_[positions]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, n×C."""
        return self._predict(X).probs.cpu().numpy()

    def mutual_information(self, X: Any) -> np.ndarray:
        """Each row's epistemic uncertainty in nats: high where the row is unlike the training rows."""
        return self._predict(X).mutual_information.cpu().numpy()

    def _fit(self, table: Any, y: Any, classes: Any) -> Self:
        with self._all_or_nothing():
            x = read_table(self, table, reset=True)
            labels = self._read_labels(x, y)
            self.classes_ = np.unique(labels if classes is None else classes)
            if len(self.classes_) < 2:
                raise ValueError(f"Expected at least 2 classes, got one class: {self.classes_}.")
            self._start(x, self._positions(labels), len(self.classes_))
        return self

    def _read_labels(self, x: np.ndarray, y: Any) -> np.ndarray:
        if y is None:
            raise ValueError("DEGPClassifier requires y to be passed, but the target y is None.")
        labels = column_or_1d(check_array(y, dtype=None, ensure_2d=False, input_name="y", estimator=self), warn=True)
        check_consistent_length(x, labels)
        check_classification_targets(labels)
        return labels

    def _positions(self, labels: np.ndarray) -> np.ndarray:
        if len(unknown := labels[~np.isin(labels, self.classes_)]):
            raise ValueError(
                f"Expected labels among {self.classes_}, got {np.unique(unknown)}. Give all classes to the first "
                "call of partial_fit, or call fit again."
            )
        return np.searchsorted(self.classes_, labels)

    def _make_likelihood(self, num_outputs: int) -> Likelihood:
        return TemperedSoftmaxLikelihood(num_outputs, num_samples=32)

    def _encode(self, y: np.ndarray, *, reset: bool) -> Tensor:
        return torch.tensor(y, dtype=torch.long)
