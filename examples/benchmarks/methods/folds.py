"""Five-fold cross-validation of one method on a table, with the same tuning and calibration for all methods.

First 15% of the rows are set aside for validation; they are in no fold. On the first fold a method tries
three settings, and the one with the best validation NLL is used on all folds. Each trained model is
calibrated on the validation rows. The exact GP needs neither step, so it trains on those rows too.
"""

import math
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch

import gpytorch_degp as degp

from ..common import Results, timed
from .setups import EXACT, Setup, diagnostics, train

NUM_FOLDS = 5


class Fold(NamedTuple):
    """Row positions."""

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def make_folds(num_rows: int) -> list[Fold]:
    validation, rest = np.split(np.random.default_rng(0).permutation(num_rows), [round(0.15 * num_rows)])
    return [Fold(np.setdiff1d(rest, test), validation, test) for test in np.array_split(rest, NUM_FOLDS)]


def candidates(method: str, setup: Setup) -> list[dict[str, Any]]:
    """Changes to ``setup`` along whatever regularises the method."""
    if method in (EXACT, "HMC"):
        return [{}]
    if method.startswith("Deep ensemble"):
        length = "epochs" if setup.max_steps is None else "max_steps"
        return [{length: math.ceil(getattr(setup, length) / divisor)} for divisor in (4, 2, 1)]
    if method == "MC dropout":
        return [{"dropout": rate} for rate in (0.01, 0.05, 0.2)]
    if method.startswith("DE-GP"):
        return [{"kl_weight": weight} for weight in (0.002, 0.03, 0.5)]
    variational = method == "Mean-field VI" or method.startswith("Deep GP")
    return [{"kl_weight": weight} for weight in ((0.01, 0.1, 1.0) if variational else (0.03, 0.3, 3.0))]


def score(method: str, setup: Setup, x: np.ndarray, y: np.ndarray, fold: Fold, seed: int) -> dict[str, float]:
    """Test NLL and RMSE in the target's units, the validation NLL, and the seconds that one fit takes."""
    rows = np.concatenate([fold.training, fold.validation]) if method == EXACT else fold.training
    spread, scale = x[rows].std(0), float(y[rows].std())
    varies = np.ptp(x[rows], axis=0) > 0
    inputs = torch.tensor((x - x[rows].mean(0))[:, varies] / spread[varies], dtype=torch.float32)
    targets = torch.tensor((y - y[rows].mean()) / scale, dtype=torch.float32)
    (model, likelihood), seconds = timed(lambda: train(method, setup, inputs[rows], targets[rows], seed=seed))
    if method != EXACT:
        degp.calibrate(model, likelihood, inputs[fold.validation], targets[fold.validation])
    validation, test = (
        (degp.predict(model, likelihood, inputs[part]), targets[part]) for part in (fold.validation, fold.test)
    )
    return {
        "nll": degp.metrics.nll(*test) + math.log(scale),
        "rmse": degp.metrics.rmse(*test) * scale,
        "validation_nll": degp.metrics.nll(*validation) + math.log(scale),
        "seconds": seconds,
        **diagnostics(model),
    }


def cross_validate(
    results: Results, method: str, setup: Setup, name: str, x: np.ndarray, y: np.ndarray, num_folds: int
) -> tuple[dict[str, Any], list[dict[str, float]]]:
    """The chosen change to ``setup``, and its scores on the first ``num_folds`` folds of the set ``name``."""
    folds = make_folds(len(x))

    def run(change: dict[str, Any], index: int) -> dict[str, float]:
        changed = replace(setup, **change)
        key = {"set": name, "rows": len(x), "method": method, "fold": index, "setup": asdict(changed)}
        return results.get(key, lambda: score(method, changed, x, y, folds[index], index))

    best = min(candidates(method, setup), key=lambda change: run(change, 0)["validation_nll"])
    scores = [run(best, index) for index in range(num_folds)]
    print(f"{name}, {method}, {best}: NLL", *(f"{fold['nll']:.2f}" for fold in scores), flush=True)
    return best, scores
