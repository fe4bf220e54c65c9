import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from joblib import Parallel, delayed
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, cross_validate

from gpytorch_degp.sklearn import DEGPClassifier, nll_scorer
from test.sklearn.helpers import quick, shops


def coverage(estimator, x, y):
    lower, upper = estimator.predict_interval(x, 0.9).T
    return np.mean((lower <= y) & (y <= upper))


def test_groups_make_intervals_suit_new_groups():
    generator = np.random.default_rng(0)
    person = np.arange(1600) // 8
    x = generator.normal(size=(200, 8))[person] + 0.01 * generator.normal(size=(1600, 8))
    y = generator.normal(size=200)[person] + 0.1 * generator.normal(size=1600)
    estimator = quick(calibrate=True, epochs=30, kl_weight=0)  # The prior would notice new people even without groups.
    without = estimator.fit(x[:400], y[:400]).log_predictive_density(x[400:], y[400:]).mean()
    assert coverage(estimator.fit(x[:400], y[:400], groups=[f"p{p}" for p in person[:400]]), x[400:], y[400:]) > 0.82
    assert estimator.log_predictive_density(x[400:], y[400:]).mean() > without + 0.1


def test_times_make_intervals_suit_later_rows():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(800, 1))
    y = x[:, 0] + np.where(np.arange(800) < 320, 0.2, 1) * generator.normal(size=800)
    estimator = quick(calibrate=True)
    assert coverage(estimator.fit(x[:400], y[:400]), x[400:], y[400:]) < 0.75
    assert coverage(estimator.fit(x[:400], y[:400], times=pd.date_range("2020", periods=400)), x[400:], y[400:]) > 0.82


@pytest.mark.parametrize("moves", [(0, 2, -2, 0, 0, 1), (0,) * 6])
def test_a_calm_last_period_does_not_hide_the_moves_before_it(moves):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(600, 1))
    y = x[:, 0] + np.repeat(moves, 100) + 0.5 * generator.normal(size=600)
    estimator = quick(calibrate=True, epochs=20).fit(x[:500], y[:500], times=np.arange(500))
    assert coverage(estimator, x[500:], y[500:]) > 0.82
    stddev = estimator.predict(x[500:], return_std=True)[1]
    assert any(moves) or stddev.mean() < 0.6
    np.testing.assert_allclose(pickle.loads(pickle.dumps(estimator)).predict(x[500:], return_std=True)[1], stddev)
    np.testing.assert_allclose(estimator.export(x).module()(torch.tensor(x[500:]))[1].sqrt(), stddev)


def test_validation_rows_calibrate_and_are_not_trained_on():
    (x, y), mask = shops(), np.arange(200) >= 140
    pair = quick(calibrate=True).fit(x[~mask], y[~mask], validation=(x[mask], y[mask]))
    marked = quick(calibrate=True).fit(x, y, validation=mask)
    np.testing.assert_array_equal(pair.predict_interval(x), marked.predict_interval(x))
    shifted = quick(calibrate=True).fit(x, y + 3 * mask, validation=mask)
    assert abs(np.mean(shifted.predict(x) - y)) < 0.3
    assert shifted.predict(x, return_std=True)[1].mean() > 3 * pair.predict(x, return_std=True)[1].mean()


def test_weights_move_the_probabilities():
    x, y = np.random.default_rng(0).normal(size=(300, 1)), np.where(np.arange(300) % 5, "no", "yes")
    for options, weights, expected in [
        ({}, None, 0.2),
        ({"class_weight": "balanced"}, None, 0.5),
        ({"class_weight": {"yes": 4}}, np.where(y == "yes", 4, 1), 0.8),
    ]:
        estimator = quick(DEGPClassifier, calibrate=True, epochs=10, **options).fit(x, y, weights)
        assert estimator.predict_proba(x)[:, 1].mean() == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": -np.ones(40)}, "at least 0"),
        ({"sample_weight": np.zeros(40)}, "all weights are zero"),
        ({"groups": ["a"] * 40}, "two different groups"),
        ({"groups": [None] + ["a"] * 39}, "groups for every row"),
        ({"times": np.arange(39)}, "each of 40 rows"),
        ({"validation": 0.2}, r"\(X, y\)"),
        ({"validation": np.arange(40) < 9, "times": np.arange(40)}, "validation alone"),
    ],
)
def test_bad_metadata_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        quick(calibrate=True).fit(*shops(40), **options)


def test_partial_fit_does_not_drop_groups():
    estimator = quick(epochs=1).fit(*shops(40), groups=np.arange(40))
    with pytest.raises(ValueError, match="Expected groups"):
        estimator.partial_fit(*shops(5))


def test_metadata_is_routed():
    (x, y), groups, weights = shops(80), np.arange(80) // 4, np.arange(80.0)
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = quick(epochs=2, calibrate=True).set_fit_request(groups=True, sample_weight=True)
        options = {"params": {"groups": groups, "sample_weight": weights}, "return_indices": True}
        found = cross_validate(estimator, x, y, cv=GroupKFold(2), scoring=nll_scorer, **options)
    train, test = (found["indices"][side][0] for side in ("train", "test"))
    direct = estimator.fit(x.iloc[train], y[train], weights[train], groups[train])
    expected = np.average(direct.log_predictive_density(x.iloc[test], y[test]), weights=weights[test])
    assert found["test_score"][0] == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::FutureWarning:sklearn")
def test_a_default_classifier_on_a_faint_signal_is_as_good_as_a_linear_one():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(3400, 30))
    y = generator.logistic(size=3400) < 0.7 * x[:, 0] - 1.5
    linear = LogisticRegressionCV(scoring="neg_log_loss", cv=3)
    ours, theirs = (
        log_loss(y[400:], model.fit(x[:400], y[:400]).predict_proba(x[400:]))
        for model in (DEGPClassifier(random_state=0), linear)
    )
    assert ours < theirs + 0.01


def test_fits_repeat_in_threads_and_without_gradients():
    x, y = shops(60)

    def run():
        with torch.inference_mode():
            return quick(epochs=3, calibrate=True).fit(x, y).predict(x)

    np.testing.assert_allclose(Parallel(2, backend="threading")(delayed(run)() for _ in range(2)), [run()] * 2, 1e-9)
