"""How far a target's level moves from one period to the next, beyond what the columns foretell."""

import numpy as np
import torch
from sklearn.linear_model import RidgeCV

from ..gp.drift import HORIZON, forecast_errors, growth, growth_rate
from ..likelihoods.families.family import Family
from ..likelihoods.packed import values_of
from .sample import Sample
from .side_by_side import Run

_MIN_ROWS, _MAX_ROWS = 20, 1000
_INTERCEPT_VARIANCE, _LEAST_NOISE = 100.0, 1e-6  # In working units.
_UNCALIBRATED_SHARE = 0.5  # The calibration already holds the move of one period.


def with_drift(families: list[Family], run: Run, sample: Sample) -> list[Family]:
    """The families, with the variance of that move in the middle of the next period.

    All rows of the held-out period share one move, which may have been a small one. So a Bayesian linear model
    forecasts several earlier periods too.
    """
    assert sample.times is not None
    rows = run.training_rows(_MAX_ROWS)
    rows, drifting = rows[sample.times[rows].argsort(kind="stable")], []
    for family, y in zip(families, values_of(sample.y[rows]).T, strict=True):
        kept, y = rows[family.from_base(y)], y[family.from_base(y)]
        z = family.to_working(torch.tensor(y * (family.exposure or 1))).numpy()
        rate = _rate(run.matrix(kept), z, sample.weight[kept], sample.times[kept]) if len(kept) >= _MIN_ROWS else 0
        drifting.append(family._replace(drift=_UNCALIBRATED_SHARE * rate * growth(torch.tensor(HORIZON / 2)).item()))
    return drifting


def _rate(x: np.ndarray, z: np.ndarray, weight: np.ndarray, times: np.ndarray) -> float:
    """The `growth_rate` of rows in time order. The noise is what differs between neighbours, and so holds no move."""
    weight = weight / weight.mean()
    ridge = RidgeCV(np.logspace(-1, 3, 5)).fit(x, z, weight)
    noise = np.mean(np.diff(z - ridge.predict(x)) ** 2 / (1 / weight[1:] + 1 / weight[:-1])) + _LEAST_NOISE
    covariance = x @ x.T * noise / ridge.alpha_ + _INTERCEPT_VARIANCE
    parts = covariance, z[:, None], noise / weight[:, None], times
    return growth_rate(forecast_errors(*map(torch.tensor, parts))).item()
