"""What each release stored opens, and predicts as it did."""

import pickle
import shutil

import pytest
import torch

import gpytorch_degp as degp
from test.formats import cases
from test.formats.stored import LATEST, assert_predicts, read, releases

MODELS = releases({name: case.since for name, case in cases.MODELS.items()})
RUNS = releases({name: cases.MODELS[run.model].since for name, run in cases.RUNS.items()})
SAVED = releases(
    {
        name: max(3, case.since)
        for name, case in cases.MODELS.items()
        if case.networks and "other likelihood" not in name
    }
)


def loaded(case, state):
    model, likelihood = case.built(seed=1)
    model.load_state_dict(state["model"])
    likelihood.load_state_dict(state["likelihood"])
    return model, likelihood


@pytest.mark.parametrize(("release", "name"), MODELS)
def test_a_state_dict_predicts_as_it_did_and_can_be_stored_again(release, name, stored, tmp_path):
    case, folder = cases.MODELS[name], stored(release, "models", name)
    model, likelihood = loaded(case, read(folder / "state.pt"))
    assert_predicts(case.predictions(model, likelihood), folder)
    torch.save({"model": model.state_dict(), "likelihood": likelihood.state_dict()}, tmp_path / "again.pt")
    assert_predicts(case.predictions(*loaded(case, read(tmp_path / "again.pt"))), folder)


@pytest.mark.parametrize(("release", "name"), SAVED)
def test_a_model_file_predicts_as_it_did_and_can_be_stored_again(release, name, stored, tmp_path):
    case, folder = cases.MODELS[name], stored(release, "models", name)
    pair = degp.load(folder / "saved.pt", case.networks())
    assert_predicts(case.predictions(*pair), folder)
    degp.save(tmp_path / "again.pt", *pair)
    assert_predicts(case.predictions(*degp.load(tmp_path / "again.pt", case.networks())), folder)


def resumed(run, path, tmp_path):
    """The model and likelihood at the end, and what the callback saw after each epoch."""
    case, epochs = cases.MODELS[run.model], []
    pair, copy = case.built(seed=0), shutil.copy(path, tmp_path)
    cases.fit(*pair, case.data, checkpoint=copy, callback=epochs.append, **run.options)
    return pair, epochs


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_finished_checkpoint_gives_its_model_without_training(release, name, stored, tmp_path):
    folder = stored(release, "runs", name)
    pair, epochs = resumed(cases.RUNS[name], folder / "finished.pt", tmp_path)
    assert epochs == []
    assert_predicts(cases.MODELS[cases.RUNS[name].model].predictions(*pair), folder)


# Since release 4, one network on so few rows is fitted without a step, so its run cannot be interrupted.
@pytest.mark.parametrize(("release", "name"), [run for run in RUNS if run[0] < 4 or run[1] != "single"])
def test_an_unfinished_checkpoint_keeps_its_weights_and_completes(release, name, stored, tmp_path):
    run, folder = cases.RUNS[name], stored(release, "runs", name)
    pair, epochs = resumed(run, folder / "unfinished.pt", tmp_path)
    predictions = cases.MODELS[run.model].predictions(*pair)
    assert all(values.isfinite().all() for values in predictions.values())
    if name == "search":  # It goes on under today's search, which may choose otherwise.
        assert epochs
        return
    assert len(epochs) <= run.left
    if name == "inducing, given":  # The run ends by solving for q(v), beside today's choice of held-out members.
        finished = resumed(run, folder / "finished.pt", tmp_path)[0][0]
        for key, weight in pair[0].named_parameters():
            if "_variational_distribution" not in key:
                torch.testing.assert_close(weight, finished.get_parameter(key), rtol=0, atol=1e-5)
    elif run.left == 1:  # In the last epoch the learning rate is nearly 0, so the stored weights are the result.
        part = "probs" if "probs" in predictions else "mean"
        near = read(folder / "expected.pt")[part][:4]
        torch.testing.assert_close(predictions[part][:4], near, rtol=0, atol=0.03 * near.abs().max().item())


@pytest.mark.parametrize(("release", "name"), releases(cases.SURROGATES))
def test_a_botorch_state_predicts_as_it_did_and_can_be_stored_again(release, name, stored):
    folder = stored(release, "surrogates", name)
    state = read(folder / "state.pt")
    for _ in range(2):
        model = cases.surrogate(name)
        model.load_state_dict(state)
        assert_predicts(cases.posterior(name, model), folder)
        state = model.state_dict()


@pytest.mark.parametrize(("release", "name"), releases(cases.AGENTS))
def test_an_agent_expects_the_rewards_that_it_did_and_plays_on(release, name, stored):
    folder = stored(release, "agents", name)
    agent = degp.bandits.ThompsonSampling.load(folder / "agent.pt", model=cases.agent_model(name))
    assert_predicts(cases.rewards(agent), folder)
    agent.update([0.1, 0.2], agent.select([0.1, 0.2]), 1.0)
    agent.refit()
    assert not torch.equal(cases.rewards(agent)["mean"], read(folder / "expected.pt")["mean"])


ESTIMATORS = {release: cases.estimators(release) for release in range(3, LATEST + 1)}


@pytest.mark.parametrize(("release", "name"), releases(dict.fromkeys(ESTIMATORS[3], 3)))
def test_an_estimator_predicts_as_it_did_and_can_be_stored_again(release, name, stored):
    folder, new = stored(release, "estimators", name), ESTIMATORS[release][name][3]
    estimator = pickle.loads((folder / "estimator.pkl").read_bytes())
    assert_predicts(cases.estimates(estimator, new), folder)
    assert_predicts(cases.estimates(pickle.loads(pickle.dumps(estimator)), new), folder)
