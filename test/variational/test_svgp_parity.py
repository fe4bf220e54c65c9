"""What an SVGP user expects of a strategy, beside GPyTorch's own."""

import copy
import unittest

import gpytorch
import pytest
import torch
from gpytorch import kernels, likelihoods, means, mlls, variational
from gpytorch.distributions import MultivariateNormal
from gpytorch.test.variational_test_case import VariationalTestCase

import gpytorch_degp as degp
from test.helpers import assert_same_state

pytestmark = pytest.mark.filterwarnings("ignore:It is deprecated to return a value")
DISTRIBUTIONS = [
    variational.CholeskyVariationalDistribution,
    variational.MeanFieldVariationalDistribution,
    variational.NaturalVariationalDistribution,
    variational.TrilNaturalVariationalDistribution,
    variational.DeltaVariationalDistribution,
]


def ours(model, points, distribution, learn_inducing_locations=True, x=None):
    members = degp.FourierEnsemble(torch.randn(32, 2) if x is None else x, distribution.batch_shape.numel(), width=16)
    return degp.EnsembleVariationalStrategy(
        model,
        members,
        inducing_points=points,
        variational_distribution=distribution,
        learn_inducing_locations=learn_inducing_locations,
    )


class Alone(VariationalTestCase):
    batch_shape, mll_cls, strategy_cls = torch.Size(), mlls.VariationalELBO, staticmethod(ours)

    def test_fantasy_call(self, **shapes):
        if self.distribution_cls is not variational.DeltaVariationalDistribution:
            return super().test_fantasy_call(**shapes)
        with pytest.raises(NotImplementedError):  # A point mass has no pseudo-observations, in GPyTorch either.
            super().test_fantasy_call(**shapes)


class Wrapped(VariationalTestCase):
    """The last dimension of the batch becomes the tasks, as in GPyTorch's tests of its wrappers."""

    mll_cls, event_shape = mlls.VariationalELBO, torch.Size([32, 2])

    def likelihood_cls(self):
        return likelihoods.MultitaskGaussianLikelihood(2)

    def test_training_iteration(self, expected_batch_shape=None, **shapes):
        super().test_training_iteration(expected_batch_shape=(expected_batch_shape or self.batch_shape)[:-1], **shapes)

    def test_eval_iteration(self, expected_batch_shape=None, **shapes):
        super().test_eval_iteration(expected_batch_shape=(expected_batch_shape or self.batch_shape)[:-1], **shapes)

    def test_fantasy_call(self, **shapes):
        with pytest.raises(NotImplementedError):  # The wrappers have none, whatever they wrap.
            super().test_fantasy_call(**shapes)


class Independent(Wrapped):
    batch_shape = torch.Size([2])

    def strategy_cls(self, *arguments, **options):
        return variational.IndependentMultitaskVariationalStrategy(ours(*arguments, **options), 2)


class Coregionalised(Wrapped):
    batch_shape = torch.Size([3])

    def strategy_cls(self, *arguments, **options):
        return variational.LMCVariationalStrategy(ours(*arguments, **options), 2, 3)


for _case in (Alone, Independent, Coregionalised):
    for _kind in DISTRIBUTIONS:
        _name = f"Test{_case.__name__}{_kind.__name__.removesuffix('VariationalDistribution')}"
        globals()[_name] = type(_name, (_case, unittest.TestCase), {"distribution_cls": _kind})


class Model(gpytorch.models.ApproximateGP):
    def __init__(self, build):
        super().__init__(build(self))
        self.mean_module, self.covar_module = means.ConstantMean(), kernels.ScaleKernel(kernels.RBFKernel())

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


X = torch.rand(200, 2, generator=torch.Generator().manual_seed(0))
Y = (4 * X[:, 0]).sin() + 0.5 * (12 * X[:, 1]).sin()


def svgp(kind=DISTRIBUTIONS[0], **options):
    return Model(lambda model: variational.VariationalStrategy(model, X[:6], kind(6), **options))


def swapped(kind=None, points=X[:6], **options):
    options["variational_distribution"] = kind and kind(6)
    return Model(
        lambda model: degp.EnsembleVariationalStrategy(
            model, degp.FourierEnsemble(X, num_members=5, width=32), inducing_points=points, **options
        )
    )


def train(model, steps, optimizers=None, likelihood=None):
    mll = mlls.VariationalELBO(likelihood or likelihoods.GaussianLikelihood(), model, num_data=len(Y)).train()
    optimizers = optimizers or [torch.optim.Adam(mll.parameters(), 0.05)]
    for _ in range(steps):
        mll.zero_grad()
        (-mll(model(X), Y)).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model.eval()


@torch.no_grad()
def moments(model, x=X):
    q = model.eval()(x)
    return q.mean, q.variance


def error(model):
    return (moments(model)[0] - Y).square().mean().sqrt()


@pytest.mark.parametrize("kind", DISTRIBUTIONS[:2])
@pytest.mark.parametrize("points", [X[:6], 6])
def test_a_trained_svgp_loads_and_the_members_then_add_to_it(kind, points):
    trained, model = train(svgp(kind), 60), train(swapped(kind, points), 30)
    assert not model.load_state_dict(trained.state_dict(), strict=False).unexpected_keys
    torch.testing.assert_close(moments(model, 2 * X - 0.5), moments(trained, 2 * X - 0.5), atol=2e-4, rtol=1e-3)
    assert model.variational_strategy.trained and model.variational_strategy.member_gain == 0
    assert error(train(model, 80)) < 0.5 * error(trained)


