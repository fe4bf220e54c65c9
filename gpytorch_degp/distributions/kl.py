"""The exact KL divergence from a low-rank-plus-diagonal normal to a Gaussian prior."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import to_linear_operator
from linear_operator.operators import (
    ConstantMulLinearOperator,
    IdentityLinearOperator,
    KroneckerProductLinearOperator,
    LinearOperator,
)
from torch import Tensor

MAX_FACTOR_SIZE = 8192
"""The most rows of a matrix that the KL factors by default: one such matrix takes 512 MB in float64."""

Jitter = float | Callable[[Tensor], Tensor]
"""What is added to a prior's diagonal: a share of its mean, or a function of that mean."""

_INVERSE_BLOCK = 96


def check_factor_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise ValueError(
            f"The KL would factor a {size}×{size} matrix ({8 * size**2 / 1e9:.1f} GB a copy) for {what}, and "
            f"the limit is {limit} rows. Train on smaller batches or fewer extra points, or raise the "
            "strategy's max_measurement_size."
        )


@dataclass(frozen=True)
class FactoredPrior:
    """A prior over n×C function values in float64, in the most structured form that is exact.

    Attributes:
        mean: Broadcastable to …×n×C.
        covariance: K (…×n×n) for a prior K ⊗ B, or the whole interleaved …×nC×nC matrix.
        output_covariance: B (…×C×C), or None for the identity and for a dense prior.
        factors: L⁻¹ and the log determinant of ``covariance`` = LLᵀ, if they are known already.
    """

    mean: Tensor
    covariance: Tensor
    output_covariance: Tensor | None = None
    factors: tuple[Tensor, Tensor] | None = None

    @classmethod
    def centred(cls, covariance: Tensor, *, jitter: float) -> "FactoredPrior":
        """N(0, K ⊗ I) with relative jitter, factored at once. One call for many matrices takes less time than many."""
        covariance = _add_jitter(covariance.double(), jitter)
        return cls(covariance.new_zeros(()), covariance, factors=_inverse_cholesky(covariance))

    def __getitem__(self, index: Any) -> "FactoredPrior":
        """Some of a batch of `centred` priors."""
        assert self.factors is not None
        return FactoredPrior(
            self.mean, self.covariance[index], factors=(self.factors[0][index], self.factors[1][index])
        )

    @classmethod
    def from_distribution(
        cls, prior: MultivariateNormal, shape: torch.Size, *, jitter: Jitter, limit: int = MAX_FACTOR_SIZE
    ) -> "FactoredPrior":
        """Read the structure of ``prior`` over values of ``shape`` (…×n×C), and add relative jitter."""
        *batch_shape, n, num_outputs = shape
        if not isinstance(prior, MultitaskMultivariateNormal) and prior.batch_shape[len(batch_shape) :]:
            prior = MultitaskMultivariateNormal.from_batch_mvn(prior)  # A batch of priors, one per output.
        multitask = isinstance(prior, MultitaskMultivariateNormal)
        if tuple(prior.event_shape) != ((n, num_outputs) if multitask else (n,)):
            raise ValueError(
                f"Expected a prior over {n} points with 1 or {num_outputs} outputs, as the members have, got "
                f"one of shape {tuple(prior.event_shape)}. Check the model's mean and kernel."
            )
        operator, mean = prior.lazy_covariance_matrix, prior.mean.double()
        if not multitask:
            return cls(mean.unsqueeze(-1), _add_jitter(operator.to_dense().double(), jitter))
        if factors := _kronecker_factors(operator, n, prior._interleaved):
            return cls(mean, _add_jitter(factors[0], jitter), factors[1])
        check_factor_size(n * num_outputs, limit, "a multi-output prior that is not a Kronecker product")
        dense = operator.to_dense().double()
        if not prior._interleaved:
            order = torch.arange(n * num_outputs, device=dense.device).view(num_outputs, n).T.flatten()
            dense = dense[..., order, :][..., order]
        return cls(mean, _add_jitter(dense, jitter, num_outputs))

    def to_distribution(self, shape: torch.Size, dtype: torch.dtype) -> MultivariateNormal:
        """The prior over values of ``shape`` (…×n×C), as a GPyTorch distribution."""
        mean, covariance = self.mean.expand(shape).to(dtype), to_linear_operator(self.covariance.to(dtype))
        if shape[-1] == 1 and self.output_covariance is None:
            return MultivariateNormal(mean.squeeze(-1), covariance)
        if self.output_covariance is not None:
            covariance = KroneckerProductLinearOperator(covariance, self.output_covariance.to(dtype))
        elif covariance.shape[-1] == shape[-2]:
            identity = IdentityLinearOperator(shape[-1], dtype=dtype, device=mean.device)
            covariance = KroneckerProductLinearOperator(covariance, identity)
        return MultitaskMultivariateNormal(mean.contiguous(), covariance)

    def kl_from(self, mean: Tensor, root: Tensor, diag: Tensor) -> Tensor:
        """KL(q ‖ self) for q = N(mean, RRᵀ + D), in O(n³ + n²CK) for a Kronecker prior.

        With P the prior's covariance and LLᵀ = P, it is
        ½[‖L⁻¹[R, m − μ]‖² + tr(P⁻¹D) − nC + logdet P − logdet(RRᵀ + D)].

        Args:
            mean: …×n×C.
            root: …×n×C×K.
            diag: Broadcastable to …×n×C.
        """
        others = [other for other in (diag, self.mean, self.covariance, self.output_covariance) if other is not None]
        fixed = all(other.shape[:-2] in ((), mean.shape[:-2]) and not other.requires_grad for other in others)
        if (
            fixed
            and (mean.dim() == 2 or self.output_covariance is None)
            and root.requires_grad
            and torch.is_grad_enabled()
        ):
            return _KLToFixedPrior.apply(self, mean, root, diag)
        return self._kl(mean, root, diag)[0]

    def _kl(self, mean: Tensor, root: Tensor, diag: Tensor) -> tuple[Tensor, Callable[[], tuple[Tensor, Tensor]]]:
        """The KL, and a function that gives its gradients in ``mean`` and ``root``."""
        dtype, size = mean.dtype, mean.shape[-2:].numel()
        root, diag = root.double(), diag.double().expand(mean.shape)
        columns = torch.cat([root, (mean.double() - self.mean).unsqueeze(-1)], -1)

        # The determinant lemma. The factorisation fails only for NaNs, which should reach the caller's result.
        q_diag, flat = diag.flatten(-2), root.flatten(-3, -2)
        scaled, identity = flat / q_diag.unsqueeze(-1), torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)
        lower = torch.linalg.cholesky_ex(flat.mT @ scaled + identity).L
        q_logdet = _logdet(lower) + q_diag.log().sum(-1)

        inverse, logdet = self.factors or _inverse_cholesky(self.covariance)
        rows = inverse.shape[-1]
        p_logdet, output_inverse = logdet * (size // rows), None
        if self.output_covariance is not None:
            output_inverse, output_logdet = _inverse_cholesky(self.output_covariance)
            columns = output_inverse.unsqueeze(-3) @ columns
            diag = diag * output_inverse.square().sum(-2, keepdim=True)
            p_logdet = p_logdet + rows * output_logdet
        whitened = inverse @ columns.reshape(*columns.shape[:-3], rows, -1)
        trace = (
            torch.linalg.vector_norm(inverse, dim=-2).square() * diag.reshape(*diag.shape[:-2], rows, -1).sum(-1)
        ).sum(-1)

        def gradients() -> tuple[Tensor, Tensor]:
            """P⁻¹(m − μ), and P⁻¹R − (RRᵀ + D)⁻¹R."""
            solved = (inverse.mT @ whitened).view(columns.shape)
            if output_inverse is not None:
                solved = output_inverse.mT @ solved
            # (RRᵀ + D)⁻¹R = D⁻¹R(I + RᵀD⁻¹R)⁻¹. A Woodbury solve would lose it to cancellation when D is small.
            # A CUDA graph can record a triangular solve, whichever library cholesky_solve would use.
            half = torch.linalg.solve_triangular(lower, identity, upper=False)
            spread = (scaled @ half.mT @ half).view(root.shape)
            return solved[..., -1], solved[..., :-1] - spread

        return (0.5 * (whitened.square().sum((-2, -1)) + trace - size + p_logdet - q_logdet)).to(dtype), gradients


class _KLToFixedPrior(torch.autograd.Function):
    """The usual case, in which only m and R need gradients. Their closed form is cheaper than autograd's graph."""

    @staticmethod
    def forward(ctx: Any, prior: FactoredPrior, mean: Tensor, root: Tensor, diag: Tensor) -> Tensor:
        value, gradients = prior._kl(mean, root, diag)
        ctx.prior = prior
        ctx.save_for_backward(mean, root, diag, *gradients())
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, None]:  # type: ignore[override]
        mean, root, diag, *gradients = ctx.saved_tensors
        if torch.is_grad_enabled():  # Second derivatives are wanted, so these need a graph.
            gradients = ctx.prior._kl(mean, root, diag)[1]()
        gradient = gradient[..., None, None]
        return None, gradient * gradients[0], gradient.unsqueeze(-1) * gradients[1], None


