"""CatBoost and logistic regression on raw frames, behind the estimators' interface.

CatBoost chooses its settings on a fifth of the training rows, held out by group or time where those are given,
and is then refitted on all of them.
"""

import numpy as np
import pandas as pd
import scipy.stats
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import GroupShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

LEVELS = np.linspace(0.05, 0.95, 10)
_RATE, _PATIENCE = 0.05, 40


def crps(quantiles: np.ndarray, y: np.ndarray, weight: np.ndarray | None = None) -> float:
    """Twice the mean pinball loss at `LEVELS`: the midpoint rule for the CRPS, which any method can be scored by."""
    errors = y[:, None] - quantiles
    return float(2 * np.average(np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean(1), weights=weight))


def _hold_out(count: int, seed: int, groups=None, times=None) -> tuple[np.ndarray, np.ndarray]:
    if times is not None:
        return tuple(np.split(np.argsort(times, kind="stable"), [count * 4 // 5]))
    rows = np.arange(count)
    return next(
        GroupShuffleSplit(1, test_size=0.2, random_state=seed).split(rows, groups=rows if groups is None else groups)
    )


def plain(x: pd.DataFrame) -> pd.DataFrame:
    """Dates as numbers, and missing text as a category."""
    dates = {name: x[name].astype("int64") / 1e9 for name in x.select_dtypes(["datetime", "datetimetz"])}
    return x.assign(**dates, **{name: x[name].fillna("missing") for name in text_columns(x)})


def text_columns(x: pd.DataFrame) -> list[str]:
    return list(x.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz"]))


def one_hot() -> ColumnTransformer:
    """Standardised numbers and indicators of categories, for frames from `plain`."""
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    levels = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_column_transformer((levels, text_columns), remainder=numbers)


class CatBoost:
    """Native categories. For numbers, the better of its quantile loss and its uncertainty loss, on logs if positive."""

    def __init__(self, seed: int, classes: bool, max_trees: int = 1500) -> None:
        self.seed, self.classes, self.max_trees = seed, classes, max_trees

    def fit(self, x: pd.DataFrame, y: np.ndarray, sample_weight=None, **options) -> "CatBoost":
        x, (train, held) = plain(x), _hold_out(len(x), self.seed, **options)
        weight = np.ones(len(y)) if sample_weight is None else sample_weight
        if self.classes:
            self._logs, losses = False, ["Logloss" if len(set(y)) == 2 else "MultiClass"]
        else:
            self._floor, self._whole, self._logs = 0 if y.min() >= 0 else -np.inf, (y == y.round()).all(), y.min() > 0
            losses = ["RMSEWithUncertainty", "MultiQuantile:alpha=" + ",".join(f"{level:.2f}" for level in LEVELS)]
        target, trials = np.log(y) if self._logs else y, []
        training, held_out = (_pool(x.iloc[rows], target[rows], weight[rows]) for rows in (train, held))
        for loss in losses:
            self._model = self._build(x, loss, self.max_trees)
            self._model.fit(training, eval_set=held_out, early_stopping_rounds=_PATIENCE)
            score = 0 if self.classes else crps(self.predict_quantiles(x.iloc[held], LEVELS), y[held], weight[held])
            trials.append((score, loss, self._model.tree_count_))
        self._model = self._build(x, *min(trials)[1:]).fit(_pool(x, target, weight))
        return self

    def _build(self, x: pd.DataFrame, loss: str, trees: int):
        import catboost

        kind = catboost.CatBoostClassifier if self.classes else catboost.CatBoostRegressor
        quiet = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
        return kind(trees, _RATE, loss_function=loss, cat_features=text_columns(x), random_seed=self.seed, **quiet)

    def predict_proba(self, x: pd.DataFrame) -> np.ndarray:
        return self._model.predict_proba(plain(x), thread_count=1)

    def predict_quantiles(self, x: pd.DataFrame, levels: np.ndarray) -> np.ndarray:
        values = self._model.predict(plain(x), thread_count=1)
        if values.shape[1] == 2:
            values = scipy.stats.norm.ppf(levels, values[:, :1], np.sqrt(values[:, 1:]))
        quantiles = np.sort(np.exp(values) if self._logs else values).clip(self._floor)
        return quantiles.round() if self._whole else quantiles


def _pool(x: pd.DataFrame, y: np.ndarray, weight: np.ndarray):
    import catboost

    return catboost.Pool(x, y, cat_features=text_columns(x), weight=weight, thread_count=1)


class Logistic:
    """Standardised numbers and one-hot categories, with the penalty chosen by 5-fold cross-validation."""

    def fit(self, x: pd.DataFrame, y: np.ndarray) -> "Logistic":
        model = LogisticRegressionCV(Cs=np.logspace(-3, 2, 11), scoring="neg_log_loss", max_iter=1000)
        self._model = make_pipeline(one_hot(), model).fit(plain(x), y)
        return self

    def predict_proba(self, x: pd.DataFrame) -> np.ndarray:
        return self._model.predict_proba(plain(x))
