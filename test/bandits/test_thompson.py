"""The agent as a user plays it: learning, exploration, masks and bad input."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

import gpytorch_degp as degp
from gpytorch_degp.bandits import ThompsonSampling
from gpytorch_degp.baselines import DeepEnsemble


def small_agent(num_actions=3, **options):
    defaults = {"seed": 0, "hidden_features": (16,), "num_members": 5, "refit_every": 20, "refit_steps": 15}
    return ThompsonSampling(2, num_actions, **{"batch_size": 32, **defaults, **options})


def logged_rounds(n=40, num_actions=3, seed=0):
    """Action 0 pays the first feature, action 1 its negative, and any other −2."""
    random = np.random.default_rng(seed)
    contexts, actions = random.normal(size=(n, 2)), random.integers(num_actions, size=n)
    return contexts, actions, payoffs(contexts)[np.arange(n), actions]


def payoffs(contexts):
    return np.column_stack([contexts[:, 0], -contexts[:, 0], np.full(len(contexts), -2.0)])


@pytest.fixture(scope="module")
def _trained():
    agent = small_agent()
    agent.update(*logged_rounds())
    return agent


@pytest.fixture
def agent(_trained):
    return copy.deepcopy(_trained)


def assert_same_future(first, second):
    """Both play, learn and refit in the same way from here on."""
    assert first.num_observations == second.num_observations
    rounds = logged_rounds(25, seed=1)
    for _ in range(2):
        assert torch.equal(first.select(rounds[0]), second.select(rounds[0]))
        first.update(*rounds)
        second.update(*rounds)
    assert_close(first.expected_rewards(rounds[0]), second.expected_rewards(rounds[0]), rtol=0, atol=0)


def test_the_defaults_learn_a_policy_that_depends_on_the_context():
    agent, best = ThompsonSampling(2, 3, seed=0), []
    for context in np.random.default_rng(0).normal(size=(250, 2)):
        action, rewards = agent.select(context), payoffs(context[None])[0]
        assert type(action) is int
        agent.update(context, action, rewards[action])
        best.append(action == rewards.argmax())
    assert np.mean(best[:50]) < 0.5
    assert np.mean(best[-50:]) > 0.85


def test_an_action_is_played_as_often_as_it_is_best_under_the_posterior():
    model = degp.DeepEnsembleGP(degp.MLPEnsemble(2, (8,), 2, num_members=4), degp.NNGPKernel(1))
    agent = small_agent(2, model=model, refit_every=None)
    agent.update([[1.0, 2.0], [3.0, -2.0]], [0, 1], [0.0, 1.0])
    agent.refit(1)
    q = model(torch.zeros(1, 2))  # The mean context, standardised.
    contrast = torch.tensor([-1.0, 1.0])
    chance = stats.norm.cdf((q.mean[0] @ contrast / (contrast @ q.covariance_matrix @ contrast).sqrt()).item())
    assert 0.05 < chance < 0.95
    assert agent.select(np.tile([2.0, 0.0], (40_000, 1))).double().mean() == pytest.approx(chance, abs=0.01)


def test_a_plain_ensemble_plays_one_random_members_choice():
    members = degp.MLPEnsemble(2, (8,), 3, num_members=7)
    agent = small_agent(model=DeepEnsemble(members), refit_every=None)
    agent.update([[1.0, 2.0], [3.0, -2.0]], [0, 1], [0.0, 1.0])
    agent.refit(1)
    votes = members(torch.zeros(1, 2)).argmax(-1).flatten().bincount(minlength=3) / 7
    assert votes.max() < 1
    played = agent.select(np.tile([2.0, 0.0], (20_000, 1))).bincount(minlength=3) / 20_000
    assert_close(played, votes, atol=0.015, rtol=0)


def test_play_is_uniform_over_available_actions_before_the_first_refit():
    played = small_agent().select(np.zeros((9000, 2)), available=[True, False, True]).bincount() / 9000
    assert_close(played, torch.tensor([0.5, 0.0, 0.5]), atol=0.02, rtol=0)


def test_a_mask_for_each_context_is_obeyed(agent):
    contexts, only, _ = logged_rounds(50, seed=2)
    assert agent.select(contexts, available=np.eye(3, dtype=bool)[only]).tolist() == only.tolist()


def test_an_action_never_played_stays_uncertain_and_gets_tried():
    agent = small_agent(refit_every=None, hidden_features=(32, 32), num_members=10, batch_size=64)
    agent.update(*logged_rounds(200, num_actions=2))
    agent.refit(200)
    contexts = logged_rounds(500, seed=3)[0]
    deviation = agent.expected_rewards(contexts)[1].mean(0)
    assert deviation[2] > 3 * deviation[:2].max()
    assert (agent.select(contexts) == 2).double().mean() > 0.05


def test_refits_are_periodic_and_warm():
    agent, rounds = small_agent(refit_every=10, lr=1e-9), logged_rounds(10)
    agent.update(*(part[:9] for part in rounds))
    with pytest.raises(RuntimeError, match="no model of the rewards yet"):
        agent.expected_rewards([0.0, 0.0])
    agent.update(*(part[9] for part in rounds))
    before = agent.expected_rewards(rounds[0])
    agent.update(*rounds)  # The same scaling, and steps too small to move weights that were kept.
    assert_close(agent.expected_rewards(rounds[0]), before, atol=1e-5, rtol=0)
    agent.update(rounds[0][:9], rounds[1][:9], rounds[2][:9] + 100)
    assert_close(agent.expected_rewards(rounds[0]), before, atol=1e-5, rtol=0)
    agent.update(rounds[0][9], rounds[1][9], 100.0)
    assert agent.expected_rewards(rounds[0])[0].min() > 10


UNITS = st.integers(-9, 9).map(lambda exponent: 10.0**exponent)


@settings(phases=[Phase.explicit, Phase.generate], max_examples=5)
@given(UNITS, UNITS, UNITS, st.floats(-1e4, 1e4))
@example(1e6, 1e-4, 1e6, 3e3)
def test_units_and_shifts_make_no_difference(_trained, first, second, unit, shift):
    contexts, actions, rewards = logged_rounds()
    other, moved = small_agent(), (contexts + shift) * [first, second]
    other.update(moved, actions, (rewards + shift) * unit)
    mean, deviation = other.expected_rewards(moved)
    assert_close((mean / unit - shift, deviation / unit), _trained.expected_rewards(contexts), atol=1e-3, rtol=0)
    assert_close(other.expected_rewards(moved[7])[1] / unit, deviation[7] / unit, atol=1e-5, rtol=0)


def test_a_feature_that_has_been_constant_needs_no_unit():
    (contexts, actions, rewards), found = logged_rounds(20), []
    for unit in (1e-9, 1e9):
        agent = small_agent(refit_steps=2)
        agent.update(np.column_stack([contexts[:, 0], np.full(20, 3 * unit)]), actions, rewards)
        found.append(agent.expected_rewards([[0.0, 3 * unit], [0.0, 5 * unit]]))
    assert_close(*found)


@pytest.mark.parametrize("n", [1, 30])
@pytest.mark.parametrize("reward", [0.0, 4e6])
def test_one_context_with_one_reward(n, reward):
    agent = small_agent(refit_every=None)
    agent.update(np.ones((n, 2)), [1] * n, [reward] * n)
    agent.refit()
    assert agent.expected_rewards([1.0, 1.0])[0][1].item() == pytest.approx(reward, abs=0.2)
    assert set(agent.select(np.ones((300, 2))).tolist()) == {0, 1, 2}
    assert agent.select([1e30, -1e30]) in range(3)


def test_a_seed_repeats_the_run_and_spares_the_global_state(agent):
    state = torch.get_rng_state()
    twin, other = small_agent(), small_agent(seed=1)
    with torch.no_grad():
        twin.update(*logged_rounds())
    other.update(*logged_rounds())
    assert not torch.equal(other.expected_rewards([0, 0])[0], twin.expected_rewards([0, 0])[0])
    assert_same_future(agent, twin)
    assert torch.equal(torch.get_rng_state(), state)


BAD_UPDATES = [
    (([0.0, 0.0], 1, np.nan), "finite rewards"),
    (([0.0, 0.0], 1, 1e200), "Rescale"),
    (([0.0, np.inf], 1, 1.0), "finite contexts"),
    (([0.0, 0.0], 3, 1.0), "action from 0 to 2.* got 3"),
    (([0.0, 0.0], -1, 1.0), "action from 0 to 2"),
    (([0.0, 0.0], 0.5, 1.0), "action from 0 to 2"),
    (([0.0, 0.0], "left", 1.0), "actions to be .* numbers"),
    (([0.0, 0.0], 1, None), "rewards to be .* numbers"),
    (([0.0, 0.0, 0.0], 1, 1.0), r"2 features.*\(3,\)"),
    ((np.zeros((2, 2)), [0, 1], [1.0, np.nan]), "finite rewards"),
    ((np.zeros((2, 2)), [0, 1], 1.0), "one reward for each of 2"),
    ((np.zeros((2, 2)), 0, [1.0, 1.0]), "one action for each of 2"),
]
BAD_SELECTIONS = [
    (([0.0], None), "2 features"),
    ((np.zeros((1, 1, 2)), None), "2 features"),
    (([np.nan, 0.0], None), "finite contexts"),
    (([0.0, 0.0], [False] * 3), "at least one available"),
    (([0.0, 0.0], [0, 1, 1]), "booleans"),
    (([0.0, 0.0], [True, False]), "booleans of shape"),
]


def test_bad_input_is_named_and_leaves_the_agent_as_it_was(agent):
    untouched = copy.deepcopy(agent)
    for arguments, message in BAD_UPDATES:
        with pytest.raises((ValueError, TypeError), match=message):
            agent.update(*arguments)
    for (context, available), message in BAD_SELECTIONS:
        with pytest.raises(ValueError, match=message):
            agent.select(context, available=available)
    assert_same_future(agent, untouched)


def test_an_interrupted_refit_keeps_the_history_and_the_old_model(agent, monkeypatch):
    before, step = agent.expected_rewards([1.0, 0.0]), torch.optim.Adam.step

    def interrupt(self):
        step(self)
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.optim.Adam, "step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        agent.update(*logged_rounds(20, seed=1))
    assert agent.num_observations == 60
    assert_close(agent.expected_rewards([1.0, 0.0]), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_actions": 1}, "num_actions"),
        ({"refit_every": 0}, "refit_every"),
        ({"noise": 0.0}, "noise"),
        ({"kl_weight": "auto"}, "kl_weight"),
        ({"model": DeepEnsemble(degp.MLPEnsemble(2, (), 4, num_members=2))}, "each of 3 actions, got 4"),
    ],
)
def test_bad_settings_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        small_agent(**options)


def test_a_refit_needs_data():
    with pytest.raises(ValueError, match="at least one observation"):
        small_agent().refit()


def test_an_action_never_played_has_the_priors_spread():
    """No reward reaches its output, so only the KL moves its members from where they start, far closer together."""
    agent = small_agent(refit_every=None, num_members=10, lr=0.03)
    agent.update(*logged_rounds(32, num_actions=2))
    agent.refit(100)
    rewards, contexts = agent._rewards, torch.tensor(logged_rounds(32, num_actions=2)[0])
    prior = rewards.model.covar_module(rewards._standardise(contexts), diag=True).sqrt() * rewards.reward_scale
    assert 0.7 < (agent.expected_rewards(contexts)[1][:, 2] / prior).mean() < 1.3
