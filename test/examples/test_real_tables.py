import re

import numpy as np
import pytest
import scipy.stats

from examples.benchmarks.tables import real
from examples.benchmarks.tables.real_data import NUM_SPLITS, TASKS, load, split
from examples.benchmarks.tables.real_peers import LEVELS, crps


@pytest.mark.filterwarnings("ignore::FutureWarning:sklearn")
def test_the_benchmark_scores_every_method_and_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("examples.benchmarks.tables.real_data.MAX_ROWS", 100)
    arguments = ["--out", str(tmp_path), "--tables", "wages", "credit", "--splits", "1", "--smoke"]
    real.main(arguments)
    printed = capsys.readouterr().out
    assert re.search(r"\| wages \| 1( \| [\d.,]+){4} \|", printed)
    assert re.search(r"\| credit \| 1( \| [\d.]+){5} \|", printed)
    monkeypatch.delattr(real, "build")
    real.main(arguments)
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize("name", ["wages", "txhousing", "credit"])
def test_development_never_sees_a_test_row(name):
    task, table = TASKS[name], load(TASKS[name])
    tests, developments = ([split(task, table, i, development=d) for i in range(NUM_SPLITS)] for d in (False, True))
    used = {row for rows in developments for part in (rows.x, rows.x_test) for row in part.index}
    assert all(not set(rows.x_test.index) & (used | set(rows.x.index)) for rows in tests)


def test_the_crps_of_ten_quantiles_is_near_a_normal_s():
    y = scipy.stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    assert crps(scipy.stats.norm.ppf(LEVELS)[None], y) == pytest.approx(np.pi**-0.5, rel=0.02)
