"""How the prior is trained, the variance completed and a failure reported, against GPyTorch's exact GP."""

import copy
import pickle
import warnings

import gpytorch
import pytest
import torch
from gpytorch import kernels, likelihoods, means, mlls
from gpytorch.distributions import MultivariateNormal
from torch import nn

import gpytorch_degp as degp


class Exact(gpytorch.models.ExactGP):
    """With copies of a DE-GP's prior and noise."""

    def __init__(self, model, likelihood, x, y):
        super().__init__(x, y, copy.deepcopy(likelihood))
        self.mean_module, self.covar_module = copy.deepcopy((model.mean_module, model.covar_module))

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def loss(self):
        return -mlls.ExactMarginalLogLikelihood(self.likelihood, self)(self(*self.train_inputs), self.train_targets)


def data(rows=60, columns=1):
    x = 2 * torch.rand(rows, columns) - 1
    return x, (3 * x).sin().sum(-1) + 0.2 * torch.randn(rows)


def build(x, ensemble=None, **options):
    kernel, mean = kernels.ScaleKernel(kernels.RBFKernel()), means.ConstantMean()
    model = degp.DeepEnsembleGP(ensemble or degp.FourierEnsemble(x, width=32), kernel, mean_module=mean, **options)
    return model, likelihoods.GaussianLikelihood()


