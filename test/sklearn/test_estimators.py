import pickle
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import torch
from sklearn.datasets import load_iris
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpytorch_degp._internal.scaling import Scaling
from gpytorch_degp.sklearn import DEGPClassifier, DEGPRegressor
from gpytorch_degp.tabular.model import TabularModel

QUICK = {"num_members": 3, "hidden_features": (16,), "epochs": 20, "kl_weight": 0.05, "calibrate": False, "lr": 0.03}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def quick(kind=DEGPRegressor, **options):
    return kind(**{**QUICK, "random_state": 0, **options})


def table(n=100, d=3, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(n, d))
    return x, x[:, 0] + 0.2 * generator.normal(size=n)


@parametrize_with_checks([quick(epochs=10), quick(DEGPClassifier, epochs=10)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_defaults_are_calibrated_where_noise_varies():
    generator = np.random.default_rng(0)
    x = generator.uniform(-2, 2, (3300, 2))
    std = 0.2 * np.exp(x[:, 1] / 1.5)
    y = np.sin(2 * x[:, 0]) + std * generator.normal(size=3300)
    estimator = DEGPRegressor(random_state=0).fit(x[:300], y[:300])
    x, y, std = x[300:], y[300:], std[300:]
    lower, upper = estimator.predict_interval(x, 0.9).T
    assert 0.85 < np.mean((lower < y) & (y < upper)) < 0.95
    best_possible = np.mean(np.log(std) + 0.5 * np.log(2 * np.pi * np.e))
    assert -estimator.log_predictive_density(x, y).mean() < best_possible + 0.2
    assert estimator.predict_std(x + 10)[0].mean() > 5 * estimator.predict_std(x)[0].mean()


def test_density_std_and_interval_describe_one_distribution():
    x, y = table()
    estimator, grid = quick(calibrate=True).fit(x, 100 * y), np.linspace(-3000, 3000, 6001)
    density = np.exp(estimator.log_predictive_density(np.repeat(x[:1], len(grid), 0), grid))
    (mean,), (std,) = estimator.predict(x[:1], return_std=True)
    cdf = scipy.integrate.cumulative_trapezoid(density, grid, initial=0)
    assert np.interp(estimator.predict_interval(x[:1], 0.8)[0], grid, cdf) == pytest.approx([0.1, 0.9], abs=1e-3)
    assert np.trapezoid(density * (grid - mean) ** 2, grid) == pytest.approx(std**2, rel=0.02)
    assert np.hypot(*estimator.predict_std(x[:1]))[0] == pytest.approx(std)


def test_units_do_not_matter():
    x, y = table()
    wide = x * [1e-9, 1, 1e12] + [0, 1e5, 0]
    plain, scaled = quick(calibrate=True).fit(x, y), quick(calibrate=True).fit(wide, 1e4 * y + 1e6)
    np.testing.assert_allclose((scaled.predict_interval(wide) - 1e6) / 1e4, plain.predict_interval(x), atol=1e-3)
    shifted = scaled.log_predictive_density(wide, 1e4 * y + 1e6) + np.log(1e4)
    np.testing.assert_allclose(shifted, plain.log_predictive_density(x, y), atol=1e-2)


def spoil(values, index):
    values = values.copy()
    values[index] = 1e12
    return values


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: (np.c_[x[:, :2], np.full(len(x), 7.1)], y),
        lambda x, y: (np.tile(x, (2, 1)), np.tile(y, 2)),
        lambda x, y: (spoil(x, (3, 0)), y),
        lambda x, y: (x, spoil(y, 3)),
    ],
    ids=["constant column", "duplicate rows", "wild input", "wild target"],
)
def test_awkward_tables_still_learn(change):
    x, y = change(*table(150))
    estimator = quick(calibrate=True).fit(x, y)
    assert np.sqrt(np.mean((estimator.predict(x[10:150]) - y[10:150]) ** 2)) < 0.35
    assert 0.1 < np.median(np.ptp(estimator.predict_interval(x[10:150], 0.68), axis=1)) / 2 < 0.7


def test_copied_rows_do_not_narrow_the_intervals_for_new_rows():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(480, 6)), random.normal(size=480)
    estimator = DEGPRegressor(kl_weight=0.01, epochs=60, random_state=0).fit(
        np.tile(x[:80], (3, 1)), np.tile(y[:80], 3)
    )
    lower, upper = estimator.predict_interval(x[80:], 0.9).T
    assert np.mean((lower < y[80:]) & (y[80:] < upper)) == pytest.approx(0.9, abs=0.08)


def test_the_final_model_has_the_prior_that_was_calibrated_and_the_range_of_all_rows(monkeypatch):
    priors, adapt = [], TabularModel.adapt

    def record(model, x, y):
        adapt(model, x, y)
        priors.append((len(x), model.covar_module.relevance.double()))

    monkeypatch.setattr(TabularModel, "adapt", record)
    x, y = table(50, 12)
    estimator = quick(calibrate=True, epochs=1).fit(x, y)
    assert [count for count, _ in priors] == [40, 40, 40]
    assert torch.equal(estimator.model_.covar_module.relevance, priors[-1][1])
    low = estimator.model_.variational_strategy.measurement_sampler.low
    np.testing.assert_allclose(np.sort(low), np.sort(Scaling.of(x).standardize(x).amin(0)), rtol=1e-6)


@pytest.mark.parametrize(("n", "d"), [(1, 3), (5, 3), (20, 100)])
def test_tiny_and_wide_tables(n, d):
    x, y = table(n, d)
    estimator = quick(kl_weight="auto", calibrate=True).fit(x, y)
    assert np.isfinite(estimator.log_predictive_density(*table(10, d, seed=1))).all()


