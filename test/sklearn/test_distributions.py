import numpy as np
import pytest
import scipy.stats
import torch

from gpytorch_degp import SplitConformal, metrics
from gpytorch_degp.likelihoods.families.family import Family
from gpytorch_degp.likelihoods.families.laws import Normals
from gpytorch_degp.sklearn import TargetDistribution
from test.sklearn.helpers import quick

POSITIVE = Family("positive", 4.0, 0.8, knee=0.5, low=0.0, high=300.0, floor=0.0)
COUNT = Family("count", 1.0, high=60.0, floor=0.0, whole=True)
FAMILIES = {
    "symmetric": Family("symmetric", 3.0, 2.0),
    "rounded": Family("symmetric", 3.0, 2.0, floor=0.0, whole=True),
    "skewed": Family("skewed", 0.0, 1.0, knee=1.0, low=-9.0, high=9.0, skew=[[0.7, 0.3], [-0.3, 1.0], [0.5, 1.5]]),
    "positive": POSITIVE,
    "count": COUNT,
    "inflated amount": POSITIVE._replace(gate=0.3),
    "inflated count": COUNT._replace(gate=0.3),
}


def one_row(family, rows=1, variance=0.1):
    like = torch.ones(1, rows, 2, dtype=torch.float64)
    return TargetDistribution([family], Normals(0 * like, 0.2 * like, variance * like), 0.3 * like, like.sum() * 0 + 9)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_summary_agrees_with_the_samples(name):
    family = FAMILIES[name]
    distribution, draws = one_row(family), one_row(family).sample(200_000, seed=0)[:, 0].numpy()
    assert distribution.mean.item() == pytest.approx(draws.mean(), abs=0.015 * draws.std())
    assert distribution.stddev.item() == pytest.approx(draws.std(), rel=0.03)
    assert draws.min() >= family.floor and (not family.whole or (draws == draws.round()).all())
    for level in (0.05, 0.5, 0.9):
        value = distribution.quantile(level).item()
        assert np.mean(draws < value) - 0.005 < level < np.mean(draws <= value) + 0.005
        assert distribution.cdf(value).item() == pytest.approx(np.mean(draws <= value), abs=0.005)
    y = distribution.quantile(0.8).item()
    half = 0.5 if family.whole else 0.05 * draws.std()
    assert distribution.log_prob([y]).exp().item() == pytest.approx(
        np.mean(abs(draws - y) < half) / (2 * half), rel=0.05
    )
    crps = np.abs(draws - y).mean() - np.abs(draws - np.roll(draws, 1)).mean() / 2
    assert distribution.crps([y]).item() == pytest.approx(crps, rel=0.02)


def test_doubt_about_a_count_does_not_blow_up_its_mean():
    assert one_row(COUNT, variance=25).mean.item() < 3 * one_row(COUNT, variance=0).mean.item()


def test_without_doubt_the_laws_are_scipy_s():
    y = np.array([0.0, 1, 4, 30])
    mean = np.exp(1.2)
    count = scipy.stats.nbinom(1 / 0.3, 1 / (1 + 0.3 * mean))
    np.testing.assert_allclose(one_row(COUNT, 4, 0).log_prob(y), count.logpmf(y), rtol=1e-5)
    np.testing.assert_allclose(one_row(COUNT, 4, 0).cdf(y), count.cdf(y), rtol=1e-5)
    student = scipy.stats.t(9, 3.4, 2 * 0.3**0.5)
    np.testing.assert_allclose(one_row(FAMILIES["symmetric"], 4, 0).log_prob(y), student.logpdf(y), rtol=1e-4)
    assert one_row(FAMILIES["symmetric"], 1, 0).quantile(1e-6).item() == pytest.approx(student.ppf(1e-6), rel=1e-3)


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


def test_a_stray_target_is_left_out_with_a_warning():
    x = np.linspace(-1, 1, 50)[:, None]
    with pytest.warns(UserWarning, match="y has 1 value.*1e\\+09"):
        assert quick().fit(x, np.where(np.arange(50) == 3, 1e9, x[:, 0])).predict(x).max() < 2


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
