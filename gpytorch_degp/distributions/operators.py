"""The covariance of an ensemble, as a linear operator that never goes dense."""

from typing import Any

import torch
from linear_operator.operators import (
    DenseLinearOperator,
    DiagLinearOperator,
    LinearOperator,
    LowRankRootAddedDiagLinearOperator,
    LowRankRootLinearOperator,
    MatmulLinearOperator,
    RootLinearOperator,
    SumLinearOperator,
)
from linear_operator.settings import trace_mode
from torch import Tensor

from .._internal.modes import SETTINGS


class _EagerMatrix(DenseLinearOperator):
    """Multiplies at once. The lazy products of a small root take longer to build than to compute."""

    def matmul(self, other: Any) -> Tensor:
        return self.tensor @ other.to_dense()

    @property
    def mT(self) -> "_EagerMatrix":
        return _EagerMatrix(self.tensor.mT)

    @property
    def batch_shape(self) -> torch.Size:
        return self.tensor.shape[:-2]


class _Assembled(LowRankRootAddedDiagLinearOperator):
    """Skips the base class's broadcasting where the shapes agree. It would take a tenth of a small model's step."""

    def __init__(self, *parts: Any, preconditioner_override: Any = None) -> None:
        low_rank, diagonal = parts[0], parts[-1]
        plain = isinstance(low_rank, LowRankRootLinearOperator) and type(diagonal) is DiagLinearOperator
        if not plain or len(parts) != 2 or low_rank.root.shape[:-1] != diagonal._diag.shape:
            super().__init__(*parts, preconditioner_override=preconditioner_override)
            return
        LinearOperator.__init__(self, *parts, preconditioner_override=preconditioner_override)
        self.linear_ops, self._linear_op, self._diag_tensor = parts, low_rank, diagonal
        self.preconditioner_override = preconditioner_override

    def _size(self) -> torch.Size:
        return self._diag_tensor._size()


def factorized(root: Tensor, diag: Tensor) -> LowRankRootAddedDiagLinearOperator:
    """RRᵀ + D in float64, with the Cholesky factor of I + RᵀD⁻¹R in its cache."""
    operator = _Assembled(LowRankRootLinearOperator(_EagerMatrix(root.double())), DiagLinearOperator(diag.double()))
    # The matrix is positive definite unless R has NaNs, and those should reach the caller's result. In this
    # mode the factorisation's status is not read back, which would also stall a GPU.
    with SETTINGS, trace_mode(True):
        operator.chol_cap_mat  # noqa: B018
    return operator


class EnsembleCovariance(_Assembled):
    """The matrix RRᵀ + D, with R of shape N×K and D diagonal. Every operation is linear in N.

    The base class estimates roots and samples by Lanczos iteration once N passes 800, and
    solves in the operator's own precision. This one is exact at every size, and hands the base class
    float64 factors for its Woodbury solve and its determinant.
    """

    @classmethod
    def from_factors(cls, root: Tensor, diag: Tensor) -> "EnsembleCovariance":
        """Build from ``root`` (…×N×K) and ``diag`` (broadcastable to …×N)."""
        return cls(LowRankRootLinearOperator(root), DiagLinearOperator(diag.expand(root.shape[:-1])))

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        """R (…×N×K) and the diagonal of D (…×N)."""
        return self._linear_op.root.to_dense(), self._diag_tensor._diagonal()

    @property
    def within_rows(self) -> "EnsembleCovariance":
        """One that agrees with this on the outputs of each row. A subclass may have a cheaper one than itself."""
        return self

    def _diagonal(self) -> Tensor:
        root, diag = self.within_rows.factors
        return root.square().sum(-1) + diag

    def _solve(self, rhs: Tensor, preconditioner: Any = None, num_tridiag: int | None = 0) -> Tensor:
        return factorized(*self.factors)._solve(rhs.double()).to(rhs.dtype)

    def _logdet(self) -> Tensor:
        return factorized(*self.factors)._logdet().to(self.dtype)

    def inv_quad_logdet(
        self,
        inv_quad_rhs: Tensor | None = None,
        logdet: bool | None = False,
        reduce_inv_quad: bool | None = True,
    ) -> tuple[Tensor | None, Tensor | None]:
        if inv_quad_rhs is not None and inv_quad_rhs.dim() == 1:
            inv_quad_rhs = inv_quad_rhs.unsqueeze(-1)
        return super().inv_quad_logdet(inv_quad_rhs, logdet, reduce_inv_quad)

    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor:
        if inv_quad_rhs.dim() == 1:
            inv_quad_rhs = inv_quad_rhs.unsqueeze(-1)
        quadratic = (inv_quad_rhs * self._solve(inv_quad_rhs)).sum(-2)
        return quadratic.sum(-1) if reduce_inv_quad else quadratic

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        """A square root of the form diagonal plus low rank.

        With U = R/√D and LLᵀ = I + UᵀU, the matrix √D + R(I + L)⁻¹Uᵀ times its transpose is RRᵀ + D. It is
        square, so base samples have the event's shape, which the obvious wide root [R, √D] would break.
        """
        if method is not None:
            return super().root_decomposition(method)
        root, diag = self.factors
        scale, cholesky = diag.double().sqrt().unsqueeze(-1), factorized(root, diag).chol_cap_mat
        identity = torch.eye(cholesky.shape[-1], dtype=torch.float64, device=self.device)
        right = torch.linalg.solve_triangular(cholesky + identity, (root / scale).mT, upper=False)
        low_rank = MatmulLinearOperator(root, right.to(self.dtype))
        diagonal = DiagLinearOperator(scale.squeeze(-1).to(self.dtype))
        return RootLinearOperator(SumLinearOperator(low_rank, diagonal))

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        root, diag = self.factors
        shared = root.new_empty(*self.batch_shape, root.shape[-1], num_samples).normal_()
        own = root.new_empty(num_samples, *self.shape[:-1]).normal_()
        return torch.addcmul((root @ shared).movedim(-1, 0), own, diag.sqrt()).contiguous()

    def evaluate_kernel(self) -> "EnsembleCovariance":
        return self

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, DiagLinearOperator):
            root, diag = self.factors
            diag = diag + other._diagonal()
            return self.from_factors(root.expand(*diag.shape, -1), diag)
        return super().__add__(other)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        if isinstance(row_index, slice) and isinstance(col_index, slice) and row_index == col_index:
            root, diag = self.factors
            index = (*batch_indices, row_index)
            return self.from_factors(root[index], diag[index])
        return super()._getitem(row_index, col_index, *batch_indices)
