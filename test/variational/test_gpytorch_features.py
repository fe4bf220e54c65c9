"""One test for each row of the table in docs/svgp.md. Each model is a plain GPyTorch one, with the strategy swapped."""

import io
import math
import re

import gpytorch
import pytest
import torch
from gpytorch import kernels, likelihoods, means, mlls, variational
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.models.deep_gps import DeepGP, DeepGPLayer
from torch import nn

import gpytorch_degp as degp
from test.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("error::gpytorch_degp.TrainingWarning")
X, GRID = torch.linspace(0, 1, 50).unsqueeze(-1), torch.linspace(0.02, 0.98, 30).unsqueeze(-1)


def wave(x):
    return (6 * x[..., 0]).sin()


def waves(x):
    return torch.stack([wave(x), (4 * x[..., 0]).cos(), wave(x) - (4 * x[..., 0]).cos()], -1)


def noisy(values):
    return values + 0.1 * torch.randn_like(values)


def strategy(model, outputs=1, x=X, **options):
    return degp.EnsembleVariationalStrategy(model, degp.FourierEnsemble(x, outputs, width=32), **options)


class Prior:
    def add_prior(self, batch=()):
        batch = torch.Size(batch)
        self.mean_module = means.ConstantMean(batch_shape=batch)
        self.covar_module = kernels.ScaleKernel(kernels.RBFKernel(batch_shape=batch), batch_shape=batch)

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class Model(Prior, gpytorch.models.ApproximateGP):
    def __init__(self, build=strategy, batch=()):
        super().__init__(build(self))
        self.add_prior(batch)


