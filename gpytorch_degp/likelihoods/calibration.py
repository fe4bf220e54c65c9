"""What calibration asks of a likelihood."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from ..distributions import Marginals


class ResidualFit(Protocol):
    """What a likelihood fits to the residuals of training rows, as held-out rows are too few to show it."""

    def with_noise_shape(self, marginals: Marginals, y: Tensor, weight: Tensor) -> Likelihood | None:
        """A copy of the likelihood whose noise has the shape of these rows' residuals, if that is clearly another."""

    def adopt(self, other: Likelihood, better: Sequence[bool] | None = None) -> None:
        """Take over that copy's noise, for all targets or for those where it is ``better``."""

    def match_mean(self, marginals: Marginals, y: Tensor, weight: Tensor) -> None:
        """Adjust a long tail, so that these rows' average prediction is near their average target."""


class CalibrationHooks:
    """The part of an `ObservationModel` that `calibrate` uses. The defaults suit any likelihood."""

    likelihood: Any

    def calibration_parameters(self) -> dict[str, nn.Parameter]:
        """What `calibrate` fits. A matrix, such as mixing weights, is part of the model rather than of its noise."""
        return {name: p for name, p in self.likelihood.named_parameters() if p.requires_grad and p.dim() < 2}

    def calibration_start(self, log_noise: Tensor | None) -> dict[str, Tensor]:
        """Values to start from, for parameters that have no gradient at their own."""
        return {}

    def calibration_unit(self, name: str, value: Tensor) -> Tensor:
        """The step in a raw parameter that changes what it stands for by about its own size, whatever that is."""
        constraint = self.likelihood.constraint_for_parameter_name(name)
        if constraint is None or not constraint.enforced or constraint.upper_bound.isfinite().any():
            # Any other may go through a softplus, which is linear above 1.
            return torch.ones_like(value) if "log_" in name else value.clamp_min(1)
        with torch.enable_grad():
            above = constraint.transform(raw := value.detach().requires_grad_()) - constraint.lower_bound
            return (above.detach() / torch.autograd.grad(above.sum(), raw)[0]).nan_to_num(1, 1, 1).clamp_min(1)

    def forget_calibration(self) -> None:
        """Reset the parameters that only calibration moves, as further training would not correct them."""

    def residual_fit(self) -> ResidualFit | None:
        """None, unless the likelihood has something to fit to a trained model's residuals."""
        return None
