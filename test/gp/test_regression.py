"""Regression through a basis, against the dense solver."""

import pytest
import torch
from gpytorch.kernels import MaternKernel
from torch.testing import assert_close

from gpytorch_degp.gp.regression import Basis, Regression
from gpytorch_degp.gp.solver import DenseSolver


@pytest.fixture
def rows():
    return torch.rand(12, 2, dtype=torch.float64), torch.randn(12, 3, dtype=torch.float64)


def test_with_all_rows_kept_it_is_the_exact_gp(rows):
    (x, y), kernel = rows, MaternKernel().double()
    residuals, variances = Regression(Basis(kernel, x, 12), y, 0.1).leave_one_out()
    assert_close((residuals, variances + 0.1), DenseSolver(kernel(x).to_dense(), y, 0.1).leave_one_out())


def test_given_points_are_factored_with_their_jitter_and_without_repeats(rows):
    points, kernel = torch.rand(4, 2, dtype=torch.float64), MaternKernel().double()
    basis = Basis(kernel, rows[0], 12, points=points.repeat(2, 1), jitter=1e-6)
    assert_close(basis.rows.sort(0).values, points.sort(0).values)
    assert_close(basis.upper.T @ basis.upper, kernel(basis.rows).to_dense() + 1e-6 * torch.eye(4).double())
