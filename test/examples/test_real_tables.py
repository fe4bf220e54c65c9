import re

import numpy as np
import pytest
import scipy.stats

from examples.benchmarks.tables import real
from examples.benchmarks.tables.real_data import TASKS, load, split
from examples.benchmarks.tables.real_peers import LEVELS, crps
from examples.benchmarks.tables.real_scores import uncensored


@pytest.mark.filterwarnings("ignore::FutureWarning:sklearn")
def test_the_benchmark_scores_every_method_and_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("examples.benchmarks.tables.real_data.MAX_ROWS", 100)
    arguments = ["--out", str(tmp_path), "--tables", "wages", "credit", "--smoke"]
    real.main(arguments)
    printed = capsys.readouterr().out
    assert re.search(r"\| wages( \| [\d.,]+){2} \| – \| [\d.,]+ \|", printed)
    assert re.search(r"\| A held-out cluster \| 1( \| [\d.]+){5} \|", printed)
    monkeypatch.delattr(real, "measure")
    real.main(arguments)
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize("name", ["wages", "txhousing", "credit"])
def test_development_never_sees_a_test_row(name):
    task, table = TASKS[name], load(TASKS[name])
    tests, developments = ([split(task, table, i, development=d) for i in range(3)] for d in (False, True))
    used = {row for rows in developments for part in (rows.x, rows.x_test) for row in part.index}
    assert all(not set(rows.x_test.index) & (used | set(rows.x.index)) for rows in tests)


def test_the_crps_of_ten_quantiles_is_near_a_normal_s():
    y = scipy.stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    assert crps(scipy.stats.norm.ppf(LEVELS)[None], y) == pytest.approx(np.pi**-0.5, rel=0.02)


def test_weighted_uncensored_durations_have_the_mean_of_the_real_ones():
    real_values, followed = np.random.default_rng(0).exponential(size=(2, 20_000))
    y, weight = uncensored(np.minimum(real_values, followed), {"censored": followed < real_values}, 1.0)
    assert np.average(y, weights=weight) == pytest.approx(1 - np.exp(-1), abs=0.01)
