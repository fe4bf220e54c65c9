"""The linear model that an estimator can fall back on, where the members add nothing to it."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from .glm import fit_glm
from .side_by_side import Run
from .targets import working_values

_INVERSE_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 30.0)
_MAX_ROWS = 10_000
# Three standard deviations of all targets. Members explain a few far targets by their noise, not by their mean.
_NOISE_LIMIT = math.log(3.0**2)


def fit_linear(runs: Sequence[Run], y: np.ndarray, weight: np.ndarray) -> None:
    """Give each run's ensemble a linear model of the run's own training rows."""
    weight = weight / weight.mean()
    weights = [_ridge(run, y, weight) for run in runs] if runs[0].families else _logistic(runs, y, weight)
    for run, values in zip(runs, weights, strict=True):
        run.model.ensemble.linear[:, : values.shape[1]] = torch.tensor(values)
        if run.families:
            direct = ~np.isnan(working_values(run.families, y)).all(0)
            run.model.ensemble.noise_limit[np.flatnonzero(direct)] = _NOISE_LIMIT


def _ridge(run: Run, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    rows = run.training_rows(_MAX_ROWS)
    return fit_glm(run.families, run.matrix(rows), y[rows], weight[rows], run.model.num_outputs)


def _logistic(runs: Sequence[Run], y: np.ndarray, weight: np.ndarray) -> list[np.ndarray]:
    """The penalty is weakened for as long as that lowers the held-out loss."""
    classes = np.arange(runs[0].model.num_outputs)
    models = [LogisticRegression(warm_start=True, max_iter=200, tol=1e-3) for _ in runs]

    def solve(run: Run, model: LogisticRegression, inverse_penalty: float) -> np.ndarray:
        rows = run.training_rows(_MAX_ROWS)
        x = run.matrix(rows)
        # A faint average row of each class keeps the classes that this fold lacks.
        x, labels = np.vstack([x, np.tile(x.mean(0), (len(classes), 1))]), np.append(y[rows], classes)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.set_params(C=inverse_penalty).fit(
                x, labels, np.append(weight[rows], np.full(len(classes), 0.1 * weight[rows].min()))
            )
        weights = np.column_stack([model.coef_, model.intercept_]).T
        return weights * [-0.5, 0.5] if len(classes) == 2 else weights

    best, chosen, lowest = {}, _INVERSE_PENALTIES[0], np.inf
    for inverse_penalty in _INVERSE_PENALTIES:
        weights, loss = {}, 0.0
        for position, (run, model) in enumerate(zip(runs, models, strict=True)):
            if len(rows := run.fold.held_out):
                weights[position] = solve(run, model, inverse_penalty)
                chances = model.predict_proba(run.matrix(rows))
                loss += log_loss(y[rows], chances, sample_weight=weight[rows], labels=classes, normalize=False)
        if loss >= lowest:
            break
        best, chosen, lowest = weights, inverse_penalty, loss
    return [best[p] if p in best else solve(runs[p], models[p], chosen) for p in range(len(runs))]
