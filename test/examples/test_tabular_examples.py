import itertools
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats

from examples import demo
from examples.benchmarks.tables import uci


def test_the_demo_learns_both_sets_and_saves_its_figure(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "time", SimpleNamespace(process_time=itertools.count().__next__))  # A step a second.
    demo.main(["--seconds", "40", "--epochs", "4", "--figure", str(tmp_path / "demo.png")])
    printed = capsys.readouterr().out
    errors = [float(value) for value in re.findall(r"RMSE +(\S+) m", printed)]
    assert len(errors) == 2 and max(errors) < 160  # The mean height alone is off by 162 m.
    assert float(re.search(r"error (\S+)%", printed)[1]) < 20
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_the_uci_benchmark_scores_every_method_and_resumes(tmp_path, capsys, monkeypatch):
    x = np.random.default_rng(0).normal(size=(30, 1))
    np.savez(tmp_path / "yacht.npz", x=x, y=np.sin(3 * x[:, 0]), test_index=np.arange(4)[None])
    arguments = ["--data-dir", str(tmp_path), "--out", str(tmp_path), "--sets", "yacht", "--smoke"]
    uci.main(arguments)
    printed = capsys.readouterr().out
    for method in uci.METHODS:
        assert math.isfinite(float(re.search(rf"\| yacht \| {method} \| (\S+)", printed)[1]))
    assert "of 1 gaps" in printed and "memory added" in printed
    monkeypatch.delattr(uci, "build")
    uci.main(arguments)
    assert capsys.readouterr().out == printed


def test_a_gap_is_the_middle_third_of_a_column_with_many_values():
    x = np.stack([np.arange(30) % 2, np.arange(30)[::-1]], -1)
    assert {column: sorted(x[rows, column]) for column, rows in uci.gaps(x).items()} == {1: list(range(10, 20))}


@pytest.mark.parametrize("peer", [uci.GaussianProcess, uci.NGBoost])
def test_the_peers_are_trained_well_enough_to_compare_with(peer):
    generator = np.random.default_rng(0)
    x = generator.uniform(-2, 2, size=(400, 1))
    truth = scipy.stats.norm(1000 + 100 * np.sin(x[:, 0]), 20)
    y = truth.rvs(random_state=generator)
    scores = uci.score(peer(0), x[:200], y[:200], x[200:], y[200:])
    assert scores["nll"] == pytest.approx(-truth.logpdf(y)[200:].mean(), abs=0.25)
