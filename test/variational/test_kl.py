"""The strategy's KL and its gradients against torch's dense float64 KL."""

import gpytorch
import pytest
import torch
from gpytorch import kernels
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp.distributions import FactoredPrior
from test.helpers import small_model


def dense_kl(model, x, prior_mean, prior_covariance):
    outputs = model.variational_strategy.ensemble(x).flatten(1).double()
    covariance = torch.atleast_2d(outputs.T.cov(correction=0))
    covariance = covariance + 0.05 * covariance.diagonal().mean().detach() * torch.eye(len(covariance)).double()
    normal = torch.distributions.MultivariateNormal
    return torch.distributions.kl_divergence(normal(outputs.mean(0), covariance), normal(prior_mean, prior_covariance))


def jittered(matrix, outputs=1):
    """Each of the interleaved outputs by its own mean variance."""
    return matrix + 1e-4 * matrix.diagonal().view(-1, outputs).mean(0).repeat(len(matrix) // outputs).diag()


def assert_exact(model, x, prior):
    """``prior`` maps the measurement points to the dense mean and covariance."""
    model(x)
    strategy = model.variational_strategy
    actual, expected = strategy.kl_divergence(), dense_kl(model, points := strategy.measurement_points, *prior(points))
    assert actual.item() == pytest.approx(expected.item(), rel=1e-6)
    parameters = [p for p in model.parameters() if p.requires_grad]
    for got, wanted in zip(*(torch.autograd.grad(kl, parameters) for kl in (actual, expected)), strict=True):
        assert (got - wanted).norm() <= 1e-6 * wanted.norm() + 1e-10


def shared_prior(model, outputs):
    def prior(x):
        mean = model.mean_module(x).double().repeat_interleave(outputs)
        return mean, torch.kron(jittered(model.covar_module(x).to_dense()), torch.eye(outputs).double())

    return prior


@pytest.mark.parametrize(("n", "outputs"), [(30, 1), (820, 1), (30, 3), (280, 3), (30, 10), (85, 10)])
def test_exact_on_both_sides_of_800(n, outputs):
    model = small_model(outputs).double()
    assert_exact(model, torch.randn(n, 2).double(), shared_prior(model, outputs))


@given(n=st.integers(1, 12), outputs=st.integers(1, 4), members=st.integers(2, 15), extra=st.integers(0, 3))
def test_exact_for_any_shape(n, outputs, members, extra):
    torch.manual_seed(n)
    model = small_model(outputs, members=members, extra=extra).double()
    assert_exact(model, torch.randn(n, 2).double(), shared_prior(model, outputs))


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=2)),
        lambda: kernels.MaternKernel() + kernels.LinearKernel(),
        lambda: kernels.PeriodicKernel(active_dims=[1]) * kernels.RQKernel(),
        lambda: degp.NNGPKernel(2, learn_variances=True),
        lambda: degp.MonteCarloNNGPKernel(lambda: nn.Sequential(nn.Linear(2, 8), nn.ReLU())),
    ],
)
def test_any_kernel_and_mean(kernel):
    model = small_model(3, kernel=kernel(), mean_module=gpytorch.means.LinearMean(2))
    x = torch.randn(12, 2)
    model(x)
    assert model.variational_strategy.kl_divergence().dtype == torch.float32
    assert_exact(model.double(), x.double(), shared_prior(model, 3))


def test_independent_output_kernel_is_the_shared_prior():
    base = degp.NNGPKernel(2)
    model = small_model(3, kernel=degp.IndependentOutputKernel(base, 3), max_measurement_size=20).double()
    assert_exact(
        model,
        torch.randn(10, 2).double(),
        lambda x: (torch.zeros(42).double(), torch.kron(jittered(base(x).to_dense()), torch.eye(3).double())),
    )


