import math
import re

import pytest

from examples.benchmarks.gpytorch import stock_loop
from examples.benchmarks.gpytorch.problems import PROBLEMS


def test_every_method_is_scored(tmp_path, capsys):
    stock_loop.main(["--out", str(tmp_path), "--problems", "branin", "--seeds", "1", "--smoke"])
    printed = capsys.readouterr().out
    for method in stock_loop.METHODS:
        assert math.isfinite(float(re.search(rf"\| branin \| {method} \| (\S+)", printed)[1]))


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_problems_function_is_standardised(name):
    assert PROBLEMS[name].sample(0).test_f.std().item() == pytest.approx(1, abs=0.2)


def test_the_lengthscale_factor_is_the_worst_column_either_way_and_ignores_flat_ones():
    assert stock_loop.lengthscale_factor([1.5, 1.0, 20.0], [1.0, 2.0, 500.0]) == pytest.approx(2)