def test_a_table_of_a_few_rows_is_calibrated_on_each_of_them():
    covered = []
    for seed in range(3):
        x, y = table(518, seed=seed)
        lower, upper = quick(calibrate=True, epochs=100).fit(x[:18], y[:18]).predict_interval(x[18:], 0.9).T
        covered.append(np.mean((lower <= y[18:]) & (y[18:] <= upper)))
    assert 0.8 < np.mean(covered) < 0.99


def test_constant_target():
    x, _ = table()
    mean, std = quick(calibrate=True).fit(x, np.full(100, 42.0)).predict(x, return_std=True)
    np.testing.assert_allclose(mean, 42, rtol=1e-3)
    assert (std > 0).all() and (std < 0.1).all()


def test_partial_fit_follows_a_target_that_stops_being_constant():
    x = np.arange(60.0)[:, None]
    y = np.where(x[:, 0] < 40, 5.0, 500.0)
    estimator = quick(epochs=60).fit(x[:40], y[:40]).partial_fit(x[40:], y[40:])
    np.testing.assert_allclose(estimator.predict([[10], [50]]), [5, 500], atol=60)


def test_several_targets():
    x, y = table()
    targets = np.c_[y, 1000 * x[:, 1]]
    estimator = quick(calibrate=True).fit(x, targets)
    assert estimator.score(x, targets) > 0.9
    assert estimator.predict_interval(x).shape == (100, 2, 2)
    assert estimator.log_predictive_density(x, targets).shape == (100,)
    with pytest.raises(ValueError, match="2 target"):
        estimator.log_predictive_density(x, y)


def frame():
    x, y = table()
    return pd.DataFrame({"a": x[:, 0], "flag": x[:, 1] > 0, "count": pd.array(x[:, 2].round(), dtype="Int64")}), y


def test_data_frame_in_a_grid_searched_pipeline():
    x, y = frame()
    assert list(quick().fit(x, y).feature_names_in_) == ["a", "flag", "count"]
    x.loc[0, "a"] = np.nan
    search = GridSearchCV(make_pipeline(SimpleImputer(), quick()), {"degpregressor__epochs": [1, 30]}, cv=2).fit(x, y)
    assert search.best_params_ == {"degpregressor__epochs": 30}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.assign(a=x["a"].where(x.index != 4, np.inf)), "column 'a'.*infinity.*position 4"),
        (lambda x: x.assign(flag="yes"), "column 'flag' holds text"),
        (lambda x: x.assign(flag=pd.Categorical(["01"] * len(x))), "column 'flag' holds text"),
        (lambda x: x.assign(a=pd.Timestamp("2020-01-01")), "column 'a' holds text, dates"),
        (lambda x: x[["flag", "a", "count"]], "column 'a' at position 0, got 'flag'"),
        (lambda x: x.rename(columns={"a": "b"}), r"\['b'\].*\['a'\]"),
        (lambda x: x.assign(flag="yes").to_numpy(), "column 1 holds text"),
    ],
)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_bad_columns_are_named(change, message):
    x, y = frame()
    estimator = quick(epochs=1).fit(x, y)
    for call in (estimator.predict, lambda x: estimator.partial_fit(x, y)):
        with pytest.raises(ValueError, match=message):
            call(change(x))


def test_a_failed_fit_loses_nothing():
    x, y = table()
    estimator = quick().fit(x, y)
    expected = estimator.predict(x)
    with pytest.raises(ValueError, match="NaN"):
        estimator.fit(x[:, :2], y * np.nan)
    np.testing.assert_array_equal(estimator.predict(x), expected)


def test_string_labels_with_a_class_of_one():
    x, y = load_iris(return_X_y=True)
    labels = np.array(["setosa", "versicolor", "virginica"])[y]
    labels[0] = "rare"
    estimator = quick(DEGPClassifier, calibrate=True).fit(x, labels)
    assert estimator.score(x, labels) > 0.9
    assert list(estimator.classes_) == ["rare", "setosa", "versicolor", "virginica"]
    far = np.random.default_rng(0).normal(0, 20, x.shape)
    assert estimator.mutual_information(far).mean() > 2 * estimator.mutual_information(x).mean()


def test_partial_fit_learns_new_classes_and_keeps_old_ones():
    x, y = load_iris(return_X_y=True)  # Sorted by class.
    estimator = quick(DEGPClassifier).partial_fit(x[:50], y[:50], classes=[0, 1, 2])
    estimator.partial_fit(x[50:100], y[50:100]).partial_fit(x[100:], y[100:])
    assert estimator.score(x, y) > 0.9
    with pytest.raises(ValueError, match="labels among"):
        estimator.partial_fit(x[:1], [7])
    assert estimator.n_samples_seen_ == 150


@pytest.mark.parametrize("random_state", [0, None])
def test_global_random_state_is_left_alone(random_state):
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tobytes(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    before, (x, y) = states(), table()
    estimator = quick(DEGPClassifier, epochs=2, kl_weight="auto", random_state=random_state).fit(x, y > 0)
    pickle.loads(pickle.dumps(estimator)).partial_fit(x[:5], y[:5] > 0).predict_proba(x)
    assert states() == before


def test_pickles_of_format_1_still_open():
    stored = pickle.loads((FIXTURES / "estimators_v1.pkl").read_bytes())
    x, regressor, classifier = stored["x"], stored["regressor"], stored["classifier"]
    np.testing.assert_allclose(regressor.predict_interval(x), stored["interval"], rtol=1e-6)
    np.testing.assert_allclose(classifier.predict_proba(x), stored["probabilities"], atol=1e-3)
    assert regressor.partial_fit(x, x[:, 0]).n_samples_seen_ == 45


def test_newer_pickles_are_refused():
    with pytest.raises(ValueError, match="Upgrade"):
        DEGPRegressor().__setstate__({"_pickle_version": 99})
