"""Fitting hyperparameters, against scikit-learn's exact GP and SciPy's densities."""

import copy

import gpytorch
import pytest
import torch
from gpytorch.kernels import MultitaskKernel, RBFKernel, ScaleKernel
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from gpytorch_degp.gp.prior_fitting import fit_prior
from test.helpers import assert_same_state


def wave(n=60, outputs=1):
    x = torch.rand(n, 1, dtype=torch.float64)
    return x, (6 * x + torch.arange(outputs)).sin() + 0.1 * torch.randn(n, outputs)


@pytest.mark.parametrize("outputs", [1, 3])
def test_finds_the_optimum_that_scikit_learn_finds(outputs):
    (x, y), kernel = wave(outputs=outputs), ScaleKernel(RBFKernel())
    with torch.no_grad():
        found = fit_prior(kernel, x, y)
    oracle = GaussianProcessRegressor(1.0 * kernels.RBF(0.5) + kernels.WhiteKernel(0.1)).fit(x.numpy(), y.numpy())
    ours = [kernel.outputscale.item(), kernel.base_kernel.lengthscale.item(), found.noise]
    assert ours == pytest.approx(torch.tensor(oracle.kernel_.theta).exp().tolist(), rel=0.05)
    assert found.log_evidence == pytest.approx(oracle.log_marginal_likelihood_value_, abs=0.01)
    assert kernel.outputscale.dtype == torch.float32


def test_known_noise_a_mean_and_frozen_parameters():
    (x, y), noise = wave(), torch.rand(60, dtype=torch.float64) + 0.01
    kernel, mean = RBFKernel().double().requires_grad_(False), gpytorch.means.ConstantMean().double()
    before = copy.deepcopy(kernel)
    found = fit_prior(kernel, x, y + 5, mean_module=mean, noise=noise)
    covariance = kernel(x).to_dense() + noise.diag()
    weights = covariance.inverse().sum(0)
    assert mean.constant.item() == pytest.approx((weights @ (y + 5) / weights.sum()).item(), abs=1e-2)
    expected = stats.multivariate_normal([mean.constant.item()] * 60, covariance).logpdf(y[:, 0] + 5)
    assert found == pytest.approx((noise.mean().item(), expected))
    assert_same_state(kernel, before)


def test_priors_and_unenforced_constraints_hold():
    bounded = RBFKernel(lengthscale_constraint=gpytorch.constraints.GreaterThan(2.0, None, initial_value=3.0))
    fit_prior(bounded, *wave(), noise=0.01)
    assert bounded.lengthscale.item() == pytest.approx(2.0)
    held = RBFKernel(lengthscale_prior=gpytorch.priors.NormalPrior(1.5, 0.001))
    found = fit_prior(held, *wave(), noise_prior=gpytorch.priors.LogNormalPrior(0.0, 0.01))
    assert (held.lengthscale.item(), found.noise) == pytest.approx((1.5, 1.0), rel=0.02)


@pytest.mark.parametrize("rows", [[0], [0, 0, 1, 1]], ids=["one row", "repeated rows"])
def test_awkward_rows_without_noise(rows):
    x, y = (part[rows] for part in wave())
    assert -20 < fit_prior(ScaleKernel(RBFKernel()), x, y, noise=0.0).log_evidence < 50


def test_refusals():
    x, y = wave()
    with pytest.raises(ValueError, match="60 inputs and 59 targets"):
        fit_prior(RBFKernel(), x, y[1:])
    with pytest.raises(ValueError, match="one for each of 60 rows"):
        fit_prior(RBFKernel(), x, y, noise=torch.ones(3))
    with pytest.raises(ValueError, match="one output"):
        fit_prior(MultitaskKernel(RBFKernel(), 2), x, y)
    with pytest.raises(ValueError, match="finite and positive definite"):
        fit_prior(gpytorch.kernels.LinearKernel(), 1e200 * x, y)
