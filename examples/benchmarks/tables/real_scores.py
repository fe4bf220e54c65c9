"""Fitting one method to one split, and all that is measured of it."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from ..common import timed
from .real_data import Split, Task
from .real_peers import LEVELS, CatBoost, Logistic, crps, text_columns
from .unfamiliar import aurocs, detectors, epistemic_spread, spoilt, without_a_cluster

OURS = ("DE-GP", "α = 0")
_ESTIMATORS = (*OURS, "Release")
_TOTAL_ROWS, _DRAWS, _SHUFFLES = 200, 400, 5


def fit(method: str, task: Task, rows: Split, seed: int, smoke: bool) -> Any:
    from gpytorch_degp.sklearn import DEGPClassifier, DEGPRegressor  # Late: the path may lead to another release.

    options: dict[str, Any] = {"kl_weight": 0.0 if method == "α = 0" else "auto", "epochs": 1 if smoke else None}
    options |= {"bounds": task.bounds} if task.bounds and method in _ESTIMATORS else {}
    if method == "Logistic":
        estimator = Logistic()
    elif method == "CatBoost":
        estimator = CatBoost(seed, task.classes, 3 if smoke else 1500)
    else:
        estimator = (DEGPClassifier if task.classes else DEGPRegressor)(random_state=seed, **options)
    if method in _ESTIMATORS:
        return estimator.fit(rows.x, rows.y, **rows.about)
    about = {name: rows.about[name] for name in ("groups", "times") if name in rows.about}
    y, weight = uncensored(rows.y, rows.about, horizon(rows))
    x = _with_exposure(rows.x, rows.about)
    if task.event:
        x, y, about = x[weight > 0], y[weight > 0], {"sample_weight": weight[weight > 0]}
    return estimator.fit(x, y, **about)


def horizon(rows: Split) -> float:
    """Censored durations are scored up to here, since too few are followed for longer."""
    return float(np.quantile(rows.y, 0.75)) if "censored" in rows.about else np.inf


def uncensored(y: np.ndarray, about: dict[str, Any], end: float) -> tuple[np.ndarray, np.ndarray]:
    """Targets cut at ``end``, each weighted by the inverse of its chance of being followed for so long, or by 0."""
    if "censored" not in about:
        return y, np.ones(len(y))
    followed = scipy.stats.ecdf(scipy.stats.CensoredData.right_censored(y, ~about["censored"])).sf
    cut = np.minimum(y, end)
    return cut, (~about["censored"] | (y >= end)) / followed.evaluate(np.nextafter(cut, -np.inf))


def _with_exposure(x: pd.DataFrame, about: dict[str, Any]) -> pd.DataFrame:
    return x.assign(log_exposure=np.log(about["exposure"])) if "exposure" in about else x


def measure(method: str, task: Task, rows: Split, seed: int, smoke: bool) -> dict[str, Any]:
    if method == "Detectors":
        versions = spoilt(rows.x_test, seed)
        return {name: aurocs(score, rows.x_test, versions) for name, score in detectors(rows.x, seed).items()}
    estimator, seconds = timed(lambda: fit(method, task, rows, seed, smoke))
    found = {"seconds": seconds} | (
        _classes(estimator, rows) if task.classes else _numbers(estimator, method, task, rows)
    )
    if method in OURS:
        found["flagged"] = float(np.mean(estimator.familiarity(rows.x_test) < 0.05))
        found |= _unfamiliar(estimator, method, task, rows.x_test, spoilt(rows.x_test, seed))
    return found


def measure_cluster(method: str, task: Task, rows: Split, seed: int, smoke: bool) -> dict[str, Any]:
    rows, cluster = without_a_cluster(rows, seed)
    if method == "Detectors":
        return {
            name: aurocs(score, rows.x_test, {"cluster": cluster}) for name, score in detectors(rows.x, seed).items()
        }
    return _unfamiliar(fit(method, task, rows, seed, smoke), method, task, rows.x_test, {"cluster": cluster})


def _unfamiliar(estimator: Any, method: str, task: Task, ordinary: pd.DataFrame, versions: Any) -> dict[str, Any]:
    scores = {f"Epistemic spread, {method}": epistemic_spread(estimator, bool(task.exposure))}
    scores |= {"Familiarity": lambda x: -estimator.familiarity(x)} if method == "DE-GP" else {}
    return {name: aurocs(score, ordinary, versions) for name, score in scores.items()}


def _classes(estimator: Any, rows: Split) -> dict[str, Any]:
    labels = np.searchsorted(np.unique(rows.y), rows.y_test)
    return {"loss": float(-np.log(estimator.predict_proba(rows.x_test)[np.arange(len(labels)), labels]).mean())}


def _numbers(estimator: Any, method: str, task: Task, rows: Split) -> dict[str, Any]:
    def inputs(x: pd.DataFrame, about: dict[str, Any]) -> dict[str, Any]:
        if method in _ESTIMATORS and task.exposure:
            return {"X": x, "exposure": about["exposure"]}
        return {"X": _with_exposure(x, about)}

    (y, weight), test = uncensored(rows.y_test, rows.about_test, horizon(rows)), inputs(rows.x_test, rows.about_test)
    if method == "CatBoost":
        quantiles = estimator.predict_quantiles(test["X"], LEVELS)
    else:
        distribution = estimator.predict_distribution(**test)
        quantiles = np.stack([distribution.quantile(level).numpy() for level in LEVELS.tolist()], 1)
    quantiles = quantiles.clip(*task.bounds or (None, horizon(rows)))
    inside = (quantiles[:, 0] <= y) & (y <= quantiles[:, -1])
    found = {"loss": crps(quantiles, y, weight), "coverage": float(np.average(inside, weights=weight))}
    found["once"] = inside[_has_level_seen_once(rows) & (weight > 0)].tolist()
    if method == "CatBoost" or task.event:
        return found
    errors = distribution.mean.numpy() - y
    found["rmse"] = float(np.sqrt(np.mean(errors**2) / np.mean((rows.y.mean() - y) ** 2)))
    found["bias"] = float(estimator.predict(**inputs(rows.x, rows.about)).mean() / rows.y.mean() - 1)
    return found | {"totals": _totals(distribution.sample(_DRAWS, seed=0).numpy() - y)}


def _has_level_seen_once(rows: Split) -> np.ndarray:
    once = [rows.x_test[name].map(rows.x[name].value_counts()) == 1 for name in text_columns(rows.x)]
    return np.any([np.zeros(len(rows.x_test), bool), *once], 0)


def _totals(excess: np.ndarray) -> list[bool]:
    """Whether 90% intervals hold the totals of the rows, dealt several times into sets of 200."""
    random, count = np.random.default_rng(0), excess.shape[1]
    dealt = np.concatenate([random.permutation(count)[: count - count % _TOTAL_ROWS] for _ in range(_SHUFFLES)])
    totals = excess[:, dealt.reshape(-1, _TOTAL_ROWS)].sum(-1)
    return (np.abs((totals > 0).mean(0) - 0.5) <= 0.45).tolist()
