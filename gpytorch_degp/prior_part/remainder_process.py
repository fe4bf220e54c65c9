"""q with its remainder, at some rows: a Gaussian process of full rank.

Its covariance between outputs c and c′ at x and x′ is

    ρ(x, x′)·R_c(x)·R_c′(x′) + [c = c′]·g_c(x)·g_c(x′)·k_c(x, x′),

less what any later observations explain. k_c is the prior's covariance given the training rows, and g says how much
of it counts. ρ, the prior's correlation, confines the members' covariance to nearby points. Without it their M − 1
directions would tie each observation to every other place, and be used up after a few.
"""

from dataclasses import dataclass, replace

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from ..distributions.moments import MIN_DIAGONAL, Moments
from .remainder_regression import cross_covariance

MAX_JOINT_SIZE = 10_000
"""The most values in a dense covariance, which then takes 0.8 GB."""
JITTER = 1e-9
"""White noise, relative to the variance before any rows are seen. It exceeds the rounding error of their effect."""


@dataclass(frozen=True)
class Process:
    """The terms of the covariance at n rows, in float64.

    Attributes:
        kernel: The prior's.
        rows: What the kernel reads, …×n×d.
        mean: …×n×C.
        root: R, …×n×C×K.
        prior_std: √k(x, x), …×n.
        explained: k_c(x, x′) is k(x, x′) less the inner product of these: …×1×n×Z, or …×C×n×Z if the outputs differ.
        gate: g, …×n×C.
        own_variance: g²·k_c(x, x), …×n×C.
        scale: A calibration that multiplies the whole covariance.
        observed: Later observations take the inner product of these off the covariance, …×nC×N.
    """

    kernel: Kernel
    rows: Tensor
    mean: Tensor
    root: Tensor
    prior_std: Tensor
    explained: Tensor
    gate: Tensor
    own_variance: Tensor
    scale: Tensor
    observed: Tensor | None = None

    def variance(self) -> Tensor:
        """…×n×C, before ``scale``."""
        variance = before = self.root.square().sum(-1) + self.own_variance
        if self.observed is not None:
            variance = (before - self.observed.square().sum(-1).unflatten(-1, before.shape[-2:])).clamp_min(0)
        return variance + JITTER * before + MIN_DIAGONAL

    def covariance_with(self, other: "Process") -> Tensor:
        """…×nC×mC, with each row's outputs together, before ``scale`` and without white noise."""
        prior = cross_covariance(self.kernel, self.rows, other.rows)
        correlation = prior / (self.prior_std.unsqueeze(-1) * other.prior_std.unsqueeze(-2))
        own = prior.unsqueeze(-3) - self.explained @ other.explained.mT
        own = self.gate.mT.unsqueeze(-1) * own * other.gate.mT.unsqueeze(-2)
        members = self.root.flatten(-3, -2) @ other.root.flatten(-3, -2).mT
        if (num_outputs := self.gate.shape[-1]) == 1:
            covariance = torch.addcmul(own.squeeze(-3), correlation, members)
        else:
            members = members.unflatten(-1, (-1, num_outputs)).unflatten(-3, (-1, num_outputs))
            blocks = own.movedim(-3, -1).diag_embed(dim1=-3, dim2=-1) + correlation[..., None, :, None] * members
            covariance = blocks.flatten(-2).flatten(-3, -2)
        if self.observed is None or other.observed is None:
            return covariance
        return covariance - self.observed @ other.observed.mT

    def covariance(self) -> Tensor:
        """…×nC×nC, before ``scale``."""
        if (size := self.mean.shape[-2:].numel()) > MAX_JOINT_SIZE:
            raise ValueError(
                f"A joint covariance of {size:,} values needs {8 * size**2 / 1e9:,.1f} GB; the limit is "
                f"{MAX_JOINT_SIZE:,} values. For joint samples at many points, use sample_functions."
            )
        return self.covariance_with(self).diagonal_scatter(self.variance().flatten(-2), dim1=-2, dim2=-1)

    def moments(self, like: Moments) -> Moments:
        """Each value's exact mean and variance, in the form of ``like``. The remainder is on the diagonal."""
        root, diag = self.root, self.own_variance + JITTER * (self.root.square().sum(-1) + self.own_variance)
        diag = diag + MIN_DIAGONAL
        if self.observed is not None:
            left = self.variance() / (root.square().sum(-1) + diag)
            root, diag = root * left.sqrt().unsqueeze(-1), diag * left
        shape, dtype = self.mean.shape, like.mean.dtype
        return replace(
            like,
            mean=self.mean.to(dtype),
            root=(root * self.scale.sqrt()).to(dtype).expand(*shape, -1),
            diag=(diag * self.scale).to(dtype).expand(shape),
            log_noise=None if like.log_noise is None else like.log_noise.expand(shape),
        )


def dense_normal(mean: Tensor, covariance: Tensor) -> MultivariateNormal:
    """From a mean (…×n×C) and a covariance (…×nC×nC): single-output for C = 1, multitask otherwise."""
    operator = DenseLinearOperator(covariance.expand(*mean.shape[:-2], -1, -1))
    if mean.shape[-1] == 1:
        return MultivariateNormal(mean.squeeze(-1), operator)
    return MultitaskMultivariateNormal(mean.contiguous(), operator)
