"""The regressor with exposures, limits, censoring, two values, long tails and several modes."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.special
import torch

from gpytorch_degp.likelihoods.families.choice import candidates
from gpytorch_degp.likelihoods.packed import Observed
from gpytorch_degp.sklearn import DEGPRegressor
from gpytorch_degp.tabular.targets import without_explained_modes
from test.sklearn.helpers import quick

RANDOM = np.random.default_rng(0)
X, (E1, E2) = RANDOM.normal(size=(1400, 2)), RANDOM.normal(size=(2, 1400))
F, EXPOSURE = 0.7 * X[:, 0], np.exp(RANDOM.normal(size=1400))
COUNTS = RANDOM.poisson(EXPOSURE * np.exp(F))
OLD, NEW = slice(400), slice(400, None)


def fitted(y, distribution="auto", bounds=None, **about):
    estimator = quick(calibrate=True, epochs=12, distribution=distribution, bounds=bounds)
    return estimator.fit(X[OLD], y[OLD], **{name: values[OLD] for name, values in about.items()})


@pytest.fixture(scope="module")
def claims():
    random = np.random.default_rng(1)
    x, exposure = random.normal(size=(1500, 2)), random.lognormal(size=1500)
    counts = random.poisson(exposure * np.exp(0.7 * x[:, 0]))
    return quick(calibrate=True, epochs=5).fit(x, counts, exposure=exposure)


def test_a_count_s_rate_is_learned_and_its_mean_has_no_cap(claims):
    rates = claims.predict(X[NEW], exposure=1)
    assert np.abs(np.log(rates) - F[NEW]).mean() < 0.1
    np.testing.assert_allclose(claims.predict(X[NEW], exposure=1e6 * EXPOSURE[NEW]), 1e6 * EXPOSURE[NEW] * rates)
    lower, upper = claims.predict_interval(X[NEW], 0.9, exposure=EXPOSURE[NEW]).T
    assert 0.9 < np.mean((lower <= COUNTS[NEW]) & (COUNTS[NEW] <= upper)) < 0.99
    assert claims.score(X[NEW], COUNTS[NEW], exposure=EXPOSURE[NEW]) > 0.7


def test_an_exposure_outlasts_pickling_updates_and_export(claims):
    estimator = pickle.loads(pickle.dumps(claims))
    program = estimator.export(X, outputs=["mean", "upper"], level=0.9).module()
    exposure = np.geomspace(0.1, 3000, 20)
    found = program(torch.tensor(X[:20]), torch.tensor(exposure))
    np.testing.assert_allclose(found["mean"], claims.predict(X[:20], exposure=exposure))
    np.testing.assert_allclose(found["upper"], claims.predict_interval(X[:20], 0.9, exposure=exposure)[:, 1], rtol=0.01)
    estimator.partial_fit(X[400:420], COUNTS[400:420], exposure=EXPOSURE[400:420])
    assert np.abs(np.log(estimator.predict(X[NEW], exposure=1)) - F[NEW]).mean() < 0.12


def test_an_amount_with_zeros_grows_with_its_exposure_in_any_unit():
    y = np.random.default_rng(1).gamma(2 * COUNTS + 1e-300, 500) * (COUNTS > 0)
    years, days = (fitted(y, exposure=unit * EXPOSURE).predict(X[NEW], exposure=unit) for unit in (1, 365))
    assert np.abs(np.log(years / 1000) - F[NEW]).mean() < 0.2
    np.testing.assert_allclose(days, years, rtol=0.02)


def test_rows_without_exposure_are_absent_and_an_exposure_of_one_counts():
    y, exposure = np.where(np.arange(60) < 50, COUNTS[:60], 0), 1.0 * (np.arange(60) < 50)
    first, second = (quick(epochs=2).fit(X[:n], y[:n], exposure=exposure[:n]) for n in (50, 60))
    np.testing.assert_allclose(second.predict(X[:5], exposure=2), 2 * first.predict(X[:5], exposure=1))


def test_a_missing_or_unexpected_exposure_is_named(claims):
    for call in (claims.predict, claims.predict_interval, lambda x: claims.partial_fit(x, COUNTS)):
        with pytest.raises(ValueError, match="fitted with one"):
            call(X)
    with pytest.raises(ValueError, match="not negative"):
        claims.predict(X, exposure=-EXPOSURE)
    with pytest.raises(ValueError, match="fitted without one"):
        quick(epochs=1).fit(X[:40], F[:40]).predict(X, exposure=EXPOSURE)
    with pytest.raises(ValueError, match="both the training and the validation rows"):
        quick().fit(X, COUNTS, exposure=EXPOSURE, validation=(X, COUNTS))


@pytest.mark.parametrize(
    ("bounds", "about", "message"),
    [
        (None, {"exposure": [1, -2, 1]}, "not negative, got -2 at position 1"),
        (None, {"exposure": [1, None, 1]}, "exposure for every row"),
        (None, {"exposure": [1, 1, 0]}, "target of 0 where the exposure is 0, got 3 at position 2"),
        (None, {"censored": [True] * 3}, "Every value of y is censored"),
        ((0, 2.5), {}, "within its bounds, 0 to 2.5, got 3 at position 2"),
    ],
)
def test_bad_input_is_named(bounds, about, message):
    with pytest.raises(ValueError, match=message):
        quick(bounds=bounds).fit(X[:3], [0, 2, 3], **about)


def test_censored_durations_are_predicted_at_their_real_length():
    real, end = np.exp(F + 0.5 * E1), np.exp(E2)
    days = pd.to_timedelta(np.minimum(real, end), "D")
    estimator = fitted(days, censored=end < real)
    median = estimator.predict_quantiles(X[NEW], [0.5])[:, 0] / 86400
    assert np.abs(np.log(median) - F[NEW]).mean() < 0.1
    found = estimator.log_predictive_density(X[NEW], days[NEW], censored=np.ones(1000, bool))
    np.testing.assert_allclose(np.exp(found), 1 - estimator.predict_distribution(X[NEW]).cdf(days[NEW]), atol=1e-8)
    assert estimator.partial_fit(X[:5], days[:5]).n_samples_seen_ == 405


def test_censored_whole_numbers_may_be_counts():
    real, end = np.random.default_rng(1).poisson(3 * np.exp(F)) + 1, 2 + (4 * EXPOSURE).round()
    estimator = fitted(np.minimum(real, end), censored=end <= real)
    assert np.abs(np.log(estimator.predict(X[NEW]) / (1 + 3 * np.exp(F[NEW])))).mean() < 0.15


@pytest.mark.parametrize("bounds", [None, (-1, 0.8)])
def test_limits_hold_the_mass_that_lies_beyond_them(bounds):
    estimator = fitted((F + 0.5 * E1).clip(-1, 0.8), bounds=bounds)
    distribution, top = estimator.predict_distribution(X[NEW]), np.full(1000, 0.8)
    assert estimator.bounds_ == (-1, 0.8) and estimator.predict_interval(X, 0.999).max() == 0.8
    assert np.abs(distribution.log_prob(top).exp().numpy() - scipy.special.ndtr((F[NEW] - 0.8) / 0.5)).mean() < 0.04


def test_zeros_and_ones_get_their_probability():
    estimator = fitted(1.0 * (E1 < 2 * F))
    mean, stddev = estimator.predict(X[NEW], return_std=True)
    assert estimator.distribution_ == "binary" and np.abs(mean - scipy.special.ndtr(2 * F[NEW])).mean() < 0.05
    np.testing.assert_allclose(stddev**2, mean * (1 - mean), atol=1e-5)


def test_a_long_tail_does_not_carry_the_mean_away():
    y = np.exp(F - 3 * np.abs(E1))  # The logarithm ends abruptly above, where a Student-t goes on.
    estimator = fitted(y, "positive")
    assert estimator.predict(X[OLD]).mean() == pytest.approx(y[OLD].mean(), rel=0.04)
    assert estimator.score(X[NEW], y[NEW]) > 0.1


def test_two_modes_are_noticed():
    estimator = fitted(np.where(E1 < 2 * F, 2, -2) + 0.3 * E2)
    distribution = estimator.predict_distribution(X[NEW])
    assert estimator.distribution_ == "multimodal" and (distribution.cdf(1) - distribution.cdf(-1)).mean() < 0.03


def test_groups_that_the_columns_explain_are_not_tried_as_modes():
    y = np.column_stack([np.where(part > 0, 2, -2) + 0.3 * E2 for part in (F, 2 * F - E1)])
    choices = [candidates(Observed.of(y).column(c), "auto") for c in range(2)]
    assert all(options[-1].modes for options in choices)
    assert [bool(options[-1].modes) for options in without_explained_modes(choices, X, y)] == [False, True]


def test_whole_numbers_that_are_cut_off_at_zero_keep_their_mean(monkeypatch):
    def symmetric_only(*arguments, **options):  # A zero-inflated family does about as well, and could be chosen.
        return [family for family in candidates(*arguments, **options) if family.name == "symmetric"]

    monkeypatch.setattr("gpytorch_degp.sklearn.regressor.candidates", symmetric_only)
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 2))
    y = (20 * x[:, 0] + random.normal(0, 40, 600)).clip(0).round()
    assert DEGPRegressor(random_state=0).fit(x, y).predict(x).mean() == pytest.approx(y.mean(), rel=0.1)
