import unittest

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from linear_operator.operators import DiagLinearOperator
from linear_operator.test.linear_operator_test_case import LinearOperatorTestCase as _OperatorCase

from gpytorch_degp.distributions.operators import EnsembleCovariance


class TestEnsembleCovariance(_OperatorCase, unittest.TestCase):
    seed = 0
    should_call_cg = False
    should_call_lanczos = False
    should_test_sample = True
    batch_shape = ()

    def create_linear_op(self):
        root = torch.randn(*self.batch_shape, 5, 2)
        diag = torch.tensor([1.0, 2.0, 4.0, 2.0, 3.0]).repeat(*self.batch_shape, 1)
        return EnsembleCovariance.from_factors(root.requires_grad_(), diag.requires_grad_())

    def evaluate_linear_op(self, linear_op):
        root, diag = linear_op._linear_op.root.tensor, linear_op._diag_tensor._diag
        return root @ root.mT + diag.diag_embed()


class TestBatchOfEnsembleCovariances(TestEnsembleCovariance):
    batch_shape = (3,)


del _OperatorCase


def make(size, rank=3, diag=0.3, dtype=torch.float64):
    root, diag = torch.randn(size, rank, dtype=dtype), diag * (1 + torch.rand(size, dtype=dtype))
    return EnsembleCovariance.from_factors(root, diag), root.double() @ root.double().T + diag.double().diag()


@given(size=st.integers(1, 30), rank=st.integers(1, 12), log_diag=st.floats(-6, 2))
def test_root_solve_and_determinant_match_dense(size, rank, log_diag):
    torch.manual_seed(size)
    operator, dense = make(size, rank, 10**log_diag)
    root, rhs = operator.root_decomposition().root.to_dense(), torch.randn(size, 2, dtype=torch.float64)
    assert root.shape == (size, size)
    torch.testing.assert_close(root @ root.T, dense, rtol=1e-7, atol=1e-7)
    torch.testing.assert_close(operator.inv_quad(rhs), (rhs * torch.linalg.solve(dense, rhs)).sum(), rtol=1e-6, atol=0)
    torch.testing.assert_close(operator.logdet(), dense.logdet(), rtol=1e-6, atol=1e-6)


def test_float32_solves_survive_a_tiny_diagonal():
    operator, dense = make(50, diag=1e-8, dtype=torch.float32)
    rhs = operator.factors[0][:, :1]
    expected = (rhs.double() * torch.linalg.solve(dense, rhs.double())).sum()
    assert operator.inv_quad(rhs).item() == pytest.approx(expected.item(), rel=1e-3)
    assert operator.logdet().item() == pytest.approx(dense.logdet().item(), rel=1e-5)


def test_structure_survives_slicing_adding_and_evaluating():
    operator, dense = make(900)
    added = operator + DiagLinearOperator(torch.ones(900, dtype=torch.float64))
    for result, expected in [
        (operator[10:20, 10:20], dense[10:20, 10:20]),
        (operator.evaluate_kernel(), dense),
        (added, dense + torch.eye(900)),
        (operator.add_jitter(1.0), dense + torch.eye(900)),
    ]:
        assert isinstance(result, EnsembleCovariance)
        torch.testing.assert_close(result.to_dense(), expected)
