"""Every network kernel as a GPyTorch kernel, as a DE-GP prior and in a stock ExactGP."""

import unittest

import gpytorch
import pytest
import torch
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase
from torch import nn

import gpytorch_degp as degp


class AnyWidth(nn.Module):
    """GPyTorch's test case passes rows of several lengths to one kernel."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5, generator=generator)

    def forward(self, x):
        return self.layers(x[:, :2])


class AnyLength(degp.ConvNNGPKernel):
    def forward(self, x1, x2, **params):
        self.input_shape = (1, x1.shape[-1])
        return super().forward(x1, x2, **params)


class KernelCase(BaseKernelTestCase):
    def create_kernel_ard(self, num_dims, **kwargs):  # These kernels have no lengthscales.
        return self.create_kernel_no_ard(**kwargs)


class TestNNGP(unittest.TestCase, KernelCase):
    def create_kernel_no_ard(self, **kwargs):
        return degp.NNGPKernel(2, **kwargs)


class TestNeuralTangent(unittest.TestCase, KernelCase):
    def create_kernel_no_ard(self, **kwargs):
        return degp.NeuralTangentKernel(2, **kwargs)


class TestConvolutional(unittest.TestCase, KernelCase):
    def create_kernel_no_ard(self, **kwargs):
        return AnyLength(2, input_shape=(1, 2), **kwargs)


class TestEmpiricalNTK(unittest.TestCase, KernelCase):
    def create_kernel_no_ard(self, **kwargs):
        return degp.EmpiricalNTKKernel(AnyWidth(), **kwargs)


class Exact(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.covar_module = kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.covar_module(x))


FAMILY = {
    **{
        f"{kind.__name__}-{name}": lambda kind=kind, name=name, **options: kind(2, activation=name, **options)
        for kind in (degp.NNGPKernel, degp.NeuralTangentKernel)
        for name in ("relu", "erf", "tanh", "cos")
    },
    "convolutional": lambda **options: degp.ConvNNGPKernel(2, input_shape=(1, 2, 2), **options),
    "empirical": lambda **options: degp.EmpiricalNTKKernel(AnyWidth(), **options),
}


@pytest.mark.parametrize("build", FAMILY.values(), ids=FAMILY)
def test_variances_are_learned_in_an_exact_gp(build):
    x, kernel = torch.randn(20, 4), build(learn_variances=True)
    model = Exact(x, 3 + x[:, 0].sin(), kernel)
    before = kernel.weight_variance.item(), kernel.bias_variance.item()
    history = degp.fit(
        model, model.likelihood, (x, model.train_targets), epochs=8, lr=0.1, likelihood_lr=0, progress=False
    )
    assert history.loss[-1] < history.loss[0]
    assert kernel.weight_variance.item() != before[0] and kernel.bias_variance.item() != before[1]


@pytest.mark.parametrize("build", FAMILY.values(), ids=FAMILY)
def test_the_kl_of_a_de_gp_uses_the_kernel(build):
    x, kernel = torch.randn(6, 4, dtype=torch.float64), build()
    model = degp.DeepEnsembleGP(degp.MLPEnsemble(4, (8,), 1, num_members=4), kernel, prior_jitter=0.01).double()
    q, covariance = model(x), kernel(x).to_dense()
    normal = torch.distributions.MultivariateNormal
    p = normal(x.new_zeros(6), covariance + 0.01 * covariance.diagonal().mean() * torch.eye(6))
    kl = model.variational_strategy.kl_divergence()
    torch.testing.assert_close(kl, torch.distributions.kl_divergence(normal(q.mean, q.covariance_matrix), p))
    kl.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.ensemble.parameters())
    assert all(parameter.grad is None for parameter in kernel.parameters())


@pytest.mark.parametrize("build", FAMILY.values(), ids=FAMILY)
def test_the_kl_has_the_right_slope_in_learned_variances(build):
    x, kernel = torch.randn(6, 4, dtype=torch.float64), build(learn_variances=True)
    model = degp.DeepEnsembleGP(degp.MLPEnsemble(4, (8,), 1, num_members=4), kernel, prior_jitter=0.0).double()
    q, normal = model(x), torch.distributions.MultivariateNormal
    dense = torch.distributions.kl_divergence(
        normal(q.mean, q.covariance_matrix), normal(x.new_zeros(6), kernel(x).to_dense())
    )
    variances = kernel.raw_weight_variance, kernel.raw_bias_variance
    slopes = torch.autograd.grad(model.variational_strategy.kl_divergence(), variances)
    torch.testing.assert_close(slopes, torch.autograd.grad(dense, variances), rtol=1e-4, atol=0)
