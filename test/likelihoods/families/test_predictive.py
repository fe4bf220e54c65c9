"""Each family's predictive distribution against its own draws, and against SciPy."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpytorch_degp as degp
from gpytorch_degp.distributions.moments import Moments, centring_basis
from gpytorch_degp.likelihoods import side_by_side
from gpytorch_degp.likelihoods.families.family import Family

PLAIN = Family("symmetric", 3.0, 2.0)
POSITIVE = Family("positive", 4.0, 0.8, knee=0.5, low=0.0, high=300.0, floor=0.0)
COUNT = Family("count", 1.0, floor=0.0, whole=True)
FAMILIES = {
    "symmetric": PLAIN,
    "rounded": PLAIN._replace(floor=0.0, whole=True),
    "rating": Family("symmetric", 4.0, 0.5, floor=0.0, whole=True, lower=1.0, upper=5.0, coarse=True),
    "limited": PLAIN._replace(lower=2.0, upper=5.5),
    "binary": Family("binary", 4.0, 1.5, lower=2.5, upper=5.5, coarse=True),
    "skewed": Family("skewed", 0.0, 1.0, knee=1.0, low=-9.0, high=9.0, skew=[[0.7, 0.3], [-0.3, 1.0], [0.5, 1.5]]),
    "positive": POSITIVE,
    "stretched": POSITIVE._replace(stretch=0.4, bend=0.3),
    "capped": POSITIVE._replace(stretch=1.3, bend=0.5, max_log_variance=0.1),
    "capped count": COUNT._replace(max_log_variance=0.02),
    "three modes": PLAIN._replace(modes=[[0.0, -2.0, -1.0], [0.3, 0.0, -2.0], [-1.0, 3.0, 0.0]]),
    "count": COUNT,
    "limited count": COUNT._replace(lower=1.0, upper=6.0),
    "exposed count": COUNT._replace(exposure=0.5, nonzero_logit=1.0, stretch=1.2),
    "inflated amount": POSITIVE._replace(nonzero_logit=0.3),
    "exposed amount": POSITIVE._replace(nonzero_logit=-0.5, exposure=0.5, upper=150.0),
    "inflated count": COUNT._replace(nonzero_logit=0.3),
}


def likelihood_of(family, deg_free=9.0):
    likelihood = degp.TargetLikelihood.of([family]).double().eval()
    likelihood.log_scale.data.fill_(0 if family.base == "binary" else np.log(0.3))
    likelihood.log_offset.data.fill_(-60)
    likelihood.raw_deg_free.data.fill_(np.log(deg_free - 2.5))
    return likelihood


def predicted(family, rows=1, variance=0.1, deg_free=9.0):
    like = torch.ones(rows, family.num_outputs, dtype=torch.float64)
    prediction = degp.RegressionPrediction(0.2 * like[None], variance * like, likelihood_of(family, deg_free))
    return prediction if family.exposure is None else prediction.with_exposure(1.5)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_summary_agrees_with_the_samples(name):
    family = FAMILIES[name]
    prediction = predicted(family)
    draws = prediction.sample(200_000, seed=0)[:, 0].numpy()
    assert prediction.mean.item() == pytest.approx(draws.mean(), abs=0.015 * draws.std())
    assert prediction.stddev.item() == pytest.approx(draws.std(), rel=0.03)
    assert draws.min() >= family.least and draws.max() <= family.upper
    assert not family.whole or (draws == draws.round()).all()
    for level in (0.05, 0.42, 0.9):
        value = prediction.quantile(level).item()
        assert np.mean(draws < value) - 0.005 < level < np.mean(draws <= value) + 0.005
        assert prediction.cdf([value]).item() == pytest.approx(np.mean(draws <= value), abs=0.005)
        if (mass := np.mean(draws == value)) > 0:
            assert prediction.log_prob([value]).exp().item() == pytest.approx(mass, rel=0.03)
        else:
            density = np.mean(abs(draws - value) < 0.02 * draws.std()) / (0.04 * draws.std())
            assert prediction.log_prob([value]).exp().item() == pytest.approx(density, rel=0.12)
    low, high = (prediction.quantile(level).item() for level in (0.3, 0.85))
    for packed, inside in [
        (degp.pack_targets([high], censored=[True]), draws >= high),
        (degp.pack_targets([low], upper=[high]), (low <= draws) & (draws <= high)),
        (degp.pack_targets([-np.inf], upper=[high]), draws <= high),
    ]:
        assert prediction.log_prob(packed).exp().item() == pytest.approx(inside.mean(), abs=0.005)


@pytest.mark.parametrize(
    "name", [name for name, f in FAMILIES.items() if not f.skew and f.stretch == 1 and f.max_log_variance > 9]
)
def test_training_scores_what_is_predicted(name):
    """With f known the two are the same, but that training simplifies rounding and an amount's exposure."""
    family = FAMILIES[name]
    prediction = predicted(family, 40, 0.0, deg_free=8.0)
    y = prediction.quantile(torch.linspace(0.05, 0.95, 40))
    packed = degp.pack_targets(y, censored=torch.arange(40) % 3 == 0, exposure=family.exposure and 1.5)
    values, stack = torch.full((2, 1, 40, family.num_outputs), 0.2), side_by_side([likelihood_of(family)] * 1)
    q = replace(Moments.of_members(values, centring_basis(2), 0.0), log_noise=torch.full_like(values[0], np.log(0.3)))
    found = stack.expected_log_prob(stack.encode(packed), q)[0]
    has_mass = (y == family.lower) | (y == family.upper) | (y == 0) | (torch.arange(40) % 3 == 0)
    jacobian = family.jacobian(y / family.multiplier(packed[:, 0, 2])) / family.multiplier(packed[:, 0, 2])
    found = found + jacobian.log() * ~has_mass * (family.base not in ("count", "binary"))
    tolerance = 0.7 if name == "rating" else 0.2 if name in ("rounded", "exposed amount") else 1e-4
    torch.testing.assert_close(found, prediction.log_prob(packed), atol=tolerance, rtol=0)


