"""Labels, weights, scorers and sets, as scikit-learn's users expect them."""

import copy

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency

from gpytorch_degp.sklearn import DEGPClassifier, DEGPRegressor, crps_scorer, interval_scorer, nll_scorer
from test.sklearn.helpers import quick, shops

X = np.random.default_rng(0).normal(size=(40, 2))
HIGH, WEIGHTS = X[:, 0] > 0, np.arange(1.0, 41)


@pytest.fixture(scope="module")
def regressor():
    return quick(epochs=2).fit(X, X[:, 0])


@pytest.mark.parametrize(
    "labels",
    [
        *(pd.Series(HIGH).astype(dtype) for dtype in ("boolean", "Int64", object, "category", "bool[pyarrow]")),
        pd.Series(HIGH + 2**60, dtype="Int64"),
        pd.cut(X[:, 0], [-9, 0, 9]),
        pd.Series(pd.cut(X[:, 0], [-9, 0, 9], labels=["low", "high"])),
        pl.Series(np.where(HIGH, "NA", "EU"), dtype=pl.Categorical),
        pa.chunked_array([HIGH]),
    ],
)
def test_labels_come_back_as_they_were(labels):
    given = labels.to_pylist() if isinstance(labels, pa.ChunkedArray) else np.asarray(labels, object).tolist()
    estimator = quick(DEGPClassifier).fit(X, labels)
    right = [a == b and type(a) is type(b) for a, b in zip(estimator.predict(X).tolist(), given, strict=True)]
    assert estimator.score(X, labels, WEIGHTS) == pytest.approx(np.average(right, weights=WEIGHTS))
    assert np.mean(right) > 0.85


def test_labels_of_several_types_are_refused():
    with pytest.raises(ValueError, match=r"one type, got \['int', 'str'\]"):
        quick(DEGPClassifier).fit(X, [1, "a"] * 20)


def test_a_class_or_level_of_weight_zero_is_absent():
    x, y = shops(40)
    labels = np.where(x["town"] == "Ayr", 2, y > 0)
    estimator = quick(DEGPClassifier, epochs=1).fit(x, labels, labels < 2)
    assert estimator.classes_.tolist() == [0, 1] and "ayr" not in estimator.categories_["town"]


def test_an_error_gives_the_position_in_the_whole_table():
    x, y = shops(60)
    x.loc[30, "size"] = np.inf
    with pytest.raises(ValueError, match=r"'size'.*position 30"):
        quick().fit(x, y, np.arange(60) > 9)


def test_class_weight_may_name_an_absent_class_but_not_misspell_one():
    absent, plain = (quick(DEGPClassifier, epochs=1, class_weight={0: 1, 1: 2} | more) for more in ({2: 9}, {}))
    np.testing.assert_array_equal(absent.fit(X, 1 * HIGH).predict_proba(X), plain.fit(X, 1 * HIGH).predict_proba(X))
    with pytest.raises(ValueError, match=r"got one for \['1'\]"):
        quick(DEGPClassifier, class_weight={"1": 2}).fit(X, 1 * HIGH)


def test_too_few_rows_to_calibrate_are_pointed_out():
    with pytest.warns(UserWarning, match="Nothing was calibrated: 2 distinct row"):
        quick(epochs=1, calibrate=True).fit(np.tile(X[:2], (2, 1)), np.tile(X[:2, 0], 2))


def test_categorical_features_may_be_a_mask():
    assert list(quick(epochs=1, categorical_features=[False, True]).fit(X.round(), X[:, 0]).categories_) == [1]


def test_a_masked_cell_is_missing(regressor):
    np.testing.assert_array_equal(regressor.encode(np.ma.masked_greater(X, 1)), np.where(X > 1, np.nan, X))


@pytest.mark.parametrize("kind", [DEGPRegressor, DEGPClassifier])
def test_feature_names_are_checked_in_scikit_learn_s_words(kind):
    check_dataframe_column_names_consistency(kind.__name__, quick(kind, epochs=1))


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_other_frames_serve_for_training_and_validation(convert):
    (x, y), (held_out, z) = shops(40), shops(20, seed=1)
    theirs = quick(epochs=1).fit(convert(x), y, validation=(convert(held_out), z))
    np.testing.assert_array_equal(
        theirs.predict(convert(x)), quick(epochs=1).fit(x, y, validation=(held_out, z)).predict(x)
    )


@pytest.mark.parametrize("orient", ["list", "records"])
def test_named_records_are_refused_with_the_remedy(regressor, orient):
    with pytest.raises(ValueError, match=r"Pass pd\.DataFrame"):
        regressor.predict(pd.DataFrame(X).to_dict(orient))


