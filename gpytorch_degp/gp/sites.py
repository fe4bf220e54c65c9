"""What a likelihood says about f, as one Gaussian observation of each value: its site.

The gradients of E_q log p(y | f) in q's mean and variance define the sites (Khan and Lin, arXiv:1703.04265). For
Gaussian noise they are the targets and the noise themselves.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

_MAX_RESIDUAL = 5.0
_MAX_NEGATIVE_SHARE = 0.1
_STANDARD_ERRORS = 3.0


@dataclass(frozen=True)
class Sites:
    """Each tensor is …×n×C.

    Attributes:
        mean: q's mean.
        variance: q's variance.
        gradient: That of the expected log likelihood in ``mean``.
        precision: Minus twice its gradient in ``variance``, and 0 for a value that the likelihood does not read.
        noisy: …×1×C. Whether the precisions were too often negative to be used, and were replaced by their mean size.
            That happens with sampled gradients, and with objectives other than the ELBO.
    """

    mean: Tensor
    variance: Tensor
    gradient: Tensor
    precision: Tensor
    noisy: Tensor

    @classmethod
    def of(cls, expected_log_prob: Callable[[Tensor, Tensor], Tensor], mean: Tensor, variance: Tensor) -> "Sites":
        """From a function of q's ``mean`` and ``variance`` that gives the terms of E_q log p(y | f)."""
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [part.detach().expand(mean.shape).clone().requires_grad_() for part in (mean, variance)]
            by_mean, by_variance = torch.autograd.grad(-expected_log_prob(*leaves).sum(), leaves)
        return cls.from_gradients(leaves[0].detach(), leaves[1].detach(), by_mean, by_variance)

    @classmethod
    def from_gradients(
        cls, mean: Tensor, variance: Tensor, by_mean: Tensor, by_variance: Tensor | None, *, averaged: bool = False
    ) -> "Sites":
        """From q's moments, and the gradients of a loss that may be known to be ``averaged`` over the rows."""
        # A loss that reads only the mean is taken to be off by about q's standard deviation.
        curvature = by_mean / variance.sqrt() if by_variance is None else 2 * by_variance
        size = curvature.abs()
        read = (size + by_mean.abs()).sign()
        count = read.sum(-2, keepdim=True).clamp_min(1)
        noisy = (curvature < 0).sum(-2, keepdim=True) > _MAX_NEGATIVE_SHARE * count
        typical = size.sum(-2, keepdim=True) / count
        if averaged and by_variance is not None:
            # A sampled curvature's noise grows without limit as q narrows. The Fisher information has none of it.
            fisher = by_mean.square().sum(-2, keepdim=True)
            certain = curvature.sum(-2, keepdim=True) / count - _STANDARD_ERRORS * typical / count.sqrt()
            typical = typical.minimum(fisher.maximum(certain))
        return cls(mean, variance, -by_mean, torch.where(noisy, read * typical, size), noisy)

    @classmethod
    def of_softmax(cls, logits: Tensor, labels: Tensor, temperature: Tensor, weight: Tensor) -> "Sites":
        """At known ``logits``, …×n×C, from the ``labels``, …×n, of rows with this ``weight``, …×n×1.

        The precision is the Hessian's diagonal times C/(C − 1). That makes a Newton step of all logits at once exact
        where the classes are equally likely, although each logit also moves the others' probabilities.
        """
        probs, count = (logits / temperature).softmax(-1), logits.shape[-1]
        gradient = weight * (one_hot(labels, count) - probs) / temperature
        precision = weight * probs * (1 - probs) * count / (count - 1) / temperature**2
        return cls(logits, torch.zeros_like(logits), gradient, precision, torch.zeros_like(probs[..., :1, :]).bool())

    def bounded(self) -> "Sites":
        """With positive precisions. Under a heavy tail an outlier has almost none, which would put its site far off."""
        tiny = torch.finfo(torch.float32).tiny
        typical, squares = self.precision.mean(-2, keepdim=True).clamp_min(tiny), self.gradient.square()
        dispersion = (squares.mean(-2, keepdim=True) / typical).clamp_min(tiny)
        least = (squares / (_MAX_RESIDUAL**2 * dispersion)).maximum(1e-9 * typical)
        return Sites(self.mean, self.variance, self.gradient, self.precision.maximum(least), self.noisy)

    @property
    def observed(self) -> Tensor:
        """The value that each site observes. It needs `bounded` precisions."""
        return self.mean + self.gradient / self.precision

    def misfit(self) -> Tensor:
        """The mean squared distance from q's mean to the observed values, weighted by their precisions."""
        return (self.gradient.square() / self.precision).sum() / self.precision.sum()

    def spread(self) -> Tensor:
        """As `misfit`, for a constant in place of q's mean."""
        observed = self.observed
        center = (self.precision * observed).sum(-2, keepdim=True) / self.precision.sum(-2, keepdim=True)
        return (self.precision * (observed - center).square()).sum() / self.precision.sum()
