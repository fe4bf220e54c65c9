"""GPyTorch's normal distributions, with the operations that would go dense kept low-rank."""

import math
from collections.abc import Callable
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.settings import fast_computations
from torch import Tensor
from torch.distributions.kl import register_kl

from .._internal.modes import SETTINGS
from .kl import FactoredPrior
from .operators import EnsembleCovariance


class EnsembleNormal(MultivariateNormal):
    """q(f) at n inputs for one output.

    Attributes:
        log_noise: The members' mean noise output, shaped as the mean, if they have one.
        on_scoring: Set by the strategy, and called when an objective starts to score this distribution.
        kl_to: Set by the strategy on its ``variational_distribution``: its own way to take the KL to its prior.
    """

    log_noise: Tensor | None = None
    on_scoring: Callable[[], None] | None = None
    kl_to: Callable[[FactoredPrior], Tensor] | None = None

    @property
    def event_shape(self) -> torch.Size:
        # GPyTorch's objectives ask the strategy for "the" KL without saying of which output. The first thing
        # that they read of that output is this, so it is where the strategy learns which one is meant.
        if self.on_scoring is not None:
            self.on_scoring()
        return super().event_shape

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "on_scoring": None, "kl_to": None}

    @property
    def marginal_covariance(self) -> Any:
        """An operator that is right within each row. It can be cheaper than the one that is right between them."""
        covariance = self.lazy_covariance_matrix
        return covariance.within_rows if isinstance(covariance, EnsembleCovariance) else covariance

    @property
    def variance(self) -> Tensor:
        covariance = self.marginal_covariance
        if not isinstance(covariance, EnsembleCovariance):
            return super().variance
        # Positive by construction, so GPyTorch's rounding up to 1e-6 would only distort it.
        return covariance._diagonal().expand(self.loc.shape).reshape(self.mean.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        if not isinstance(self.lazy_covariance_matrix, EnsembleCovariance):
            return super().log_prob(value)
        # The fast path is exact here, and the other one is dense. Importing BoTorch makes that the default.
        with SETTINGS, fast_computations.log_prob(True):
            return super().log_prob(value)

    def entropy(self) -> Tensor:
        return 0.5 * (self.loc.shape[-1] * math.log(2 * math.pi * math.e) + self.lazy_covariance_matrix.logdet())

    def __getitem__(self, index: Any) -> MultivariateNormal:
        covariance = self.lazy_covariance_matrix
        if self.batch_shape or not isinstance(covariance, EnsembleCovariance):
            return super().__getitem__(index)
        positions = torch.arange(self.loc.numel(), device=self.loc.device).view(self.mean.shape)
        positions = torch.atleast_1d(positions[index])
        flat = positions.flatten()
        if len(flat.unique()) < len(flat):  # Repeats share their diagonal term: no longer low rank + diagonal.
            return super().__getitem__(index)
        root, diag = covariance.factors
        if positions.dim() > 2:
            positions = positions.flatten(1)
        kind = EnsembleNormal if positions.dim() == 1 else MultitaskEnsembleNormal
        result = kind(self.loc[positions], EnsembleCovariance.from_factors(root[flat], diag[flat]))
        if self.log_noise is not None:
            result.log_noise = self.log_noise.flatten()[positions]
        return result


class MultitaskEnsembleNormal(EnsembleNormal, MultitaskMultivariateNormal):
    """q(f) at n inputs for C outputs, interleaved."""


def variance_of(q: MultivariateNormal) -> Tensor:
    """``q.variance`` of any GPyTorch normal, without the rounding up to 1e-6 that would swamp small targets."""
    if isinstance(q, EnsembleNormal) or not q.islazy:
        return q.variance
    diagonal = q.lazy_covariance_matrix.diagonal().clamp_min(torch.finfo(q.loc.dtype).tiny)
    diagonal = torch.broadcast_tensors(diagonal, q.loc)[0]
    if not isinstance(q, MultitaskMultivariateNormal):
        return diagonal
    rows, tasks = q.mean.shape[-2:]
    return diagonal.unflatten(-1, (rows, tasks)) if q._interleaved else diagonal.unflatten(-1, (tasks, rows)).mT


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
    if q.kl_to is not None and (factored := getattr(p, "factored", None)) is not None:
        return q.kl_to(factored)  # As GPyTorch's multitask wrappers ask for it.
    covariance = q.lazy_covariance_matrix
    if not isinstance(covariance, EnsembleCovariance):
        return torch.distributions.kl_divergence(MultivariateNormal(q.loc, covariance), p)
    shape = torch.Size([q.event_shape[0], q.event_shape[1:].numel()])
    root, diag = covariance.factors
    # A prior with one more batch dimension, of the outputs' size, is one for each output. Any other broadcasts.
    per_output = not isinstance(p, MultitaskMultivariateNormal) and p.batch_shape[len(q.batch_shape) :] == shape[1:]
    batch_shape = q.batch_shape if per_output and shape[1] > 1 else torch.broadcast_shapes(q.batch_shape, p.batch_shape)
    prior = FactoredPrior.from_distribution(p, torch.Size([*batch_shape, *shape]), jitter=0.0)
    mean = q.loc.unflatten(-1, shape).expand(*batch_shape, *shape)
    return prior.kl_from(mean, root.unflatten(-2, shape).expand(*mean.shape, -1), diag.unflatten(-1, shape))
