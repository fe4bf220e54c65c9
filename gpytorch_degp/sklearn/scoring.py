"""Scorers of the whole predictive distribution, for `GridSearchCV` and `cross_validate`. Higher is better.

With metadata routing they request ``sample_weight``, ``exposure`` and ``censored``. Without it a search passes them
only the weights. Only `nll_scorer` can score censored rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import sklearn
from sklearn.base import is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import check_is_fitted

from .._internal.checks import check_fraction
from ..tabular.metadata import read_flags, standing_in, weights_of_rows
from ._base import DEGPEstimator
from ._tables import check_table

_METADATA = ("sample_weight", "exposure", "censored")


class _Scorer:
    """Minus the weighted mean of a loss for each row. Blank rows and those of weight 0 are left out, as in `fit`."""

    def __init__(self, name: str, losses: Callable[..., np.ndarray], *, classes: bool = False) -> None:
        self._name, self._losses, self._classes = name, losses, classes
        self._requests: dict[str, Any] = dict.fromkeys(_METADATA, True)

    def __call__(
        self, estimator: Any, X: Any, y: Any, sample_weight: Any = None, *, exposure: Any = None, censored: Any = None
    ) -> float:
        estimator, X = _last_step(estimator, X)
        if not (self._classes or is_regressor(estimator)):
            raise TypeError(f"{self._name} is for a DEGPRegressor. For a classifier, use nll_scorer.")
        check_is_fitted(estimator)
        if not (weights := weights_of_rows(check_table(estimator, X), y, sample_weight)).any():
            raise ValueError("Expected some sample_weight above zero, but all weights are zero or all rows are blank.")
        given = {"X": X, "y": y, "exposure": exposure, "censored": censored}
        rows = {name: standing_in(part, weights > 0) for name, part in given.items() if part is not None or name == "y"}
        losses = self._losses(estimator, **rows)
        return -float(np.average(losses.reshape(len(losses), -1).mean(1), weights=weights / weights.max()))

    def set_score_request(self, **requests: bool | str | None) -> Self:
        """Say which metadata to route here, as for scikit-learn's scorers. By default all of it is requested."""
        if not sklearn.get_config()["enable_metadata_routing"]:
            raise RuntimeError(
                "This method is only available when metadata routing is enabled. Enable it with "
                "sklearn.set_config(enable_metadata_routing=True)."
            )
        if unknown := sorted(set(requests) - set(_METADATA)):
            raise TypeError(f"Expected requests for {_METADATA}, got one for {unknown}.")
        self._requests = self._requests | requests
        return self

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner=self._name)
        for name, alias in self._requests.items():
            request.score.add_request(param=name, alias=alias)
        return request

    def _accept_sample_weight(self) -> bool:
        """What a search asks its scorers while routing is off."""
        return True

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_requests": dict.fromkeys(_METADATA, True)} | state)

    def __repr__(self) -> str:
        return self._name


def _last_step(estimator: Any, X: Any) -> tuple[Any, Any]:
    """The estimator inside any pipelines and searches, and the rows as they reach it."""
    while not isinstance(estimator, DEGPEstimator):
        if isinstance(estimator, Pipeline):
            # A slice of it would be taken for unfitted if its last step learns nothing.
            for _, step in estimator.steps[:-1]:
                X = X if step is None or step == "passthrough" else step.transform(X)
            estimator = estimator[-1]
        elif isinstance(estimator, FrozenEstimator):
            estimator = estimator.estimator
        elif hasattr(estimator, "best_estimator_"):
            estimator = estimator.best_estimator_
        else:
            raise TypeError(
                f"Expected a DEGPRegressor or DEGPClassifier, alone or at the end of a Pipeline or a fitted search, "
                f"got {type(estimator).__name__}."
            )
    return estimator, X


def _nll(estimator: Any, X: Any, y: Any, **about: Any) -> np.ndarray:
    return -estimator.log_predictive_density(X, y, **about)


def _crps(estimator: Any, X: Any, y: Any, censored: Any = None, **about: Any) -> np.ndarray:
    distribution = estimator.predict_distribution(X, **about)
    return distribution.crps(_known_targets(estimator, y, len(distribution.mean), censored)).cpu().numpy()


def _interval_score(level: float, estimator: Any, X: Any, y: Any, censored: Any = None, **about: Any) -> np.ndarray:
    lower, upper = np.moveaxis(estimator.predict_interval(X, level, **about), -1, 0)
    y = _known_targets(estimator, y, len(lower), censored).reshape(lower.shape)
    return upper - lower + 2 / (1 - level) * np.abs(y - y.clip(lower, upper))


def _known_targets(estimator: Any, y: Any, count: int, censored: Any) -> np.ndarray:
    if censored is not None and read_flags("censored", np.ravel(censored), np.size(censored)).any():
        raise ValueError("This score needs each target's real value, but some are censored. Use nll_scorer.")
    return estimator._read_targets(y, count)


nll_scorer = _Scorer("nll_scorer", _nll, classes=True)
"""Minus the negative log likelihood of a row, in nats."""

crps_scorer = _Scorer("crps_scorer", _crps)
"""Minus the continuous ranked probability score, in the target's units."""


def interval_scorer(level: float = 0.9) -> _Scorer:
    """Minus the interval score: the interval's width, plus 2 / (1 − level) times a target's distance from it."""
    return _Scorer(f"interval_scorer({level})", partial(_interval_score, check_fraction("level", level)))
