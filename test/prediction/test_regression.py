import math

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
import torch
from gpytorch import likelihoods
from hypothesis import given
from hypothesis import strategies as st

import gpytorch_degp as degp
from gpytorch_degp.prediction.noise import AdditiveNoise
from gpytorch_degp.prediction.predict import from_marginals


def double(value):
    return torch.tensor(value, dtype=torch.float64)


def prediction(means, variance, noise):
    return degp.RegressionPrediction(double(means).view(-1, 1, 1), double([[variance]]), noise)


def convolve(function, variance, y):
    """E function(y − f) for f ~ N(0, variance), by adaptive quadrature."""
    std = math.sqrt(variance)
    breaks = [point for point in (y - 0.05, y, y + 0.05) if abs(point) < 12 * std]
    return scipy.integrate.quad(
        lambda f: math.exp(-f * f / (2 * variance)) / (std * math.sqrt(2 * math.pi)) * function(y - f),
        -12 * std,
        12 * std,
        points=breaks or None,
        epsabs=0,
        epsrel=1e-7,
    )[0]


@pytest.mark.parametrize("scale", [0.01, 1.0])
@pytest.mark.parametrize(
    ("options", "oracle"),
    [
        ({}, scipy.stats.norm),
        ({"laplace": True}, scipy.stats.laplace),
        ({"deg_free": double(2.5)}, lambda scale: scipy.stats.t(2.5, scale=scale)),
        ({"deg_free": double(100.0)}, lambda scale: scipy.stats.t(100, scale=scale)),
    ],
    ids=["normal", "Laplace", "heavy t", "light t"],
)
def test_density_and_interval_match_quadrature(options, oracle, scale):
    noise, oracle = AdditiveNoise(double(scale**2), **options), oracle(scale=scale)
    result = prediction([0.0], 0.3, noise)
    assert result.aleatoric_variance.item() == pytest.approx(oracle.var())
    for y in (0.1, 3.0):
        assert result.log_prob(double([y])).item() == pytest.approx(math.log(convolve(oracle.pdf, 0.3, y)), abs=1e-3)
    assert convolve(oracle.cdf, 0.3, result.interval(0.9)[1].item()) == pytest.approx(0.95, abs=1e-4)


@given(st.lists(st.floats(-30, 30), min_size=1, max_size=5), st.floats(1e-3, 10), st.floats(0.01, 0.999))
def test_a_mixture_has_its_moments_and_quantiles(means, noise, level):
    result = prediction(means, 0.0, AdditiveNoise(double(noise)))
    assert result.mean.item() == pytest.approx(np.mean(means), abs=1e-12)
    assert result.variance.item() == pytest.approx(np.var(means) + noise)
    below = [scipy.stats.norm.cdf(end.item(), means, math.sqrt(noise)).mean() for end in result.interval(level)]
    assert below == pytest.approx([(1 - level) / 2, (1 + level) / 2], abs=1e-6)


def test_a_likelihood_without_additive_noise_matches_sampling():
    likelihood = likelihoods.BetaLikelihood().eval()
    likelihood.scale = 20.0
    marginals = degp.Marginals(torch.full((1, 1, 1), 0.7), diag=torch.full((1, 1), 0.25))
    result = from_marginals(likelihood, [marginals], 1)
    samples = likelihood(0.7 + 0.5 * torch.randn(100_000)).sample()
    assert result.mean.item() == pytest.approx(samples.mean().item(), abs=2e-3)
    assert result.variance.item() == pytest.approx(samples.var().item(), rel=0.02)
    assert result.interval(0.8)[0].item() == pytest.approx(samples.quantile(0.1).item(), abs=5e-3)


def test_bad_levels_and_targets():
    result = prediction([0.0], 1.0, AdditiveNoise(double(1.0)))
    with pytest.raises(ValueError, match="between 0 and 1"):
        result.interval(90)
    with pytest.raises(ValueError, match="targets of shape"):
        result.log_prob(torch.zeros(2))
