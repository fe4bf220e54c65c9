"""Each of these fails if the KL's gradient is zeroed, and if its sign is flipped."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood

import gpytorch_degp as degp
from gpytorch_degp.sklearn import DEGPClassifier, DEGPRegressor


def exact_posterior(kernel, x, y, test_x, noise):
    x, y, test_x = (part.double() for part in (x, y, test_x))
    cross = kernel(x, test_x).to_dense()
    solved = torch.linalg.solve(kernel(x).to_dense() + noise * torch.eye(len(x)), cross)
    return solved.T @ y, (kernel(test_x, diag=True) - (cross * solved).sum(0)).sqrt()


def test_fit_spreads_the_members_in_a_gap_as_the_exact_posterior_is_spread():
    x = torch.cat([torch.linspace(-2, -1, 10), torch.linspace(1, 2, 10)]).unsqueeze(-1)
    y, points = x[:, 0].sin(), torch.tensor([[-1.5], [0.0], [1.5]])
    kernel, likelihood = degp.NNGPKernel(2), GaussianLikelihood().requires_grad_(False)
    likelihood.noise = 0.01
    sampler = degp.UniformSampler(-2.0, 2.0, num_points=8)
    model = degp.DeepEnsembleGP(degp.MLPEnsemble(1, (32,), 1, num_members=10), kernel, measurement_sampler=sampler)
    degp.fit(model, likelihood, (x, y), epochs=250, progress=False, seed=0)
    found, (mean, stddev) = degp.predict(model, likelihood, points), exact_posterior(kernel, x, y, points, 0.01)
    assert ((found.mean - mean).abs() < 2 * stddev).all()
    assert found.epistemic_variance.sqrt().tolist() == pytest.approx(stddev.tolist(), rel=0.5)


def test_a_default_fit_reaches_the_exact_posterior_of_a_wide_prior_on_more_rows_than_a_batch():
    x, test_x = torch.rand(300, 2), torch.rand(200, 2)
    y, f = x.sum(1).square() - 1 + 0.2 * torch.randn(300), test_x.sum(1).square() - 1
    kernel, likelihood = ScaleKernel(RBFKernel()).requires_grad_(False), GaussianLikelihood()
    kernel.outputscale, kernel.base_kernel.lengthscale = 200.0, 4.0
    model = degp.DeepEnsembleGP(degp.FourierEnsemble(x, width=32), kernel)
    history = degp.fit(model, likelihood, (x, y), epochs=200, batch_size=100, calibrate=False, progress=False, seed=0)
    found, (mean, stddev) = degp.predict(model, likelihood, test_x), exact_posterior(kernel, x, y, test_x, 0.04)
    assert history.kl_weight == pytest.approx(1 / 3) and not history.trials
    assert (found.mean - f).norm() < 1.25 * (mean - f).norm()
    assert found.epistemic_variance.sqrt().mean().item() == pytest.approx(stddev.mean().item(), rel=0.4)


@pytest.mark.parametrize("kind", [DEGPRegressor, DEGPClassifier])
def test_the_prior_keeps_an_estimator_from_learning_noise_by_heart(kind, monkeypatch):
    # Fitted to pure noise, the prior can come out at any scale. This is one that expects little signal.
    monkeypatch.setattr("gpytorch_degp.tabular.prior.RelevanceKernel.fit", lambda kernel, *_: kernel.scale.fill_(0.01))
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(60, 3)), generator.normal(size=60)
    y = y if kind is DEGPRegressor else (y > 0).astype(int)

    def outcome(kl_weight):
        estimator = kind(kl_weight=kl_weight, epochs=200, calibrate=False, num_members=4, random_state=0).fit(x, y)
        predicted = estimator.predict(x) if kind is DEGPRegressor else estimator.predict_proba(x)[:, 1]
        return np.mean((predicted - y) ** 2) / y.var(), -estimator.history_.terms["KL"][-1] / kl_weight

    (free_error, free_kl), (error, kl) = outcome(1e-9), outcome(1.0)
    assert free_error < 0.2 and 0.35 < error < 1.1 and kl < free_kl / 2
