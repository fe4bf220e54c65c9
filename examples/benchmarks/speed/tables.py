"""The estimators, beside one default fit of CatBoost that stops early on a tenth of the rows."""

import pickle
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import log_loss, root_mean_squared_error

from gpytorch_degp.sklearn import DEGPClassifier, DEGPRegressor

from .problems import Loop, count_of, exported, mlp, regression
from .timing import Bench

_PEER, _CATEGORIES = "CatBoost", {"shop": 1000, "kind": 12}


def table(rows: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Eight numbers and two categories."""
    x, y = regression(rows, 8, noise=0.3)
    frame, y = pd.DataFrame(x.numpy()).add_prefix("x"), y.double().numpy()
    for name, count in _CATEGORIES.items():
        codes = (count * torch.rand(rows) ** 3).long().numpy()
        frame[name], y = [f"{name}{code}" for code in codes], y + 0.3 * np.sin(codes**2)
    return frame, y


def _boost(kind: str, x: pd.DataFrame, y: np.ndarray, trees: int | None, **options: Any) -> Any:
    import catboost

    quiet, cut = {"verbose": False, "allow_writing_files": False, "thread_count": 1}, len(y) - len(y) // 10
    model = getattr(catboost, kind)(trees, cat_features=list(_CATEGORIES), early_stopping_rounds=40, **quiet)
    return model.fit(x[:cut], y[:cut], eval_set=(x[cut:], y[cut:]), **options)


def measure(bench: Bench) -> None:
    (x, y), (test_x, test_y), epochs = table(bench.size(500, 65_000)), table(2000), bench.epochs()
    _boost("CatBoostRegressor", x[:50], y[:50], 1)  # For its imports.
    regressor, trees = bench.build(
        *("`DEGPRegressor.fit`", count_of(len(x)), _PEER),
        partial(DEGPRegressor(epochs=epochs, random_state=0).fit, x, y),
        partial(_boost, "CatBoostRegressor", x, y, epochs),
        lambda model: root_mean_squared_error(test_y, model.predict(test_x)),
    )
    new = table(bench.size(1, 20_000))[0]
    given, predict = count_of(len(new)), partial(trees.predict, new, thread_count=1)
    bench.compare("`predict`", given, _PEER, partial(regressor.predict, new), predict)
    for name in ("predict_interval", "familiarity"):
        bench.compare(f"`{name}`", given, "CatBoost's `predict`", partial(getattr(regressor, name), new), predict)
    draw = lambda: regressor.predict_distribution(new).sample(16)  # noqa: E731
    bench.compare("16 of `sample`", given, "CatBoost's `predict`", draw, predict)
    loads = (partial(pickle.loads, pickle.dumps(model)) for model in (regressor, trees))
    bench.compare("Unpickle", f"fitted on {len(x):,}", _PEER, *loads)
    if bench.large and bench.wants("`export`"):
        jobs = (
            partial(regressor.export, test_x),
            partial(exported, Loop(mlp(8, 64, 64, 1) for _ in range(8)), torch.rand(9, 8)),
        )
        bench.build("`export`", "", "A loop of 8 MLPs", *jobs)
    if bench.wants(call := "`partial_fit`"):
        more = table(bench.size(50, 2000))
        update = partial(_boost, "CatBoostRegressor", *more, 20, init_model=trees)
        bench.build(call, count_of(len(more[0])), "20 more trees", partial(regressor.partial_fit, *more), update)
    if bench.wants(call := "`DEGPClassifier.fit`") or bench.wants("`predict_proba`"):
        x, labels = x[:5000], y[:5000] > 0
        classifier, trees = bench.build(
            *(call, count_of(len(x)), _PEER),
            partial(DEGPClassifier(epochs=epochs, random_state=0).fit, x, labels),
            partial(_boost, "CatBoostClassifier", x, labels.astype(int), epochs),
            lambda model: log_loss(test_y > 0, model.predict_proba(test_x)),
        )
        jobs = partial(classifier.predict_proba, new), partial(trees.predict_proba, new, thread_count=1)
        bench.compare("`predict_proba`", given, _PEER, *jobs)
