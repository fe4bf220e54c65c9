"""A prior in the targets' units, for a model whose own mean and kernel cannot take those on."""

from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import to_linear_operator
from linear_operator.operators import DiagLinearOperator, KroneckerProductLinearOperator
from torch import Tensor

from ..gp.regression import kernel_values


class ScaledKernel(Kernel):
    """A kernel times a fixed variance: one number, or one for each output, which makes a batch of kernels."""

    variance: Tensor

    def __init__(self, kernel: Kernel, variance: Tensor) -> None:
        super().__init__(batch_shape=variance.squeeze(0).shape)
        self.kernel, self.active_dims = kernel, kernel.active_dims
        self.register_buffer("variance", variance.squeeze(0))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        values = kernel_values(self.kernel, x1, x2, diag, **params)
        return values * (self.variance[..., None] if diag else self.variance[..., None, None])


def in_units(prior: MultivariateNormal, units: Tensor, *, as_batch: bool) -> MultivariateNormal:
    """``prior`` with an offset added to its mean, and its covariance multiplied by the square of a scale.

    Args:
        prior: Of one output that all share, of a batch with one for each output, or multitask.
        units: The offsets and the scales, 2×1 or 2×C.
        as_batch: Whether C outputs that share a kernel become a batch, which inducing points factor one by one.
            Otherwise they get a Kronecker product, which the KL factors at the cost of one output.
    """
    (offset, scale), operator = units, prior.lazy_covariance_matrix
    if isinstance(prior, MultitaskMultivariateNormal):
        scales = scale.expand(prior.mean.shape)
        scales = (scales if prior._interleaved else scales.mT).flatten(-2)
        covariance = to_linear_operator(operator.to_dense() * scales.unsqueeze(-1) * scales.unsqueeze(-2))
        return MultitaskMultivariateNormal(prior.mean + offset, covariance, interleaved=prior._interleaved)
    mean, variance = prior.mean + (offset.unsqueeze(-1) if len(offset) > 1 else offset), scale.square()
    if len(offset) > 1 and not as_batch and not operator.batch_shape:
        between_outputs = DiagLinearOperator(variance.to(operator.dtype))
        covariance = KroneckerProductLinearOperator(to_linear_operator(operator.to_dense()), between_outputs)
        return MultitaskMultivariateNormal(mean.mT.contiguous(), covariance)
    if isinstance(operator, LazyEvaluatedKernelTensor):
        kernel = ScaledKernel(operator.kernel, variance)
        return MultivariateNormal(mean, LazyEvaluatedKernelTensor(operator.x1, operator.x2, kernel, **operator.params))
    return MultivariateNormal(mean, operator * torch.atleast_1d(variance.squeeze(0))[..., None, None].squeeze(0))
