"""Saving and restoring an agent in mid-run."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import gpytorch_degp as degp
from gpytorch_degp.bandits import ThompsonSampling
from gpytorch_degp.baselines import AnchoredEnsemble
from test.bandits.test_thompson import assert_same_future, logged_rounds, small_agent

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def path(tmp_path):
    small_agent().save(tmp_path / "agent.pt")
    return tmp_path / "agent.pt"


@pytest.mark.parametrize("rounds", [0, 7, 27])
def test_a_restored_agent_goes_on_as_the_saved_one(rounds, path):
    agent = small_agent(seed=None)
    for context, action, reward in zip(*logged_rounds(rounds), strict=True):
        agent.select(context)
        agent.update(context, action, reward)
    agent.save(str(path))
    assert_same_future(agent, ThompsonSampling.load(path))


def test_an_agent_with_the_users_model(path):
    def build(width=4):
        return AnchoredEnsemble(degp.MLPEnsemble(2, (width,), 3, num_members=3))

    agent = small_agent(model=build())
    agent.update(*logged_rounds(25))
    agent.save(path)
    with pytest.raises(degp.CheckpointError, match="pass it as model="):
        ThompsonSampling.load(path)
    with pytest.raises(degp.CheckpointError, match="a model like the one saved"):
        ThompsonSampling.load(path, model=build(5))
    assert_same_future(agent, ThompsonSampling.load(path, model=build()))


def test_a_file_of_format_1_still_opens():
    """The JSON file holds what the agent answered just after it was saved."""
    agent = ThompsonSampling.load(FIXTURES / "bandit_v1.pt")
    recorded = json.loads((FIXTURES / "bandit_v1.json").read_text())
    assert agent.num_observations == 25
    expected = torch.tensor([recorded["mean"], recorded["deviation"]], dtype=torch.float64)
    assert_close(torch.stack(agent.expected_rewards(recorded["context"])), expected, atol=1e-5, rtol=0)
    assert agent.select([recorded["context"]] * 20).tolist() == recorded["actions"]
    agent.update(*logged_rounds(15))
    assert not torch.allclose(agent.expected_rewards(recorded["context"])[0], expected[0], atol=1e-3)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    weights = torch.load(path, weights_only=True)["weights"].values()
    content[content.index(max(weights, key=torch.numel).numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_text("context,action,reward"), "foreign"),
        (flip_a_byte, "corrupt"),
        (lambda path: torch.save({"weights": torch.ones(2)}, path), "another kind"),
        (lambda path: torch.save({**torch.load(path, weights_only=True), "version": 4}, path), "version 4"),
    ],
)
def test_a_damaged_foreign_or_newer_file_is_refused(damage, message, path):
    damage(path)
    with pytest.raises(degp.CheckpointError, match=message):
        ThompsonSampling.load(path)


def test_a_failed_save_keeps_the_older_file(path, monkeypatch):
    def fill_the_disk(content, file):
        file.write(b"half")
        raise OSError("No space left")

    before = path.read_bytes()
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        small_agent(seed=1).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
