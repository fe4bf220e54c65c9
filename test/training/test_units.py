"""Targets of any scale and offset."""

import gpytorch
import pytest
import torch
from gpytorch import kernels, means
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood, StudentTLikelihood
from torch import nn

import gpytorch_degp as degp

X = torch.randn(380, 2, generator=torch.Generator().manual_seed(0))
NOISE = 0.3 * torch.randn(380, 2, generator=torch.Generator().manual_seed(1))
Y = (X.sin() + NOISE).double()
TRAINING, TEST = slice(80), slice(80, None)
TWO = torch.Size([2])


def model_of(outputs=1, points=None, kernel=None, mean=None):
    torch.manual_seed(0)
    kernel = kernel or kernels.ScaleKernel(kernels.RBFKernel())
    members = degp.FourierEnsemble(X, outputs, num_members=5, width=16)
    return degp.DeepEnsembleGP(members, kernel, mean_module=mean or means.ConstantMean(), inducing_points=points)


def fit(model, likelihood, y, **options):
    options = {"epochs": 80, "progress": False, "seed": 0, "familiarity": False, **options}
    degp.fit(model, likelihood, (X[TRAINING], y[TRAINING]), **options)
    return degp.predict(model, likelihood, X[TEST])


def assert_learned(prediction, y, scale):
    """The noise is 0.3 of the unit, and a constant would be off by 0.73."""
    lower, upper = prediction.interval(0.9)
    covered = ((lower < y[TEST]) & (y[TEST] < upper)).double().mean(0)
    assert ((covered > 0.78) & (covered < 0.99)).all(), covered
    assert ((prediction.mean - y[TEST]).square().mean(0).sqrt() / scale < 0.42).all()


@pytest.mark.parametrize("points", [None, 12])
@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 3e-5), (1e6, -2e7), (1.0, 1e6)])
def test_the_mean_the_kernel_and_the_noise_take_the_targets_units(scale, offset, points):
    model, likelihood, y = model_of(points=points), GaussianLikelihood(), offset + scale * Y[:, 0]
    prediction = fit(model, likelihood, y)
    assert_learned(prediction, y, scale)
    assert model.variational_strategy.record.prior_units is None  # So the modules themselves are the prior.
    assert abs(model.mean_module.constant.item() - offset) < scale
    assert 0.05 < model.covar_module.outputscale.item() / scale**2 < 20
    assert 0.05 < likelihood.noise.item() / scale**2 < 0.2

    loaded = model_of(points=points).to(prediction.mean.dtype), GaussianLikelihood().to(prediction.mean.dtype)
    for target, source in zip(loaded, (model, likelihood), strict=True):
        target.load_state_dict(source.state_dict())
    torch.testing.assert_close(degp.predict(*loaded, X[TEST]).stddev, prediction.stddev, rtol=1e-5, atol=0)


@pytest.mark.parametrize("optimizer", [None, lambda parameters: torch.optim.SGD(parameters, 0.01)])
def test_the_steps_do_not_depend_on_the_unit(optimizer):
    found = []
    for scale in (1e-4, 1e4):
        pair = model_of().double(), StudentTLikelihood().double()
        prediction = fit(*pair, scale * (7 + Y[:, 0]), epochs=10, optimizer=optimizer)
        found.append([prediction.mean / scale, prediction.stddev / scale, pair[0].covar_module.outputscale / scale**2])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("points", [None, 12])
@pytest.mark.parametrize("scale", [1e-5, 1e5])
def test_a_prior_without_a_constant_or_a_scale_is_given_them(scale, points):
    model, y = model_of(1, points, kernels.RBFKernel(), means.ZeroMean()), scale * (50 + Y[:, 0])
    assert_learned(fit(model, GaussianLikelihood(), y), y, scale)
    prior = model(X[:5], prior=True)
    torch.testing.assert_close(prior.mean / scale, torch.full((5,), 50.0), rtol=0, atol=0.5)
    assert 0.5 < prior.covariance_matrix[0, 0].sqrt() / scale < 1


@pytest.mark.parametrize("points", [None, 12])
@pytest.mark.parametrize("kind", ["shared", "batch", "multitask"])
def test_each_output_has_a_unit_of_its_own(kind, points):
    prior = {
        "shared": (None, None),
        "batch": (kernels.ScaleKernel(kernels.RBFKernel(), batch_shape=TWO), means.ConstantMean(batch_shape=TWO)),
        "multitask": (kernels.MultitaskKernel(kernels.RBFKernel(), 2), means.MultitaskMean(means.ConstantMean(), 2)),
    }[kind]
    scale = torch.tensor([1e-3, 1e4])
    y = scale * (Y + torch.tensor([-20, 9]))
    model, likelihood = model_of(2, points, *prior), MultitaskGaussianLikelihood(2)
    prediction = fit(model, likelihood, y)
    assert_learned(prediction, y, scale)
    ratio = prediction.sample(500, seed=0).std(0) / prediction.stddev
    torch.testing.assert_close(ratio.mean(0), torch.ones(2), rtol=0, atol=0.05)


