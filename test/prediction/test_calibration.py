import copy

import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood

import gpytorch_degp as degp
from gpytorch_degp.models import as_method
from gpytorch_degp.prediction import calibration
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


def test_weights_count_as_repeated_rows():
    (x, y), weight = regression_data(3000, noise=0.5), torch.arange(3000) % 3
    y = y + 2 * (weight == 2) * torch.randn(3000)
    pair = small_model(), GaussianLikelihood()
    pairs = pair, copy.deepcopy(pair)
    degp.calibrate(*pairs[0], x, y, sample_weight=weight)
    degp.calibrate(*pairs[1], x.repeat_interleave(weight, 0), y.repeat_interleave(weight))
    torch.testing.assert_close(*(degp.predict(*pair, x).variance for pair in pairs), rtol=0.02, atol=0)
    for bad, message in ((-weight, "negative"), (0 * weight, "zero")):
        with pytest.raises(ValueError, match=message):
            degp.calibrate(*pairs[0], x, y, sample_weight=bad)


def test_many_targets_take_few_passes(monkeypatch):
    """With finite differences, each gradient would take a pass for each of the 18 parameters."""
    model, likelihood, x = small_model(16), MultitaskGaussianLikelihood(16), regression_data(1500)[0]
    noise, passes, losses = torch.logspace(-1, 1, 16), [], calibration.losses_in_parts
    before = degp.predict(model, likelihood, x)
    y = before.mean + (before.epistemic_variance + noise).sqrt() * torch.randn(1500, 16)
    monkeypatch.setattr(calibration, "losses_in_parts", lambda *arguments: passes.append(1) or losses(*arguments))
    degp.calibrate(model, likelihood, x, y, spread=False)
    torch.testing.assert_close(degp.predict(model, likelihood, x).aleatoric_variance[0], noise, rtol=0.2, atol=0.03)
    assert len(passes) < 60


def test_forecasts_that_cannot_see_the_noise_do_not_lower_it():
    def calibrated(epistemic, noise, **options):
        model, likelihood = small_model(), GaussianLikelihood().initialize(noise=0.1)
        marginals = degp.Marginals(torch.zeros(1, 400, 1), diag=torch.full((400, 1), epistemic))
        fold = calibration.held_out_from(likelihood, marginals, noise**0.5 * torch.randn(400))
        calibration.calibrate_on(as_method(model), likelihood, [fold], least_scale=1.0, **options)
        return likelihood.noise.item()

    assert calibrated(0.5, 0.3) < 0.05
    assert calibrated(0.5, 0.3, later=True) == pytest.approx(0.1)
    assert calibrated(0.001, 0.02, later=True) == pytest.approx(0.02, rel=0.3)
    assert calibrated(0.05, 2.0, later=True) > 0.15


def test_rough_losses_take_each_targets_best_noise():
    errors = torch.tensor([[1.0, 2.0], [-1.0, -2.0]])

    def log_marginal(scale, floor):
        return torch.distributions.Normal(0, (scale + floor).sqrt()[..., 0]).log_prob(errors)

    expected = -torch.distributions.Normal(0, errors.abs()).log_prob(errors).sum(-1)
    torch.testing.assert_close(calibration.rough_losses(log_marginal), expected)


def test_it_works_under_inference_mode():
    pair, (x, y) = (small_model(), degp.GammaLikelihood()), regression_data()
    other = copy.deepcopy(pair)
    degp.calibrate(*other, x, y.exp())
    with torch.inference_mode():
        degp.calibrate(*pair, x, y.exp())
    torch.testing.assert_close(degp.predict(*pair, x).variance, degp.predict(*other, x).variance)
