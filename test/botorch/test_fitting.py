import copy

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.sampling import IIDNormalSampler
from gpytorch.kernels import RBFKernel
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gpytorch_degp as degp
from gpytorch_degp.botorch import DEGPModel, fit_degp_model
from gpytorch_degp.botorch._remainder import Correction
from test.botorch.problems import BOUNDS, fitted, objectives, observations, points
from test.helpers import assert_same_state


def relative_error(model):
    X = torch.lerp(*BOUNDS, torch.quasirandom.SobolEngine(2).draw(256).double())
    truth = objectives(X)[:, : model.num_outputs]
    return ((model.posterior(X).mean - truth).square().mean(0).sqrt() / truth.std(0)).max()


def test_learns_each_outcome(model):
    assert relative_error(model) < 0.25


def test_the_prior_keeps_the_members_apart_away_from_the_data():
    X = torch.linspace(0, 0.3, 8).double()[:, None]
    bounds, far = torch.tensor([[0.0], [1.0]]).double(), torch.tensor([[0.9]]).double()
    model = fitted(X, (15 * X).sin(), bounds=bounds, steps=300, remainder=False)
    # Several lengthscales from the data, an exact GP returns to the outcomes' own spread.
    assert 0.5 < model.posterior(far).variance.sqrt() / (15 * X).sin().std() < 1.5
    assert model.posterior(X).variance.max() < 0.05 * model.posterior(far).variance


@pytest.mark.parametrize("remainder", [False])
def test_a_warm_start_needs_few_steps_and_spares_its_source(single):
    before = copy.deepcopy(single)
    warm, cold = (DEGPModel(*observations(18), bounds=BOUNDS, num_members=8, remainder=False) for _ in range(2))
    fit_degp_model(warm, warm_start=single, steps=10, lr=1e-3)
    fit_degp_model(cold, steps=10, lr=1e-3)
    assert relative_error(warm) < 0.25 < 0.75 < relative_error(cold)
    assert_same_state(single, before)


def test_refitting_a_conditioned_model_uses_all_its_data(single, remainder):
    X, Y = observations(20)
    updated = fit_degp_model(single.condition_on_observations(X[16:], Y[16:]), steps=5, seed=0)
    fresh = DEGPModel(X, Y, bounds=BOUNDS, num_members=8, remainder=remainder)
    fit_degp_model(fresh, warm_start=single, steps=5, seed=0)
    assert_close(updated.posterior(X).mean, fresh.posterior(X).mean)


def test_a_seed_spares_the_global_state(single):
    twin, state = copy.deepcopy(single), torch.get_rng_state()
    with torch.no_grad():
        fit_degp_model(twin, steps=3, seed=1)
    assert_same_state(fit_degp_model(single, steps=3, seed=1), twin)
    assert torch.equal(torch.get_rng_state(), state)


def test_outcomes_in_the_millions_give_the_same_answer():
    X, Y = observations()
    small, large = fitted(X, Y, steps=10).posterior(X), fitted(X, 1e6 * Y + 1e9, steps=10).posterior(X)
    assert_close(((large.mean - 1e9) / 1e6, large.variance / 1e12), (small.mean, small.variance), rtol=1e-3, atol=0)


@pytest.mark.parametrize("case", ["one row", "one row, no bounds", "constant", "repeated rows", "float32"])
def test_awkward_data_give_a_usable_model(case):
    X, Y = observations(8)
    X, Y = {
        "constant": (X, torch.full_like(Y, 3e6)),
        "repeated rows": (X[:2].repeat(4, 1), Y[:2].repeat(4, 1)),
        "float32": (X.float(), Y.float()),
    }.get(case, (X[:1], Y[:1]))
    model = fitted(X, Y, steps=60, bounds=None if "no bounds" in case else BOUNDS)
    assert model.posterior(X).mean.dtype == X.dtype
    assert (model.posterior(X).mean - Y).abs().max() < max(0.3, (Y.max() - Y.min()) / 3)
    candidate, value = optimize_acqf(LogExpectedImprovement(model, Y.max()), BOUNDS.to(X), 1, 1, 16)
    assert value.isfinite() and (candidate != X).any(-1).all()


def test_own_members_and_a_frozen_kernel():
    def members(d):
        return degp.Ensemble(lambda: torch.nn.Sequential(torch.nn.Linear(d, 4), torch.nn.Linear(4, 1)), 3)

    kernel = RBFKernel().double().requires_grad_(False)
    model = fitted(*observations(), ensemble=members, covar_module=kernel, steps=3)
    assert model.posterior(points(2, 3)).mean.shape == (2, 3, 1)
    assert model.models[0].covar_module.lengthscale == kernel.lengthscale


