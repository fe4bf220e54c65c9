"""The split of a prior at inducing points Z: with K(Z, Z) = LLᵀ, φ(x) = L⁻¹k(Z, x) and r(x) = k(x, x) − ‖φ(x)‖²."""

from typing import Any

import torch
from torch import Tensor

from .reader import PriorValues

_JITTERS = (1e-6, 1e-4, 1e-2)
"""Relative to the mean variance. Only a kernel that is computed in low precision needs more than the first."""


def inverse_factor(matrix: Tensor, unit: Tensor) -> Tensor:
    """L⁻¹, where LLᵀ is ``matrix`` plus the least of the jitters, in this ``unit``, that lets it be factored."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    unit = unit.clamp_min(1e-200)[..., None, None]
    for jitter in _JITTERS:
        cholesky, failed = torch.linalg.cholesky_ex(matrix + jitter * unit * identity)
        if not failed.any():
            return torch.linalg.solve_triangular(cholesky, identity, upper=False)
    raise ValueError(
        "Expected the prior's covariance at the inducing points to be finite and positive semi-definite. Check the "
        "kernel, and the scale of the inputs. If training has diverged, lower the learning rate."
    )


class Whitening:
    """Gives L⁻¹, and keeps it for as long as the prior stays as it is and needs no gradient."""

    def __init__(self) -> None:
        self._kept: tuple[Tensor, Tensor, Tensor] | None = None

    def __call__(self, prior: PriorValues, points: Tensor, fixed: bool) -> Tensor:
        """``prior`` starts with the m inducing ``points``."""
        if torch.compiler.is_exporting() and self._kept is not None:  # A graph gets the factor as a constant.
            return self._kept[0]
        first = slice(points.shape[-2])
        if not fixed or torch.jit.is_tracing():
            self._kept = None
            return _whitening(prior.block(first, first))
        with torch.no_grad():
            # A parameter can be changed without a trace, so a few of the kernel's values stand for them all.
            key = points, prior.block(slice(min(4, first.stop)), first)
            if self._kept is None or not all(map(_same, self._kept[1:], key)):
                inverse = _whitening(prior.block(first, first))
                with torch.inference_mode(False):
                    self._kept = inverse.clone(), key[0].detach().clone(), key[1].clone()
        return self._kept[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def _whitening(covariance: Tensor) -> Tensor:
    return inverse_factor(covariance, covariance.diagonal(dim1=-2, dim2=-1).mean(-1))


def _same(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device) and torch.equal(first, second)


def split(prior: PriorValues, inverse: Tensor, rows: slice, precise: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """φ (…×G×nT×mT), and k(x, x) and r (…×G×nT), at these of the prior's points."""
    cross = prior.block(rows, slice(inverse.shape[-1] // prior.tasks), precise=precise)
    features, variance = cross @ inverse.mT.to(cross.dtype), prior.variance(rows).clamp_min(1e-200)
    return features, variance, (variance - squared_norm(features)).maximum(1e-10 * variance)


def squared_norm(vectors: Tensor) -> Tensor:
    return _SquaredNorm.apply(vectors) if vectors.requires_grad else vectors.square().sum(-1)


class _SquaredNorm(torch.autograd.Function):
    """Autograd's version makes four temporary copies of the largest tensors of a step."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        ctx.save_for_backward(vectors)
        return torch.linalg.vector_norm(vectors, dim=-1).square()

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Tensor:  # type: ignore[override]
        return ctx.saved_tensors[0] * (2 * slope).unsqueeze(-1)
