import math
import re

import numpy as np
import pytest
import torch

from examples.benchmarks.gpytorch import beyond_tables, default_fit, equal_time, inducing_points, stock_loop
from examples.benchmarks.gpytorch.problems import PROBLEMS
from examples.benchmarks.gpytorch.tasks import TASKS


def test_every_method_is_scored(tmp_path, capsys):
    stock_loop.main(["--out", str(tmp_path), "--problems", "branin", "--seeds", "1", "--smoke"])
    printed = capsys.readouterr().out
    for method in stock_loop.METHODS:
        assert math.isfinite(float(re.search(rf"\| branin \| {method} \| (\S+)", printed)[1]))


def test_a_default_fit_is_scored_against_the_exact_gp(tmp_path, capsys):
    default_fit.main(["--out", str(tmp_path), "--problems", "sine", "--rows", "0", "--smoke"])
    ratios = re.findall(r"\| (\S+); \d+%; \d+ s", capsys.readouterr().out)
    assert len(ratios) == 2 and all(0.1 < float(ratio) < 50 for ratio in ratios)


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_problems_function_is_standardised(name):
    assert PROBLEMS[name].sample(0).test_f.std().item() == pytest.approx(1, abs=0.2)


def test_the_lengthscale_factor_is_the_worst_column_either_way_and_ignores_flat_ones():
    assert stock_loop.lengthscale_factor([1.5, 1.0, 20.0], [1.0, 2.0, 500.0]) == pytest.approx(2)


def test_the_benchmark_of_inducing_points_scores_every_method(tmp_path, capsys):
    options = ["--tasks", "linear", "--steps", "1", "--seeds", "1"]
    inducing_points.main(["--out", str(tmp_path), "--data-dir", str(tmp_path), *options])
    printed = capsys.readouterr().out
    assert printed.count("| linear |") == 3 and "nan" not in printed


def test_the_benchmark_in_equal_time_scores_every_method_on_a_table(tmp_path, capsys, monkeypatch):
    (tmp_path / "large").mkdir()
    x = np.random.default_rng(0).normal(size=(1500, 2))
    np.savez(tmp_path / "large/pol.npz", x=x, y=np.sin(x[:, 0]), fold=np.arange(1500) % 10)
    monkeypatch.setitem(equal_time.SIZES, equal_time.NATURAL, (8, 16))
    methods = [method for method in equal_time.METHODS if method not in (equal_time.EXACT, equal_time.VNNGP)]
    options = ["--tasks", "pol", "--seconds", "0.001", "--seeds", "1", "--methods", *methods]
    equal_time.main(["--out", str(tmp_path), "--data-dir", str(tmp_path), *options])
    rows = re.findall(r"\| pol \| (.*) \|", capsys.readouterr().out)
    assert sum(float(cell) > 0 for cell in rows[2].split(" | ") if cell != "–") == len(methods)


def test_no_training_cell_lies_in_a_hole():
    data = beyond_tables.with_holes(0)
    assert len(data.test_x) > 8000 and len(torch.cat([data.x, data.test_x]).unique(dim=0)) == 30_000 + len(data.test_x)


def test_a_forecast_is_tested_beyond_its_rows_and_tuned_before_them():
    test, validation = (TASKS["periodic"].data(0, None, validation=flag) for flag in (False, True))
    assert test.test_x.min() > test.x.max() and len(validation.y) + len(validation.test_y) == len(test.y)
