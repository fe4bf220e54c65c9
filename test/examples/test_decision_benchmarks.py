"""The bandit, optimisation and scale benchmarks, at toy sizes."""

import gzip

import numpy as np
import pytest
import torch
from scipy import stats

from examples.benchmarks.common import Results
from examples.benchmarks.decisions import (
    bandit_tasks,
    bandits,
    bayesian_optimization,
    surrogate_accuracy,
    surrogate_scale,
)


@pytest.fixture
def data_dir(tmp_path):
    """Tables in the real files' layout. A mushroom's first attribute gives its class away."""
    with gzip.open(tmp_path / "agaricus-lepiota.data.gz", "wt", encoding="utf-8") as file:
        file.write("class,odor,root\ne,a,b\ne,a,?\np,f,b\np,f,c\n")
    random = np.random.default_rng(0)
    np.savez(tmp_path / "covertype.npz", x=random.normal(size=(70, 12)), y=np.arange(70) % 7)
    return tmp_path


def assert_resumes(module, arguments, capsys, monkeypatch):
    """A second run prints the same table without measuring again. Returns its rows."""

    def table():
        module.main(arguments)
        return [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]

    first = table()
    monkeypatch.setattr(Results, "get", lambda self, key, _, get=Results.get: get(self, key, pytest.fail))
    assert table() == first
    return first[2:]


def test_mushroom_pays_as_its_protocol_says(data_dir):
    task = bandit_tasks.mushroom(data_dir, 4000, seed=0)
    edible = task.contexts[:, 0] == 1
    assert task.contexts.shape == (4000, 5) and not task.rewards[:, 0].any()
    assert set(task.rewards[edible, 1]) == {5} and set(task.rewards[~edible, 1]) == {5, -35}
    assert task.rewards[~edible, 1].mean() == pytest.approx(-15, abs=1.5)
    assert task.regret(np.ones(4000, int)).sum() == 15 * (~edible).sum()


def test_the_wheel_pays_only_at_its_rim():
    task = bandit_tasks.wheel("", 4000, seed=0)
    rim = np.linalg.norm(task.contexts, axis=1) > 0.95
    assert rim.mean() == pytest.approx(1 - 0.95**2, abs=0.015)
    assert (task.expected.max(1) == np.where(rim, 50, 1.2)).all()
    assert (task.expected[rim & (task.contexts > 0).all(1)].argmax(1) == 1).all()


def test_surrogate_accuracy_resumes(tmp_path, capsys, monkeypatch):
    arguments = ["--problems", "Branin", "--seeds", "1", "--smoke", "--out", str(tmp_path)]
    assert len(assert_resumes(surrogate_accuracy, arguments, capsys, monkeypatch)) == 3


def test_the_last_layer_proposes_within_the_bounds(monkeypatch):
    monkeypatch.setattr("examples.benchmarks.decisions.last_layer.COLD_STEPS", 2)
    bounds = torch.tensor([[2.0], [3.0]]).double()
    X = 2 + torch.rand(5, 1).double()
    batch = bayesian_optimization.LastLayer(X, X.sin(), bounds, None).propose(2)
    assert batch.shape == (2, 1) and 2 <= batch.min() <= batch.max() <= 3


def test_a_missing_table_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"covertype\.npz"):
        bandit_tasks.covertype(tmp_path, 10, seed=0)


def test_linear_thompson_sampling_draws_from_the_conjugate_posterior():
    """Without features, each action's mean has a Student-t posterior."""
    agent, posteriors = bandits.LinearThompsonSampling(0, 2, seed=0, precision=2.0), []
    for action, y in enumerate([np.array([1.0, 3.0, -1.0]), np.array([0.0, 0.5])]):
        agent.update(np.empty((len(y), 0)), [action] * len(y), y)
        count, shape = 2 + len(y), 1 + len(y) / 2
        rate = 1 + (y @ y - y.sum() ** 2 / count) / 2
        posteriors.append(stats.t(2 * shape, y.sum() / count, np.sqrt(rate / shape / count)))
    chance = posteriors[1].expect(posteriors[0].cdf)
    assert agent.select(np.empty((100_000, 0))).mean() == pytest.approx(chance, abs=0.005)


def test_bandit_settings_are_chosen_on_other_seeds(data_dir, capsys, monkeypatch):
    monkeypatch.setattr(bandits, "REFIT_EVERY", 10)
    monkeypatch.setattr(bandits, "TUNING_SEEDS", (1000,))
    monkeypatch.setattr(bandits, "OTHER_RATES", (0.1,))
    size = ["--seeds", "1", "--rounds", "24", "--width", "4", "--steps", "1"]
    rows = assert_resumes(bandits, ["--data-dir", str(data_dir), "--out", str(data_dir), *size], capsys, monkeypatch)
    results = Results(data_dir / "runs.jsonl")
    for method, row in zip(bandits.CANDIDATES, rows, strict=False):
        final = results.select(method=method, seed=0, task="mushroom")[0]
        tried = [record["options"] for record in results.select(method=method, seed=1000, task="mushroom")]
        regrets = [
            np.mean([record["relative_regret"] for record in results.select(method=method, seed=1000, options=options)])
            for options in tried
        ]
        assert final["options"] == tried[np.argmin(regrets)]
        assert tried[: len(bandits.CANDIDATES[method])] == bandits.CANDIDATES[method]
        assert any("lr" in options for options in tried) == (method not in bandits.NO_RATE_TO_CHOOSE)
        assert row.split(" | ")[2] == f"{sum(final['rewards']):.0f}"
    assert (data_dir / "bandits.png").exists()


def test_surrogates_start_from_the_same_points(tmp_path, capsys, monkeypatch):
    fit = bayesian_optimization.fit_degp_model
    monkeypatch.setattr(
        bayesian_optimization, "fit_degp_model", lambda model, **options: fit(model, steps=3, **options)
    )
    arguments = ["--problems", "Branin", "--seeds", "1", "--batches", "2", "--out", str(tmp_path)]
    assert len(assert_resumes(bayesian_optimization, arguments, capsys, monkeypatch)) == 4
    regret = np.array([record["regret"] for record in Results(tmp_path / "runs.jsonl").select()])
    assert regret.shape == (4, 10) and (regret[:, :6] == regret[0, :6]).all()
    assert (regret > 0).all() and (np.diff(regret) <= 0).all()


def test_the_exact_gp_is_left_out_where_it_cannot_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(surrogate_scale, "EXACT_LIMIT", 30)
    monkeypatch.setattr(surrogate_scale, "propose", lambda model, best, bounds, batch: bounds)
    arguments = ["--rows", "30", "40", "--seeds", "1", "--steps", "2", "--out", str(tmp_path)]
    rows = assert_resumes(surrogate_scale, arguments, capsys, monkeypatch)
    assert ["–" in row for row in rows] == [False] * 6 + [True] * 2


@pytest.mark.parametrize("method", ["SingleTaskVariationalGP", "SingleTaskGP, fitted on 300 rows"])
def test_scale_baselines_predict_in_the_outcomes_units(method, monkeypatch):
    monkeypatch.setattr(surrogate_scale, "SUBSET_ROWS", 20)
    X = torch.rand(40, 1, dtype=torch.float64)
    Y = 1000 + 50 * (4 * X).sin() + torch.randn_like(X)
    model = surrogate_scale.METHODS[method](X, Y, torch.tensor([[0.0], [1.0]]).double(), 200)
    assert (model.posterior(X).mean - Y).square().mean().sqrt() < 0.3 * Y.std()