def _kronecker_factors(operator: LinearOperator, n: int, interleaved: bool) -> tuple[Tensor, Tensor | None] | None:
    """K and B (None for the identity) if ``operator`` is a multiple of K ⊗ B over n points."""
    if isinstance(operator, LazyEvaluatedKernelTensor):
        operator = operator.evaluate_kernel()
    scale: Tensor | float = 1.0
    while isinstance(operator, ConstantMulLinearOperator):
        scale, operator = scale * operator.expanded_constant, operator.base_linear_op
    if not isinstance(operator, KroneckerProductLinearOperator) or len(operator.linear_ops) != 2:
        return None
    points, outputs = operator.linear_ops if interleaved else operator.linear_ops[::-1]
    if points.shape[-1] != n:
        return None
    between_outputs = None if isinstance(outputs, IdentityLinearOperator) else outputs.to_dense().double()
    return points.to_dense().double() * scale, between_outputs


def _add_jitter(matrix: Tensor, jitter: Jitter, outputs: int = 1) -> Tensor:
    """Interleaved ``outputs`` may be in different units, so each has a jitter of its own."""
    diagonal = matrix.diagonal(dim1=-2, dim2=-1).unflatten(-1, (-1, outputs))
    mean = diagonal.mean(-2, keepdim=True)
    diagonal = diagonal + (jitter(mean) if callable(jitter) else jitter * mean)
    return matrix.diagonal_scatter(diagonal.flatten(-2), dim1=-2, dim2=-1)


