"""What `TargetLikelihood` guesses from its targets rules out nothing, and gives none of them away."""

import json

import numpy as np
import pytest
import torch

import gpytorch_degp as degp
from gpytorch_degp.likelihoods import as_observation_model
from gpytorch_degp.likelihoods.families.choice import candidates
from gpytorch_degp.likelihoods.packed import Observed
from test.helpers import small_model

RANDOM = np.random.default_rng(0)
Z = RANDOM.normal(size=401)
TARGETS = {
    "real": 50 + Z,
    "amounts": np.exp(Z),
    "long tails": Z**3,
    "counts": RANDOM.poisson(np.exp(Z)).astype(float),
    "claims": np.exp(Z) * (RANDOM.random(401) < 0.4),
    "limited": Z.clip(-1, 0.8),
    "ratings": (3.5 + 1.3 * Z).round().clip(1, 5),
    "two values": 2.5 + 4 * (Z > 0),
    "two groups": Z + 9 * (RANDOM.random(401) < 0.5),
}


def every_candidate(y, name="auto", bounds=None):
    families = candidates(Observed.of(y).column(0), name, bounds=bounds)
    return [degp.TargetLikelihood.of([family]).eval() for family in families]


def predicted(likelihood, rows):
    like = torch.ones(rows, likelihood.num_outputs, dtype=torch.float64)
    return degp.RegressionPrediction(0 * like[None], 0.1 * like, likelihood)


@pytest.mark.parametrize("name", TARGETS)
def test_every_value_stays_possible(name):
    y = TARGETS[name]
    later = np.array([-1e4, -3, -0.5, 0, 0.3, y.min() - 1, y.max() + 0.5, y.max() + 2, 1e6])
    for likelihood in every_candidate(y):
        prediction = predicted(likelihood, len(later))
        for targets in (later, degp.pack_targets(later, censored=True), degp.pack_targets(later - 0.1, upper=later)):
            assert prediction.log_prob(targets).isfinite().all()
        below = prediction.cdf(np.sort(later))
        assert (below.diff() >= 0).all() and below[1] > 0 and below[-2] < 1


def test_the_mass_beyond_a_guessed_limit_is_what_the_cdf_says():
    prediction = predicted(every_candidate(TARGETS["limited"])[0], 3)
    y = np.array([1.0, 2, 7])
    above = prediction.log_prob(degp.pack_targets(y, censored=True)).exp()
    torch.testing.assert_close(above, 1 - prediction.cdf(y), rtol=1e-6, atol=0)
    density = (prediction.cdf(y + 1e-3) - prediction.cdf(y - 1e-3)) / 2e-3
    torch.testing.assert_close(prediction.log_prob(y).exp(), density, rtol=1e-3, atol=0)
    assert prediction.interval(0.9999)[1].max() == 0.8


@pytest.mark.parametrize(
    ("y", "name", "bounds", "possible", "impossible"),
    [
        (TARGETS["counts"], "count", None, 500, -1),
        (TARGETS["amounts"], "positive", None, 1e5, -1),
        (TARGETS["two values"], "binary", None, 6.5, 7),
        (TARGETS["limited"], "auto", (-1, 0.8), 0.8, 0.9),
        (TARGETS["counts"], "auto", (-5, None), -4, -6),
    ],
)
def test_what_was_declared_is_kept(y, name, bounds, possible, impossible):
    log_probs = predicted(degp.TargetLikelihood(y, name, bounds=bounds).eval(), 2).log_prob([possible, impossible])
    assert log_probs[0].isfinite() and log_probs[1] == -np.inf


@pytest.mark.parametrize("ends", [(0.5, 12.5), (1, 12), (0.5, 5.5), (1990, 2020)])
def test_evenly_spread_whole_numbers_have_no_limits(ends):
    assert degp.TargetLikelihood(np.random.default_rng(1).uniform(*ends, 900).round()).bounds == [(None, None)]


