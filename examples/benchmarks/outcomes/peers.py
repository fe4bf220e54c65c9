"""The usual tools for these targets. Each chooses its penalty or size by cross-validation on the training rows."""

import warnings

import numpy as np
import pandas as pd
from scipy.special import xlogy
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import PoissonRegressor
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer, StandardScaler

from examples.benchmarks.outcomes.data import Rows

_FOLDS = KFold(3, shuffle=True, random_state=0)


def deviance(y: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return 2 * (xlogy(y, y / mean) - y + mean)


def _encoded(training: Rows, test: Rows, ranks: bool) -> tuple[np.ndarray, np.ndarray]:
    """One-hot categories, and numbers that are standardised or, with ``ranks``, made normal."""
    scale = QuantileTransformer(n_quantiles=30, output_distribution="uniform") if ranks else "passthrough"
    encoder = make_column_transformer(
        (
            make_pipeline(SimpleImputer(strategy="median"), scale, StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=5, sparse_output=False),
    )
    return encoder.fit_transform(training.x), encoder.transform(test.x)


def _tuned(losses, options: list, training: Rows, test: Rows) -> np.ndarray:
    """The test rows' losses, under the option with the least on held-out training rows."""
    folds = [(training.take(a), training.take(b)) for a, b in _FOLDS.split(training.y)]
    return losses(min(options, key=lambda option: sum(losses(option, *fold).sum() for fold in folds)), training, test)


def _rate_model(model, ranks: bool, training: Rows, test: Rows) -> np.ndarray:
    (x, new), exposure = _encoded(training, test, ranks), training.about["exposure"]
    level = training.y.sum() / exposure.sum()
    model.fit(x, training.y / exposure / level, sample_weight=exposure / exposure.mean())
    return deviance(test.y, level * model.predict(new) * test.about["exposure"])


def poisson_glm(training: Rows, test: Rows) -> np.ndarray:
    options = [(alpha, ranks) for alpha in (1e-3, 1e-2, 0.1, 1) for ranks in (False, True)]
    return _tuned(
        lambda o, *rows: _rate_model(PoissonRegressor(alpha=o[0], solver="newton-cholesky"), o[1], *rows),
        options,
        training,
        test,
    )


def poisson_boosting(training: Rows, test: Rows) -> np.ndarray:
    def losses(option: tuple[int, int], *rows: Rows) -> np.ndarray:
        model = HistGradientBoostingRegressor(
            loss="poisson", max_leaf_nodes=option[0], max_iter=option[1], min_samples_leaf=10
        )
        return _rate_model(model, False, *rows)

    return _tuned(losses, [(leaves, trees) for leaves in (4, 12) for trees in (15, 40, 100)], training, test)


def accelerated_failure_time(name: str, training: Rows, test: Rows) -> np.ndarray:
    """Each row's negative log likelihood. As for the regressor, a whole number stands for the unit around it."""
    import lifelines

    def losses(option: tuple[float, bool], training: Rows, test: Rows) -> np.ndarray:
        x, new = (pd.DataFrame(part).add_prefix("x") for part in _encoded(training, test, option[1]))
        censored = training.about["censored"]
        table = x.assign(time=(training.y - censored / 2).clip(0.25), event=~censored)
        with warnings.catch_warnings(action="ignore"):
            model = getattr(lifelines, f"{name}AFTFitter")(penalizer=option[0]).fit(table, "time", "event")
        times, places = np.unique(np.stack([test.y - 0.5, test.y + 0.5]).clip(1e-9), return_inverse=True)
        survival = model.predict_survival_function(new, times).to_numpy()
        before, after = survival[places.reshape(2, -1), np.arange(len(new))]
        return -np.log((before - after * ~test.about["censored"]).clip(1e-300))

    return _tuned(losses, [(penalty, ranks) for penalty in (0.003, 0.1) for ranks in (False, True)], training, test)
