"""Scorers of the whole predictive distribution, for `GridSearchCV` and `cross_validate`. Higher is better."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest

from .._internal.checks import check_fraction
from ..tabular.metadata import read_weights
from ._base import DEGPEstimator


class _Scorer:
    """Minus the weighted mean of a loss for each row."""

    def __init__(self, name: str, losses: Callable[[Any, Any, Any], np.ndarray], *, classes: bool = False) -> None:
        self._name, self._losses, self._classes = name, losses, classes

    def __call__(self, estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
        estimator, X = _last_step(estimator, X)
        if not (self._classes or is_regressor(estimator)):
            raise TypeError(f"{self._name} is for a DEGPRegressor. For a classifier, use nll_scorer.")
        losses = self._losses(estimator, X, y)
        return -float(
            np.average(losses.reshape(len(losses), -1).mean(1), weights=read_weights(sample_weight, len(losses)))
        )

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner=self._name)
        request.score.add_request(param="sample_weight", alias=True)
        return request

    def __repr__(self) -> str:
        return self._name


def _last_step(estimator: Any, X: Any) -> tuple[Any, Any]:
    """The estimator inside any pipelines and searches, and the rows as they reach it."""
    while not isinstance(estimator, DEGPEstimator):
        if isinstance(estimator, Pipeline):
            estimator, X = estimator[-1], estimator[:-1].transform(X) if len(estimator) > 1 else X
        elif hasattr(estimator, "best_estimator_"):
            estimator = estimator.best_estimator_
        else:
            raise TypeError(
                f"Expected a DEGPRegressor or DEGPClassifier, alone or at the end of a Pipeline or a fitted search, "
                f"got {type(estimator).__name__}."
            )
    return estimator, X


def _nll(estimator: Any, X: Any, y: Any) -> np.ndarray:
    return -estimator.log_predictive_density(X, y)


def _crps(estimator: Any, X: Any, y: Any) -> np.ndarray:
    return estimator.predict_distribution(X).crps(y).cpu().numpy()


def _interval_score(level: float, estimator: Any, X: Any, y: Any) -> np.ndarray:
    lower, upper = np.moveaxis(estimator.predict_interval(X, level), -1, 0)
    y = estimator._read_targets(y, len(lower)).reshape(lower.shape)
    return upper - lower + 2 / (1 - level) * np.abs(y - y.clip(lower, upper))


nll_scorer = _Scorer("nll_scorer", _nll, classes=True)
"""Minus the negative log likelihood of a row, in nats."""

crps_scorer = _Scorer("crps_scorer", _crps)
"""Minus the continuous ranked probability score, in the target's units."""


def interval_scorer(level: float = 0.9) -> _Scorer:
    """Minus the interval score: the interval's width, plus 2 / (1 − level) times a target's distance from it."""
    return _Scorer(f"interval_scorer({level})", partial(_interval_score, check_fraction("level", level)))