def _inverse_cholesky(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """L⁻¹ and logdet of a positive definite matrix LLᵀ."""
    cholesky, failed = torch.linalg.cholesky_ex(matrix)
    if failed.any():
        cause = (
            "Raise prior_jitter; if the kernel is zero at these inputs, give it a bias variance."
            if matrix.isfinite().all()
            else "It has NaN or infinite entries: check the scale of the inputs and the kernel's parameters."
        )
        raise ValueError(f"The prior's covariance on the measurement set is not positive definite. {cause}")
    return _lower_inverse(cholesky), _logdet(cholesky)


def _lower_inverse(lower: Tensor) -> Tensor:
    """The inverse of a lower triangular matrix. A CPU takes it by halves, which skips most of the zeros."""
    size = lower.shape[-1]
    if size <= _INVERSE_BLOCK or not lower.is_cpu:
        identity = torch.eye(size, dtype=lower.dtype, device=lower.device)
        return torch.linalg.solve_triangular(lower, identity, upper=False)
    half, inverse = size // 2, torch.zeros_like(lower)
    inverse[..., :half, :half] = first = _lower_inverse(lower[..., :half, :half])
    inverse[..., half:, half:] = second = _lower_inverse(lower[..., half:, half:])
    inverse[..., half:, :half] = -(second @ (lower[..., half:, :half] @ first))
    return inverse


def _logdet(cholesky: Tensor) -> Tensor:
    return 2 * cholesky.diagonal(dim1=-2, dim2=-1).log().sum(-1)
