"""The surrogate with the prior's remainder, its transforms, its stored states and its neighbours."""

import pytest
import torch
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.models.transforms import ChainedOutcomeTransform, Log, Standardize
from botorch.sampling.pathwise import draw_matheron_paths
from torch.testing import assert_close

from gpytorch_degp import MLPEnsemble
from gpytorch_degp.botorch import DEGPModel, fit_degp_model
from gpytorch_degp.formats import state_from_pickle
from test.botorch.problems import BOUNDS, fitted, objectives, observations, points, unit
from test.botorch.test_acquisition import propose, sobol
from test.botorch.test_model import moments
from test.helpers import ROOT

FIXTURES = ROOT / "test" / "fixtures"


def remainder_of(model):
    return model.posteriors()[0].variational_strategy.remainder


def test_on_a_smooth_problem_it_is_the_exact_gp():
    X, Y = observations()
    model, new = fitted(X, Y, 0.01 * Y.var().expand_as(Y), steps=10), points(5)
    remainder = remainder_of(model)
    assert remainder.member_weight == 0
    prior = remainder.kernel(unit(torch.cat([X, new]))).to_dense()
    gain = torch.linalg.solve(prior[:16, :16] + 0.01 * torch.eye(16), prior[:16, 16:]).T
    offset = Y.mean() + Y.std() * remainder.offset
    covariance = (prior[16:, 16:] - gain @ prior[:16, 16:]) * Y.var() * remainder.inflation
    assert_close(moments(model, new), (offset + gain @ (Y[:, 0] - offset), covariance), rtol=1e-5, atol=1e-5)


def test_it_interpolates_a_noiseless_wave():
    X, new = (torch.linspace(0, 50, n, dtype=torch.float64)[:, None] for n in (80, 333))
    Y, truth = ((1 + x / 20) * x.cos() for x in (X, new))
    posterior = fitted(X, Y, torch.zeros_like(Y), bounds=None).posterior(new)
    assert (posterior.mean - truth).std() < 0.005 * truth.std()
    assert ((posterior.mean - truth).abs() < 1.96 * posterior.variance.sqrt()).double().mean() > 0.9


def test_on_a_step_the_members_improve_on_the_exact_gp():
    X, new = torch.rand(2, 200, 4, dtype=torch.float64)
    Y, truth = ((x.mean(-1, keepdim=True) > 0.5).double() for x in (X, new))
    model, exact = fitted(X, Y, bounds=None, steps=200), fitted(X, Y, bounds=None, steps=1)
    assert remainder_of(model).member_weight > 0 == remainder_of(exact).member_weight
    assert (model.posterior(new).mean - truth).std() < 0.95 * (exact.posterior(new).mean - truth).std()


def test_with_many_rows_the_bands_hold_a_rare_peak():
    X, new = torch.rand(1500, 4, dtype=torch.float64), torch.rand(20_000, 4, dtype=torch.float64)
    Y, truth = (5 * (-7 * (x - 0.4).norm(dim=-1, keepdim=True)).exp() + 0.3 * (x[:, :1] > 0.7) for x in (X, new))
    model, top = fitted(X, Y + 0.05 * torch.randn_like(Y), bounds=None, steps=300), truth[:, 0].topk(100).indices
    assert remainder_of(model).member_weight > 0
    posterior = model.posterior(new[top])
    assert ((posterior.mean - truth[top]).abs() < 1.96 * posterior.variance.sqrt()).double().mean() > 0.75


def test_a_plain_ensemble_has_no_remainder(single):
    assert not fit_degp_model(single, steps=2, kl_weight=0).posteriors()[0].variational_strategy.has_remainder


def test_samples_at_many_points_have_the_exact_marginals():
    model, X = fitted(*observations(6, outputs=2), steps=1), points(2049)
    posterior = model.posterior(X, observation_noise=True)
    samples = posterior.rsample(torch.Size([400]))
    assert ((samples - posterior.mean).square() / posterior.variance).mean((0, 1)).sub(1).abs().max() < 0.15


@pytest.mark.parametrize("unit_size", [1e-9, 1e12])
def test_outcomes_in_any_unit(unit_size, remainder):
    X, Y = observations(8)
    plain, scaled = (fitted(X, Y * size, steps=3, remainder=remainder).posterior(X) for size in (1, unit_size))
    assert_close(scaled.mean / unit_size, plain.mean, rtol=1e-5, atol=0)
    assert_close(scaled.variance / unit_size**2, plain.variance, rtol=1e-2, atol=0)


