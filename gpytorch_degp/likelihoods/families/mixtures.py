"""The weight in a mixture of two parts: a zero and an amount, or one mode and another."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...distributions.normals import Normals, hermite

Moments = tuple[Tensor, Tensor, Tensor]
"""The mean, the epistemic variance and the aleatoric variance."""


def log_weights(logits: Tensor, exposure: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """log(1 − p) and log p, for p = sigmoid(``logits``). Each unit of ``exposure`` is another trial."""
    if exposure is None:
        return -softplus(logits), -softplus(-logits)
    log_first = -exposure * softplus(logits)
    return log_first, (-log_first.expm1()).clamp_min(torch.finfo(logits.dtype).tiny).log()


class MixingWeight:
    """The probability p of a mixture's second part, averaged over the posterior of its logit.

    Attributes:
        log_first: log E[1 − p].
        log_second: log E[p].
    """

    def __init__(self, logits: Normals, exposure: Tensor | None = None) -> None:
        values, log_nodes = (part.flatten(0, 1) for part in logits.grid(*hermite(20)))
        log_first, log_second = log_weights(values, exposure)
        self.log_first, self.log_second = ((log_nodes + part).logsumexp(0) for part in (log_first, log_second))
        self._variance = (log_nodes.exp() * (log_second.exp() - self.log_second.exp()).square()).sum(0)

    def moments(self, first: Moments, second: Moments) -> Moments:
        """The mixture's, from those of its parts. The variance of p is epistemic, and the draw of a part aleatoric."""
        p, gap = self.log_second.exp(), second[0] - first[0]
        squared_gap = gap.square() + first[1] + second[1]
        bernoulli = (p * (1 - p) - self._variance).clamp_min(0)
        return (
            first[0] + p * gap,
            (1 - p).square() * first[1] + p.square() * second[1] + self._variance * squared_gap,
            (1 - p) * first[2] + p * second[2] + bernoulli * squared_gap,
        )
