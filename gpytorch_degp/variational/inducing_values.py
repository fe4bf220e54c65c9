"""q(v), the whitened Gaussian of an SVGP, read from and written to GPyTorch's variational distributions."""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import torch
from gpytorch.distributions import Delta, Distribution, MultivariateNormal
from gpytorch.variational import CholeskyVariationalDistribution, _VariationalDistribution
from linear_operator.operators import CholLinearOperator, DiagLinearOperator, TriangularLinearOperator
from torch import Tensor
from torch.distributions import kl_divergence, register_kl

from .._internal.state import assign

_FIRST_MEAN_STD = 1e-6
"""At a mean of exactly 0, the points and the kernel would have no gradient in the first step."""


class InducingValues(NamedTuple):
    """v ~ N(mean, root·rootᵀ), whose prior is N(0, I). ``lead`` is the shape of a batch of GPs.

    Attributes:
        mean: ``lead``×C×m. Under a multitask kernel the outputs are interleaved, as ``lead``×1×mC.
        root: Lower triangular, ``lead``×C×m×m, or with 1 for C if the outputs share it. None for a point mass.
    """

    mean: Tensor
    root: Tensor | None

    @classmethod
    def of(cls, distribution: _VariationalDistribution, lead: torch.Size) -> "InducingValues":
        if type(distribution) is CholeskyVariationalDistribution:  # Its own call builds three objects that go unused.
            mean, root = distribution.variational_mean, distribution.chol_variational_covar.tril()
        elif isinstance(q := distribution(), MultivariateNormal):
            mean, root = q.mean, q.lazy_covariance_matrix.cholesky().to_dense()
        else:
            return cls(_for_each(q.mean, lead, 1), None)
        return cls(_for_each(mean, lead, 1), _for_each(root, lead, 2))

    def to(self, dtype: torch.dtype) -> "InducingValues":
        return InducingValues(self.mean.to(dtype), None if self.root is None else self.root.to(dtype))

    def project(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """From φ (``lead``×G×n×m) to the mean of φᵀv (``lead``×C×n), and a root of its covariance shaped as φ."""
        carried = features[..., :0] if self.root is None else features @ self.root
        if features.shape[-3] == 1:
            return self.mean @ features.squeeze(-3).mT, carried
        return (features @ self.mean.unsqueeze(-1)).squeeze(-1), carried

    def kl(self) -> Tensor:
        """KL(q(v) ‖ N(0, I)) for each GP of a batch. For a point mass it is −log p(v), as in GPyTorch."""
        if self.root is None:
            return -torch.distributions.Normal(0.0, 1.0).log_prob(self.mean).sum((-2, -1))
        per_value = self.mean.square() - self.root.diagonal(dim1=-2, dim2=-1).square().log() - 1
        return (per_value.sum(-1) + self.root.square().sum((-2, -1))).sum(-1) / 2


def _for_each(values: Tensor, lead: torch.Size, event_dims: int) -> Tensor:
    event = values.shape[-event_dims:]
    if lead and values.shape[:-event_dims].numel() != lead.numel():
        values = values.expand(*lead, *event)
    return values.reshape(*lead, -1, *event)


class _WhitePrior(MultivariateNormal):
    """p(v) = N(0, I). The KL to it from the strategy's own q(v) is the strategy's, which includes the members' terms.

    GPyTorch's multitask wrappers take the KL between these two distributions, and never ask the strategy itself.
    """

    strategy_kl: Callable[[], Tensor]
    distribution: _VariationalDistribution


def whitened_prior(distribution: _VariationalDistribution, kl: Callable[[], Tensor]) -> MultivariateNormal:
    zeros = torch.zeros(distribution.shape(), dtype=distribution.dtype, device=distribution.device)
    prior = _WhitePrior(zeros, DiagLinearOperator(zeros + 1))
    prior.strategy_kl, prior.distribution = kl, distribution
    return prior


def whitened_posterior(distribution: _VariationalDistribution) -> Distribution:
    q = distribution()
    q.source = distribution
    return q


@register_kl(MultivariateNormal, _WhitePrior)
@register_kl(Delta, _WhitePrior)
def _kl_to_white_prior(q: Distribution, p: _WhitePrior) -> Tensor:
    if vars(q).get("source") is p.distribution:
        return p.strategy_kl()
    return kl_divergence(q, MultivariateNormal(p.mean, p.lazy_covariance_matrix))


def resize(distribution: CholeskyVariationalDistribution, batch_shape: torch.Size, size: int, shared: bool) -> None:
    """Give it these shapes, at the prior. With ``shared``, the whole batch has one covariance."""
    distribution.num_inducing_points, distribution.batch_shape = size, batch_shape
    root = torch.eye(size).expand(*(() if shared else batch_shape), -1, -1)
    assign(distribution, variational_mean=torch.zeros(*batch_shape, size), chol_variational_covar=root)
    leave_zero(distribution)


@torch.no_grad()
def leave_zero(distribution: _VariationalDistribution) -> None:
    """If the mean is exactly 0, move it slightly. Each of GPyTorch's classes has the mean's parameter first."""
    if not (mean := next(distribution.parameters())).is_meta and not mean.any():
        noise = torch.randn(mean.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        mean.data.copy_(_FIRST_MEAN_STD * noise)


@torch.no_grad()
def write(distribution: _VariationalDistribution, mean: Tensor, root: Tensor) -> None:
    """Set it to N(mean, root·rootᵀ), or to the nearest that its class can hold."""
    mean = mean.reshape(distribution.shape())
    if type(distribution) is CholeskyVariationalDistribution:
        own = distribution.chol_variational_covar
        distribution.variational_mean.data.copy_(mean)
        own.data.view(-1, *own.shape[-2:]).copy_(root)
        return
    root = root.expand(distribution.batch_shape.numel(), -1, -1).reshape(*mean.shape, -1)
    exact = copy(distribution)  # It shares the parameters.
    exact.mean_init_std = 0.0
    with torch.random.fork_rng([mean.device] if mean.is_cuda else []):
        exact.initialize_variational_distribution(
            MultivariateNormal(mean, CholLinearOperator(TriangularLinearOperator(root)))
        )


def restart(distribution: _VariationalDistribution) -> None:
    """Go back to the prior."""
    like = next(distribution.parameters())
    write(distribution, torch.zeros_like(like), torch.eye(like.shape[-1]).to(like).unsqueeze(0))
    leave_zero(distribution)