@pytest.mark.parametrize("steps", [(Log, lambda: Standardize(2)), (Log, Log, lambda: Standardize(2))])
def test_chained_transforms_in_hypervolume_improvement(steps, remainder):
    X, Y = observations(6, outputs=2)
    chain = ChainedOutcomeTransform(**{f"step{i}": step() for i, step in enumerate(steps)})
    model = fitted(X, Y + 2, outcome_transform=chain, steps=2, remainder=remainder)
    acquisition = qLogNoisyExpectedHypervolumeImprovement(model, [900.0, 1.0], X, sampler=sobol(8))
    assert acquisition(points(3, 2)).isfinite().all()


def test_pathwise_thompson_sampling(single, double):
    assert objectives(propose(PathwiseThompsonSampling(single), 2)[0])[:, 0].min() > 997
    X = points(3)
    values, posterior = draw_matheron_paths(double, torch.Size([2000]))(X), double.posterior(X)
    assert values.shape == (2000, 2, 3)
    assert ((values.mean(0).T - posterior.mean).abs() < 0.1 * posterior.variance.sqrt()).all()


def test_ax_fits_it_without_a_subclass():
    pytest.importorskip("ax")
    from ax.adapter.registry import Generators
    from ax.api.client import Client
    from ax.api.configs import RangeParameterConfig
    from ax.generators.torch.botorch_modular.surrogate import ModelConfig, SurrogateSpec

    client = Client()
    client.configure_experiment([RangeParameterConfig(name="x", bounds=(-5.0, 5.0), parameter_type="float")])
    client.configure_optimization(objective="-loss")
    for x in (-4.0, -2.0, 0.0, 2.5, 4.0):
        client.complete_trial(client.attach_trial({"x": x}), {"loss": (x - 1) ** 2})
    config = ModelConfig(botorch_model_class=DEGPModel, model_options={"num_members": 4}, mll_options={"steps": 2})
    adapter = Generators.BOTORCH_MODULAR(experiment=client._experiment, surrogate_spec=SurrogateSpec([config]))
    options = {"optimizer_kwargs": {"num_restarts": 2, "raw_samples": 32}}
    assert abs(adapter.gen(1, model_gen_options=options).arms[0].parameters["x"] - 1) < 1
    assert isinstance(adapter.generator.surrogate.model, DEGPModel)


def small_members(d):
    return MLPEnsemble(d, (4,), 1, num_members=3)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["fitted", "conditioned"])
def test_stored_states_predict_as_when_they_were_saved(name, version):
    stored = torch.load(FIXTURES / f"botorch_v{version}.pt", weights_only=True)
    model = DEGPModel(stored["X"], stored["Y"], ensemble=small_members)
    model.load_state_dict(stored[name]["state"])
    mean, covariance = moments(model, stored["at"])
    assert_close((mean, covariance), (stored[name]["mean"].flatten(), stored[name]["covariance"]))


def test_the_state_in_a_pickle_of_version_1_predicts_as_before_and_can_be_refitted():
    stored = torch.load(FIXTURES / "botorch_v1.pt", weights_only=True)
    model = DEGPModel(stored["X"], stored["Y"], ensemble=small_members)
    model.load_state_dict(state_from_pickle(FIXTURES / "botorch_v1.pkl"))
    assert_close(model.posterior(stored["at"]).mean, stored["conditioned"]["mean"])
    assert remainder_of(fit_degp_model(model, steps=2)).is_fitted


def test_remainder_is_a_switch():
    with pytest.raises(TypeError, match="True or False"):
        DEGPModel(*observations(), bounds=BOUNDS, remainder="yes")


def test_members_that_count_return_to_the_prior_away_from_the_data():
    X, far = torch.rand(2, 150, 4, dtype=torch.float64)
    X[:, 0], far[:, 0] = 0.4 * X[:, 0], 1.0
    Y = (X.sum(-1, keepdim=True) > 1.7).double()
    model = DEGPModel(X, Y, bounds=torch.tensor([[0.0] * 4, [1.0] * 4]), num_members=8)
    fit_degp_model(model, steps=200, kl_weight=10, seed=0)
    assert remainder_of(model).member_weight > 0
    members = model.models[0].ensemble(far)[..., 0]
    assert members.mean(0).square().mean().sqrt() < 0.95 and members.std(0).mean() > 0.6  # The prior has 0 and 1.


def test_a_state_of_version_3_predicts_as_it_did_and_names_its_rows():
    stored = torch.load(FIXTURES / "botorch_v3.pt", weights_only=True)
    same, fewer = (DEGPModel(stored["X"][n:], stored["Y"][n:], ensemble=small_members) for n in (0, 1))
    for model in same, fewer:
        model.load_state_dict(stored["state"])
    assert_close(moments(same, stored["at"]), (stored["mean"], stored["covariance"]))
    assert fewer.posterior(stored["X"][:1]).variance > 2 * same.posterior(stored["X"][:1]).variance
