"""Regression noise that depends on the input."""

import math
from typing import Any

from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor
from torch.distributions import Distribution, Normal, StudentT

from .._internal.checks import check_count, check_number, match_targets
from ..distributions import AdditiveNoise
from ..distributions.noise import noise_log_prob
from . import targets
from ._base import HasUnit
from .noise_output import NoiseOutputHooks, NoiseOutputLikelihood, weighted_by_noise
from .protocol import AdditiveObservations, as_observation_model


class HeteroscedasticLikelihood(HasUnit, NoiseOutputLikelihood):
    """Noise whose log variance s(x) is an output of the members.

    Use it with ``noise_outputs=True`` on the model. In training the noise's squared scale is exp s(x).
    In evaluation mode it is b·exp s(x) + c, where b and c start at 1 and almost 0.
    `calibrate` fits them, and the tails, on held-out rows. All are in a unit that `fit` takes from the targets:
    the power of ten nearest to their spread.

    Args:
        num_tasks: The number of targets.
        noise_weighting: β ≥ 0. Each row's training gradient is weighted by its noise variance to the
            power β, relative to the batch. At 0 the members give up on rows that they fit badly at first.
        heavy_tails: Whether the noise is Student-t instead of normal, which also resists outliers. Training
            keeps its degrees of freedom fixed, and maximises Jensen's lower bound on E_q log p(y | f).

    Example:
        >>> HeteroscedasticLikelihood()(torch.zeros(2), log_noise=torch.zeros(2)).stddev
        tensor([1., 1.])
    """

    def __init__(self, num_tasks: int = 1, *, noise_weighting: float = 0.5, heavy_tails: bool = False) -> None:
        super().__init__(check_count("num_tasks", num_tasks), heavy_tails)
        self.num_tasks = int(num_tasks)
        self.noise_weighting = check_number("noise_weighting", noise_weighting)

    def noise(self, log_noise: Tensor | None) -> Tensor:
        """The noise's squared scale, from the members' noise output."""
        if log_noise is None:
            raise ValueError(
                "HeteroscedasticLikelihood needs a noise output. Give the members twice as many outputs as "
                "there are targets, and pass noise_outputs=True to the model."
            )
        noise = super().noise(log_noise)
        return noise * math.exp(2 * self.log_unit) if self.log_unit else noise

    def _typical(self, y: Tensor) -> Tensor:
        return (y - y.nanmean(0)).square().nanmean(0).log().mean().div(2).exp()

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Distribution:
        """p(y | f), given the keyword ``log_noise``."""
        scale = self.noise(kwargs.get("log_noise")).sqrt()
        if self.deg_free is None:
            return Normal(function_samples, scale)
        return StudentT(self.deg_free, function_samples, scale)

    def marginal(self, function_dist: MultivariateNormal, *args: Any, **kwargs: Any) -> MultivariateNormal:
        """The normal with the predictive mean and covariance."""
        variance = AdditiveNoise(self.noise(targets.noise_output(function_dist)), self.deg_free).variance
        noise = DiagLinearOperator(variance.reshape(function_dist.loc.shape))
        return type(function_dist)(function_dist.mean, function_dist.lazy_covariance_matrix + noise)

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        if type(self).forward is not HeteroscedasticLikelihood.forward:
            return as_observation_model(self).expected_log_prob(observations, function_dist, **kwargs)
        mean = function_dist.mean
        y, mask = targets.observed(match_targets(observations, mean))
        squared_error = (y - mean).square() + function_dist.variance
        log_prob = self.weighted_log_prob(squared_error, targets.noise_output(function_dist))
        return _by_row(targets.masked(log_prob, mask), function_dist)

    def weighted_log_prob(self, squared_error: Tensor, log_noise: Tensor | None) -> Tensor:
        """The log density of each error. Only its gradient carries the noise weighting."""
        noise, deg_free = self.noise(log_noise), self.deg_free
        log_prob = noise_log_prob(squared_error, noise, None if deg_free is None else deg_free.detach())
        return weighted_by_noise(log_prob, noise, self.noise_weighting)

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        if type(self).forward is not HeteroscedasticLikelihood.forward:
            return as_observation_model(self).log_marginal(observations, function_dist, **kwargs)
        marginal = self.marginal(function_dist)
        y, mask = targets.observed(match_targets(observations, marginal.mean))
        return _by_row(targets.masked(Normal(marginal.mean, marginal.stddev).log_prob(y), mask), function_dist)


def _by_row(log_probs: Tensor, q: MultivariateNormal) -> Tensor:
    return targets.sum_to((*q.batch_shape, q.event_shape[0]), log_probs)


@as_observation_model.register(HeteroscedasticLikelihood)
class _Heteroscedastic(NoiseOutputHooks, AdditiveObservations):
    @property
    def gradient_is_exact(self) -> bool:
        return not self.likelihood.noise_weighting

    def log_prob(self, y: Any, values: Tensor, log_noise: Tensor | None = None, **kwargs: Any) -> Tensor:
        self.check_outputs(values.shape[-1])
        y, mask = targets.observed(match_targets(y, values[0]))
        return targets.masked(self.likelihood.weighted_log_prob((y - values).square(), log_noise), mask).sum(-1)

    def additive_noise(self, log_noise: Tensor | None, noise: Tensor | None) -> AdditiveNoise:
        return AdditiveNoise(self.likelihood.noise(log_noise), self.likelihood.deg_free)