def descend(modules, loss, steps=80, lr=0.1):
    modules = nn.ModuleList(modules).train()
    optimizer = torch.optim.Adam(modules.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().sum().backward()
        optimizer.step()
    modules.eval()


def train(model, y, likelihood=None, objective=mlls.VariationalELBO, x=X, steps=80, **options):
    mll = objective(likelihood or likelihoods.GaussianLikelihood(), model, num_data=x.shape[-2])
    descend([mll], lambda: -mll(model(x, **options), y), steps)
    return model


def assert_learned(q, truth, error=0.08):
    """Twice the error of an exact GP on these rows, with bands that hold the truth and are not vacuous."""
    assert q.mean.shape == truth.shape
    assert (q.mean - truth).square().mean().sqrt() < error
    assert ((q.mean - truth).abs() < 2 * q.stddev).float().mean() > 0.8 and q.stddev.mean() < 3 * error


def test_every_row_of_the_manuals_table_has_its_test():
    page = (ROOT / "docs/svgp.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| .* \| (?:Works|Refused).*$", page, flags=re.MULTILINE)
    named = {re.search(r"`(test_\w+)` \|$", row)[1] for row in rows}
    assert named == {name for name in globals() if name.startswith("test_") and "manuals_table" not in name}


def test_regression():
    assert_learned(train(Model(), noisy(wave(X)))(GRID), wave(GRID))


def test_minibatches():
    model, x = Model(), torch.rand(500, 1)
    y, mll = noisy(wave(x)), mlls.VariationalELBO(likelihoods.GaussianLikelihood(), model, num_data=500)

    def loss():
        rows = torch.randint(500, (50,))
        return -mll(model(x[rows]), y[rows])

    descend([mll], loss, 150, lr=0.03)
    assert (model(GRID).mean - wave(GRID)).square().mean().sqrt() < 0.05
    assert 0.2 < model.covar_module.base_kernel.lengthscale < 0.6


@pytest.mark.parametrize("objective", [mlls.PredictiveLogLikelihood, mlls.GammaRobustVariationalELBO])
def test_other_objectives(objective):
    model, likelihood = Model().double(), likelihoods.GaussianLikelihood().double()
    train(model, noisy(wave(X)).double(), likelihood, objective)
    assert (model(GRID).mean - wave(GRID)).square().mean().sqrt() < 0.08


def test_other_likelihoods():
    y = noisy(wave(X))
    y[[10, 30]] += 5
    assert_learned(train(Model(), y, likelihoods.StudentTLikelihood())(GRID), wave(GRID), 0.12)
    model = train(Model(), (noisy(wave(X)) > 0).float(), likelihoods.BernoulliLikelihood())
    assert ((model(GRID).mean > 0) == (wave(GRID) > 0)).float().mean() > 0.9


def test_own_likelihood():
    class PolyaGamma(likelihoods._OneDimensionalLikelihood):
        """The logistic likelihood, by Jaakkola and Jordan's bound at its best point."""

        def forward(self, f):
            return torch.distributions.Bernoulli(logits=f)

        def expected_log_prob(self, y, q):
            second_moment = q.variance + q.mean.square()
            point = second_moment.detach().sqrt()
            return (y - 0.5) * q.mean - (point / 2).tanh() / (4 * point) * second_moment

    x = torch.linspace(0, 1, 120).unsqueeze(-1)
    model = train(Model(), torch.bernoulli((3 * wave(x)).sigmoid()), PolyaGamma(), x=x)
    assert (model(GRID).mean.sigmoid() - (3 * wave(GRID)).sigmoid()).abs().mean() < 0.08


def test_uncertain_inputs():
    model, y = Model(), noisy(wave(X))
    mll = mlls.VariationalELBO(likelihoods.GaussianLikelihood(), model, num_data=50)
    descend([mll], lambda: -mll(model(X + 0.01 * torch.randn_like(X)), y))
    assert (model(GRID).mean - wave(GRID)).square().mean().sqrt() < 0.08


def test_model_updating():
    model = Model()
    model.likelihood = likelihoods.GaussianLikelihood()
    train(model, noisy(wave(X[:35])), model.likelihood, x=X[:35])
    before, after = (m(X[40:]) for m in (model, model.get_fantasy_model(X[35:], noisy(wave(X[35:])))))
    errors = [(q.mean - wave(X[40:])).abs().mean() for q in (before, after)]
    assert errors[1] < min(0.1, errors[0]) and (after.stddev < before.stddev).all()


def test_multitask_kernel():
    class Multitask(gpytorch.models.ApproximateGP):
        def __init__(self):
            super().__init__(strategy(self, 3))
            self.mean_module = means.MultitaskMean(means.ConstantMean(), 3)
            self.covar_module = kernels.MultitaskKernel(kernels.RBFKernel(), 3, rank=2)

        def forward(self, x):
            return MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))

    model = train(Multitask(), noisy(waves(X)), likelihoods.MultitaskGaussianLikelihood(3), steps=120)
    assert_learned(model(GRID), waves(GRID))


def independent():
    return Model(lambda model: variational.IndependentMultitaskVariationalStrategy(strategy(model, 3), 3), [3])


def coregionalised():
    return Model(lambda model: variational.LMCVariationalStrategy(strategy(model, 2), 3, 2), [2])


@pytest.mark.parametrize("build", [independent, coregionalised])
def test_multitask_wrappers(build):
    model = train(build(), noisy(waves(X)), likelihoods.MultitaskGaussianLikelihood(3), steps=120)
    assert_learned(model(GRID), waves(GRID))
    assert set(model.variational_parameters()) == set(
        model.variational_strategy.base_variational_strategy.ensemble.parameters()
    )


@pytest.mark.parametrize("build", [lambda: Model(lambda model: strategy(model, 3)), independent, coregionalised])
def test_task_indices(build):
    x, tasks = torch.linspace(0, 1, 90).unsqueeze(-1), torch.arange(90) % 3
    model = train(build(), noisy(waves(x)[range(90), tasks]), x=x, task_indices=tasks)
    assert_learned(model(GRID, task_indices=tasks[:30]), waves(GRID)[range(30), tasks[:30]], 0.1)


