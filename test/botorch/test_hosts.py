"""The surrogate under BoTorch's and Ax's own tools, which move state dicts between models with other data."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from botorch.acquisition.objective import ExpectationPosteriorTransform
from botorch.models import ModelList
from botorch.sampling import IIDNormalSampler
from torch.testing import assert_close

from gpytorch_degp.botorch import DEGPModel, fit_degp_model
from test.botorch.problems import BOUNDS, fitted, observations, points
from test.botorch.test_model import moments
from test.helpers import ROOT, assert_same_state

LINE = torch.linspace(0, 1, 16, dtype=torch.float64)[:, None]


def loaded(source, *data, **options):
    torch.manual_seed(1)
    model = DEGPModel(*data, **{"bounds": source.bounds, "num_members": 8, **options})
    model.load_state_dict(source.state_dict())
    return model


def test_a_state_dict_gives_hyperparameters_and_leaves_the_data():
    Y, noise = (9 * LINE).sin(), torch.full_like(LINE, 0.01)
    old, rows = fitted(LINE[:9], Y[:9], noise[:9], bounds=LINE[[0, -1]], steps=1), slice(3, None)
    model, new = loaded(old, LINE[rows], Y[rows], noise[rows]), torch.rand(5, 1, dtype=torch.float64)
    # The two share their prior, so each gives the same posterior once it has been given the other's rows.
    scaled = noise / Y[:9].var()
    ours = model.condition_on_observations(LINE[:3], Y[:3], noise=scaled[:3]).posterior(new).mean
    theirs = old.condition_on_observations(LINE[9:], Y[9:], noise=scaled[9:]).posterior(new).mean
    assert_close(ours, theirs, atol=0.03, rtol=0)
    assert (model.posterior(LINE[rows]).mean - Y[rows]).abs().max() < 0.2
    assert model.posterior(LINE[:1]).variance > 5 * old.posterior(LINE[:1]).variance


def test_the_same_rows_in_another_order_take_the_state_as_it_is(single, remainder):
    X, model = points(3), loaded(single, single.train_X.flip(0), single.train_Y.flip(0), remainder=remainder)
    assert_close(moments(model, X), moments(single, X), rtol=0, atol=0)


@pytest.mark.parametrize("refit", [False, True])
def test_members_forget_a_row_that_the_model_lacks(refit):
    Y, options = torch.zeros_like(LINE), {"remainder": False, "bounds": LINE[[0, -1]], "outcome_transform": None}
    Y[-1] = 5
    old = fitted(LINE, Y, torch.zeros_like(Y), steps=60, **options)
    model = loaded(old, LINE[:-1], Y[:-1], torch.zeros_like(Y[:-1]), **options)
    with torch.inference_mode():
        model = fit_degp_model(model, steps=1) if refit else model
        assert old.posterior(LINE[-1:]).mean > 1.5 > 3 * model.posterior(LINE[-1:]).mean.abs()


def test_members_are_kept_and_corrected_in_a_model_with_further_rows():
    X, Y = observations(20)
    old = fitted(X[:16], Y[:16], torch.zeros_like(Y[:16]), steps=30, remainder=False)
    model = loaded(old, X, Y, torch.zeros_like(Y), remainder=False)
    assert_same_state(model.models[0].ensemble, old.models[0].ensemble)
    before, after = ((m.posterior(X).mean - Y)[16:].abs().max() for m in (old, model))
    assert model.models[0].uses_members and after < before / 20


def test_members_that_an_exact_gp_does_not_use_forget_rows_too():
    X, Y = observations()
    old = fitted(X, Y, remainder=False, steps=2)
    exact = fit_degp_model(DEGPModel(X, Y, bounds=BOUNDS, num_members=8), warm_start=old)
    output = loaded(exact, X[1:], Y[1:]).models[0]
    assert not exact.models[0].uses_members
    assert_same_state(output.ensemble, copy.deepcopy(output.untrained.members).double())


def test_neither_loading_nor_predicting_trains(single, remainder, monkeypatch):
    for name in "fit", "fit_prior":
        monkeypatch.setattr(f"gpytorch_degp.botorch._surrogate.{name}", None)
    model = loaded(single, single.train_X[1:], single.train_Y[1:], remainder=remainder)
    before = copy.deepcopy(model)
    assert model.posterior(single.train_X[:1]).variance.isfinite()
    assert_same_state(model, before)


@pytest.mark.parametrize("known_noise", [False, True])
def test_a_conditioned_state_holds_no_row_and_goes_through_safetensors(remainder, known_noise):
    safetensors = pytest.importorskip("safetensors.torch")
    X, Y = observations(23, outputs=2)
    noise = [torch.rand_like(Y[:19]) * Y.var(0) / 100] * known_noise
    model = fitted(X[:19], Y[:19], *noise, steps=2, remainder=remainder)
    model = model.condition_on_observations(X[19:], Y[19:], noise=torch.rand_like(Y[19:]))
    state = safetensors.load(safetensors.save(model.state_dict()))
    assert [key for key, value in state.items() if {19, 23} & set(value.shape) and value.is_floating_point()] == []
    stored = torch.cat([value.double().flatten() for value in state.values()])
    for rows in X, Y, *model.transformed_data(learn=False)[:2]:
        assert not torch.isin(rows, stored).any()
    order, new = torch.randperm(23), points(3)
    data = [part[order] for part in (model.train_X, model.train_Y, model.train_Yvar) if part is not None]
    other = DEGPModel(*data, num_members=8, remainder=remainder)
    other.load_state_dict(state)
    assert_close(moments(other, new), moments(model, new))


def test_a_batch_of_fantasies_survives_a_change_of_dtype(single):
    fantasies, X = single.fantasize(points(2), IIDNormalSampler(torch.Size([3]))), points(4)
    expected = fantasies.posterior(X).mean
    assert_close(fantasies.float().posterior(X).mean, expected.float(), rtol=1e-4, atol=0)


class Named(DEGPModel):
    def __init__(self, name, X, Y):
        super().__init__(X, Y, num_members=3)
        self.name = name


def test_a_subclass_with_a_required_argument_is_unpickled():
    model, X = fit_degp_model(Named("yield", *observations(6))), points(2)
    other = pickle.loads(pickle.dumps(model))
    assert other.name == "yield"
    assert_close(moments(other, X), moments(model, X))


def test_a_model_list_loads_its_state_dict(single, double, remainder):
    fresh = (DEGPModel(m.train_X, m.train_Y, num_members=8, remainder=remainder) for m in (single, double))
    source, target, X = ModelList(single, double), ModelList(*fresh), points(3)
    target.load_state_dict(source.state_dict())
    assert_close(target.posterior(X).mean, source.posterior(X).mean, rtol=0, atol=0)


def test_a_posterior_is_that_of_the_moment_it_was_made(remainder):
    X, Y = observations(6)
    X = (X - BOUNDS[0]) / (BOUNDS[1] - BOUNDS[0])
    options = {"bounds": None, "input_transform": None, "steps": 1, "remainder": remainder}
    model, other, noise = fitted(X, Y, **options), fitted(X, -Y, **options), torch.ones_like(Y)
    expected = copy.deepcopy(model).posterior(X.clone(), observation_noise=noise.clone())
    posterior = model.posterior(X, observation_noise=noise)
    X.zero_(), noise.zero_(), model.load_state_dict(other.state_dict())
    assert_close((posterior.mean, posterior.variance), (expected.mean, expected.variance))


def test_outcomes_are_averaged_over_perturbations(model):
    X, count = points(5, 6), model.num_outputs
    posterior = model.posterior(X, posterior_transform=ExpectationPosteriorTransform(n_w=3))
    mean, covariance = moments(model, X)
    averaging = torch.kron(torch.block_diag(*[torch.ones(1, 3) / 3] * 2), torch.eye(count)).double()
    assert_close(posterior.mean.flatten(1), mean @ averaging.T)
    assert_close(posterior.variance.flatten(1), (averaging @ covariance @ averaging.T).diagonal(dim1=1, dim2=2))


def ax_adapter(outcomes, objective):
    pytest.importorskip("ax")
    from ax.adapter.registry import Generators
    from ax.api.client import Client
    from ax.api.configs import RangeParameterConfig
    from ax.generators.torch.botorch_modular.surrogate import ModelConfig, SurrogateSpec

    client = Client()
    client.configure_experiment([RangeParameterConfig(name, (-5.0, 5.0), "float") for name in "ab"])
    client.configure_optimization(objective=objective)
    for point in np.random.default_rng(0).uniform(-5, 5, (11, 2)).tolist():
        client.complete_trial(client.attach_trial(dict(zip("ab", point, strict=True))), outcomes(*point))
    config = ModelConfig(DEGPModel, model_options={"num_members": 4}, mll_options={"steps": 2})
    return Generators.BOTORCH_MODULAR(experiment=client._experiment, surrogate_spec=SurrogateSpec([config]))


def test_ax_cross_validation_finds_signal_in_a_plane_and_none_in_noise():
    random = np.random.default_rng(1)
    adapter = ax_adapter(lambda a, b: {"noise": (random.normal(), 0.01), "plane": (a + b, 0.01)}, "noise, plane")
    from ax.adapter.cross_validation import cross_validate

    pairs = [(result.observed.data.means_dict, result.predicted.means_dict) for result in cross_validate(adapter)]
    errors = {name: np.std([y[name] - mean[name] for y, mean in pairs]) for name in ("noise", "plane")}
    assert errors["noise"] > 0.5 and errors["plane"] < 0.3


def test_ax_is_imported_only_on_request_and_then_stores_the_class():
    pytest.importorskip("ax")
    program = """
import json, sys
from gpytorch_degp.botorch import DEGPModel, register_with_ax
assert "ax" not in sys.modules
register_with_ax()
from ax.generators.torch.botorch_modular.surrogate import ModelConfig
from ax.storage.json_store.decoder import object_from_json
from ax.storage.json_store.encoder import object_to_json
text = json.dumps(object_to_json(ModelConfig(DEGPModel)))
assert object_from_json(json.loads(text)).botorch_model_class is DEGPModel
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
