"""Normal or Student-t noise whose log variance is an output of the members."""

import math

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from ..distributions.surrogates import scale_gradient
from .calibration import CalibrationHooks

LOG_NOISE_RANGE = (-16.0, 16.0)
"""Far from the data a noise output can be anything. These bounds keep its exponential usable."""
_UNCALIBRATED = {"log_scale": 0.0, "log_offset": LOG_NOISE_RANGE[0], "raw_deg_free": math.log(6.0)}


class NoiseOutputLikelihood(Likelihood):
    """The noise's squared scale is exp s(x) in training, and b·exp s(x) + c in evaluation mode.

    s is the members' noise output. `calibrate` fits b and c, which start at 1 and almost 0, and the Student-t's tails.
    """

    reads_log_noise = True

    def __init__(self, num_outputs: int, heavy_tails: bool) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.empty(num_outputs))
        self.log_offset = nn.Parameter(torch.empty(num_outputs))
        self.raw_deg_free = nn.Parameter(torch.empty(())) if heavy_tails else None
        self.reset_calibration()

    @property
    def deg_free(self) -> Tensor | None:
        """The Student-t's degrees of freedom, or None for normal noise. Above 2, so that a variance exists."""
        return None if self.raw_deg_free is None else 2.5 + self.raw_deg_free.clamp_max(5).exp()

    def raw_noise(self, log_noise: Tensor) -> Tensor:
        """exp s(x)."""
        return log_noise.clamp(*LOG_NOISE_RANGE).exp()

    def noise(self, log_noise: Tensor | None) -> Tensor:
        """The noise's squared scale. Without a noise output s is 0, and training learns b."""
        raw = self.raw_noise(torch.zeros_like(self.log_scale) if log_noise is None else log_noise)
        return raw if self.training and log_noise is not None else self.log_scale.exp() * raw + self.log_offset.exp()

    def reset_calibration(self) -> None:
        for name, parameter in self.named_parameters():
            if name in _UNCALIBRATED and parameter.requires_grad:
                parameter.data.fill_(_UNCALIBRATED[name])


class NoiseOutputHooks(CalibrationHooks):
    def calibration_start(self, log_noise: Tensor | None) -> dict[str, Tensor]:
        """The offset c is almost 0 after training, where it has no gradient. Start it near the typical noise."""
        return {} if log_noise is None else {"log_offset": self.likelihood.raw_noise(log_noise).log().mean((0, 1)) - 1}

    def forget_calibration(self) -> None:
        self.likelihood.reset_calibration()


def weighted_by_noise(log_prob: Tensor, noise: Tensor, power: float, dim: int | None = None) -> Tensor:
    """``log_prob``, with each gradient weighted by the noise to this ``power``, relative to the mean along ``dim``.

    This is β-NLL. Without it the members give up on rows that they fit badly at first, by calling them noisy.
    """
    weight = noise.detach() ** power
    return scale_gradient(log_prob, weight / weight.mean(dim, keepdim=True))
