"""Gaussian-process regression on many rows, through a bounded number of them.

With Z the kept rows, K(Z, Z) = LLᵀ and φ(x) = L⁻¹k(Z, x), the prior is φ(x)ᵀu with u ~ N(0, I), plus a part that
Z says nothing about. That part's variance joins each row's noise, as in FITC. It is 0 for a kept row, so with all
rows kept this is the exact GP. Everything here is in float64.
"""

from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import scipy
import torch
from gpytorch.kernels import Kernel
from linear_operator import to_dense
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..data.sampling import sample_rows
from .solver import WeightSolver

_PIVOT_TOLERANCE, _MIN_NOISE = 1e-11, 1e-9
"""Both are relative to the prior's mean variance."""


class _EqualIfIdentical(TorchFunctionMode):
    """GPyTorch's kernels compare their two inputs to take a shortcut, and an exported graph cannot branch on data."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] is args[1] if func is torch.equal else func(*args, **(kwargs or {}))


def cross_covariance(kernel: Kernel, x1: Tensor, x2: Tensor, diag: bool = False) -> Tensor:
    """k(x1, x2) as a tensor, for inputs whose batch dimensions broadcast."""
    same = x1 is x2
    if kernel.active_dims is not None:
        x1, x2 = (x.index_select(-1, kernel.active_dims) for x in (x1, x2))
    if x1.dim() > 2 and x2.dim() == 2 and not diag:  # One product, in place of one for each batch.
        return kernel_block(kernel, x1.flatten(0, -2), x2, diag).double().unflatten(0, x1.shape[:-1])
    if x1.shape[:-2] != x2.shape[:-2]:
        batch_shape = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
        x1, x2 = (x.expand(*batch_shape, -1, -1) for x in (x1, x2))
    return kernel_block(kernel, x1, x1 if same else x2, diag).double()


def kernel_block(kernel: Kernel, rows: Tensor, points: Tensor, diag: bool, **params: Any) -> Tensor:
    """`kernel_values` for new ``rows`` and known ``points``, such that no row's values depend on another row.

    GPyTorch's kernels subtract the mean of their first input from both. One wild row in it would round off the rest.
    """
    if diag or rows is points:
        return kernel_values(kernel, rows, points, diag, **params)
    return kernel_values(kernel, points, rows, False, **params).mT


def kernel_values(kernel: Kernel, x1: Tensor, x2: Tensor, diag: bool, **params: Any) -> Tensor:
    """For inputs from which the kernel's ``active_dims`` have been taken."""
    with _EqualIfIdentical() if torch.compiler.is_exporting() else nullcontext():
        values = to_dense(kernel.forward(x1, x2, diag=diag, **params))
    ignored = diag and values.dim() == max(x1.dim(), len(kernel.batch_shape) + 2)  # Some kernels ignore diag.
    return values.diagonal(dim1=-2, dim2=-1) if ignored else values


def frozen_copy(kernel: Kernel) -> Kernel:
    """In float64, which interpolation needs, and safe from whatever happens to the original."""
    copy = deepcopy(kernel).double().requires_grad_(False).eval()
    copy.zero_grad()
    return copy


