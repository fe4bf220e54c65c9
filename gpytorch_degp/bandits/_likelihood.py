"""The likelihood of bandit feedback, which shows one of a row's outputs."""

import math
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.distributions import Normal

MIN_NOISE = 0.01
"""The floor on the noise variance of standardised rewards. Members that fit every row would take it to 0."""


class _ChosenNormal(Normal):
    """A normal for each action, which scores (action, reward) pairs."""

    def log_prob(self, value: Tensor) -> Tensor:
        return _chosen(super().log_prob(value[..., 1:].to(self.loc)), value)


def _chosen(values: Tensor, pairs: Tensor) -> Tensor:
    return values.gather(-1, pairs[..., :1].long().expand(*values.shape[:-1], 1)).squeeze(-1)


class ChosenActionLikelihood(Likelihood):
    """reward ~ N(f(x)[action], σ²). Targets are n×2: the action, then the reward.

    Args:
        num_actions: The model's number of outputs.
        noise: σ², or None to learn it. Actions share it: one whose first few rewards agree would otherwise
            seem noiseless, and never be tried again.
    """

    def __init__(self, num_actions: int, noise: float | None) -> None:
        super().__init__()
        self.num_tasks = num_actions
        self._floor = MIN_NOISE if noise is None else 0.0
        self.raw_noise = nn.Parameter(torch.tensor(math.log(noise or 0.3)), requires_grad=noise is None)

    @property
    def noise(self) -> Tensor:
        return self.raw_noise.exp() + self._floor

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Normal:
        return _ChosenNormal(function_samples, self.noise.sqrt(), validate_args=False)

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        spread = _chosen(function_dist.variance / (2 * self.noise), observations)
        return self.forward(function_dist.mean).log_prob(observations) - spread
