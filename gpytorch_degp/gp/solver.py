"""What a GP says, given some rows: in function space, and in the space of its weights.

Both forms take any batch dimensions that broadcast, are differentiable, and work in the dtype that they are given,
which should be float64. Each quantity is computed when it is first read.
"""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class DenseSolver:
    """An exact GP with mean 0, given n observations of each of T columns that share the covariance A = K + noise.

    Args:
        covariance: K, …×n×n.
        targets: y, less the prior's mean, …×n×T.
        noise: Variances to add to the diagonal, which broadcast to …×n.
        check_errors: If False, a covariance that cannot be factored gives NaN in place of an error, and the device
            is not waited for.

    Attributes:
        cholesky: L, with LLᵀ = A.
    """

    def __init__(
        self, covariance: Tensor, targets: Tensor, noise: Tensor | float | None = None, *, check_errors: bool = True
    ) -> None:
        self.covariance = covariance if noise is None else _add_diagonal(covariance, noise)
        self.targets, self.cholesky = targets, _cholesky(self.covariance, check_errors)

    def whiten(self, columns: Tensor) -> Tensor:
        """L⁻¹·columns, for …×n×k. Of `whiten(K(X, x))`, the inner products are the covariance that y explains."""
        return solve_lower(self.cholesky, columns)

    @cached_property
    def weights(self) -> Tensor:
        """A⁻¹y, …×n×T. The posterior mean is K(x, X)·weights."""
        return torch.linalg.solve_triangular(self.cholesky.mT, self.whiten(self.targets), upper=True)

    @cached_property
    def inverse(self) -> Tensor:
        """A⁻¹, …×n×n."""
        return torch.cholesky_inverse(self.cholesky)

    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """Each row's residuals (…×n×T) and their variance with the noise (…×n), had the other rows alone been seen."""
        variance = 1 / self.inverse.diagonal(dim1=-2, dim2=-1)
        return self.weights * variance.unsqueeze(-1), variance

    def leave_groups_out(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """As `leave_one_out` for one GP, but without all rows of a row's number in ``groups``, which run from 0."""
        (residuals, variance), sizes = self.leave_one_out(), groups.bincount()[groups]
        order = groups.argsort(stable=True)
        for size in sizes[sizes > 1].unique().tolist():
            rows = order[sizes[order] == size].view(-1, size)
            covariance = torch.linalg.inv(self.inverse[rows.unsqueeze(-1), rows.unsqueeze(-2)])
            residuals[rows], variance[rows] = covariance @ self.weights[rows], covariance.diagonal(dim1=1, dim2=2)
        return residuals, variance

    def log_marginal_likelihood(self) -> Tensor:
        """log N(y; 0, A), summed over the columns, for each batch entry. It can be differentiated once."""
        return _LogMarginalLikelihood.apply(self.covariance, self.targets, self.cholesky.detach())


class WeightSolver:
    """The posterior of weights w ~ N(0, I), given observations y = Φw + ε of T columns, with ε ~ N(0, Σ).

    Args:
        gram: ΦᵀΣ⁻¹Φ, …×m×m.
        projection: ΦᵀΣ⁻¹y, …×m×T.

    Attributes:
        precision: I + ``gram``.
        cholesky: L, with LLᵀ = ``precision``.
        mean: The posterior mean, …×m×T.
    """

    def __init__(self, gram: Tensor, projection: Tensor) -> None:
        self.precision = _add_diagonal(gram, 1.0)
        self.cholesky = torch.linalg.cholesky(self.precision)
        self.mean = torch.linalg.solve_triangular(self.cholesky.mT, self.whiten(projection), upper=True)

    @classmethod
    def from_features(cls, features: Tensor, targets: Tensor) -> "WeightSolver":
        """From Σ^(−½)Φ (…×n×m) and Σ^(−½)y (…×n×T).

        QR of [Φ; I] factors the precision without squaring Φ, so this stays accurate for almost exact observations.
        """
        identity = torch.eye(features.shape[-1], dtype=features.dtype, device=features.device)
        basis, upper = torch.linalg.qr(torch.cat([features, identity.expand(*features.shape[:-2], -1, -1)], -2))
        solver = cls.__new__(cls)
        solver.mean = torch.linalg.solve_triangular(upper, basis[..., : features.shape[-2], :].mT @ targets, upper=True)
        # With a positive diagonal the factor is unique, and so varies smoothly with the features.
        solver.cholesky = upper.mT * upper.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)
        solver.precision = solver.cholesky @ solver.cholesky.mT
        return solver

    def whiten(self, columns: Tensor) -> Tensor:
        """L⁻¹·columns, for …×m×k. Of `whiten(φ.mT)`, the inner products are the posterior covariance of φw."""
        return solve_lower(self.cholesky, columns)

    @cached_property
    def root(self) -> Tensor:
        """L⁻ᵀ: an upper triangular root of the posterior covariance."""
        return _lower_inverse(self.cholesky).mT

    @cached_property
    def covariance_cholesky(self) -> Tensor:
        """The lower triangular root of the posterior covariance, which GPyTorch's variational distributions hold."""
        # The factor of the reversed precision, reversed and inverted, is lower triangular.
        return _lower_inverse(torch.linalg.cholesky(self.precision.flip(-2, -1)).flip(-2, -1).mT)


class _LogMarginalLikelihood(torch.autograd.Function):
    """Its gradient in A is (A⁻¹yyᵀA⁻¹ − T·A⁻¹)/2, which costs less than differentiating the factorisation."""

    @staticmethod
    def forward(ctx: Any, covariance: Tensor, targets: Tensor, cholesky: Tensor) -> Tensor:
        whitened, (count, columns) = solve_lower(cholesky, targets), targets.shape[-2:]
        ctx.save_for_backward(cholesky, whitened)
        logdet = 2 * cholesky.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return -(whitened.square().sum((-2, -1)) + columns * (logdet + count * math.log(2 * math.pi))) / 2

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        cholesky, whitened = ctx.saved_tensors
        weights, gradient = torch.linalg.solve_triangular(cholesky.mT, whitened, upper=True), gradient[..., None, None]
        by_covariance = None
        if ctx.needs_input_grad[0]:
            by_covariance = (weights * (gradient / 2)) @ weights.mT
            by_covariance.addcmul_(torch.cholesky_inverse(cholesky), gradient, value=-weights.shape[-1] / 2)
        return by_covariance, -gradient * weights, None


def _add_diagonal(matrix: Tensor, values: Tensor | float) -> Tensor:
    diagonal = matrix.diagonal(dim1=-2, dim2=-1) + values
    return matrix.expand(*diagonal.shape, -1).diagonal_scatter(diagonal, dim1=-2, dim2=-1)


def _cholesky(matrix: Tensor, check_errors: bool) -> Tensor:
    cholesky, failed = torch.linalg.cholesky_ex(matrix, check_errors=check_errors)
    return cholesky if check_errors else cholesky.masked_fill((failed != 0)[..., None, None], math.nan)


def solve_lower(lower: Tensor, columns: Tensor) -> Tensor:
    """L⁻¹·columns, for a lower triangular L."""
    if lower.dim() == 2 and columns.dim() > 2:  # One solve, in place of a copy of the factor for each batch entry.
        rows = torch.linalg.solve_triangular(lower.mT, columns.mT.flatten(0, -2), upper=True, left=False)
        return rows.view(columns.mT.shape).mT
    return torch.linalg.solve_triangular(lower, columns, upper=False)


def _lower_inverse(lower: Tensor) -> Tensor:
    return solve_lower(lower, torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device))
