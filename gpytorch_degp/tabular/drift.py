"""How far a target's level moves from one period to the next, beyond what the columns foretell."""

import numpy as np
import scipy.stats
import torch
from sklearn.linear_model import RidgeCV

from ..likelihoods.families.family import Family
from ..likelihoods.packed import values_of
from .sample import Sample
from .side_by_side import Run

_ORIGINS, _HORIZON = np.linspace(0.3, 0.8, 6), 0.25  # In shares of the rows.
_MIN_ROWS, _MAX_ROWS = 10, 5000
_UNCALIBRATED_SHARE = 0.5  # The calibration already holds the move of one period.


def with_drift(families: list[Family], run: Run, sample: Sample) -> list[Family]:
    """The families, with the variance of that move.

    All rows of the held-out period share one move, which may have been a small one. So ridge regression forecasts
    several earlier periods too, and its mean error in each shows the move there.
    """
    assert sample.times is not None
    rows = run.training_rows(_MAX_ROWS)
    x, places = run.matrix(rows), scipy.stats.rankdata(sample.times[rows], "max") / len(rows)
    drifting = []
    for family, y in zip(families, values_of(sample.y[rows]).T, strict=True):
        kept = family.from_base(y)
        z = family.to_working(torch.tensor(y[kept] * (family.exposure or 1))).numpy()
        move = _mean_squared_move(x[kept], z, sample.weight[rows][kept], places[kept])
        drifting.append(family._replace(drift=_UNCALIBRATED_SHARE * move))
    return drifting


def _mean_squared_move(x: np.ndarray, z: np.ndarray, weight: np.ndarray, places: np.ndarray) -> float:
    """Less what the rows' noise would show if nothing moved."""
    squares = []
    for origin in _ORIGINS:
        before, after = places <= origin, (origin < places) & (places <= origin + _HORIZON)
        if min(before.sum(), after.sum()) >= _MIN_ROWS:
            ridge = RidgeCV(np.logspace(-1, 3, 5)).fit(x[before], z[before], weight[before] / weight[before].mean())
            errors, shares = z[after] - ridge.predict(x[after]), weight[after] / weight[after].sum()
            move = shares @ errors
            squares.append(move**2 - shares**2 @ (errors - move) ** 2)
    return max(float(np.mean(squares)), 0.0) if squares else 0.0
