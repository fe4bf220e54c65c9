"""A gate chooses between two laws: a zero or an amount, or one mode or another."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...distributions.normals import Normals, hermite

Moments = tuple[Tensor, Tensor, Tensor]
"""The mean, the epistemic variance and the aleatoric variance."""


class Gate:
    """Open with the probability σ(g), averaged over the posterior of g. Each unit of ``exposure`` is another chance.

    Attributes:
        doubt: The posterior variance of that probability.
    """

    def __init__(self, logits: Normals, exposure: Tensor | None = None) -> None:
        values, log_weights = (part.flatten(0, 1) for part in logits.grid(*hermite(20)))
        log_shut, log_open = log_chances(values, exposure)
        self.log_open, self.log_shut = ((log_weights + part).logsumexp(0) for part in (log_open, log_shut))
        self.open = self.log_open.exp()
        self.doubt = (log_weights.exp() * (log_open.exp() - self.open).square()).sum(0)

    def moments(self, opened: Moments, shut: Moments) -> Moments:
        share, gap = self.open, opened[0] - shut[0]
        coin = (share * (1 - share) - self.doubt).clamp_min(0)
        square, both = gap.square() + opened[1] + shut[1], share.square() * opened[1] + (1 - share).square() * shut[1]
        return (
            shut[0] + share * gap,
            both + self.doubt * square,
            share * opened[2] + (1 - share) * shut[2] + coin * square,
        )


def log_chances(logits: Tensor, exposure: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The log probabilities that a gate is shut and that it is open."""
    if exposure is None:
        return -softplus(logits), -softplus(-logits)
    log_shut = -exposure * softplus(logits)
    return log_shut, (-log_shut.expm1()).clamp_min(torch.finfo(logits.dtype).tiny).log()
