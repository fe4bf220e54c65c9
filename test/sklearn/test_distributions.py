import numpy as np
import pandas as pd
import pytest

from gpytorch_degp import SplitConformal, metrics
from test.sklearn.helpers import quick


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("symmetric", lambda g, f: f + 0.5 * g.normal(size=len(f))),
        ("positive", lambda g, f: 1e-9 * np.exp(f + 0.7 * g.normal(size=len(f)))),
        ("count", lambda g, f: g.negative_binomial(2, 2 / (2 + np.exp(f)))),
        ("zero_inflated", lambda g, f: 1e12 * (g.random(len(f)) < 0.3) * g.gamma(4, np.exp(f))),
    ],
)
def test_the_family_suits_the_target_and_the_mean_is_its_mean(name, draw):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(2600, 2))
    y = draw(generator, 0.6 * x[:, 0])
    estimator = quick(calibrate=True, epochs=15).fit(x[:600], y[:600])
    assert estimator.distribution_ == name or (name, estimator.distribution_) == ("count", "zero_inflated")
    x, y = x[600:], y[600:]
    assert estimator.predict(x).mean() == pytest.approx(y.mean(), abs=0.12 * y.std())
    lower, middle, upper = estimator.predict_quantiles(x, [0.05, 0.5, 0.95]).T
    assert np.mean(y < lower) < 0.09 and 0.01 < np.mean(y > upper) < 0.09 and (lower <= middle).all()
    assert name == "symmetric" or lower.min() >= 0


def test_a_rare_large_target_is_learned():
    generator = np.random.default_rng(0)
    x = np.column_stack([generator.normal(size=400), np.arange(400) % 25 == 0])
    estimator = quick(epochs=80, kl_weight=0.01).fit(x, x[:, 0] + 0.1 * generator.normal(size=400) + 1000 * x[:, 1])
    assert estimator.predict(x[::25]).mean() == pytest.approx(1000, rel=0.1)


@pytest.mark.parametrize("plans", [("retail", "enterprise"), (1, 900)])
def test_three_far_targets_that_a_column_explains_are_not_taken_for_noise(plans):
    size, noise = np.random.default_rng(0).normal(size=(2, 1000))
    table, large = pd.DataFrame({"size": size, "plan": np.repeat(plans, [997, 3])}), np.arange(1000) >= 997
    estimator = quick(epochs=8, calibrate=True).fit(table, np.where(large, 50_000, 100) + 10 * size + 5 * noise)
    medians = estimator.predict_quantiles(table, [0.5])[:, 0]
    assert medians[large] == pytest.approx(50_000, rel=0.7) and np.abs(medians - 100 - 10 * size)[~large].mean() < 3


def test_a_stray_target_does_not_move_the_others():
    x = np.linspace(-1, 1, 50)[:, None]
    medians = quick().fit(x, np.where(np.arange(50) == 3, 1e9, x[:, 0])).predict_quantiles(x, [0.5])
    assert np.median(np.abs(medians - x)) < 0.15


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("count", "whole.*0.5 at position 1"),
        ("positive", "above 0.*0 at position 2"),
        ("poisson", "one of"),
        (["count", "auto"], "each of 1 target"),
    ],
)
def test_a_family_that_cannot_hold_the_targets_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        quick(distribution=name).fit([[3], [2], [1]], [1, 0.5, 0])


def test_each_target_has_its_own_family_and_the_metrics_take_them():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(120, 1))
    y = np.column_stack([generator.poisson(np.exp(x[:, 0])), x[:, 0] + generator.normal(size=120)])
    estimator = quick(distribution=["count", "symmetric"]).fit(x, y)
    quantiles, distribution = estimator.predict_quantiles(x, [0.1, 0.5, 0.9]), estimator.predict_distribution(x)
    assert quantiles.shape == (120, 2, 3) and (quantiles[:, 0] % 1 == 0).all() and (quantiles[:, 1] % 1 != 0).all()
    assert metrics.nll(distribution, y) == pytest.approx(-estimator.log_predictive_density(x, y).mean())
    assert metrics.rmse(distribution, y) == pytest.approx(np.sqrt(np.mean((estimator.predict(x) - y) ** 2)))
    lower, upper = SplitConformal(distribution, y).interval(distribution, 0.8)
    assert np.mean((lower.numpy() <= y) & (y <= upper.numpy())) == pytest.approx(0.85, abs=0.08)