def test_held_out_rows_may_contradict_a_guess_and_training_rows_are_refused():
    x, y = torch.randn(80, 2), torch.tensor(TARGETS["amounts"][:80]).float()
    pair, options = (small_model(), degp.TargetLikelihood(y)), {"epochs": 1, "kl_weight": 0.1, "progress": False}
    degp.fit(*pair, (x[:50], y[:50]), validation=(x[50:], y[50:] - 0.5), **options)
    assert degp.predict(*pair, x).stddev.isfinite().all()
    with pytest.raises(ValueError, match="from all the training targets"):
        degp.fit(*pair, (x, y - 0.5), **options)


@pytest.mark.parametrize("far", [1e5, -1e7, 1e12])
@pytest.mark.parametrize("name", ["real", "amounts", "counts", "claims"])
def test_a_far_target_gets_a_scale_that_also_tells_the_others_apart(name, far):
    y = np.append(TARGETS[name], far)
    for likelihood in every_candidate(y):
        family = likelihood.families[0]
        z = family.to_working(torch.tensor(y))
        assert z.abs().max() < 25 and z[:-1][family.from_base(y[:-1])].std() > 0.02
    with pytest.raises(ValueError, match=f"its value {far:g} lies so far out".replace("+", r"\+")):
        degp.TargetLikelihood(y, "symmetric")


def test_a_far_target_does_not_stretch_the_other_rows_tails():
    def stretch(y):
        likelihood = degp.TargetLikelihood(y, "positive").eval()
        likelihood.log_scale.data.fill_(-9)
        z = likelihood.families[0].to_working(torch.tensor(y).clamp_max(100)).view(1, -1, 1)
        fit = as_observation_model(likelihood).residual_fit()
        fit.match_mean(degp.distributions.Marginals(z, diag=0 * z[0]), torch.tensor(y), torch.ones(len(y)))
        return likelihood.families[0].stretch

    assert stretch(np.append(TARGETS["amounts"], 1e7)) == 1 < stretch(np.append(TARGETS["amounts"], [200, 250]))


@pytest.mark.parametrize("name", ["real", "amounts", "long tails", "claims", "two groups"])
def test_no_target_can_be_read_from_the_state(name):
    y = TARGETS[name]
    for likelihood in every_candidate(np.append(y, 30 * y.max())) + every_candidate(y):
        f = likelihood.families[0]
        stored = torch.cat([value.double().flatten() for value in likelihood.state_dict().values()]).numpy()
        reach = f.from_working(torch.tensor([-20.0, 20.0], dtype=torch.float64)).tolist()
        derived = [8 * f.knee, f.origin + f.knee / 2, f.origin - f.knee / 2, *reach]
        assert not np.isclose(np.append(stored, derived)[:, None], np.append(y[y != 0], 30 * y.max()), 1e-9, 0).any()


def test_a_state_dict_is_plain_numbers_that_can_be_averaged():
    families = [each.families[0] for y in TARGETS.values() for each in every_candidate(y)]
    families[0] = families[0]._replace(skew=[[0.7, 0.2, 0.1], [-0.3, 1.0, 0.0], [0.5, 1.5, 1.0]], exposure=0.3)
    state, fresh = degp.TargetLikelihood.of(families).state_dict(), degp.TargetLikelihood.of(families[::-1])
    assert {key: value.shape for key, value in state.items()} == {k: v.shape for k, v in fresh.state_dict().items()}
    fresh.load_state_dict({key: value.cpu().lerp(value, 0.1) for key, value in state.items()})
    assert fresh.families == families


def test_families_that_were_stored_as_json_load():
    old = {"base": "positive", "center": 1.0, "knee": 0.1, "low": 0.0, "high": 9.0, "gate": 0.3, "widest": 0.7}
    likelihood = degp.TargetLikelihood(TARGETS["claims"], "zero_inflated")
    state = {name: value.detach() for name, value in likelihood.named_parameters()}
    likelihood.load_state_dict(state | {"setting_families": torch.tensor([list(json.dumps(old).encode())]).float()})
    family = likelihood.families[0]
    assert (family.nonzero_logit, family.max_log_variance, family.high, family.declared) == (0.3, 0.7, 9.0, None)
