"""The regressor with the prior's remainder."""

import pickle

import numpy as np
import pytest
import torch

from test.sklearn.helpers import quick, shops

X = np.random.default_rng(0).normal(size=(60, 2))
Y = np.sin(2 * X[:, 0])


def has_remainder(estimator):
    return estimator.model_.variational_strategy.has_remainder


def test_it_changes_only_what_is_added_to_the_same_members():
    plain, widened = (quick(remainder=on, distribution="symmetric").fit(X, Y) for on in (False, True))
    assert np.abs(widened.predict(3 * X) - plain.predict(3 * X)).mean() > 0.01
    widened.model_.variational_strategy.remainder = None
    np.testing.assert_array_equal(widened.predict(X), plain.predict(X))


def test_a_plain_ensemble_gets_it_too():
    assert has_remainder(quick(remainder=True, epochs=1, kl_weight=0.0).fit(X, Y))


@pytest.mark.parametrize("distribution", ["symmetric", "count", "zero_inflated"])
def test_it_survives_updates_and_pickles(distribution):
    x, y = shops(60)
    y = y.clip(0).round()
    estimator = quick(remainder=True, epochs=2, distribution=distribution).fit(x, y).partial_fit(x[:5], y[:5])
    assert has_remainder(estimator)
    found = pickle.loads(pickle.dumps(estimator)).predict(x, return_std=True)
    assert np.isfinite(found).all()
    np.testing.assert_array_equal(found, estimator.predict(x, return_std=True))


def test_it_is_exported():
    estimator = quick(remainder=True, epochs=1, distribution="symmetric").fit(X, Y)
    mean, variance = estimator.export(X).module()(torch.tensor(3 * X))
    np.testing.assert_allclose([mean, variance.sqrt()], estimator.predict(3 * X, return_std=True), rtol=1e-6)
