"""Counts, with a logarithmic link."""

from typing import Any

from torch import Tensor
from torch.distributions import Distribution, Poisson

from ..distributions.negative_binomial import NegativeBinomial
from ._base import DispersedLikelihood


class CountLikelihood(DispersedLikelihood):
    """Counts with mean μ = exp f: negative binomial with variance μ + φμ², for the dispersion φ, or else Poisson.

    GPyTorch's `PoissonLikelihood` and `NegativeBinomialLikelihood` work too. Their mean is softplus f, so f has to
    be as large as the counts. Here it stays small, as networks and priors prefer. If a typical count is 500 or more,
    `fit` sets ``log_unit`` to their order of magnitude, and μ = exp(f + log_unit).

    Args:
        overdispersed: Whether to learn φ. Without it, the counts are Poisson.

    Example:
        >>> CountLikelihood(overdispersed=False)(torch.zeros(2)).mean
        tensor([1., 1.])
    """

    def __init__(self, *, overdispersed: bool = True) -> None:
        super().__init__(0.5)
        if not overdispersed:
            self.register_parameter("log_dispersion", None)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Distribution:
        log_mean = self.log_mean(function_samples)
        if self.log_dispersion is None:
            return Poisson(log_mean.exp(), validate_args=False)
        return NegativeBinomial(log_mean, 1 / self.dispersion(kwargs.get("log_noise")))