def test_kronecker_prior_stays_structured():
    kernel = kernels.MultitaskKernel(kernels.RBFKernel(), num_tasks=3, rank=1)
    model = small_model(3, kernel=kernel, max_measurement_size=20).double()  # The dense form would be refused.

    def prior(x):
        between_tasks = kernel.task_covar_module.covar_matrix.to_dense()
        return torch.zeros(42).double(), torch.kron(jittered(kernel.data_covar_module(x).to_dense()), between_tasks)

    assert_exact(model, torch.randn(10, 2).double(), prior)


def test_other_multi_output_priors_are_exact_and_bounded():
    kernel = kernels.LCMKernel([kernels.RBFKernel(), kernels.MaternKernel()], num_tasks=3)
    model = small_model(3, kernel=kernel, max_measurement_size=50).double()
    assert_exact(
        model, torch.randn(10, 2).double(), lambda x: (torch.zeros(42).double(), jittered(kernel(x).to_dense(), 3))
    )
    model(torch.randn(20, 2).double())
    with pytest.raises(ValueError, match=r"not a Kronecker product.*limit is 50"):
        model.variational_strategy.kl_divergence()


@pytest.mark.parametrize("form", ["batch", "not interleaved"])
def test_a_prior_for_each_output(form):
    class Model(degp.DeepEnsembleGP):
        def forward(self, x):
            prior = MultivariateNormal(torch.arange(3.0).double().view(3, 1).expand(3, len(x)), self.covar_module(x))
            if form == "batch":
                return prior
            return MultitaskMultivariateNormal.from_independent_mvns([prior[i] for i in range(3)])

    kernel = kernels.RBFKernel(batch_shape=torch.Size([3]))
    kernel.lengthscale = torch.tensor([0.3, 1.0, 2.0]).view(3, 1, 1)
    model = Model(degp.MLPEnsemble(2, (8,), 3, num_members=4), kernel).double()

    def prior(x):
        blocks = torch.einsum("cij,cd->icjd", kernel(x).to_dense(), torch.eye(3).double())
        return torch.arange(3.0).double().repeat(7), jittered(blocks.reshape(21, 21))

    assert_exact(model, torch.randn(7, 2).double(), prior)


def test_float32_model_with_duplicate_and_zero_rows():
    model, x = small_model(extra=0), torch.tensor([[1.0, 2], [1, 2], [0, 0], [0, 0]]).repeat(20, 1)
    model(x)
    kl = model.variational_strategy.kl_divergence()
    assert kl.item() == pytest.approx(dense_kl(model, x, *shared_prior(model, 1)(x.double())).item(), rel=1e-4)
    kl.backward()
    assert all(p.grad.isfinite().all() for p in model.variational_parameters())


def test_batch_dimensions_give_one_kl_each():
    model, x = small_model(2, extra=0).double(), torch.randn(3, 6, 2).double()
    model(x)
    expected = torch.stack([dense_kl(model, rows, *shared_prior(model, 2)(rows)) for rows in x])
    torch.testing.assert_close(model.variational_strategy.kl_divergence(), expected)


@pytest.mark.parametrize("outputs", [1, 3])
def test_named_distributions_give_the_same_kl(outputs):
    strategy = small_model(outputs).double().variational_strategy
    strategy(torch.randn(6, 2))
    kl = torch.distributions.kl_divergence(strategy.variational_distribution, strategy.prior_distribution)
    torch.testing.assert_close(kl, strategy.kl_divergence())


@pytest.mark.parametrize("kernel", [degp.NNGPKernel(2), kernels.MultitaskKernel(kernels.RBFKernel(), num_tasks=3)])
def test_first_and_second_derivatives_under_a_fixed_prior(kernel):
    model, x = small_model(3, kernel=kernel.requires_grad_(False)).double(), torch.randn(4, 2).double()
    prior = FactoredPrior.from_distribution(model(x, prior=True), torch.Size([4, 3]), jitter=1e-2)
    inputs = (torch.randn(4, 3).double().requires_grad_(), torch.randn(4, 3, 2).double().requires_grad_())
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda mean, root: prior.kl_from(mean, root, torch.tensor(0.3)), inputs)