class Basis:
    """At most ``max_rows`` of the rows ``x``, each the one that those before it explain least.

    Repeats, and rows that the others determine, are left out.

    Args:
        kernel: It is copied.
        x: n×d.
        max_rows: The most rows to keep.
        candidates: The positions to choose from. By default, a sample of four times as many.
        importance: A positive factor on each row's standard deviation in that choice, n.
        points: Points to choose from in place of the rows, m×d.
        jitter: White noise at the kept rows, relative to the kernel's mean variance. A row of which the others leave
            less than twice this unexplained is left out.

    Attributes:
        rows: Z, the rows that were kept.
        upper: Lᵀ.
        features: φ at each of ``x``, n×Z.
        left_out: The prior variance that φ leaves out there, n.
    """

    def __init__(
        self,
        kernel: Kernel,
        x: Tensor,
        max_rows: int,
        candidates: Tensor | None = None,
        importance: Tensor | None = None,
        *,
        points: Tensor | None = None,
        jitter: float = 0.0,
    ) -> None:
        self.kernel, x = frozen_copy(kernel).to(x.device), x.double()
        if self.kernel.batch_shape or self.kernel.num_outputs_per_input(x, x) != 1:
            raise ValueError(
                f"Expected the remainder's kernel to have one output and no batch, which this {type(kernel).__name__} "
                "does not. Give the remainder its own: Remainder(kernel)."
            )
        candidates = sample_rows(len(x), 4 * max_rows) if candidates is None else candidates
        pool = x[candidates] if points is None else points.to(x)
        weights = x.new_ones(len(pool)) if importance is None else importance.to(x)[candidates]
        covariance = cross_covariance(self.kernel, pool, pool)
        self.variance = covariance.diagonal().mean().item()
        if not covariance.isfinite().all() or self.variance <= 0:
            raise ValueError("Expected the remainder's kernel to be finite, and not 0, on the training rows.")
        tolerance = max(_PIVOT_TOLERANCE, 2 * jitter) * self.variance
        covariance = covariance.diagonal_scatter(covariance.diagonal() + jitter * self.variance)
        weighted = (covariance * weights * weights.unsqueeze(-1)).cpu().numpy()
        factor, order, rank, _ = scipy.linalg.lapack.dpstrf(weighted, tolerance, lower=True)
        kept = torch.from_numpy(order[: min(rank, max_rows)] - 1).long()
        self.rows = pool[kept]
        self.upper = covariance.new_tensor(factor[: len(kept), : len(kept)]).T.triu() / weights[kept]
        self.features, self.left_out = self.at(x)

    def at(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """φ and the variance that it leaves out, at any n rows."""
        chunks = x.double().split(512)
        cross = torch.cat([cross_covariance(self.kernel, chunk, self.rows) for chunk in chunks])
        features = torch.linalg.solve_triangular(self.upper, cross, upper=True, left=False)
        own = torch.cat([cross_covariance(self.kernel, chunk, chunk, diag=True) for chunk in chunks])
        return features, (own - features.square().sum(-1)).clamp_min(0)


class Regression:
    """The posterior of each column of ``targets`` (n×T), under a prior with mean 0 and the basis's kernel.

    Args:
        basis: Built on the targets' inputs.
        targets: n×T.
        noise: Their variance, in the kernel's units: a number, or one for each row.
        rows: The rows to use, as a mask or positions. By default, all.

    Attributes:
        solver: The posterior of u.
    """

    def __init__(
        self,
        basis: Basis,
        targets: Tensor,
        noise: Tensor | float,
        rows: Tensor | slice = slice(None),
    ) -> None:
        noise = torch.as_tensor(noise).to(basis.left_out).expand(len(targets))[rows]
        self._basis, self._upper, self._targets = basis, basis.upper, targets[rows].double()
        self._features, self._left_out = basis.features[rows], basis.left_out[rows]
        self._variance = self._left_out + noise.clamp_min(_MIN_NOISE * basis.variance)
        weighted = self._features.T / self._variance
        self.solver = WeightSolver(weighted @ self._features, weighted @ self._targets)

    def weights(self) -> Tensor:
        """Z×T, such that the posterior mean is k(x, Z)·weights."""
        return torch.linalg.solve_triangular(self._upper, self.solver.mean, upper=True)

    def mean_at(self, rows: Tensor) -> Tensor:
        """The posterior mean at these of the basis's inputs."""
        return self._basis.features[rows] @ self.solver.mean

    def at(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean (n×T) and variance (n) at any rows."""
        features, left_out = self._basis.at(x)
        whitened = self.solver.whiten(features.T).T
        return features @ self.solver.mean, left_out + whitened.square().sum(-1)

    def explained(self) -> Tensor:
        """U (Z×Z), such that the posterior covariance is k(x, x′) − k(x, Z)UUᵀk(Z, x′)."""
        values, vectors = torch.linalg.eigh(self.solver.precision)
        return torch.linalg.solve_triangular(self._upper, vectors * (1 - 1 / values.clamp_min(1)).sqrt(), upper=True)

    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """Each row's residuals (n×T) and the variance of f there (n), had the other rows alone been seen."""
        whitened = self.solver.whiten(self._features.T).T
        leverage = whitened.square().sum(-1) / self._variance
        rest = (1 - leverage).clamp_min(1e-12)
        residuals = (self._targets - self._features @ self.solver.mean) / rest.unsqueeze(-1)
        return residuals, self._left_out + self._variance * leverage / rest