def descend(module, loss, steps, lr=0.1):
    optimizer = torch.optim.Adam(module.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    module.eval()


def train(model, likelihood, x, y, steps, lr=0.1):
    mll = mlls.VariationalELBO(likelihood, model, num_data=len(y))
    descend(mll, lambda: -mll(model(x), y), steps, lr)


def prior_gradients(model):
    return [p.grad for module in (model.mean_module, model.covar_module) for p in module.parameters()]


@pytest.mark.parametrize("objective", [lambda *pair: mlls.VariationalELBO(*pair, num_data=60), degp.FunctionalELBO])
def test_the_prior_gets_the_gradient_of_the_exact_marginal_likelihood(objective):
    x, y = (part.double() for part in data())
    model, likelihood = (part.double() for part in build(x, prior_jitter=1e-9))
    likelihood.noise = 2.0  # Above the members' error, so the sites need no dispersion.
    exact = Exact(model, likelihood, x, y)
    exact.loss().backward()
    (-objective(likelihood, model)(model(x), y)).backward()
    torch.testing.assert_close(prior_gradients(model), prior_gradients(exact), rtol=1e-5, atol=1e-7)


def test_the_loss_and_the_members_gradients_are_those_of_the_plain_elbo():
    x, y = data()
    results = []
    for options in ({}, {"prior_gradient": "kl", "complete_variance": False}):
        torch.manual_seed(1)
        model, likelihood = build(x, **options)
        loss = -mlls.VariationalELBO(likelihood, model, num_data=600)(model(x), y)
        loss.backward()
        results.append([loss, likelihood.raw_noise.grad, *(p.grad for p in model.variational_parameters())])
    torch.testing.assert_close(*results)


def test_a_network_before_the_gp_gets_the_exact_gradient_through_the_prior_once():
    x, y = (part.double() for part in data())
    scale = nn.Parameter(torch.tensor(1.3, dtype=torch.float64))
    ensemble = degp.MLPEnsemble(1, (4,), 1, num_members=4)
    nn.init.zeros_(ensemble.layers[0].weight)  # The members ignore their inputs, which leaves the path through K.
    nn.init.normal_(ensemble.layers[0].bias)
    model, likelihood = (part.double() for part in build(x, ensemble, prior_jitter=1e-9))
    model.scale, likelihood.noise = scale, 5.0
    expected = torch.autograd.grad(Exact(model, likelihood, scale * x, y).loss(), scale)[0]
    (-mlls.VariationalELBO(likelihood, model, num_data=60)(model(scale * x), y)).backward()
    torch.testing.assert_close(scale.grad, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("lr", [0.01, 0.1])
def test_the_kernel_of_ordinary_networks_does_not_collapse(lr):
    x, y = data()
    model, likelihood = build(x, degp.MLPEnsemble(1, (32, 32), 1, num_members=10))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", degp.TrainingWarning)
        train(model, likelihood, x, y, 150, lr)
    assert 0.3 < model.covar_module.base_kernel.lengthscale < 1.2 and model.covar_module.outputscale > 0.3


def test_completed_bands_are_as_wide_as_the_exact_gps_and_are_stored():
    (x, y), (test_x, _) = data(100, 4), data(200, 4)
    model, likelihood = build(x)
    likelihood.requires_grad_(False).noise = 0.1
    train(model, likelihood, x, y, 150)
    with torch.no_grad():
        exact, completed = Exact(model, likelihood, x, y).eval()(test_x).stddev, model(test_x).stddev
        reloaded = build(x)[0].eval()
        reloaded.load_state_dict(model.state_dict())
        for twin in (reloaded, pickle.loads(pickle.dumps(model))):
            torch.testing.assert_close(twin(test_x).stddev, completed)
        model.variational_strategy.guidance.missing_variance.zero_()
        assert model(test_x).stddev.mean() < 0.8 * exact.mean()
    assert completed.mean().item() == pytest.approx(exact.mean().item(), rel=0.2)


def test_a_softmax_gets_no_completion_as_its_classes_are_not_separate_sites():
    x = data(60, 2)[0]
    model = build(x, degp.FourierEnsemble(x, 3, width=16))[0]
    train(model, degp.TemperedSoftmaxLikelihood(3), x, (x > 0).sum(-1), 40)
    assert model.variational_strategy.guidance.missing_variance.max() < 0.01


def test_fit_ends_at_the_exact_gps_hyperparameters_and_leaves_them_trainable():
    x, y = data(100)
    model, likelihood = build(x)
    exact = Exact(model, likelihood, x, y)
    descend(exact, exact.loss, 200)
    degp.fit(model, likelihood, (x, y), epochs=3, kl_weight=1.0, progress=False)
    ours, theirs = (m.covar_module.base_kernel.lengthscale.item() for m in (model, exact))
    assert ours == pytest.approx(theirs, rel=0.05) and all(p.requires_grad for p in model.hyperparameters())


def test_fit_does_not_take_a_kernel_for_the_prior_when_forward_does_more():
    class Stretched(degp.DeepEnsembleGP):
        def forward(self, x):
            return super().forward(100 * x)

    x, y = data()
    model = Stretched(degp.FourierEnsemble(x), kernels.RBFKernel().initialize(lengthscale=50.0))
    degp.fit(model, likelihoods.GaussianLikelihood(), (x, y), epochs=2, kl_weight=1.0, progress=False)
    assert 45 < model.covar_module.lengthscale < 55


def test_members_that_cannot_fit_are_reported():
    x, y = data()
    model, likelihood = build(x, degp.MLPEnsemble(1, (), 1, num_members=5))
    with pytest.warns(degp.TrainingWarning, match="exact GP.*FourierEnsemble"):
        train(model, likelihood, x, (6 * x[:, 0]).sin() + 0.1 * y, 120)


def test_a_lengthscale_far_below_the_rows_spacing_is_reported():
    x, y = data()
    with pytest.warns(degp.TrainingWarning, match="Standardise the inputs"):
        train(*build(1e4 * x), 1e4 * x, y, 100)


@pytest.mark.parametrize("signal", [0, 1])
def test_a_good_run_is_not_reported_even_on_pure_noise(signal):
    x, y = data()
    with warnings.catch_warnings():
        warnings.simplefilter("error", degp.TrainingWarning)
        train(*build(x), x, y if signal else torch.randn(60), 100)


def test_a_batch_of_gps_has_each_ones_own_kl():
    x = data(12)[0].double()
    kernel = kernels.RBFKernel(batch_shape=torch.Size([3])).initialize(lengthscale=torch.rand(3, 1, 1) / 5)
    model = degp.DeepEnsembleGP(degp.MLPEnsemble(1, (8,), 3, num_members=4), kernel, batch_shape=[3]).double()
    for inputs in (x, torch.stack([x, x / 2, -x])):
        q, strategy = model(inputs), model.variational_strategy
        outputs = [model.ensemble(rows)[..., c] for c, rows in enumerate(inputs.expand(3, -1, -1))]
        torch.testing.assert_close(q.mean, torch.stack(outputs).mean(1))
        prior = kernel(inputs).to_dense() + 1e-4 * torch.eye(12)
        pair = [
            torch.distributions.MultivariateNormal(*p) for p in ((q.mean, q.covariance_matrix), (0 * q.mean, prior))
        ]
        torch.testing.assert_close(
            strategy.kl_divergence(), torch.distributions.kl_divergence(*pair), rtol=1e-5, atol=0
        )
    with pytest.raises(TypeError, match="batch_shape"):
        degp.predict(model, likelihoods.GaussianLikelihood(), x)
    with pytest.raises(ValueError, match="broadcast with the batch"):
        model(torch.stack([x, x]))
