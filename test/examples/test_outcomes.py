import numpy as np
import pandas as pd
import pytest
import scipy.stats

from examples.benchmarks.outcomes import compare, peers
from examples.benchmarks.outcomes.data import Rows, split


def test_development_touches_no_test_row():
    rows = Rows(pd.DataFrame({"x": np.arange(90)}), np.arange(90.0), {"exposure": np.arange(90.0)})
    (training, test), development = split(rows, 1), split(rows, 1, development=True)
    assert not set(test.y) & {*training.y, *development[0].y, *development[1].y}
    np.testing.assert_array_equal(test.about["exposure"], test.y)


def test_a_peer_s_likelihood_is_that_of_the_whole_number(monkeypatch):
    monkeypatch.setattr(peers, "_tuned", lambda losses, options, *sides: losses(options[0], *sides))
    random = np.random.default_rng(0)
    x, censored = random.normal(size=600), random.random(600) < 0.3
    truth = scipy.stats.lognorm(0.5, scale=np.exp(3 + x / 2))
    y = np.minimum(real := truth.rvs(random_state=0).round(), np.where(censored, 15, np.inf))
    censored &= real >= 15
    rows = Rows(pd.DataFrame({"x": x}), y, {"censored": censored})
    expected = -np.log(truth.sf(y - 0.5) - truth.sf(y + 0.5) * ~censored).mean()
    assert peers.accelerated_failure_time("LogNormal", rows, rows).mean() == pytest.approx(expected, abs=0.02)


def test_the_benchmark_runs(tmp_path, monkeypatch, capsys):
    arguments = ["--out", str(tmp_path), "--smoke", "--development", "--tables", "hours worked", "strikeouts"]
    monkeypatch.setattr("sys.argv", ["compare", *arguments])
    compare.main()
    printed = capsys.readouterr().out
    assert "hours worked" in printed and "strikeouts" not in printed