def test_with_f_known_the_distributions_are_scipy_s():
    y = np.array([0.0, 1, 4, 30])
    count = scipy.stats.nbinom(1 / 0.3, 1 / (1 + 0.3 * np.exp(1.2)))
    np.testing.assert_allclose(predicted(COUNT, 4, 0).log_prob(y), count.logpmf(y), rtol=1e-5)
    np.testing.assert_allclose(predicted(COUNT, 4, 0).cdf(y), count.cdf(y), rtol=1e-5)
    censored = degp.pack_targets(y, censored=True)
    np.testing.assert_allclose(predicted(COUNT, 4, 0).log_prob(censored), count.logsf(y - 1), rtol=1e-5, atol=1e-12)
    student = scipy.stats.t(9, 3.4, 2 * 0.3**0.5)
    np.testing.assert_allclose(predicted(PLAIN, 4, 0).log_prob(y), student.logpdf(y), rtol=1e-4)
    np.testing.assert_allclose(predicted(PLAIN, 4, 0).log_prob(censored), student.logsf(y), rtol=1e-4)
    assert predicted(PLAIN, 1, 0).quantile(1e-6).item() == pytest.approx(student.ppf(1e-6), rel=1e-3)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(-4, 14), st.floats(0, 3), st.floats(1e-6, 1 - 1e-6))
def test_a_count_s_quantile_is_the_least_that_reaches_the_level(center, variance, level):
    prediction = predicted(COUNT._replace(center=center), variance=variance)
    k = prediction.quantile(level)
    assert prediction.cdf(k - 1) < level <= prediction.cdf(k) + 1e-9


def test_uncertainty_does_not_blow_up_a_mean():
    assert predicted(COUNT, variance=25).mean.item() < 3 * predicted(COUNT, variance=0).mean.item()
    sure, unsure, free = (
        predicted(POSITIVE._replace(max_log_variance=w), variance=v) for w, v in ((1, 0), (1, 25), (np.inf, 25))
    )
    assert unsure.mean < 1.5 * sure.mean < free.mean / 3
    torch.testing.assert_close(unsure.quantile(0.45), free.quantile(0.45))


@pytest.mark.parametrize("family", [COUNT._replace(nonzero_logit=0.3), POSITIVE, POSITIVE._replace(nonzero_logit=-1.0)])
def test_the_mean_is_proportional_to_the_exposure(family):
    exposure = torch.tensor([0, 0.01, 1, 1e6], dtype=torch.float64)
    prediction = predicted(family._replace(exposure=0.7), 4).with_exposure(exposure)
    torch.testing.assert_close(prediction.mean, exposure * prediction.mean[2])
    assert prediction.quantile(0.99)[0] == prediction.variance[0] == prediction.sample(9)[:, 0].max() == 0
    assert prediction.log_prob(torch.zeros(4))[0] == 0 and prediction.log_prob(torch.ones(4))[0] == -np.inf