def test_an_interrupted_fit_changes_nothing(single, monkeypatch):
    def interrupt(self, **settings):
        raise KeyboardInterrupt

    X = points(2)
    updated = single.condition_on_observations(X, objectives(X)[:, :1])
    before = copy.deepcopy(updated)
    monkeypatch.setattr(Correction, "set", interrupt)  # The last step of a fit.
    with pytest.raises(KeyboardInterrupt):
        fit_degp_model(updated)
    assert_same_state(updated, before)


def test_refusals(single, double):
    with pytest.raises(ValueError, match="same inputs, outcomes"):
        fit_degp_model(single, warm_start=double)
    with pytest.raises(ValueError, match="fantasies"):
        fit_degp_model(single.fantasize(points(1), IIDNormalSampler(torch.Size([2]))))
    with pytest.raises(TypeError, match="Expected a DEGPModel"):
        fit_degp_model(single.models[0])
    with pytest.raises(ValueError, match="steps"):
        fit_degp_model(single, steps=0)


def test_the_noise_is_inferred_from_all_of_many_rows(monkeypatch, remainder):
    monkeypatch.setattr("gpytorch_degp.botorch._surrogate._PRIOR_ROWS", 4)  # Too few to say anything about it.
    X = torch.rand(2000, 1, dtype=torch.float64)
    model = fitted(X, (6 * X).sin() + 0.3 * torch.randn_like(X), bounds=None, steps=200, remainder=remainder)
    noise = model.posterior(X[:1], observation_noise=True).variance - model.posterior(X[:1]).variance
    assert noise.sqrt().item() == pytest.approx(0.3, rel=0.1)


UNITS = st.integers(-9, 9).map(lambda exponent: 10.0**exponent)


@pytest.mark.parametrize("known_noise", [False, True])
@settings(
    phases=[Phase.explicit, Phase.generate], max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(UNITS, UNITS, UNITS, st.floats(-1e3, 1e3))
def test_units_and_shifts_change_nothing(remainder, known_noise, first, second, unit, shift):
    (X, Y), new, scale = observations(8), points(4), torch.tensor([first, second], dtype=torch.float64)
    noise = [torch.linspace(0.1, 1, 8).double()[:, None]] * known_noise
    plain = fitted(X, Y, *noise, steps=2, remainder=remainder).posterior(new, observation_noise=True)
    data = (X + shift) * scale, (Y + shift) * unit, *(part * unit**2 for part in noise)
    model = fitted(*data, bounds=(BOUNDS + shift) * scale, steps=2, remainder=remainder)
    alone = model.posterior((new[:, None] + shift) * scale, observation_noise=True)  # Each in a batch of its own.
    assert_close(alone.mean[:, 0] / unit - shift, plain.mean, atol=1e-3, rtol=0)
    assert_close(alone.variance[:, 0] / unit**2, plain.variance, rtol=1e-3, atol=0)


def test_covar_module_is_the_kernel_that_predicts():
    X, new = torch.rand(2, 30, 3, dtype=torch.float64)
    model = fit_degp_model(DEGPModel(X, (6 * X[:, :1]).sin()))
    lengthscale, before = model.covar_module.lengthscale, model.posterior(new).variance
    assert lengthscale.shape == (1, 3) and lengthscale[0, 1:].min() > 5 * lengthscale[0, 0]
    model.covar_module.lengthscale = lengthscale / 4
    assert (model.train().posterior(new).variance / before).median() > 2


def test_members_are_not_tried_on_rows_that_look_smooth(monkeypatch):
    trials = []

    def trial(members, X, y, folds, *options):
        trials.append(len(y))
        return y.new_zeros(int(folds.max()) + 1, len(y))

    monkeypatch.setattr("gpytorch_degp.botorch._correction.cross_fitted", trial)
    for rows, jumps, noise in (30, False, 0.3), (47, True, 0.0), (60, False, 0.3), (151, False, 0.02):
        X = torch.linspace(0, 1, rows, dtype=torch.float64)[:, None]
        Y = ((X > 0.4) if jumps else (9 * X).sin()) + noise * torch.randn_like(X)
        fit_degp_model(DEGPModel(X, Y), steps=1)
    assert trials == [47, 60]  # In the noise of those 60 rows, a rough function could hide.