def test_the_points_and_q_have_an_svgps_keys_and_shapes():
    own, stock = swapped().state_dict(), svgp().state_dict()
    assert {key: own[key].shape for key in stock} == {key: value.shape for key, value in stock.items()}
    assert swapped(points=3).load_state_dict(stock, strict=False).unexpected_keys == []


def test_the_state_of_another_kind_of_svgp_is_refused():
    with pytest.raises(ValueError, match="variational_distribution= one of the class"):
        swapped().load_state_dict(svgp(DISTRIBUTIONS[1]).state_dict(), strict=False)
    unwhitened = Model(lambda model: variational.UnwhitenedVariationalStrategy(model, X[:6], DISTRIBUTIONS[0](6)))
    with pytest.raises(ValueError, match="whitened VariationalStrategy"):
        swapped().load_state_dict(unwhitened.state_dict(), strict=False)


@pytest.mark.parametrize("kind", DISTRIBUTIONS)
def test_with_silent_members_the_points_and_q_move_as_an_svgps(kind):
    stock, model = svgp(kind).double(), swapped(kind).double()
    stock(X.double())
    model.load_state_dict(stock.state_dict(), strict=False)
    model.variational_strategy.ensemble.requires_grad_(False).log_output_gain.fill_(-100)
    for each in (stock, model):
        mll = mlls.VariationalELBO(likelihoods.GaussianLikelihood().double(), each, num_data=len(Y))
        optimizer = torch.optim.SGD([p for p in each.parameters() if p.requires_grad], 0.05)
        for _ in range(5):
            optimizer.zero_grad()
            (-mll(each(X.double()), Y.double())).backward()
            optimizer.step()
    own, expected = dict(model.named_parameters()), dict(stock.named_parameters())
    torch.testing.assert_close({name: own[name] for name in expected}, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", DISTRIBUTIONS[2:4])
def test_the_tutorials_loop_with_natural_gradients(kind):
    errors = []
    for model in (svgp(kind), swapped(kind)):
        likelihood, distribution = (
            likelihoods.GaussianLikelihood(),
            model.variational_strategy._variational_distribution,
        )
        assert set(model.variational_parameters()) == set(distribution.parameters())
        natural = gpytorch.optim.NGD(model.variational_parameters(), num_data=len(Y), lr=0.1)
        adam = torch.optim.Adam([{"params": model.hyperparameters()}, {"params": likelihood.parameters()}], 0.05)
        errors.append(error(train(model, 80, [natural, adam], likelihood)))
    assert errors[1] < 0.5 * errors[0]


def test_the_points_can_be_written_clamped_frozen_and_given_a_rate():
    model = train(swapped(), 3)
    points, before = model.variational_strategy.inducing_points, moments(model)[0]
    assert isinstance(points, torch.nn.Parameter)
    points.data.clamp_(0.4, 0.6)
    assert not torch.allclose(moments(model)[0], before)
    train(model, 1, [torch.optim.Adam([{"params": [points], "lr": 1e-3}])])
    assert points.min().item() == pytest.approx(0.4, abs=1.1e-3) and points.min() != 0.4
    kept = points.requires_grad_(False).clone()
    assert torch.equal(train(model, 2).variational_strategy.inducing_points, kept)
    assert "inducing_points" in dict(swapped(learn_inducing_locations=False).variational_strategy.named_buffers())


@pytest.mark.parametrize("points", [X[:6], 6, None])
@pytest.mark.parametrize("steps", [0, 25])
def test_only_training_changes_a_model(points, steps):
    model = train(swapped(points=points), steps)
    mll = degp.FunctionalELBO(likelihood := likelihoods.GaussianLikelihood(), model)
    if steps:
        degp.calibrate(model, likelihood, X + 0.01, Y + torch.randn(200))
    before, x = copy.deepcopy(mll), (3 * X).requires_grad_()
    mll.train()(model(x), Y)
    torch.autograd.grad(mll(model(x), Y), x)
    mll.requires_grad_(False)(model(x), Y).backward()
    assert_same_state(mll, before)
    mll.requires_grad_()(model(x), Y).backward()
    assert model.variational_strategy.trained and not model.variational_strategy.record.calibrated


def test_print_shows_sizes_and_the_members_gain():
    model = train(swapped(), 100)
    strategy = model.variational_strategy
    with torch.no_grad():
        alone = moments(model)[0] - strategy.members_mean(X)[:, 0]
    assert (strategy.member_gain - 1 + error(model) ** 2 / (alone - Y).square().mean()).abs() < 0.15
    for text in ("inducing_points=(6, 2)", "num_members=5", "width=32", f"member_gain=[{strategy.member_gain[0]:.2f}]"):
        assert text in str(model)


def test_gpytorchs_fantasy_model_keeps_what_the_members_add():
    model = swapped()
    model.likelihood = likelihoods.GaussianLikelihood()
    train(model, 100, likelihood=model.likelihood)
    exact = model.get_fantasy_model(X[:2], Y[:2], mean_module=None)
    assert isinstance(exact, gpytorch.models.ExactGP)
    twin = svgp()
    twin.likelihood = likelihoods.GaussianLikelihood()
    twin.load_state_dict(model.state_dict(), strict=False)
    twin.variational_strategy.variational_params_initialized.fill_(1)
    with torch.no_grad():
        added = model.variational_strategy.members_mean(X)[:, 0]
        of_residuals = twin.eval().get_fantasy_model(X[:2], Y[:2] - added[:2])
        torch.testing.assert_close(exact(X).mean, of_residuals(X).mean + added, atol=2e-3, rtol=0)
    assert added.std() > 0.1
