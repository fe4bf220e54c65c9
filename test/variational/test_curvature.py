"""Inducing points under likelihoods whose curvature changes with f, or is known only from samples."""

import pytest
import torch
from gpytorch import kernels, likelihoods, mlls
from torch.distributions import Gamma, Poisson

import gpytorch_degp as degp
from gpytorch_degp.gp.sites import Sites
from gpytorch_degp.variational.cross_fitting import damped_precision

QUADRATURE, SAMPLES = likelihoods._OneDimensionalLikelihood, likelihoods.Likelihood


def poisson(f):
    return Poisson(f.exp())


def gamma(f):
    return Gamma(8.0, 8 / f.exp())


@pytest.mark.parametrize(
    ("base", "given", "level", "batch"),
    [(QUADRATURE, poisson, 3.5, 600), (QUADRATURE, gamma, -5, 256), (SAMPLES, poisson, 3.5, 256)],
)
def test_a_stock_loop_finds_a_log_rate_far_from_its_start(base, given, level, batch):
    x = 2 * torch.rand(900, 2) - 1
    f = level + (3 * x[:, 0]).sin() + 0.5 * (9 * x[:, 1]).sin()
    y, likelihood = given(f).sample(), type("Linked", (base,), {"forward": lambda _, f: given(f)})()
    kernel = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=2))
    model = degp.DeepEnsembleGP(degp.FourierEnsemble(x[:600], width=32), kernel, inducing_points=x[:16].clone())
    mll = mlls.VariationalELBO(likelihood, model, num_data=600)
    optimizer, losses = torch.optim.Adam(mll.parameters(), 0.05), []
    for step in range(250):
        optimizer.param_groups[0]["lr"] = 0.05 if step < 200 else 0.005
        optimizer.zero_grad()
        rows = torch.randperm(600)[:batch]
        (loss := -mll(model(x[rows]), y[rows])).backward()
        optimizer.step()
        losses.append(loss.item())
    # The points alone miss the second wave, whose root mean square is 0.35.
    assert (model.eval()(x[600:]).mean - f[600:]).square().mean().sqrt() < 0.25
    assert max(losses) < losses[0] + 2 * abs(losses[0]) + 10
    assert model.variational_strategy.inducing_part.cross_fit.summary[2] < 0.99  # Its gain leaves the noise.


def test_a_site_is_damped_unless_the_loss_is_quadratic():
    zero, gradient = torch.zeros(3, 2), torch.tensor([[30.0], [-0.5], [0.0]]).expand(3, 2)
    precision = torch.tensor([[1.0, 1.0], [1.0, 2.0], [0.0, 0.0]])
    sites = Sites(zero, zero + 1, gradient, precision, torch.zeros(1, 2).bool())
    assert damped_precision(sites, precision, torch.ones(1, 2)).tolist() == [[1, 10], [1, 2], [0, 0]]


@pytest.mark.parametrize("stddev", [1e-2, 1e-4])
def test_a_sampled_curvature_is_the_true_one_however_narrow_q_is(stddev):
    mean, variance = torch.zeros(2000, 1, requires_grad=True), torch.full((2000, 1), stddev**2, requires_grad=True)
    f = mean + variance.sqrt() * torch.randn(10, 2000, 1)
    loss = -torch.distributions.Normal(f, 0.5).log_prob(0.5 * torch.randn(2000, 1)).mean()
    sites = Sites.from_gradients(mean, variance, *torch.autograd.grad(loss, (mean, variance)), averaged=True)
    assert (2000 * sites.precision).mean().item() == pytest.approx(4, rel=0.15)
