"""Letting the members fit what the inducing points leave out, without letting them pass off noise as signal.

Each row is hidden from a few members. In training, the likelihood sees only their mean, so the noise, the kernel and
q(v) are all fitted to an error out of sample. The other members learn from the row, through its site: the Gaussian
observation that has the likelihood's slope and curvature there. For Gaussian noise that is the target itself. The
members' weight w is the coefficient of the regression of the sites on the hidden members' mean.
"""

from typing import Any

import torch
from torch import Tensor

from .._internal.state import Resizable
from ..distributions.moments import Moments
from .locations import scramble

_MEMORY = 20
"""The steps that a running mean spans."""
_MAX_NEGATIVE_SHARE = 0.1
_OPTIMISM = 0.75
"""The kernel's part has fitted each row, and its neighbours' residuals lean the other way for that. The hidden members
learn those, so they look worse than they are by up to the variance of the kernel's part, as in Mallows' Cp. This share
of it is credited to them."""


def hidden_count(num_members: int) -> int:
    """A fifth, but two where they can be spared, so that they have a spread."""
    return max(num_members // 5, 2 if num_members > 3 else 1)


def hidden_members(keys: Tensor, num_members: int) -> Tensor:
    """…×n×1×M: 1 for the members that a row is hidden from, else 0."""
    scores = scramble(scramble(keys).unsqueeze(-1) ^ scramble(1 + torch.arange(num_members, device=keys.device)))
    chosen = scores.topk(hidden_count(num_members), sorted=False).indices
    return torch.zeros_like(scores).scatter(-1, chosen, 1).unsqueeze(-2)


def member_values(members: Moments, basis: Tensor, factor: Tensor) -> Tensor:
    """Each member's outputs times ``factor``, …×n×C×M, from their moments and their `centring_basis`."""
    deviations = members.root @ (len(basis) * basis.T).to(members.root)
    return (members.mean.unsqueeze(-1) + deviations) * factor.unsqueeze(-1)


def mean_of_hidden(values: Tensor, hidden: Tensor) -> Tensor:
    return (values * hidden).sum(-1) / hidden_count(values.shape[-1])


class Evidence(Resizable):
    """Running means over the training steps, one for each output.

    Attributes:
        steps: The training calls so far.
        leftover: r(x).
        leftover_share: r(x)/k(x, x), for the output where it is least.
        sums: With h the members' mean and e the residual of the kernel's part, each weighted by the site's precision:
            h·e, h², and the standard error of a batch's mean of h·e.
    """

    steps: Tensor
    leftover: Tensor
    leftover_share: Tensor
    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("steps", "leftover", "leftover_share", "sums"):
            self.register_buffer(name, torch.zeros(()))

    def reset(self, outputs: int) -> None:
        zero = torch.zeros(())
        self.assign(steps=zero, leftover=torch.zeros(outputs), leftover_share=zero, sums=torch.zeros(3, outputs))

    @property
    def rate(self) -> Tensor:
        return 1 / self.steps.clamp(1, _MEMORY)

    def summary(self) -> tuple[Tensor, Tensor, Tensor]:
        """w, c, and the variance of f that the members account for.

        w is from 0 to 1. It is shrunk as by James and Stein, so it is 0 unless the gain stands out from chance. c is
        the share of the leftover variance that still counts where the members do.
        """
        (product, square, error), leftover = self.sums.double().clamp_min(0), self.leftover.double()
        gain = product - error.square() / product.where(product > 0, 1)
        weight = (gain / square.maximum(gain).where(gain > 0, 1)).clamp_min(0)
        explained = weight.square() * square
        return weight, 1 / (1 + explained / leftover.where(leftover > 0, 1)), explained

    def note(self, name: str, values: Tensor) -> None:
        kept = getattr(self, name)
        values = values.detach().reshape(kept.shape).to(kept)
        kept.lerp_(values.where(values.isfinite(), kept), self.rate)  # A loss scaler lets some steps overflow.


class CrossFit(torch.autograd.Function):
    """From the kernel's part of q (…×n×C) and the members' values (…×n×C×M) to the q that the likelihood sees.

    ``own`` is the variance that comes from q(v).
    """

    @staticmethod
    def forward(
        ctx: Any,
        mean: Tensor,
        variance: Tensor,
        values: Tensor,
        hidden: Tensor,
        weight: Tensor,
        own: Tensor,
        evidence: Evidence,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.evidence, held_out = evidence, mean_of_hidden(values, hidden)
        ctx.save_for_backward(variance, values, hidden, weight, own, held_out)
        return mean + weight * held_out, variance.clone()

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        by_mean, by_variance = slopes
        if by_mean is None:
            return None, by_variance, *[None] * 5
        variance, values, hidden, weight, own, held_out = (part.detach() for part in ctx.saved_tensors)
        slope, total = by_mean.detach(), values.shape[-1]
        precision, count = _precision(slope, by_variance, variance), hidden_count(total)
        # The precision times the site's distance from the kernel's part.
        pull = precision * weight * held_out - slope
        by_values = (precision.unsqueeze(-1) * values - pull.unsqueeze(-1)) * (1 - hidden) / (total - count)

        # A prediction averages all members, so less of their spread reaches it than reaches the mean of a few.
        spread = ((values - held_out.unsqueeze(-1)).square() * hidden).sum(-1) / max(count - 1, 1)
        square = (held_out.square() - spread * (1 / count - 1 / total)).double()
        mass = precision.double().sum(-2, keepdim=True)
        product, chance = (
            ((held_out * pull + _OPTIMISM * precision * own) / mass).sum(-2),
            (held_out * slope / mass).norm(dim=-2),
        )
        ctx.evidence.note("sums", torch.stack([product, (precision * square / mass).sum(-2), chance]))
        return by_mean, by_variance, by_values, *[None] * 4


def _precision(slope: Tensor, by_variance: Tensor | None, variance: Tensor) -> Tensor:
    """The curvature of the loss in each value of f. It is 0 for a value that the loss does not read."""
    # A loss that reads only the mean is taken to be off by about q's standard deviation.
    curvature = slope / variance.sqrt() if by_variance is None else 2 * by_variance.detach()
    read = (slope != 0) | (curvature != 0)
    count = read.sum(-2, keepdim=True).clamp_min(1)
    # Sampled gradients, and objectives other than the ELBO, give many negative values, of about the right size.
    rough = (curvature < 0).sum(-2, keepdim=True) > _MAX_NEGATIVE_SHARE * count
    return torch.where(rough, read * curvature.abs().sum(-2, keepdim=True) / count, curvature.abs())
