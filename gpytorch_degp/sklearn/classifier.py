"""Classification with calibrated probabilities."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from .._internal.checks import check_number
from ..prediction import ClassificationPrediction
from ..tabular.cells import spelt_alike
from ..tabular.columns import check_target_rows, missing_labels
from ..tabular.sample import Sample
from ._base import DEGPEstimator


class DEGPClassifier(ClassifierMixin, DEGPEstimator):
    """A DE-GP for class labels of any type. It takes `DEGPRegressor`'s arguments, except ``distribution``.

    Args:
        class_weight: A factor on the weight of each class's rows, by label, or ``"balanced"`` to give all classes
            the same total. The probabilities are then those of the reweighted rows.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.

    Example:
        >>> import pandas as pd
        >>> from gpytorch_degp.sklearn import DEGPClassifier
        >>> table = pd.DataFrame({"plan": ["basic", "plus"] * 10, "months": range(20)})
        >>> DEGPClassifier(epochs=2).fit(table, ["left", "stayed"] * 10).predict_proba(table).shape
        (20, 2)
    """

    classes_: np.ndarray

    def __init__(
        self,
        *,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        num_members: int = 8,
        hidden_features: Sequence[int] = (64, 64),
        kl_weight: float | Literal["auto"] = "auto",
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float = 0.01,
        calibrate: bool = True,
        categorical_features: Sequence[str | int] | None = None,
        keep_rows: bool = True,
        device: str = "cpu",
        progress: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.class_weight = class_weight
        super().__init__(
            num_members=num_members,
            hidden_features=hidden_features,
            kl_weight=kl_weight,
            epochs=epochs,
            batch_size=batch_size,
            lr=lr,
            calibrate=calibrate,
            categorical_features=categorical_features,
            keep_rows=keep_rows,
            device=device,
            progress=progress,
            random_state=random_state,
        )

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, times: Any = None, validation: Any = None
    ) -> Self:
        """Train on a table and its labels (n). The arguments are those of `DEGPRegressor.fit`."""
        with self._all_or_nothing():
            self._start(self._read(X, y, sample_weight, groups, times, reset=True), validation)
        return self

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None, groups: Any = None, times: Any = None
    ) -> Self:
        """Learn from more rows, without forgetting: up to 20,000 earlier rows are kept and trained on too.

        Give all ``classes`` on the first call if its rows may lack some.
        """
        with self._all_or_nothing():
            if not self.__sklearn_is_fitted__():
                sample = self._read(X, y, sample_weight, groups, times, reset=True)
                if classes is not None:
                    labels, self.classes_ = self.classes_[sample.y], np.unique(classes)
                    sample = sample._replace(y=self._read_targets(labels, len(labels)))
                self._start(sample, None)
            elif classes is None or np.array_equal(np.unique(classes), self.classes_):
                self._continue(X, y, sample_weight, groups, times)
            else:
                raise ValueError(f"Expected the same classes as on the first call, {self.classes_}, got {classes}.")
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label."""
        positions = self.predict_proba(X).argmax(-1)
        return self.classes_[positions]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, n×C."""
        return self.predict_distribution(X).probs.cpu().numpy()

    def mutual_information(self, X: Any) -> np.ndarray:
        """Each row's epistemic uncertainty in nats: high where the row is unlike the training rows."""
        return self.predict_distribution(X).mutual_information.cpu().numpy()

    def predict_distribution(self, X: Any) -> ClassificationPrediction:
        """The prediction that `metrics` and `plotting` take. Its labels are positions in `classes_`."""
        x = self.encode(X)
        log_probs = torch.empty(len(x), len(self.classes_), dtype=torch.float64)
        entropy, start = log_probs.new_empty(len(x)), 0
        with torch.no_grad():  # Filled in place: small results kept between large temporaries pin their memory.
            for part in map(self._predictor.classes, self._predictor.in_chunks(x)):
                rows = slice(start, start := start + len(part.log_probs))
                log_probs[rows], entropy[rows] = part.log_probs, part.expected_entropy
        return ClassificationPrediction(log_probs, entropy)

    def log_predictive_density(self, X: Any, y: Any) -> np.ndarray:
        """The log probability of each row's label."""
        log_probs = self.predict_distribution(X).log_probs.numpy()
        return log_probs[np.arange(len(log_probs)), self._read_targets(y, len(log_probs))]

    def _read_targets(self, y: Any, count: int, *, reset: bool = False) -> np.ndarray:
        if y is None:
            raise ValueError("DEGPClassifier requires y to be passed, but the target y is None.")
        check_target_rows(missing_labels(y), count)
        labels = column_or_1d(check_array(y, dtype=None, ensure_2d=False, input_name="y", estimator=self), warn=True)
        check_classification_targets(labels)
        if reset:
            self.classes_ = np.unique(labels)
            if alike := spelt_alike(self.classes_):
                warnings.warn(
                    f"The labels {alike} differ only in letter case or spaces, and are taken for different classes. "
                    "If they are one class, spell them alike.",
                    stacklevel=4,
                )
        if len(unknown := labels[~np.isin(labels, self.classes_)]):
            raise ValueError(
                f"Expected labels among {self.classes_}, got {np.unique(unknown)}. Give all classes to the first "
                "call of partial_fit, or call fit again."
            )
        return np.searchsorted(self.classes_, labels)

    def _trainable(self, sample: Sample) -> Sample:
        given, labels = self.class_weight, self.classes_.tolist()
        if given is None:
            return sample
        if isinstance(given, Mapping):
            if unknown := [label for label in given if label not in labels]:
                raise ValueError(f"Expected class_weight for labels among {labels}, got one for {unknown}.")
            factors = np.array([check_number(f"class_weight[{k!r}]", given.get(k, 1)) for k in labels])
        elif given == "balanced":
            factors = 1 / np.bincount(sample.y, sample.weight, len(labels)).clip(1e-300)
        else:
            raise ValueError(f"Expected class_weight to be None, 'balanced' or a dict by label, got {given!r}.")
        return sample._replace(weight=sample.weight * factors[sample.y])

    def _choices(self, y: np.ndarray) -> int:
        if len(self.classes_) < 2:
            raise ValueError(f"Expected at least 2 classes, got one class: {self.classes_}.")
        return len(self.classes_)
