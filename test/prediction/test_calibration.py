import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood

import gpytorch_degp as degp
from test.helpers import regression_data, small_model


def test_recovers_the_noise_and_the_variance_scale():
    model, likelihood, x = small_model().eval(), GaussianLikelihood(), 3 * regression_data(20_000)[0]
    with torch.no_grad():
        q = model(x)
        y = q.mean + (4 * q.variance + 0.2).sqrt() * torch.randn(len(x))
    for _ in range(2):  # The second time starts from a calibrated model, and must not compound.
        degp.calibrate(model, likelihood, x, y)
        assert model.variational_strategy.variance_scale.item() == pytest.approx(4, rel=0.1)
        assert likelihood.noise.item() == pytest.approx(0.2, rel=0.2)


def test_recovers_the_temperature():
    model, x = small_model(3), 3 * regression_data(2000)[0]
    truth = degp.predict(model, degp.TemperedSoftmaxLikelihood(3, temperature=0.1), x)
    y, likelihood = torch.multinomial(truth.probs, 1), degp.TemperedSoftmaxLikelihood(3)
    best = degp.metrics.nll(truth, y)
    assert degp.metrics.nll(degp.predict(model, likelihood, x), y) > best + 0.02
    degp.calibrate(model, likelihood, x, y)
    assert degp.metrics.nll(degp.predict(model, likelihood, x), y) < best + 0.002


def test_frozen_noise_stays():
    likelihood = GaussianLikelihood().requires_grad_(False)
    before = likelihood.noise.clone()
    degp.calibrate(small_model(), likelihood, *regression_data())
    assert likelihood.noise == before
