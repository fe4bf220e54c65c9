"""Split-conformal intervals and sets from a fitted estimator."""

from copy import copy
from typing import Any

import numpy as np
import torch
from sklearn.base import is_regressor

from ..prediction import SplitConformal


class ConformalEstimator:
    """What an estimator's ``conformalize`` returns: `SplitConformal` for tables.

    Intervals and sets cover at least ``level`` of new targets on average, if the new rows are exchangeable with
    ``X`` and the estimator was not trained on ``X``. Refitting the estimator afterwards does not change them.

    Example:
        >>> from gpytorch_degp.sklearn import DEGPRegressor
        >>> X = np.linspace(0, 1, 90)[:, None]
        >>> regressor = DEGPRegressor(epochs=1, kl_weight=0.1, calibrate=False).fit(X[::2], X[::2, 0])
        >>> regressor.conformalize(X[1::2], X[1::2, 0]).predict_interval(X[:5], 0.9).shape
        (5, 2)
    """

    def __init__(self, estimator: Any, X: Any, y: Any, *, seen: bool | None = None, **about: Any) -> None:
        self.estimator = copy(estimator)
        prediction = self.estimator.predict_distribution(X, **about)
        targets = self.estimator._read_targets(y, len(prediction.mean if is_regressor(estimator) else prediction.probs))
        if seen is not False:
            self.estimator._check_unseen(X, prediction, torch.tensor(targets))
        self._conformal = SplitConformal(prediction, torch.tensor(targets))

    def predict_interval(self, X: Any, level: float = 0.95, **about: Any) -> np.ndarray:
        """A regressor's intervals: n×2, or n×C×2 for several targets. It takes ``exposure`` if the regressor does."""
        ends = self._conformal.interval(self.estimator.predict_distribution(X, **about), level)
        return torch.stack(ends, -1).cpu().numpy()

    def predict_set(self, X: Any, level: float = 0.95, *, by_class: bool = False) -> np.ndarray:
        """A classifier's sets, as an n×C mask in the order of ``classes_``. A set can be empty.

        With ``by_class`` they cover ``level`` of the rows of each class, however rare it is. At 0.9 that needs 9
        calibration rows of a class, and a class with fewer is in every set.
        """
        return self._conformal.sets(self.estimator.predict_distribution(X), level, by_class=by_class).cpu().numpy()
