"""Inducing points against dense float64 algebra, and GPyTorch's own SVGP and exact GP."""

import copy
import io
import pickle

import gpytorch
import pytest
import torch
from gpytorch import kernels, likelihoods, means, mlls, variational
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import LowRankRootAddedDiagLinearOperator
from torch import nn
from torch.nn.utils import parameters_to_vector

import gpytorch_degp as degp
from gpytorch_degp.variational.cross_fitting import Summary
from gpytorch_degp.variational.region import Region
from test.training.tape import Tapes

KERNELS = {
    "shared": lambda: kernels.ScaleKernel(kernels.MaternKernel(1.5)),
    "batch": lambda: kernels.MaternKernel(1.5, batch_shape=torch.Size([2])).initialize(
        lengthscale=torch.tensor([0.5, 1.0]).view(2, 1, 1)
    ),
    "multitask": lambda: kernels.MultitaskKernel(kernels.MaternKernel(1.5), 2, rank=1),
}


def build(points, kernel=None, outputs=1, features=2, **options):
    members = degp.MLPEnsemble(features, (8,), outputs, num_members=5)
    return degp.DeepEnsembleGP(members, kernel or KERNELS["shared"](), inducing_points=points, **options)


def rows(count=20, outputs=1):
    x = torch.randn(count, 2, dtype=torch.float64)
    return x, (x[:, :outputs].sin() + 0.1 * torch.randn(count, outputs)).squeeze(-1)


