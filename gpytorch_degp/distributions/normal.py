"""GPyTorch's normal distributions, with the operations that would go dense kept low-rank."""

import math
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.settings import fast_computations
from torch import Tensor
from torch.distributions.kl import register_kl

from ..operators import EnsembleCovariance
from .kl import FactoredPrior


class EnsembleNormal(MultivariateNormal):
    """q(f) at n inputs for one output.

    Attributes:
        log_noise: The members' mean noise output, shaped as the mean, if they have one.
    """

    log_noise: Tensor | None = None

    @property
    def variance(self) -> Tensor:
        covariance = self.lazy_covariance_matrix
        if not isinstance(covariance, EnsembleCovariance):
            return super().variance
        # Positive by construction, so GPyTorch's rounding up to 1e-6 would only distort it.
        root, diag = covariance.factors
        return (root.square().sum(-1) + diag).expand(self.loc.shape).reshape(self.mean.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        if not isinstance(self.lazy_covariance_matrix, EnsembleCovariance):
            return super().log_prob(value)
        # The fast path is exact here, and the other one is dense. Importing BoTorch makes that the default.
        with fast_computations.log_prob(True):
            return super().log_prob(value)

    def entropy(self) -> Tensor:
        return 0.5 * (self.loc.shape[-1] * math.log(2 * math.pi * math.e) + self.lazy_covariance_matrix.logdet())

    def __getitem__(self, index: Any) -> MultivariateNormal:
        covariance = self.lazy_covariance_matrix
        if self.batch_shape or not isinstance(covariance, EnsembleCovariance):
            return super().__getitem__(index)
        positions = torch.arange(self.loc.numel(), device=self.loc.device).view(self.event_shape)
        positions = torch.atleast_1d(positions[index])
        flat = positions.flatten()
        if len(flat.unique()) < len(flat):  # Repeats share their diagonal term: no longer low rank + diagonal.
            return super().__getitem__(index)
        root, diag = covariance.factors
        kind = EnsembleNormal if positions.dim() == 1 else MultitaskEnsembleNormal
        result = kind(self.loc[positions], EnsembleCovariance.from_factors(root[flat], diag[flat]))
        if self.log_noise is not None:
            result.log_noise = self.log_noise.flatten()[positions]
        return result


class MultitaskEnsembleNormal(EnsembleNormal, MultitaskMultivariateNormal):
    """q(f) at n inputs for C outputs, interleaved."""


def ensemble_normal(mean: Tensor, root: Tensor, diag: Tensor, log_noise: Tensor | None = None) -> EnsembleNormal:
    """Build N(mean, root·rootᵀ + diag): single-output for C = 1, multitask otherwise.

    Args:
        mean: …×n×C.
        root: …×n×C×K.
        diag: Broadcastable to …×n×C.
        log_noise: …×n×C, passed on to the likelihood.
    """
    covariance = EnsembleCovariance.from_factors(root.flatten(-3, -2), diag.expand(mean.shape).flatten(-2))
    result: EnsembleNormal
    if mean.shape[-1] == 1:
        result = EnsembleNormal(mean.squeeze(-1), covariance)
    else:
        result = MultitaskEnsembleNormal(mean.contiguous(), covariance)
    if log_noise is not None:
        result.log_noise = log_noise.reshape(result.mean.shape)
    return result


@register_kl(EnsembleNormal, MultivariateNormal)
def _kl_divergence(q: EnsembleNormal, p: MultivariateNormal) -> Tensor:
    """Make ``torch.distributions.kl_divergence`` exact too; GPyTorch's is an estimate above 800 values."""
    covariance = q.lazy_covariance_matrix
    if not isinstance(covariance, EnsembleCovariance):
        return torch.distributions.kl_divergence(MultivariateNormal(q.loc, covariance), p)
    shape = q.event_shape if len(q.event_shape) == 2 else torch.Size([*q.event_shape, 1])
    root, diag = covariance.factors
    prior = FactoredPrior.from_distribution(p, q.batch_shape + shape, jitter=0.0)
    return prior.kl_from(q.loc.unflatten(-1, shape), root.unflatten(-2, shape), diag.unflatten(-1, shape))