@pytest.mark.skipif(sklearn.__version__.startswith("1.6"), reason="Its searches give scorers no weights.")
def test_a_search_weights_each_of_several_scorers():
    folds, scoring = [(np.arange(20), np.arange(20, 40))], {"nll": nll_scorer, "crps": crps_scorer}
    search = GridSearchCV(quick(epochs=1), {"lr": [0.03]}, scoring=scoring, refit=False, cv=folds)
    found = search.fit(X, X[:, 0], sample_weight=WEIGHTS).cv_results_["mean_test_nll"]
    densities = quick(epochs=1).fit(X[:20], X[:20, 0], WEIGHTS[:20]).log_predictive_density(X[20:], X[20:, 0])
    assert found == pytest.approx(np.average(densities, weights=WEIGHTS[20:]))


@pytest.mark.parametrize(("request_", "name"), [(False, None), ("importance", "importance")])
def test_a_scorer_can_decline_or_rename_its_weights(regressor, request_, name):
    scorer, folds = copy.copy(nll_scorer), [(np.arange(20), np.arange(40))]
    with pytest.raises(RuntimeError, match="routing is enabled"):
        scorer.set_score_request(sample_weight=request_)
    with sklearn.config_context(enable_metadata_routing=True):
        options = {"scoring": scorer.set_score_request(sample_weight=request_), "cv": folds}
        estimator = quick(epochs=1).set_fit_request(sample_weight=True)
        params = {"sample_weight": WEIGHTS[::-1]} | ({name: WEIGHTS} if name else {})
        found = cross_validate(estimator, X, X[:, 0], params=params, return_estimator=True, **options)
    densities = found["estimator"][0].log_predictive_density(X, X[:, 0])
    assert found["test_score"][0] == pytest.approx(np.average(densities, weights=WEIGHTS if name else None))


def test_scorers_reach_through_steps_that_learn_nothing(regressor):
    class Clip(TransformerMixin, BaseEstimator):
        def transform(self, X):
            return X.clip(-1, 1)

    pipeline = make_pipeline("passthrough", Clip(), FrozenEstimator(regressor))
    assert nll_scorer(pipeline, X, X[:, 0]) == nll_scorer(regressor, X.clip(-1, 1), X[:, 0])


@pytest.mark.parametrize("scorer", [nll_scorer, crps_scorer, interval_scorer()])
def test_scorers_read_targets_as_fit_does(regressor, scorer):
    durations = pd.Series(pd.to_timedelta(X[:, 0], "s"))
    timed, expected = quick(epochs=2).fit(X, durations), scorer(regressor, X, X[:, 0])
    assert scorer(timed, np.r_[X, [[np.nan] * 2]], durations.reindex(range(41))) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_each_target_is_read_in_its_own_unit_and_no_other(convert):
    y = pd.DataFrame({"took": pd.to_timedelta(X[:, 0].round(3), "s"), "days": X[:, 1]})
    numbers = np.c_[X[:, 0].round(3), X[:, 1]]
    estimator = quick(epochs=1).fit(X, convert(y))
    np.testing.assert_allclose(estimator.predict(X), quick(epochs=1).fit(X, numbers).predict(X), atol=1e-4)
    assert estimator.score(X, convert(y)) == pytest.approx(estimator.score(X, numbers))
    with pytest.raises(ValueError, match="Expected numbers, but column 'days' holds text, dates or other units"):
        estimator.partial_fit(X, convert(y.assign(days=pd.to_timedelta(X[:, 1], "D"))))


def test_sets_can_cover_a_rare_class():
    random = np.random.default_rng(0)
    labels = 1 * (random.random(9000) < 0.07)
    x, new = random.normal(size=(9000, 2)) + labels[:, None] / 2, slice(4000, None)
    conformal = quick(DEGPClassifier, epochs=5).fit(x[:300], labels[:300]).conformalize(x[300:4000], labels[300:4000])
    for by_class, expected in ((False, [0.96, 0.05]), (True, [0.9, 0.9])):
        sets = conformal.predict_set(x[new], 0.9, by_class=by_class)
        assert [sets[labels[new] == label, label].mean() for label in (0, 1)] == pytest.approx(expected, abs=0.06)
    few = conformal.estimator.conformalize(x[300:340], labels[300:340])
    with pytest.warns(UserWarning, match=r"at least 9 calibration rows of each class.*\[1\]"):
        assert few.predict_set(x[new], 0.9, by_class=True)[:, 1].all()
