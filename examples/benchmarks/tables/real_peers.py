"""Boosters and logistic regression on raw frames, behind the estimators' interface.

Each chooses its settings on a fifth of the training rows, held out by group or time where those are given, and is
then refitted on all of them.
"""

import numpy as np
import pandas as pd
import scipy.stats
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import GroupShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

LEVELS = np.linspace(0.05, 0.95, 10)
_RATE, _PATIENCE = 0.05, 40


def crps(quantiles: np.ndarray, y: np.ndarray) -> float:
    """Twice the mean pinball loss at `LEVELS`: the midpoint rule for the CRPS, which any method can be scored by."""
    errors = y[:, None] - quantiles
    return float(2 * np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean())


def _hold_out(count: int, seed: int, groups=None, times=None) -> tuple[np.ndarray, np.ndarray]:
    if times is not None:
        return tuple(np.split(np.argsort(times, kind="stable"), [count * 4 // 5]))
    rows = np.arange(count)
    return next(
        GroupShuffleSplit(1, test_size=0.2, random_state=seed).split(rows, groups=rows if groups is None else groups)
    )


def _plain(x: pd.DataFrame) -> pd.DataFrame:
    """Dates as numbers, and missing text as a category."""
    dates = {name: x[name].astype("int64") / 1e9 for name in x.select_dtypes(["datetime", "datetimetz"])}
    return x.assign(**dates, **{name: x[name].fillna("missing") for name in _text(x)})


def _text(x: pd.DataFrame) -> list[str]:
    return list(x.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz"]))


class _Booster:
    def __init__(self, seed: int, classes: bool, max_trees: int = 1500) -> None:
        self.seed, self.classes, self.max_trees = seed, classes, max_trees

    def _note_support(self, y: np.ndarray) -> None:
        self._floor, self._whole = 0 if y.min() >= 0 else -np.inf, (y == y.round()).all()

    def _in_support(self, quantiles: np.ndarray) -> np.ndarray:
        quantiles = np.sort(quantiles).clip(self._floor)
        return quantiles.round() if self._whole else quantiles


class CatBoost(_Booster):
    """Native categories. For numbers, the better of its quantile loss and its uncertainty loss, on logs if positive."""

    def fit(self, x: pd.DataFrame, y: np.ndarray, **options) -> "CatBoost":
        x, (train, held) = _plain(x), _hold_out(len(x), self.seed, **options)
        if self.classes:
            self._logs, losses = False, ["Logloss" if len(set(y)) == 2 else "MultiClass"]
        else:
            self._note_support(y)
            self._logs = y.min() > 0
            losses = ["RMSEWithUncertainty", "MultiQuantile:alpha=" + ",".join(f"{level:.2f}" for level in LEVELS)]
        target, trials = np.log(y) if self._logs else y, []
        for loss in losses:
            self._model = self._build(x, loss, self.max_trees)
            held_out = x.iloc[held], target[held]
            self._model.fit(x.iloc[train], target[train], eval_set=held_out, early_stopping_rounds=_PATIENCE)
            score = 0 if self.classes else crps(self.predict_quantiles(x.iloc[held], LEVELS), y[held])
            trials.append((score, loss, self._model.tree_count_))
        self._model = self._build(x, *min(trials)[1:]).fit(x, target)
        return self

    def _build(self, x: pd.DataFrame, loss: str, trees: int):
        import catboost

        kind = catboost.CatBoostClassifier if self.classes else catboost.CatBoostRegressor
        quiet = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
        return kind(trees, _RATE, loss_function=loss, cat_features=_text(x), random_seed=self.seed, **quiet)

    def predict_proba(self, x: pd.DataFrame) -> np.ndarray:
        return self._model.predict_proba(_plain(x), thread_count=1)

    def predict_quantiles(self, x: pd.DataFrame, levels: np.ndarray) -> np.ndarray:
        values = self._model.predict(_plain(x), thread_count=1)
        if values.shape[1] == 2:
            values = scipy.stats.norm.ppf(levels, values[:, :1], np.sqrt(values[:, 1:]))
        return self._in_support(np.exp(values) if self._logs else values)


class HistogramBoosting(_Booster):
    """Native categories, and the better of 6 and 31 leaves. For numbers, one model for each quantile."""

    def fit(self, x: pd.DataFrame, y: np.ndarray, **options) -> "HistogramBoosting":
        x, (train, held) = _plain(x), _hold_out(len(x), self.seed, **options)
        codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan, max_categories=250)
        self._encoder = make_column_transformer((codes, _text(x)), remainder="passthrough").fit(x)
        categories, x = list(range(len(_text(x)))) or None, self._encoder.transform(x)
        kind = HistGradientBoostingClassifier if self.classes else HistGradientBoostingRegressor
        if not self.classes:
            self._note_support(y)

        def stopped(leaves: int, **loss):
            model = kind(max_iter=self.max_trees, max_leaf_nodes=leaves, categorical_features=categories, **loss)
            model.set_params(early_stopping=True, n_iter_no_change=_PATIENCE // 2, random_state=self.seed)
            return model.fit(x[train], y[train], X_val=x[held], y_val=y[held])

        middle = {} if self.classes else {"loss": "quantile", "quantile": 0.5}
        best = max((stopped(leaves, **middle) for leaves in (6, 31)), key=lambda model: max(model.validation_score_))
        models = [best] if self.classes else [stopped(best.max_leaf_nodes, loss="quantile", quantile=p) for p in LEVELS]
        self._models = [
            model.set_params(max_iter=max(1, int(np.argmax(model.validation_score_))), early_stopping=False).fit(x, y)
            for model in models
        ]
        return self

    def predict_proba(self, x: pd.DataFrame) -> np.ndarray:
        return self._models[0].predict_proba(self._encoder.transform(_plain(x)))

    def predict_quantiles(self, x: pd.DataFrame, levels: np.ndarray) -> np.ndarray:
        x = self._encoder.transform(_plain(x))
        return self._in_support(np.stack([model.predict(x) for model in self._models], -1))


class Logistic:
    """Standardised numbers and one-hot categories, with the penalty chosen by 5-fold cross-validation."""

    def fit(self, x: pd.DataFrame, y: np.ndarray) -> "Logistic":
        numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
        columns = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), _text(x)), remainder=numbers)
        model = LogisticRegressionCV(Cs=np.logspace(-3, 2, 11), scoring="neg_log_loss", max_iter=1000)
        self._model = make_pipeline(columns, model).fit(_plain(x), y)
        return self

    def predict_proba(self, x: pd.DataFrame) -> np.ndarray:
        return self._model.predict_proba(_plain(x))
