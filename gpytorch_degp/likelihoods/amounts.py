"""Positive amounts, such as prices, durations and claims, which may also be exactly zero."""

from typing import Any

from gpytorch.likelihoods import Likelihood
from torch import Tensor
from torch.distributions import Gamma, LogNormal

from ..distributions.zero_inflated import ZeroInflated
from ._base import DispersedLikelihood, ForwardLikelihood
from .protocol import as_observation_model


class LogNormalLikelihood(DispersedLikelihood):
    """log y ~ N(f, σ²). The dispersion is σ², and exp f is the median, in the unit that `fit` takes from the targets.

    Example:
        >>> LogNormalLikelihood()(torch.zeros(4)).sample().shape
        torch.Size([4])
    """

    def __init__(self) -> None:
        super().__init__(0.5)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> LogNormal:
        return LogNormal(
            function_samples + self.log_unit, self.dispersion(kwargs.get("log_noise")).sqrt(), validate_args=False
        )


class GammaLikelihood(DispersedLikelihood):
    """y ~ Gamma with mean exp f and variance φ·(exp f)², for the dispersion φ, in the unit that `fit` takes from y.

    The logarithm of that unit is ``log_unit``. It is 0 if a typical target is between 0.005 and 500. With
    ``noise_outputs=True`` on the model and twice the outputs, φ depends on the input. Both hold for
    `LogNormalLikelihood` and `CountLikelihood` too.

    Example:
        >>> GammaLikelihood()(torch.zeros(2)).mean.detach()
        tensor([1., 1.])
    """

    def __init__(self) -> None:
        super().__init__(0.5)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Gamma:
        shape = 1 / self.dispersion(kwargs.get("log_noise"))
        return Gamma(shape, shape / self.log_mean(function_samples).exp(), validate_args=False)


class ZeroInflatedLikelihood(ForwardLikelihood):
    """y is 0 with probability sigmoid(g), and otherwise follows ``base`` at f. The members give two outputs: f, g.

    Args:
        base: A likelihood of positive amounts or of counts, with one output. By default, `GammaLikelihood`.

    Example:
        >>> ZeroInflatedLikelihood(GammaLikelihood())(torch.zeros(1, 2)).mean.detach()
        tensor([0.5000])
    """

    num_outputs = 2

    def __init__(self, base: Likelihood | None = None) -> None:
        super().__init__()
        if not isinstance(base, Likelihood | None):
            raise TypeError(f"Expected base to be a likelihood such as GammaLikelihood(), got {base!r}.")
        self.base = GammaLikelihood() if base is None else base
        self.reads_log_noise = as_observation_model(self.base).reads_log_noise

    def adapt(self, y: Tensor) -> None:
        """Let the base take its unit from the training targets."""
        as_observation_model(self.base).adapt(y)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> ZeroInflated:
        if kwargs.get("log_noise") is not None:
            kwargs["log_noise"] = kwargs["log_noise"][..., 0]
        values, zero_logits = function_samples.unbind(-1)
        outcome = ZeroInflated(self.base.forward(values, *args, **kwargs), zero_logits)
        if outcome.base_support.lower < 0:
            raise ValueError(
                f"Expected a base likelihood of counts or positive amounts, got a {type(outcome.base).__name__}."
            )
        return outcome
