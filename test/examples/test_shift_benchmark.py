"""The shift benchmark, at a toy size."""

import numpy as np

from examples.benchmarks.tables import shift

X = np.random.default_rng(0).normal(size=(80, 1))


def test_each_kind_holds_out_what_it_says():
    order = X[:, 0].argsort()
    assert set(shift.held_out(X, "gap", 0)) == set(order[30:50])
    assert set(shift.held_out(X, "tail", 0)) in (set(order[:20]), set(order[60:]))
    ranks = order.argsort()[shift.held_out(X, "cluster", 0)]
    assert np.ptp(ranks) == len(ranks) - 1  # In one dimension a cluster is an interval.


def test_it_reports_each_method_and_the_ablation(tmp_path, capsys):
    np.savez(tmp_path / "yacht.npz", x=X, y=np.sin(X[:, 0]), test_index=np.zeros((1, 1), int))
    size = ["--sets", "yacht", "--kinds", "tail", "--seeds", "1", "--smoke"]
    shift.main(["--data-dir", str(tmp_path), "--out", str(tmp_path), *size])
    output = capsys.readouterr().out
    assert all(f"| {method} |" in output for method in (*shift.METHODS, shift.WITH_REMAINDER, shift.KL_ALONE))
