"""Far quantiles, extreme units, and scores of predictions that are far from normal."""

import numpy as np
import pytest
import scipy.stats
import torch
from gpytorch import likelihoods
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp import metrics
from gpytorch_degp.distributions import AdditiveNoise

LEVELS = (1e-12, 1e-6, 0.3, 1 - 1e-6, 1 - 1e-10)


def prediction_at(likelihood, f, variance, outputs=1):
    loc = torch.tensor(f, dtype=torch.float64).view(1, -1, outputs)
    return degp.RegressionPrediction(loc, torch.full_like(loc[0], variance), likelihood)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e12])
@pytest.mark.parametrize("kind", ["normal", "Student-t", "Laplace"])
def test_far_quantiles_of_additive_noise_are_scipys(kind, unit):
    scale, deg_free = torch.tensor(unit**2, dtype=torch.float64), torch.tensor(3.0) if kind == "Student-t" else None
    prediction = prediction_at(AdditiveNoise(scale, deg_free, kind == "Laplace"), [unit], 0.0)
    exact = {"normal": scipy.stats.norm(), "Student-t": scipy.stats.t(3), "Laplace": scipy.stats.laplace()}[kind]
    for level in LEVELS:
        assert prediction.quantile(level).item() / unit - 1 == pytest.approx(exact.ppf(level), rel=2e-3)


@pytest.mark.parametrize("f", [-20.0, 0.0, 27.0])
def test_far_quantiles_of_amounts_are_scipys(f):
    prediction = prediction_at(degp.LogNormalLikelihood(), [f], 0.3)
    exact = scipy.stats.lognorm(0.8**0.5, scale=np.exp(f))
    assert prediction.mean.item() == pytest.approx(exact.mean(), rel=1e-5, abs=0)
    for level in LEVELS:
        assert prediction.quantile(level).item() == pytest.approx(exact.ppf(level), rel=1e-3, abs=0)


@pytest.mark.parametrize("mean", [0.01, 4.0, 3000.0])
def test_counts_have_scipys_quantiles_and_crps(mean):
    prediction, exact = (
        prediction_at(degp.CountLikelihood(), [np.log(mean)], 0.0),
        scipy.stats.nbinom(2, 2 / (2 + mean)),
    )
    assert [prediction.quantile(level).item() for level in LEVELS] == pytest.approx(exact.ppf(LEVELS), abs=1e-4 * mean)
    y, values = round(1.5 * mean), np.arange(100_000)
    assert metrics.crps(prediction, [y]) == pytest.approx(np.square(exact.cdf(values) - (values >= y)).sum(), rel=2e-3)


def test_sharp_counts_under_a_wide_posterior():
    prediction, f = prediction_at(degp.CountLikelihood(overdispersed=False), [9.0], 1.0), np.linspace(3, 15, 200_001)
    density = (scipy.stats.norm(9).pdf(f) * scipy.stats.poisson(np.exp(f)).pmf(12_345)).sum() * (f[1] - f[0])
    assert prediction.log_prob([12_345]).item() == pytest.approx(np.log(density), abs=0.01)


def test_inflated_zeros_are_a_quantile_and_have_a_crps():
    prediction = prediction_at(degp.ZeroInflatedLikelihood(), [1.0, np.log(3)], 0.0, outputs=2)  # Three in four are 0.
    positive = scipy.stats.gamma(2, scale=np.e / 2)
    assert prediction.quantile(0.7).item() == 0
    assert prediction.quantile(0.9).item() == pytest.approx(positive.ppf(0.6), rel=1e-5)
    z = np.linspace(0, 60, 600_001)
    for y in (0.0, 2.0):
        expected = np.square(0.75 + 0.25 * positive.cdf(z) - (z >= y)).sum() * z[1]
        assert metrics.crps(prediction, [y]) == pytest.approx(expected, rel=2e-3)


def test_a_predictions_own_crps_is_used():
    prediction = prediction_at(likelihoods.GaussianLikelihood(), [0.0, 1.0], 1.0)
    prediction.crps = lambda y: (y - prediction.mean).abs()
    assert metrics.crps(prediction, torch.tensor([1.0, 4.0])) == 2


@pytest.mark.parametrize("action", ["fit", "predict"])
@pytest.mark.parametrize("method", [lambda e: degp.DeepEnsembleGP(e, degp.NNGPKernel(1)), degp.baselines.DeepEnsemble])
def test_a_network_that_ends_in_a_softmax_is_refused(method, action):
    model = method(degp.Ensemble(lambda: nn.Sequential(nn.Linear(2, 3), nn.Softmax(-1)), 3))
    likelihood, x = degp.TemperedSoftmaxLikelihood(3), torch.randn(9, 2)
    with pytest.raises(ValueError, match="Remove the softmax"):
        if action == "fit":
            degp.fit(model, likelihood, (x, torch.arange(9) % 3), epochs=1, kl_weight=0.1, progress=False)
        else:
            degp.predict(model, likelihood, x)


def test_inflated_amounts_have_their_closed_form_moments_under_a_wide_posterior():
    prediction = prediction_at(degp.ZeroInflatedLikelihood(), [0.0, 0.0], 1.0, outputs=2)
    # Half are 0, and the others have the second moment (1 + φ)·E exp 2f.
    assert prediction.mean.item() == pytest.approx(np.exp(0.5) / 2, rel=1e-4)
    assert prediction.variance.item() == pytest.approx(1.5 * np.exp(2) / 2 - np.e / 4, rel=1e-3)