@pytest.mark.parametrize("own_inputs", [False, True])
def test_batch_of_models(own_inputs):
    def functions(x):
        first, second = x.expand(2, -1, 1)
        return torch.stack([wave(first), 1.5 * second[:, 0].mul(2).cos()])

    x = torch.stack([X, X.square()]) if own_inputs else X
    model = Model(lambda model: strategy(model, 2, batch_shape=torch.Size([2])), [2])
    train(model, noisy(functions(x)), likelihoods.GaussianLikelihood(batch_shape=torch.Size([2])), x=x)
    assert_learned(model(GRID), functions(GRID))
    short, long = model.covar_module.base_kernel.lengthscale.flatten()
    assert 1.5 * short < long


def test_deep_kernel_learning():
    x, test_x = torch.randn(2, 120, 6)
    features = nn.Sequential(nn.Linear(6, 1), gpytorch.utils.grid.ScaleToBounds(0.0, 1.0))
    model, y = Model(), noisy(x.sum(-1).div(2).tanh())
    mll = mlls.VariationalELBO(likelihoods.GaussianLikelihood(), model, num_data=120)
    descend([features, mll], lambda: -mll(model(features(x)), y), 120, lr=0.05)
    assert (model(features(test_x)).mean - test_x.sum(-1).div(2).tanh()).square().mean().sqrt() < 0.1


class Layer(Prior, DeepGPLayer):
    def __init__(self, inputs, outputs, ensemble, **options):
        batch = torch.Size([outputs] if outputs else [])
        points = 2 * torch.rand(12, inputs) - 0.5
        if ensemble:
            chosen = strategy(self, outputs or 1, points, **options)
        else:
            distribution = variational.CholeskyVariationalDistribution(12, batch)
            chosen = variational.VariationalStrategy(self, points.expand(*batch, -1, -1), distribution)
        super().__init__(chosen, inputs, outputs)
        self.add_prior(batch)
        if outputs:
            self.mean_module = means.LinearMean(inputs)


class TwoLayers(DeepGP):
    def __init__(self, hidden, last, **options):
        super().__init__()
        self.hidden, self.last = Layer(1, 2, hidden, **options), Layer(2, None, last, **options)

    def forward(self, x):
        return self.last(self.hidden(x))


@pytest.mark.parametrize(("hidden", "last"), [(False, True), (True, False), (True, True)])
def test_deep_gp(hidden, last):
    model, y = TwoLayers(hidden, last), noisy(wave(X))
    mll = mlls.DeepApproximateMLL(mlls.VariationalELBO(likelihoods.GaussianLikelihood(), model, num_data=50))
    with gpytorch.settings.num_likelihood_samples(3):
        descend([mll], lambda: -mll(model(X), y), 150, lr=0.03)
    assert (model(GRID).mean.mean(0) - wave(GRID)).square().mean().sqrt() < 0.15


def run_svi(model, y, elbo):
    pyro = pytest.importorskip("pyro")
    pyro.clear_param_store()
    loss = getattr(pyro.infer, elbo)(num_particles=16, vectorize_particles=True, retain_graph=True)
    svi = pyro.infer.SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.05}), loss)
    for _ in range(120):
        svi.step(X, y)
    return model.eval()


@pytest.mark.parametrize("elbo", ["Trace_ELBO", "TraceMeanField_ELBO"])
def test_pyro_gp(elbo):
    class Regression(Prior, gpytorch.models.PyroGP):
        def __init__(self):
            super().__init__(strategy(self), likelihoods.GaussianLikelihood(), num_data=50)
            self.add_prior()

    assert_learned(run_svi(Regression(), noisy(wave(X)), elbo)(GRID), wave(GRID), 0.1)


def test_low_level_pyro():
    pyro = pytest.importorskip("pyro")

    class Counts(Model):
        def guide(self, x, y):
            f = self.pyro_guide(x)
            with pyro.plate("rows", dim=-1):
                pyro.sample("f", f)

        def model(self, x, y):
            pyro.module("gp", self)
            f = self.pyro_model(x)
            with pyro.plate("rows", dim=-1):
                pyro.sample("y", pyro.distributions.Poisson(100 * pyro.sample("f", f).exp()), obs=y)

    assert_learned(run_svi(Counts(), torch.poisson(100 * wave(X).exp()), "Trace_ELBO")(GRID), wave(GRID), 0.1)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_tracing():
    class Moments(nn.Module):
        def __init__(self, gp):
            super().__init__()
            self.gp = gp

        def forward(self, x):
            q = self.gp(x)
            return q.mean, q.variance

    trained, reloaded, file = train(Model(), wave(X), steps=5), Model().eval(), io.BytesIO()
    reloaded.load_state_dict(trained.state_dict())
    with torch.no_grad(), gpytorch.settings.trace_mode():
        torch.jit.save(torch.jit.trace(Moments(reloaded), X), file)
    file.seek(0)
    torch.testing.assert_close(torch.jit.load(file)(GRID), Moments(trained)(GRID))


