"""An agent whose model has the prior's remainder."""

import json

import pytest
import torch
from torch.testing import assert_close

from gpytorch_degp.bandits import ThompsonSampling
from test.bandits.test_storage import FIXTURES
from test.bandits.test_thompson import assert_same_future, logged_rounds, small_agent
from test.helpers import small_model


def test_an_action_stays_uncertain_where_only_others_were_tried():
    contexts = torch.cat([torch.randn(30, 2) / 10 - 1, torch.randn(30, 2) / 10 + 1])
    actions, agent = (contexts[:, 0] > 0).long(), small_agent(remainder=True, refit_every=None)
    agent.update(contexts, actions, (5 * contexts[:, 1]).sin())
    agent.refit()
    remainder = agent._rewards.model.variational_strategy.remainder
    _, prior, explained = remainder.prior_terms(agent._rewards._standardise(contexts[[0, -1]]).double())
    left = prior - explained.square().sum(-1)  # For each action, in the two clusters.
    assert left[0, 1] > 5 * left[0, 0] and left[1, 0] > 5 * left[1, 1]
    assert_close(left[2], prior)
    assert agent.expected_rewards(contexts)[1].isfinite().all()


@pytest.mark.parametrize("rounds", [0, 27])
def test_it_is_saved_with_the_agent(rounds, tmp_path):
    agent = small_agent(remainder=True)
    if rounds:
        agent.update(*logged_rounds(rounds))
    agent.save(tmp_path / "agent.pt")
    assert_same_future(agent, ThompsonSampling.load(tmp_path / "agent.pt"))


def test_version_1_has_none_and_version_2_opens():
    assert ThompsonSampling.load(FIXTURES / "bandit_v1.pt")._rewards.model.variational_strategy.remainder is None
    agent = ThompsonSampling.load(FIXTURES / "bandit_v2.pt")
    recorded = json.loads((FIXTURES / "bandit_v2.json").read_text(encoding="utf-8"))
    assert_close([part.tolist() for part in agent.expected_rewards([0.3, -1.0])], recorded, atol=1e-5, rtol=0)


def test_a_given_model_brings_its_own():
    with pytest.raises(ValueError, match="Build yours with one"):
        small_agent(model=small_model(3), remainder=True)