def descend(model, x, y, steps, lr=0.05, likelihood=None):
    likelihood = likelihood or likelihoods.GaussianLikelihood().to(x.dtype)
    mll = mlls.VariationalELBO(likelihood, model, num_data=len(y)).train()
    optimizer = torch.optim.Adam(mll.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        (-mll(model(x), y)).backward()
        optimizer.step()
    return model.eval(), likelihood.eval()


def with_active_members(model, x, weight=0.6):
    """A state that training could reach, with no step taken."""
    strategy = model.variational_strategy
    model.train()(x).mean.square().sum().backward()
    model.zero_grad()
    with torch.no_grad():
        mean, root = strategy._variational_distribution.parameters()
        mean.normal_()
        root.mul_(0.3).add_(0.05 * torch.randn_like(root))
        values = Summary(weight, 0.8, 0.3 * weight, 0.1 * weight, 1 - weight / 2, 0.7, 0.2, 0.4, 0.3)
        strategy.inducing_part.cross_fit.summary.copy_(torch.tensor(values, dtype=torch.float64).unsqueeze(-1))
    return model.eval()


def dense_prior(model, x, outputs):
    """Interleaved."""
    covariance = model.covar_module(x).to_dense()
    if covariance.shape == (len(x) * outputs,) * 2:
        return covariance
    blocks = covariance.expand(outputs, -1, -1).permute(1, 2, 0).diag_embed()
    return blocks.permute(0, 2, 1, 3).reshape(len(x) * outputs, -1)


def conditioned(mean, covariance, seen, targets, noise):
    """The last values of a normal, given noisy ones at the positions ``seen``."""
    gain = torch.linalg.solve(covariance[seen][:, seen] + noise * torch.eye(len(seen)), covariance[seen]).T
    return mean + gain @ (targets - mean[seen]), covariance - gain @ covariance[seen]


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("missing", [False, True])
def test_with_every_row_as_a_point_the_closed_form_is_the_exact_gp(kind, missing):
    (x, y), new = rows(outputs=2), rows(6)[0]
    y[:5, 0] = torch.nan if missing else y[:5, 0]
    model = build(x, KERNELS[kind](), 2).double().eval()
    model.variational_strategy.fit_inducing_values([(x[:8], y[:8], 0.05), (x[8:], y[8:], 0.05)])
    prior, seen = dense_prior(model, torch.cat([x, new]), 2), y.flatten().isfinite().nonzero()[:, 0]
    mean, covariance = conditioned(prior.new_zeros(52), prior, seen, y.flatten()[seen], 0.05)
    q = model(new)
    assert not model.variational_strategy.inducing_part.member_weight.any()
    assert isinstance(q.lazy_covariance_matrix, LowRankRootAddedDiagLinearOperator)
    torch.testing.assert_close(q.mean.flatten(), mean[40:], atol=1e-4, rtol=0)
    for found in (q, model.variational_strategy.joint_distribution(new)):
        torch.testing.assert_close(found.covariance_matrix, covariance[40:, 40:], atol=1e-4, rtol=0)
        torch.testing.assert_close(found.variance.flatten(), found.covariance_matrix.diagonal())


def test_outputs_can_share_one_covariance():
    (x, y), results = rows(outputs=2), []
    for shared in (False, True):
        model = build(x[:9], outputs=2, shared_covariance=shared).double().eval()
        model.variational_strategy.fit_inducing_values([(x, y, torch.linspace(0.1, 1, 20))])
        results.append((model(x).mean, model(x).variance, model.variational_strategy.kl_divergence()))
    torch.testing.assert_close(*results)
    assert model.variational_strategy.inducing_values()[1].shape == (1, 9, 9)


def test_with_silent_members_the_elbo_and_its_gradients_are_an_svgps():
    class Svgp(gpytorch.models.ApproximateGP):
        def __init__(self):
            distribution = variational.CholeskyVariationalDistribution(7)
            super().__init__(variational.VariationalStrategy(self, x[:7], distribution, jitter_val=1e-6))
            self.covar_module = copy.deepcopy(ours.covar_module)

        def forward(self, x):
            return MultivariateNormal(0 * x[:, 0], self.covar_module(x))

    x, y = rows()
    ours = with_active_members(build(x[:7]).double(), x, weight=0).train()
    theirs, values = Svgp().double(), ours.variational_strategy._variational_distribution
    theirs(x)
    distribution = theirs.variational_strategy._variational_distribution
    distribution.load_state_dict(values.state_dict())
    results = []
    for model, own in ((ours, values), (theirs, distribution)):
        elbo = mlls.VariationalELBO(likelihoods.GaussianLikelihood().double(), model, num_data=50)(model(x), y)
        gradients = torch.autograd.grad(elbo, [*own.parameters(), *model.covar_module.parameters()])
        results.append([elbo, *(gradient.flatten() for gradient in gradients)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", KERNELS)
def test_the_kl_is_that_of_dense_normals_and_pulls_the_members_towards_the_prior(kind):
    (x, _), points = rows(12), rows(5)[0]
    model = with_active_members(build(points, KERNELS[kind](), 2).double(), x).train()
    strategy = model.variational_strategy
    model(x)
    found, prior = strategy.kl_divergence(), dense_prior(model, torch.cat([points, x]), 2).detach()
    left = prior[10:, 10:] - prior[10:, :10] @ torch.linalg.solve(prior[:10, :10], prior[:10, 10:])
    level = left.diagonal().view(12, 2).mean(0) + (0.8 / 3) ** 2
    left = left + (level.mean() + 0 * level if kind == "multitask" else level).repeat(12).diag()
    inverse = torch.linalg.inv(torch.linalg.cholesky(prior[:10, :10]))
    mean = strategy.inducing_values()[0].detach()
    term = prior[10:, :10] @ inverse.T @ (mean.flatten() if kind == "multitask" else mean.T.flatten())
    values = (0.8 * model.ensemble(x)).flatten(1) - 0.4 * (term - 0.3)

    def members_kl(weight):
        covariance = 0.7 * left + (0.7 * weight) ** 2 * values.T.cov(correction=0)
        normals = ((weight * values.mean(0), covariance), (0 * values[0], left))
        return torch.distributions.kl_divergence(*(torch.distributions.MultivariateNormal(*n) for n in normals))

    mean, root = strategy.inducing_values()
    own = torch.distributions.MultivariateNormal(mean, root @ root.mT)
    white = torch.distributions.MultivariateNormal(0 * own.mean, torch.eye(root.shape[-1]).double())
    expected = torch.distributions.kl_divergence(own, white).sum() + members_kl(0.6)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    weights = list(model.ensemble.parameters())
    found, expected = (parameters_to_vector(torch.autograd.grad(value, weights)) for value in (found, members_kl(1.0)))
    torch.testing.assert_close(found / found.norm(), expected / expected.norm(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", KERNELS)
def test_conditioning_is_that_of_the_dense_joint(kind):
    x, y = rows(14, 2)
    model = with_active_members(build(x[:5] + 0.1, KERNELS[kind](), 2).double(), x)
    joint = model.variational_strategy.joint_distribution(x)
    mean, covariance = conditioned(joint.loc, joint.covariance_matrix, torch.arange(12), y[:6].flatten(), 0.1)
    updated = model.get_fantasy_model(x[:2], y[:2], noise=0.1).get_fantasy_model(x[2:6], y[2:6], noise=0.1)
    reloaded = build(3, KERNELS[kind](), 2).double().eval()
    reloaded.load_state_dict(updated.state_dict())
    for twin in (updated, reloaded):
        torch.testing.assert_close(twin(x[6:]).loc, mean[12:])
        torch.testing.assert_close(twin(x[6:]).covariance_matrix, covariance[12:, 12:], atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", KERNELS)
def test_a_batch_of_candidates_is_each_ones_own_call_and_is_differentiable(kind):
    x = rows(12)[0]
    strategy = with_active_members(build(x[:5] + 0.1, KERNELS[kind](), 2).double(), x).variational_strategy
    candidates = x.view(2, 2, 3, 2).clone().requires_grad_()
    for call in (strategy.joint_distribution, strategy):
        together, alone = call(candidates), call(candidates[1, 0])
        torch.testing.assert_close(together.mean[1, 0], alone.mean)
        torch.testing.assert_close(together.covariance_matrix[1, 0], alone.covariance_matrix)
    assert torch.autograd.gradcheck(lambda x: strategy(x).variance, x[:2].clone().requires_grad_())


def test_the_members_fade_past_the_data_even_where_the_points_go_on():
    x = torch.rand(40, 2)
    model = with_active_members(build(torch.cat([x[:4], x[:4] + 1.5])), x, 1)
    before = model(torch.cat([x, x + 1.5])).mean
    model.ensemble.layers[-1].bias.data += 1
    inside, outside = (model(torch.cat([x, x + 1.5])).mean - before).chunk(2)
    assert inside.median() > 0.1 and outside.abs().max() < 1e-6


def test_far_from_the_data_q_is_the_prior():
    x = rows(40)[0]
    model = with_active_members(build(x[:8], mean_module=means.ConstantMean().initialize(constant=2.0)).double(), x, 1)
    q, prior = model(x + 30), model(x + 30, prior=True)
    torch.testing.assert_close((q.mean, q.variance), (prior.mean, prior.variance))
    assert model.variational_strategy.leftover_share(x + 30).min() > 0.99
    assert model.variational_strategy.leftover_share(x[:8]).max() < 1e-5


@pytest.mark.parametrize(
    ("kernel", "features", "step"),
    [(kernels.RBFKernel(), 1, 0.1), (kernels.MaternKernel(0.5), 1, 0.1), (kernels.RBFKernel(), 6, 0.15)],
)
def test_samples_at_many_rows_are_as_smooth_as_the_kernel(kernel, features, step):
    x = torch.randn(30, features)
    model = with_active_members(build(x[:10], kernel, features=features), x)
    far = 50 + 600 * torch.rand(600, features)  # Many more lengthscales than a low rank could span.
    pairs = torch.cat([far, far + step])
    with torch.no_grad():
        expected, q = kernel(far, far + step, diag=True).mean(), model(pairs)
        for draws in (q.sample(torch.Size([200])), model.variational_strategy.sample_functions(200)(pairs)[..., 0]):
            first, second = draws.chunk(2, -1)
            assert draws.var().item() == pytest.approx(1, abs=0.05)
            assert (first - second).var().item() / 2 == pytest.approx(1 - expected.item(), rel=0.45)


@pytest.mark.parametrize("count", [300, 900], ids=["all rows", "a sample of a large batch"])
def test_the_members_fit_what_few_points_leave_out(count):
    x, new = 2 * torch.rand(2, count, 2) - 1

    def truth(x):
        return x[:, 0] + (5 * x[:, 1]).sin()

    kernel = kernels.RBFKernel().initialize(lengthscale=0.5).requires_grad_(False)
    model = degp.DeepEnsembleGP(degp.FourierEnsemble(x, num_members=5, width=32), kernel, inducing_points=4)
    model, likelihood = descend(model, x, truth(x) + 0.3 * torch.randn(count), 90, lr=0.1)
    assert (model(new).mean - truth(new)).square().mean().sqrt() < 0.25  # The four points alone leave 0.6.
    assert 0.07 < likelihood.noise < 0.3 and model.variational_strategy.inducing_part.member_weight > 0.8


@pytest.mark.parametrize("members", [lambda x: degp.FourierEnsemble(x, 2, width=8), None])
def test_a_large_batch_gives_the_q_of_its_rows_whichever_the_members_learn_from(members):
    x = torch.randn(1200, 2)
    members = degp.MLPEnsemble(2, (8,), 2, num_members=5) if members is None else members(x)
    model = with_active_members(degp.DeepEnsembleGP(members, kernels.RBFKernel(), inducing_points=x[:6]), x).train()
    sampled = model(x)
    with torch.no_grad():
        whole = model(x)
    torch.testing.assert_close((sampled.mean, sampled.variance), (whole.mean, whole.variance), atol=1e-4, rtol=0)


def test_the_mean_is_the_svgps_less_what_the_members_take_over_plus_theirs():
    x = rows()[0]
    model = with_active_members(build(x[:6]).double(), x)
    strategy, covariance = model.variational_strategy, model.covar_module(x, x[:6]).to_dense()
    term = covariance @ torch.linalg.cholesky(covariance[:6]).inverse().T @ strategy.inducing_values()[0][0]
    added = 0.6 * (0.8 * model.ensemble(x).mean(0)[:, 0] - 0.4 * (term - 0.3))
    torch.testing.assert_close(model(x).mean, term + added, atol=1e-4, rtol=0)
    torch.testing.assert_close(strategy.members_mean(x)[:, 0], added, atol=1e-4, rtol=0)


def test_an_offset_of_the_targets_does_not_hold_up_the_takeover():
    x = 2 * torch.rand(1200, 2) - 1
    y = 6 + x[:, 1] + (6 * x[:, 0]).sin() + 0.05 * torch.randn(1200)
    model = degp.DeepEnsembleGP(
        degp.FourierEnsemble(x, num_members=4, width=16), kernels.RBFKernel(), inducing_points=6
    )
    mll = mlls.VariationalELBO(likelihoods.GaussianLikelihood(), model, num_data=1200)
    optimizer = torch.optim.Adam(mll.parameters(), 0.05)
    for batch in torch.randint(1200, (400, 64)):
        optimizer.zero_grad()
        (-mll(model(x[batch]), y[batch])).backward()
        optimizer.step()
    summary = Summary(*model.variational_strategy.inducing_part.cross_fit.summary)
    assert summary.takeover > 0.9 and abs(summary.level - 6) < 0.5
    assert (model.eval()(x).mean - y).square().mean().sqrt() < 0.15


def test_rare_rows_count_as_training_rows_but_one_wild_row_does_not():
    x = torch.randn(5000, 2)
    x[:15, 0], x[15, 1] = 12 + x[:15, 0] / 10, 100
    region, points = Region(), torch.randn(20, 2)
    region.reset(2)
    for step, batch in enumerate(torch.randint(5000, (200, 256))):
        region.note(x[batch.unique()], x[batch.unique()], points, torch.tensor(max(0.1, 1 / (1 + step))))
    assert (region.gate(x[:15], points) > 0.99).all() and region.gate(torch.tensor([[0.0, 50.0]]), points) < 1e-6


def test_a_line_search_reaches_the_svgps_answer():
    x = torch.rand(300, 1).double()
    y = (10 * x[:, 0]).sin() + 0.3 * torch.randn(300)
    kernel = kernels.ScaleKernel(kernels.RBFKernel().initialize(lengthscale=0.2))
    model = degp.DeepEnsembleGP(degp.FourierEnsemble(x, width=16), kernel, inducing_points=x[:12].clone())
    mll = mlls.VariationalELBO(likelihoods.GaussianLikelihood(), model, num_data=300).double()
    optimizer = torch.optim.LBFGS(mll.parameters(), max_iter=120, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := -mll(model(x), y)).backward()
        return loss

    optimizer.step(closure)
    assert (model.eval()(x).mean - (10 * x[:, 0]).sin()).square().mean().sqrt() < 0.08  # An exact GP's is about 0.05.


@pytest.mark.parametrize(("season", "least", "most"), [(0.0, 0.9, 1.0), (1.0, 0.0, 0.5)])
def test_the_members_take_over_the_kernels_term_only_if_they_can_follow_it(season, least, most):
    x = 2 * torch.rand(1200, 2) - 1
    y = season * (400 * x[:, 0]).sin() + x[:, 1] + (6 * x[:, 1]).sin() + 0.05 * torch.randn(1200)
    periodic = kernels.PeriodicKernel(active_dims=[0]).initialize(period_length=torch.pi / 200)
    kernel = (
        periodic * kernels.ConstantKernel().initialize(constant=torch.tensor(season + 1e-4))
    ) + kernels.LinearKernel(active_dims=[1])
    members = degp.FourierEnsemble(x, num_members=4, width=16, max_frequency=3)
    model = degp.DeepEnsembleGP(
        members, kernel.requires_grad_(False), inducing_points=x[:12], learn_inducing_locations=False
    )
    mll = mlls.VariationalELBO(likelihoods.GaussianLikelihood(), model, num_data=1200)
    optimizer = torch.optim.Adam(mll.parameters(), 0.05)
    for batch in torch.randint(1200, (320, 64)):
        optimizer.zero_grad()
        (-mll(model(x[batch]), y[batch])).backward()
        optimizer.step()
    assert least <= Summary(*model.variational_strategy.inducing_part.cross_fit.summary).takeover <= most
    assert (model.eval()(x).mean - y).square().mean().sqrt() < 0.25


def test_members_that_memorise_noise_get_no_weight():
    x, y = torch.randn(100, 10), torch.randn(100)
    kernel = kernels.RBFKernel().initialize(lengthscale=3.0).requires_grad_(False)
    model = degp.DeepEnsembleGP(degp.FourierEnsemble(x, num_members=5), kernel, inducing_points=4)
    model, likelihood = descend(model, x, y, 60, lr=0.1)
    assert torch.corrcoef(torch.stack([model.ensemble(x).mean(0)[:, 0], y]))[0, 1] > 0.5
    assert model.variational_strategy.inducing_part.member_weight < 0.1 and likelihood.noise > 0.7 * y.var()


def test_a_linear_kernel_extrapolates():
    x = torch.linspace(-1, 1, 40)
    model = degp.DeepEnsembleGP(degp.FourierEnsemble(x, width=8), kernels.LinearKernel(), inducing_points=x[::5])
    model = descend(model, x, 2 * x + 0.05 * torch.randn(40), 100, lr=0.1)[0]
    assert model(torch.tensor([10.0])).mean.item() == pytest.approx(20, abs=0.6)


@pytest.mark.parametrize(
    "points",
    [1, 100, torch.zeros(1, 2), torch.ones(6, 2), torch.ones(3, 2).long(), torch.randn(5, 2).double().numpy()],
    ids=["one", "more than rows", "at the origin", "duplicates", "integers", "an array"],
)
@pytest.mark.parametrize("kernel", [kernels.LinearKernel, kernels.PeriodicKernel])
def test_awkward_points_work_in_float32(points, kernel):
    x, y = (part.float() for part in rows())
    model, likelihood = descend(build(points, kernel()), x, y, 3)
    assert likelihood(model(x)).log_prob(y).isfinite() and model(x).mean.dtype == torch.float32
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_number_chooses_points_that_cover_the_data_and_are_no_rows():
    x = torch.cat([torch.randn(200, 2), 20 + torch.randn(10, 2)])
    for count in (12, 500):
        strategy = build(count).variational_strategy
        strategy.choose_inducing_points(x.repeat(2, 1))
        points = strategy.inducing_points
        assert torch.cdist(points.double(), x.double()).min() > 1e-4
        assert len(points.unique(dim=0)) == count and points.max() > 15


def test_small_batches_fill_the_points_and_a_column_of_codes_keeps_its_values():
    x, model = torch.stack([torch.randn(20), 3.0 * torch.randint(3, (20,))], -1), build(12)
    for batch in x.split(5):
        model(batch).mean.sum().backward()
    points = model.variational_strategy.inducing_points
    assert len(points.unique(dim=0)) == 12 and set(points[:, 1].tolist()) <= {0, 3, 6}


def test_members_that_do_not_say_their_sizes_train_and_are_stored():
    def make():
        members = degp.Ensemble(lambda: nn.Sequential(nn.Flatten(), nn.Linear(2, 3)), 3)
        return degp.DeepEnsembleGP(members, degp.NNGPKernel(1), inducing_points=6)

    x = torch.randn(60, 1, 2, 1)
    y = x.flatten(1).gt(0).sum(-1)
    model, likelihood = descend(make(), x, y, 40, 0.1, degp.TemperedSoftmaxLikelihood(3))
    expected, reloaded, file = degp.predict(model, likelihood, x).probs, make(), io.BytesIO()
    assert (expected.argmax(-1) == y).float().mean() > 0.75
    torch.save(model.state_dict(), file)
    reloaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for twin in (reloaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        torch.testing.assert_close(degp.predict(twin, likelihood, x).probs, expected)


def test_autocast_is_for_the_members_alone():
    x = torch.randn(20, 2)
    model = with_active_members(build(x[:6]), x, weight=0)
    for mode in (True, False):
        with torch.no_grad():
            plain = model.train(mode)(x)
            with torch.autocast("cpu"):
                mixed = model(x)
        torch.testing.assert_close((mixed.mean, mixed.variance), (plain.mean, plain.variance))


def test_a_kept_factor_follows_a_changed_kernel():
    x = rows()[0]
    model = with_active_members(build(x[:6]).double(), x)
    with torch.no_grad():
        model(x)
        model.covar_module.base_kernel.lengthscale = 3.0
        kept = model(x).mean
    torch.testing.assert_close(kept, model(x).mean)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_predict_export_and_tracing_agree_with_the_model():
    x = torch.randn(1100, 2)
    model, likelihood = with_active_members(build(x[:6]), x[:50]), likelihoods.GaussianLikelihood()
    with torch.no_grad():
        q, prediction = likelihood(model(x)), degp.predict(model, likelihood, x, batch_size=300)
    torch.testing.assert_close((prediction.mean, prediction.variance), (q.mean, q.variance))
    torch.testing.assert_close(tuple(degp.export(model, likelihood, x[:3]).module()(x)), (q.mean, q.variance))

    class Mean(nn.Sequential):
        def forward(self, x):
            return self[0](x).mean

    with torch.no_grad(), gpytorch.settings.trace_mode():
        torch.testing.assert_close(torch.jit.trace(Mean(model), x[:9])(x), q.mean)


@pytest.mark.filterwarnings("error::gpytorch_degp.CaptureWarning")
def test_the_captured_step_gives_the_eager_steps_weights(monkeypatch):
    x, y = (part.float() for part in rows(40))
    first, results = build(6), []
    for graphs in (None, Tapes()):
        monkeypatch.setattr("gpytorch_degp.training.capture.graphs.graphs_for", lambda _, graphs=graphs: graphs)
        model = copy.deepcopy(first)
        mll = mlls.VariationalELBO(likelihoods.GaussianLikelihood(), model, num_data=40)
        optimizer = torch.optim.Adam(mll.parameters(), 0.01)

        def loss(x, y, mll=mll):
            return -mll(mll.model(x), y)

        if graphs is None:
            for batch in zip(x.split(8), y.split(8), strict=True):
                optimizer.zero_grad()
                loss(*batch).backward()
                optimizer.step()
        else:
            with degp.CapturedStep(loss, mll, optimizer) as step:
                for batch in zip(x.split(8), y.split(8), strict=True):
                    step(*batch)
            assert step.replays == 3
        results.append(model.state_dict())
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: build(torch.zeros(4, 3)), r"width of the prior's inputs, m×2, got shape \(4, 3\)"),
        (lambda: build(torch.zeros(4, 2), prior_inputs=lambda x: x[:, :1])(torch.zeros(3, 2)), "m×1"),
        (lambda: build(torch.tensor([[0.0, torch.nan]])), "finite inducing_points"),
        (lambda: build(torch.zeros(0, 2)), "at least one"),
        (lambda: build(0), "inducing_points"),
        (lambda: build(2.5), "inducing_points"),
        (lambda: build(20_000), "at most 8,192 inducing points"),
        (lambda: build(2000, outputs=1000), "at most 518 inducing points"),
        (lambda: build(4, variational_distribution=variational.NaturalVariationalDistribution(5))(rows()[0]), "over 4"),
        (lambda: build(4, variational_distribution=variational.NaturalVariationalDistribution), "one of GPyTorch's"),
        (lambda: build(None, jitter_val=1e-4), "no inducing points"),
        (lambda: build(torch.zeros(3, 4, 2))(torch.zeros(3, 2)), "members with 3 outputs"),
        (lambda: build(4, remainder=degp.Remainder()), "both inducing_points and a remainder"),
        (lambda: build(4, KERNELS["batch"](), 3)(torch.randn(5, 2)), "1 or 3 outputs"),
        (lambda: build(None).load_state_dict(build(4).state_dict()), "saved with inducing points"),
        (lambda: build(None).variational_strategy.choose_inducing_points(torch.zeros(3, 2)), "no inducing points"),
        (lambda: build(4).variational_strategy.fit_inducing_values([(*rows(), -1.0)]), "at least 0"),
        (lambda: build(4).variational_strategy.fit_inducing_values([]), "at least one batch"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_dense_outputs_are_refused():
    model = degp.DeepEnsembleGP(degp.Ensemble(lambda: nn.Conv2d(1, 2, 1), 3), kernels.RBFKernel(), inducing_points=2)
    with pytest.raises(ValueError, match="not dense outputs"):
        model(torch.randn(4, 1, 3, 3))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_onnx_runtime_predicts_the_same(tmp_path):
    runtime, x = pytest.importorskip("onnxruntime"), torch.randn(30, 2)
    pair = with_active_members(build(x[:6], outputs=2), x[:20]), degp.TemperedSoftmaxLikelihood(2)
    pair[0].variational_strategy.inducing_part.cross_fit.summary[:2, 0] = 0  # One output has not been trained.
    torch.onnx.export(degp.export(*pair, x[:3]), f=str(tmp_path / "model.onnx"), verbose=False)
    session = runtime.InferenceSession(str(tmp_path / "model.onnx"), providers=["CPUExecutionProvider"])
    found, expected = session.run(None, {"x": x.numpy()}), degp.predict(*pair, x)
    torch.testing.assert_close(
        list(map(torch.from_numpy, found)), [expected.probs, expected.mutual_information], atol=1e-4, rtol=0
    )