def test_hyperparameter_priors():
    model = Model()
    kernel = model.covar_module.base_kernel
    kernel.register_prior("narrow", gpytorch.priors.LogNormalPrior(math.log(0.15), 0.01), "lengthscale")
    train(model, noisy(wave(X)))
    assert kernel.lengthscale.item() == pytest.approx(0.15, rel=0.1)


def test_natural_gradients():
    distribution = variational.NaturalVariationalDistribution(10)
    model = Model(lambda model: strategy(model, inducing_points=X[::5], variational_distribution=distribution))
    likelihood, y = likelihoods.GaussianLikelihood(), noisy(wave(X))
    mll = mlls.VariationalELBO(likelihood, model, num_data=50)
    natural = gpytorch.optim.NGD(model.variational_parameters(), num_data=50, lr=0.1)
    adam = torch.optim.Adam([*model.hyperparameters(), *likelihood.parameters()], lr=0.1)
    for _ in range(80):
        mll.zero_grad()
        (-mll(model(X), y)).backward()
        natural.step()
        adam.step()
    assert_learned(model.eval()(GRID), wave(GRID))


@pytest.mark.parametrize(
    "arguments",
    [(X,), (X, variational.NaturalVariationalDistribution(50)), (variational.CholeskyVariationalDistribution(5),)],
)
def test_inducing_points_and_variational_distributions(arguments):
    with pytest.raises(TypeError, match=r"no inducing points.*FourierEnsemble"):
        Model(lambda model: degp.EnsembleVariationalStrategy(model, *arguments))


@pytest.mark.parametrize("kind", ["coregionalised", "own inputs", "deep"])
def test_inducing_points(kind):
    x, y, likelihood = X, waves, likelihoods.MultitaskGaussianLikelihood(3)
    if kind == "coregionalised":
        points = torch.rand(2, 8, 1)
        model = Model(lambda m: variational.LMCVariationalStrategy(strategy(m, 2, inducing_points=points), 3, 2), [2])
    elif kind == "own inputs":
        x, y, likelihood = torch.stack([X, X.square()]), wave, likelihoods.GaussianLikelihood()
        model = Model(lambda m: strategy(m, 2, batch_shape=[2], inducing_points=8), [2])
    else:
        model, y, likelihood = TwoLayers(True, True, inducing_points=8), wave, likelihoods.GaussianLikelihood()
    mll, targets = mlls.VariationalELBO(likelihood, model, num_data=50), noisy(y(x))
    mll = mlls.DeepApproximateMLL(mll) if kind == "deep" else mll
    with gpytorch.settings.num_likelihood_samples(3):
        # At 0.1 the points would jump over each other, which unsettles an SVGP too.
        descend([mll], lambda: -mll(model(x), targets), 110, lr=0.05)
        q = model(torch.linspace(0, 1, 300).unsqueeze(-1))
    assert (q.mean - y(torch.linspace(0, 1, 300).unsqueeze(-1))).square().mean().sqrt() < 0.25
    assert kind == "deep" or q.sample().movedim(-1, 0 if kind == "coregionalised" else -1).diff().abs().mean() < 0.04


def test_orthogonal_decoupling():
    def decoupled(model):
        distribution = variational.DeltaVariationalDistribution(50)
        return variational.OrthogonallyDecoupledVariationalStrategy(strategy(model), X, distribution)

    with pytest.raises(TypeError, match=r"OrthogonallyDecoupled.*on its own"):
        Model(decoupled)(X)
