"""q with a prior part, at some rows: a Gaussian process of full rank.

Every way in which the prior reaches a prediction gives one of these. Its covariance between outputs c and c′ at x and
x′ is

    ρ(x, x′)·R_c(x)·R_c′(x′) + [c = c′]·(g_c(x)·g_c(x′)·k_c(x, x′) + u_c(x)·u_c(x′)),

less what any later observations explain. k_c is the prior's covariance given the training rows or the inducing values,
and g says how much of it counts. u is the uncertainty that the inducing values carry. ρ, the prior's correlation,
confines the members' covariance to nearby points. Without it their M − 1 directions would tie each observation to every
other place, and be used up after a few. Under a multitask kernel, k and u join the outputs too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from ..distributions.moments import Moments
from .regression import cross_covariance

MAX_JOINT_SIZE = 10_000
"""The most values in a dense covariance, which then takes 0.8 GB."""
JITTER = 1e-9
"""White noise, relative to the variance before any rows are seen. It exceeds the rounding error of their effect."""

_TINY = 1e-200
ROW_DIMS = {"rows": -2, "root": -3, "prior_std": -1, "explained": -2, "gate": -2, "carried": -2}
"""What the covariance with a row depends on, and each term's dimension of rows."""
_ALL_ROW_DIMS = {**ROW_DIMS, "mean": -2, "own_variance": -2, "observed": -2}


class Covariance(Protocol):
    """From two sets of rows to the prior's covariance, in the form of `PriorValues.block`."""

    @property
    def lead(self) -> torch.Size: ...

    def __call__(self, x1: Tensor, x2: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class KernelCovariance:
    """That of a kernel with one output."""

    kernel: Kernel
    lead = torch.Size()

    def __call__(self, x1: Tensor, x2: Tensor) -> Tensor:
        return cross_covariance(self.kernel, x1, x2).unsqueeze(-3)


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
        own_variance: g²·k_c(x, x) + ‖u_c(x)‖², …×n×C.
        scale: A calibration that multiplies the whole covariance.
        observed: Later observations take the inner product of these off the covariance, …×nC×N.
        carried: u, in the form of ``explained``.
    """

    kernel: Covariance
    rows: Tensor
    mean: Tensor
    root: Tensor
    prior_std: Tensor
    explained: Tensor
    gate: Tensor
    own_variance: Tensor
    scale: Tensor
    observed: Tensor | None = None
    carried: Tensor | None = None

    def take(self, positions: Tensor) -> "Process":
        """At some of the rows."""
        count, terms = self.rows.shape[-2], {}
        for name, dim in _ALL_ROW_DIMS.items():
            if (term := getattr(self, name)) is not None:
                terms[name] = term.unflatten(dim, (count, -1)).index_select(dim - 1, positions).flatten(dim - 1, dim)
        return replace(self, **terms)

    @staticmethod
    def join(parts: Sequence["Process"]) -> "Process":
        present = {name: dim for name, dim in _ALL_ROW_DIMS.items() if getattr(parts[0], name) is not None}
        terms: dict[str, Any] = {
            name: torch.cat([getattr(q, name) for q in parts], dim) for name, dim in present.items()
        }
        return replace(parts[0], **terms)

    @staticmethod
    def shared(prior: Tensor, count: int) -> Tensor:
        """The mean over the outputs of the prior's covariance, …×n×m, where n is ``count``."""
        if (tasks := prior.shape[-2] // count) == 1:
            return prior.mean(-3)
        blocks = prior.squeeze(-3).unflatten(-1, (-1, tasks)).unflatten(-3, (-1, tasks))
        return blocks.diagonal(dim1=-3, dim2=-1).mean(-1)

    def variance(self) -> Tensor:
        """…×n×C, before ``scale``."""
        variance = before = self.root.square().sum(-1) + self.own_variance
        if self.observed is not None:
            variance = (before - self.observed.square().sum(-1).unflatten(-1, before.shape[-2:])).clamp_min(0)
        return variance + JITTER * before + _TINY

    def covariance_with(self, other: "Process") -> Tensor:
        """…×nC×mC, with each row's outputs together, before ``scale`` and without white noise."""
        prior, (count, num_outputs) = self.kernel(self.rows, other.rows), self.gate.shape[-2:]
        correlation = self.shared(prior, count) / (self.prior_std.unsqueeze(-1) * other.prior_std.unsqueeze(-2))
        multitask = prior.shape[-2] != count
        first, second = (q.gate.flatten(-2).unsqueeze(-2) if multitask else q.gate.mT for q in (self, other))
        own = first.unsqueeze(-1) * (prior - self.explained @ other.explained.mT) * second.unsqueeze(-2)
        if self.carried is not None and other.carried is not None:
            own = own + self.carried @ other.carried.mT
        members = self.root.flatten(-3, -2) @ other.root.flatten(-3, -2).mT
        if num_outputs == 1:
            covariance = torch.addcmul(own.squeeze(-3), correlation, members)
        else:
            members = members.unflatten(-1, (-1, num_outputs)).unflatten(-3, (-1, num_outputs))
            own = (
                own.squeeze(-3)
                if multitask
                else own.movedim(-3, -1).diag_embed(dim1=-3, dim2=-1).flatten(-2).flatten(-3, -2)
            )
            covariance = own + (correlation[..., None, :, None] * members).flatten(-2).flatten(-3, -2)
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

    def mean_covariance(self) -> Tensor:
        """n×n: the covariance between the rows, averaged over the outputs, before ``scale``."""
        count = len(self.rows)

        def gram(factor: Tensor) -> Tensor:
            """Of G×nT×Z, averaged over the G and the T."""
            rows = factor.unflatten(1, (count, -1)).movedim(1, 0).flatten(1, 2)
            return rows.flatten(1) @ rows.flatten(1).T / rows.shape[1]

        prior, gate = self.shared(self.kernel(self.rows, self.rows), count), self.gate.square().mean(-1).sqrt()
        covariance = gate.outer(gate) * (prior - gram(self.explained))
        covariance += prior / self.prior_std.outer(self.prior_std) * gram(self.root.flatten(0, 1)[None].double())
        if self.carried is not None:
            covariance += gram(self.carried)
        return covariance if self.observed is None else covariance - gram(self.observed.unsqueeze(0))

    def moments(self, dtype: torch.dtype) -> Moments:
        """Each value's exact mean and variance. All but the members' covariance is on the diagonal."""
        root, spread = self.root, self.root.square().sum(-1)
        diag = self.own_variance + (JITTER * (spread + self.own_variance) + _TINY)
        if self.observed is not None:
            left = self.variance() / (spread + diag)
            root, diag = root * left.sqrt().unsqueeze(-1), diag * left
        shape, diag = self.mean.shape, (diag * self.scale).to(dtype).clamp_min(torch.finfo(dtype).tiny)
        return Moments(
            self.mean.to(dtype), (root * self.scale.sqrt()).to(dtype).expand(*shape, -1), diag.expand(shape), None
        )


def dense_normal(mean: Tensor, covariance: Tensor) -> MultivariateNormal:
    """From a mean (…×n×C) and a covariance (…×nC×nC): single-output for C = 1, multitask otherwise."""
    operator = DenseLinearOperator(covariance.expand(*mean.shape[:-2], -1, -1))
    if mean.shape[-1] == 1:
        return MultivariateNormal(mean.squeeze(-1), operator)
    return MultitaskMultivariateNormal(mean.contiguous(), operator)