@pytest.mark.parametrize("mixes", [False, True])
def test_the_multitask_wrappers(mixes):
    class Model(gpytorch.models.ApproximateGP):
        def __init__(self):
            base = degp.EnsembleVariationalStrategy(self, degp.FourierEnsemble(X, 2, width=8), inducing_points=12)
            wrappers = (
                gpytorch.variational.IndependentMultitaskVariationalStrategy,
                gpytorch.variational.LMCVariationalStrategy,
            )
            super().__init__(wrappers[mixes](base, *[2] * (1 + mixes)))
            self.covar_module = kernels.ScaleKernel(kernels.RBFKernel(batch_shape=TWO), batch_shape=TWO)

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.covar_module(x))

    scale, likelihood = torch.tensor([1e-3, 1e4]), MultitaskGaussianLikelihood(2)
    y = scale * (Y + 50)
    if mixes:
        with pytest.raises(ValueError, match="Standardise the targets"):
            fit(Model(), likelihood, y)
        y = (scale := torch.tensor([1.0, 1e4])) * Y
    assert_learned(fit(Model(), likelihood, y, epochs=100), y, scale)


def test_what_the_user_has_set_is_kept():
    model, likelihood, y = model_of(), GaussianLikelihood(), 1e-3 * (40 + Y[:, 0])
    model.mean_module.constant, model.covar_module.outputscale, likelihood.noise = 0.03, 5e-6, 2e-4
    model.covar_module.requires_grad_(False), model.mean_module.requires_grad_(False)
    fit(model, likelihood, y, epochs=1, likelihood_lr=0)
    found = model.mean_module.constant.item(), model.covar_module.outputscale.item(), likelihood.noise.item()
    assert found == pytest.approx((0.03, 5e-6, 2e-4), rel=1e-4)
    assert model.variational_strategy.record.prior_units is None
    assert likelihood.noise_covar.raw_noise_constraint.lower_bound < 1e-9

    likelihood = GaussianLikelihood(noise_constraint=gpytorch.constraints.GreaterThan(1e-5))
    fit(model_of(), likelihood, y, epochs=1)
    assert likelihood.noise_covar.raw_noise_constraint.lower_bound.item() == pytest.approx(1e-5)


def test_members_that_are_in_the_targets_units_stay_so():
    def member():
        layer = nn.Linear(2, 1)
        layer.weight.data, layer.bias.data = torch.tensor([[300.0, 0.0]]) + torch.randn(1, 2), torch.tensor([5000.0])
        return layer

    model = degp.DeepEnsembleGP(degp.Ensemble(member, 4), degp.NNGPKernel(1))
    prediction = fit(model, GaussianLikelihood(), 5000 + 500 * Y[:, 0], epochs=1, kl_weight=0.1)
    torch.testing.assert_close(prediction.mean, 5000 + 300 * X[TEST, 0], rtol=0, atol=10)


def test_a_search_a_resumed_run_and_an_export_keep_the_units(tmp_path):
    def build():
        torch.manual_seed(0)
        return degp.DeepEnsembleGP(
            degp.MLPEnsemble(2, (16,), 1, num_members=4), degp.NNGPKernel(1)
        ), GaussianLikelihood()

    def interrupt(history):
        if len(history) == 3:
            raise KeyboardInterrupt

    y, options = 5000 + 400 * Y[:, 0], {"epochs": 40, "lr": 0.03, "kl_weight": 0.1, "calibrate": True}
    with pytest.raises(KeyboardInterrupt):
        fit(*build(), y, checkpoint=tmp_path / "run.pt", callback=interrupt, **options)
    prediction = fit(*(pair := build()), y, checkpoint=tmp_path / "run.pt", checkpoint_every=99, **options)
    assert_learned(prediction, y, 400)
    torch.testing.assert_close(prediction.mean, fit(*build(), y, **options).mean)
    torch.testing.assert_close(degp.export(*pair, X).module()(X[TEST])[0], prediction.mean)

    with pytest.warns(UserWarning, match="starts again"):  # The same rows, now standardised.
        assert_learned(fit(*pair, Y[:, 0], **options), Y[:, 0], 1)


def test_lightning_steps_in_the_targets_units():
    lightning = pytest.importorskip("lightning")
    from gpytorch_degp.lightning import DEGPModule

    model, likelihood, y = model_of(points=12), GaussianLikelihood(), (5000 + 400 * Y[:, 0]).float()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X[TRAINING], y[TRAINING]), 80)
    lightning.Trainer(max_epochs=50, accelerator="cpu", **quiet).fit(DEGPModule(model, likelihood), loader)
    assert_learned(degp.predict(model, likelihood, X[TEST]), y, 400)
