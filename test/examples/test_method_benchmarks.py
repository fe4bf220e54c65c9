import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpytorch_degp as degp
from examples.benchmarks.common import Results
from examples.benchmarks.methods import compare as methods
from examples.benchmarks.methods import folds as method_folds
from examples.benchmarks.methods import paper_uci
from examples.benchmarks.methods.setups import METHODS

pytestmark = pytest.mark.filterwarnings("ignore:HMC has not converged")
TINY = replace(methods.UCI_SETUP, **methods.SMOKE)


@pytest.fixture
def table():
    x = np.random.default_rng(0).normal(size=(40, 3))
    x[:, 2] = 0.1
    return x, x[:, 0] + x[:, 1] ** 2


@pytest.fixture
def arguments(tmp_path, table):
    np.savez(tmp_path / "yacht.npz", x=table[0], y=table[1], test_index=np.arange(4)[None])
    return ["--data-dir", str(tmp_path), "--out", str(tmp_path), "--sets", "yacht", "--smoke"]


def printed_rows(capsys):
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("|")][2:]


def test_every_method_gets_a_row_and_a_second_run_trains_nothing(arguments, capsys, monkeypatch):
    methods.main([*arguments, "--folds", "1"])
    rows = printed_rows(capsys)
    assert [row[0] for row in rows] == list(METHODS)
    assert all(math.isfinite(float(number)) for row in rows for cell in row[1:] for number in cell.split(" / "))
    assert rows[-1][:3] == ["Exact NN-GP", "0.00", "0.00"]
    monkeypatch.delattr(degp, "fit")
    methods.main([*arguments, "--folds", "1"])
    assert printed_rows(capsys) == rows


def test_the_papers_protocol_runs(arguments, capsys):
    paper_uci.main([*arguments, "--methods", "DE-GP", "Deep ensemble"])
    ours, plain = printed_rows(capsys)
    gap = float(plain[3].split()[0]) - float(ours[3].split()[0])
    assert "kl_weight" in ours[2] and float(plain[5].split()[0]) == pytest.approx(gap, abs=0.016)


@given(st.integers(20, 300))
def test_folds_partition_the_rows_and_never_test_validation_rows(num_rows):
    folds = method_folds.make_folds(num_rows)
    assert all(sorted(np.concatenate(fold)) == list(range(num_rows)) for fold in folds)
    assert sorted(np.concatenate([folds[0].validation, *(fold.test for fold in folds)])) == list(range(num_rows))


def test_scores_are_in_the_targets_units(table):
    (x, y), fold = table, method_folds.make_folds(40)[0]
    plain, scaled = (method_folds.score("MAP", TINY, x, targets, fold, 0) for targets in (y, 100 * y + 7))
    assert scaled["rmse"] == pytest.approx(100 * plain["rmse"], rel=1e-4)
    assert scaled["nll"] == pytest.approx(plain["nll"] + math.log(100), abs=1e-3)


def test_settings_are_chosen_by_validation_and_not_by_test_rows(table, tmp_path, monkeypatch):
    def score(method, setup, *_):
        return {"validation_nll": abs(setup.dropout - 0.05), "nll": setup.dropout}

    monkeypatch.setattr(method_folds, "score", score)
    choice, scores = method_folds.cross_validate(Results(tmp_path / "r.jsonl"), "MC dropout", TINY, "any", *table, 2)
    assert choice == {"dropout": 0.05} and [fold["nll"] for fold in scores] == [0.05, 0.05]


def test_distance_counts_exact_standard_deviations():
    class Prediction:
        mean, epistemic_variance = torch.tensor([7.0, 0.0]), torch.tensor([100.0, 0.0])

    assert methods.distance(Prediction, torch.tensor([1.0, 0.0]), torch.tensor([2.0, 0.5])) == pytest.approx(3)
