"""Rows that should not be trusted, and how well a score tells them from ordinary ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from .real_data import Split
from .real_peers import one_hot, plain

Score = Callable[[pd.DataFrame], np.ndarray]
_UNITS = (0.001, 0.1, 1 / 2.54, 2.54, 10, 1000)
_ROWS = 600


def spoilt(x: pd.DataFrame, seed: int) -> dict[str, pd.DataFrame]:
    """The rows with each column shuffled on its own, and each row with one measured column in another unit."""
    random, x = np.random.default_rng(seed), x.iloc[:_ROWS].reset_index(drop=True)
    versions = {"shuffled": x.assign(**{name: x[name].array[random.permutation(len(x))] for name in x})}
    if measured := [name for name in x.select_dtypes("number") if x[name].nunique() > 10]:
        chosen, factors = random.choice(measured, len(x)), random.choice(_UNITS, len(x))
        versions["unit"] = x.assign(**{name: x[name] * np.where(chosen == name, factors, 1) for name in measured})
    return versions


def without_a_cluster(rows: Split, seed: int) -> tuple[Split, pd.DataFrame]:
    """The split without that one of five k-means clusters which is nearest to a fifth, and that cluster's test rows."""
    encoder = one_hot().fit(plain(rows.x))
    clusters = KMeans(5, n_init=1, random_state=seed).fit(encoder.transform(plain(rows.x)))
    gone = np.abs(np.bincount(clusters.labels_) - len(rows.x) / 5).argmin()
    kept = clusters.labels_ != gone, clusters.predict(encoder.transform(plain(rows.x_test))) != gone
    parts = [
        part
        for (x, y, about), keep in zip((rows[:3], rows[3:]), kept, strict=True)
        for part in (x[keep], y[keep], {name: values[keep] for name, values in about.items()})
    ]
    return Split(*parts), rows.x_test[~kept[1]]


def aurocs(score: Score, ordinary: pd.DataFrame, versions: dict[str, pd.DataFrame]) -> dict[str, float]:
    usual, found = score(ordinary.iloc[:_ROWS]), {}
    for name, rows in versions.items():
        scores = np.append(usual, score(rows.iloc[:_ROWS]))
        found[name] = float(roc_auc_score(np.arange(len(scores)) >= len(usual), scores))
    return found


def detectors(x: pd.DataFrame, seed: int) -> dict[str, Score]:
    """The mean distance to five neighbours, and an isolation forest, on standardised and one-hot columns."""
    encoder = one_hot().fit(plain(x))
    features = encoder.transform(plain(x))
    neighbours, forest = NearestNeighbors(n_neighbors=5).fit(features), IsolationForest(random_state=seed).fit(features)
    return {
        "Nearest neighbours": lambda rows: neighbours.kneighbors(encoder.transform(plain(rows)))[0].mean(1),
        "Isolation forest": lambda rows: -forest.score_samples(encoder.transform(plain(rows))),
    }


def epistemic_spread(estimator: Any, exposure: bool) -> Score:
    if hasattr(estimator, "mutual_information"):
        return estimator.mutual_information
    return lambda rows: estimator.predict_std(rows, **({"exposure": np.ones(len(rows))} if exposure else {}))[0]
