"""The split of a prior at inducing points Z: with K(Z, Z) = LLᵀ, φ(x) = L⁻¹k(Z, x) and r(x) = k(x, x) − ‖φ(x)‖²."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .reader import PriorValues

_JITTERS = (1e-6, 1e-4, 1e-2)
"""Relative to the mean variance. Only a kernel that is computed in low precision needs more than the first."""


def inverse_factor(covariance: Tensor, jitter: float = 0.0, tasks: int = 1) -> Tensor:
    """L⁻¹, where LLᵀ is ``covariance`` plus an absolute ``jitter``, or else the least relative one that will do.

    Interleaved ``tasks`` may be in different units, so that is relative to each one's own variance.
    """
    identity = torch.eye(covariance.shape[-1], dtype=covariance.dtype, device=covariance.device)
    unit = covariance.diagonal(dim1=-2, dim2=-1).unflatten(-1, (-1, tasks)).mean(-2, keepdim=True)
    unit = unit if tasks == 1 else unit.tile(len(identity) // tasks)
    unit = unit.where(unit > 0, 1)  # As for a linear kernel with its points at the origin.
    for relative in (0.0, *_JITTERS) if jitter else _JITTERS:
        matrix = torch.addcmul(covariance, relative * unit + jitter, identity)
        cholesky, failed = torch.linalg.cholesky_ex(matrix.detach())
        if not failed.any():
            inverse = torch.linalg.solve_triangular(cholesky, identity, upper=False)
            return _InverseFactor.apply(matrix, inverse) if matrix.requires_grad else inverse
    raise ValueError(
        "Expected the prior's covariance at the inducing points to be finite and positive semi-definite. Check the "
        "kernel, and the scale of the inputs. If training has diverged, lower the learning rate."
    )


class _InverseFactor(torch.autograd.Function):
    """W = L⁻¹ as a function of LLᵀ. Its gradient takes three products, where autograd's takes five solves."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(result := inverse.clone())
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        (inverse,) = ctx.saved_tensors
        product = gradient @ inverse.mT
        return inverse.mT @ ((product.tril() + product.tril(-1).mT) / -2) @ inverse, None


class Split(NamedTuple):
    """The prior at n rows.

    Attributes:
        features: φ, …×G×nT×mT.
        variance: k(x, x), …×G×nT.
        residual: r(x), the variance that the inducing points leave out, shaped as ``variance``.
    """

    features: Tensor
    variance: Tensor
    residual: Tensor

    @classmethod
    def of(cls, prior: PriorValues, inverse: Tensor, jitter: float = 0.0, precise: bool = True) -> "Split":
        """``prior`` is at Z and then the rows. An absolute ``jitter`` counts at the rows too, as in GPyTorch."""
        points = slice(inverse.shape[-1] // prior.tasks)
        rows = slice(points.stop, None)
        cross, variance = prior.block(rows, points, precise=precise), prior.block(rows, rows, True, precise=precise)
        features = cross @ inverse.mT.to(cross.dtype)
        variance = variance + jitter if jitter else variance.clamp_min(torch.finfo(variance.dtype).tiny ** 0.65)
        return cls(features, variance, (variance - squared_norm(features)).maximum(1e-10 * variance))


def squared_norm(vectors: Tensor) -> Tensor:
    return _SquaredNorm.apply(vectors) if vectors.requires_grad else vectors.square().sum(-1)


class _SquaredNorm(torch.autograd.Function):
    """Autograd's version makes four temporary copies of the largest tensors of a step."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        ctx.save_for_backward(vectors)
        return torch.linalg.vector_norm(vectors, dim=-1).square()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return ctx.saved_tensors[0] * (2 * gradient).unsqueeze(-1)
