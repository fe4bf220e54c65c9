"""Classification with calibrated probabilities."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin

from .._internal.checks import check_number
from ..prediction import ClassificationPrediction
from ..tabular.frames import Table
from ..tabular.labels import classes_of, positions_in, read_labels
from ..tabular.metadata import read_weights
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
        keep_rows: bool = False,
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
        """Add more rows to what is known, as `DEGPRegressor.partial_fit` does.

        Give all ``classes`` on the first call if its rows may lack some.
        """
        with self._all_or_nothing():
            if not self.__sklearn_is_fitted__():
                sample = self._read(X, y, sample_weight, groups, times, reset=True)
                if classes is not None:
                    labels, self.classes_ = self.classes_[sample.y], np.unique(read_labels(classes, len(classes)))
                    sample = sample._replace(y=self._read_targets(labels, len(labels)))
                self._start(sample, None)
            elif classes is None or np.array_equal(np.unique(read_labels(classes, len(classes))), self.classes_):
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
        x = self._encode(X)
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

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the labels that `predict` gets right."""
        predicted = self.predict_proba(X).argmax(-1)
        right = positions_in(self.classes_, read_labels(y, len(predicted))) == predicted
        return float(np.average(right, weights=read_weights(sample_weight, len(right))))

    def _num_classes(self) -> int:
        return len(self.classes_)

    def _read_targets(self, y: Any, count: int, *, new_table: Table | None = None) -> np.ndarray:
        if y is None:
            raise ValueError("DEGPClassifier requires y to be passed, but the target y is None.")
        labels = read_labels(y, count)
        if new_table is not None:
            self.classes_ = classes_of(y, labels, new_table)
        positions = positions_in(self.classes_, labels)
        if len(unknown := labels[positions < 0]):
            raise ValueError(
                f"Expected labels among {self.classes_}, got {np.unique(unknown)}. A class has to be among the "
                "training rows, or among the classes given to the first call of partial_fit."
            )
        return positions

    def _class_factors(self, sample: Sample) -> np.ndarray:
        given, labels = self.class_weight, self.classes_.tolist()
        if given is None:
            return np.ones(len(labels))
        if isinstance(given, Mapping):
            # As in scikit-learn, a fold may lack a class. But if another has no weight, it is likely misspelt.
            unknown = [label for label in given if label not in labels]
            if unknown and any(label not in given for label in labels):
                raise ValueError(f"Expected class_weight for labels among {labels}, got one for {unknown}.")
            return np.array([check_number(f"class_weight[{k!r}]", given.get(k, 1)) for k in labels], float)
        if given != "balanced":
            raise ValueError(f"Expected class_weight to be None, 'balanced' or a dict by label, got {given!r}.")
        totals = np.bincount(sample.y, sample.weight, len(labels))
        return totals.max() / np.where(totals > 0, totals, totals.max())

    def _choices(self, y: np.ndarray) -> int:
        if len(self.classes_) < 2:
            raise ValueError(f"Expected at least 2 classes, got one class: {self.classes_}.")
        return len(self.classes_)
