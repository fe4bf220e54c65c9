"""Bases for this package's own likelihoods."""

import math
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from torch import Tensor
from torch.distributions import Distribution

from .._internal.settings import StoresSettings
from ..formats.likelihoods import add_log_unit
from .protocol import as_observation_model
from .targets import noise_output

_LOG_RANGE = 30.0  # Far from the data, or early in training, an output can be anything.
_WITHIN_REACH = 2.5 * math.log(10)


class HasUnit(StoresSettings):
    """A likelihood that takes the targets' order of magnitude on itself, so that the members' outputs stay near 0.

    Attributes:
        log_unit: The logarithm of the power of ten that brings a typical target to between 0.5 and 5.
    """

    _adopted_settings = ("log_unit",)
    log_unit = 0.0

    def _typical(self, y: Tensor) -> Tensor:
        return y[y > 0].log().mean().exp()

    def adapt(self, y: Tensor) -> None:
        """Take the unit from the training targets. `fit` does; in a loop of your own, call it before the first step."""
        size = float(self._typical(y.double()))
        self.log_unit = math.floor(math.log10(2 * size)) * math.log(10) if 0 < size < math.inf else 0.0

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        add_log_unit(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class ForwardLikelihood(Likelihood):
    """Gives GPyTorch's own objectives the same checked, joint expectations that `FunctionalELBO` gets."""

    through_protocol = True
    reads_log_noise = False

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        return as_observation_model(self).expected_log_prob(observations, function_dist, **kwargs)

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        return as_observation_model(self).log_marginal(observations, function_dist, **kwargs)

    def marginal(self, function_dist: MultivariateNormal, *args: Any, **kwargs: Any) -> Distribution:
        """One distribution for each sample of f, as in GPyTorch."""
        if self.reads_log_noise:
            kwargs.setdefault("log_noise", noise_output(function_dist))
        return super().marginal(function_dist, *args, **kwargs)


class DispersedLikelihood(HasUnit, ForwardLikelihood):
    """One target for each function value, with a dispersion that is learned, and may depend on the input."""

    elementwise = reads_log_noise = True

    def __init__(self, dispersion: float) -> None:
        super().__init__()
        self.log_dispersion = torch.nn.Parameter(torch.tensor([math.log(dispersion)]))

    def adapt(self, y: Tensor) -> None:
        """Take the unit from the training targets, unless members reach their logarithm without one."""
        super().adapt(y)
        if abs(self.log_unit) < _WITHIN_REACH:  # Then f stays the logarithm itself, which callers may rely on.
            self.log_unit = 0.0

    def log_mean(self, values: Tensor) -> Tensor:
        return values.clamp(-_LOG_RANGE, _LOG_RANGE) + self.log_unit

    def dispersion(self, log_noise: Tensor | None = None) -> Tensor:
        """With ``noise_outputs=True`` on the model, the members' noise output adds to its logarithm."""
        logarithm = self.log_dispersion if log_noise is None else self.log_dispersion + log_noise
        return logarithm.clamp(-12, 8).exp()
