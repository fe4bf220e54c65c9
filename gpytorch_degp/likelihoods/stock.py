"""Closed forms for GPyTorch's own likelihoods, and guards against their silently wrong numbers."""

import math
from typing import Any, Literal

import torch
from gpytorch import likelihoods
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from torch import Tensor
from torch.distributions import Distribution, Normal

from .._internal.checks import match_targets
from ..distributions import AdditiveNoise, Marginals
from ..distributions.noise import noise_log_prob
from ..distributions.normal import variance_of
from . import targets
from .classes import ClassObservations
from .protocol import AdditiveObservations, ObservationModel, as_observation_model

DEFAULT_NOISE_FLOOR = 1e-4
"""GPyTorch's."""


@as_observation_model.register(likelihoods.GaussianLikelihood)
class _Gaussian(AdditiveObservations):
    @property
    def num_outputs(self) -> int:
        return 1

    def _other_outputs(self, num_outputs: int) -> str:
        return (
            f"Use MultitaskGaussianLikelihood(num_tasks={num_outputs}) for several targets, or "
            f"TemperedSoftmaxLikelihood({num_outputs}) for classes. For a value at each position, give the outputs "
            "a channel dimension of size 1."
        )

    def adapt(self, y: Tensor, weight: Tensor | None = None) -> None:
        """Refuse targets so small that GPyTorch's default floor on the noise exceeds their variance.

        `fit` has lowered that floor by now, if it can put the model in the targets' units.
        """
        y = (y if weight is None else y[weight.to(y.device) > 0]).double()
        floors = [c.lower_bound.max().item() for name, c in self.likelihood.named_constraints() if "noise" in name]
        by_default = bool(floors) and math.isclose(min(floors), DEFAULT_NOISE_FLOOR, rel_tol=1e-6)
        if by_default and len(y) > 1 and y.dim() <= 2 and 0 < (variance := y.var(0).min().item()) < DEFAULT_NOISE_FLOOR:
            raise ValueError(
                f"A target's variance is {variance:.2g}, and this {self.name}'s noise cannot fall below "
                f"{DEFAULT_NOISE_FLOOR:g}, so its intervals would be far too wide. Standardise the targets, or use "
                "TargetLikelihood(y), which takes them in any unit."
            )

    def _variance(self, num_rows: int, noise: Tensor | None = None) -> Tensor:
        """The noise's variance, to broadcast against a model's mean."""
        return self.likelihood.noise if noise is None else noise

    def _log_density(self, y: Any, mean: Tensor, like: Tensor, spread: Tensor | None, noise: Tensor) -> Tensor:
        y, mask = targets.observed(match_targets(y, like))
        squared_error = (y - mean).square() if spread is None else (y - mean).square() + spread
        return targets.masked(noise_log_prob(squared_error, noise), mask)

    def conditional(self, values: Tensor, log_noise: Tensor | None = None, **kwargs: Any) -> Distribution:
        return Normal(values.squeeze(-1), self._variance(values.shape[-2], **kwargs).sqrt(), validate_args=False)

    def log_prob(self, y: Any, values: Tensor, log_noise: Tensor | None = None, **kwargs: Any) -> Tensor:
        self.check_outputs(values.shape[-1])
        f, noise = values.squeeze(-1), self._variance(values.shape[-2], **kwargs)
        return targets.sum_to(values.shape[:-1], self._log_density(y, f, f[0], None, noise))

    def _expected_log_prob(self, y: Any, q: MultivariateNormal, **kwargs: Any) -> Tensor:
        if targets.noise_output(q) is not None:
            raise ValueError(
                f"The model has noise_outputs=True, but {self.name} would not train that output. Use "
                "HeteroscedasticLikelihood or TargetLikelihood."
            )
        stock = type(self.likelihood).expected_log_prob is likelihoods._GaussianLikelihoodBase.expected_log_prob
        if not stock or kwargs.keys() - {"noise"}:
            return super()._expected_log_prob(y, q, **kwargs)
        rows = (*q.batch_shape, q.event_shape[0])
        log_probs = self._log_density(y, q.mean, q.mean, variance_of(q), self._variance(rows[-1], **kwargs))
        return log_probs.sum(-1) if len(q.event_shape) > 1 else log_probs

    def additive_noise(self, log_noise: Tensor | None, noise: Tensor | None) -> AdditiveNoise:
        """A method that has a model of how the noise varies gives the logarithm of each row's factor on it."""
        return AdditiveNoise(self._variance(0) if log_noise is None else self._variance(0) * log_noise.exp())

    def standard_form(self) -> tuple[Literal["regression"], Tensor] | None:
        return "regression", self._variance(0).sqrt()

    def free_noise(self) -> HomoskedasticNoise | None:
        return self.likelihood.noise_covar if self.num_outputs == 1 and not self.takes_known_noise else None


@as_observation_model.register(likelihoods.FixedNoiseGaussianLikelihood)
class _FixedNoise(_Gaussian):
    """GPyTorch hands the keyword ``noise`` to the second, learned noise too, which then never trains."""

    takes_known_noise = True

    def training_noise(self) -> Tensor:
        return self.likelihood.noise_covar.noise

    def _variance(self, num_rows: int, noise: Tensor | None = None) -> Tensor:
        noise = self.training_noise() if noise is None else noise
        if noise.shape[-1] != num_rows:
            raise ValueError(
                f"Expected a fixed noise for each of the batch's {num_rows} rows, got {noise.shape[-1]}. "
                "Pass noise=... with the batch's own values."
            )
        return noise + self.likelihood.second_noise

    def additive_noise(self, log_noise: Tensor | None, noise: Tensor | None) -> AdditiveNoise:
        return AdditiveNoise((self.training_noise().mean() if noise is None else noise) + self.likelihood.second_noise)

    def standard_form(self) -> None:
        return None


@as_observation_model.register(likelihoods.DirichletClassificationLikelihood)
class _Dirichlet(_FixedNoise):
    def check_outputs(self, num_outputs: int) -> None:
        raise TypeError(
            "DirichletClassificationLikelihood needs a batch of independent normals, which an ensemble does "
            "not give. Use TemperedSoftmaxLikelihood."
        )

    def surrogate_targets(self) -> tuple[Tensor, Tensor]:
        return self.likelihood.targets, self.likelihood.transformed_targets


@as_observation_model.register(likelihoods.MultitaskGaussianLikelihood)
class _Multitask(_Gaussian):
    @property
    def num_outputs(self) -> int:
        return self.likelihood.num_tasks

    def _other_outputs(self, num_outputs: int) -> str:
        return ObservationModel._other_outputs(self, num_outputs)

    def check_outputs(self, num_outputs: int) -> None:
        super().check_outputs(num_outputs)
        if num_outputs == 1:
            raise ValueError("A model with one output is not multitask. Use GaussianLikelihood.")

    def gaussian_noise(self, log_noise: Tensor | None) -> tuple[Tensor, Tensor | None]:
        likelihood = self.likelihood
        variance = likelihood.noise if likelihood.has_global_noise else next(likelihood.parameters()).new_zeros(1)
        if likelihood.has_task_noise and likelihood.rank:
            return variance, likelihood.task_noise_covar
        return (variance + likelihood.task_noises if likelihood.has_task_noise else variance), None

    def _variance(self, num_rows: int, noise: Tensor | None = None) -> Tensor:
        variance, shared = self.gaussian_noise(None)
        variance = variance if shared is None else variance + shared.diagonal(dim1=-2, dim2=-1)
        variance = variance.expand(*variance.shape[:-1], self.num_outputs)
        return variance.unsqueeze(-2) if variance.dim() > 1 else variance


@as_observation_model.register(likelihoods.StudentTLikelihood)
class _StudentT(AdditiveObservations):
    def additive_noise(self, log_noise: Tensor | None, noise: Tensor | None) -> AdditiveNoise:
        return AdditiveNoise(self.likelihood.noise, self.likelihood.deg_free)


@as_observation_model.register(likelihoods.LaplaceLikelihood)
class _Laplace(AdditiveObservations):
    def additive_noise(self, log_noise: Tensor | None, noise: Tensor | None) -> AdditiveNoise:
        return AdditiveNoise(self.likelihood.noise, laplace=True)


@as_observation_model.register(likelihoods.BernoulliLikelihood)
class _Probit(ClassObservations):
    num_outputs, num_classes, elementwise = 1, 2, True

    def _other_outputs(self, num_outputs: int) -> str:
        return f"Use TemperedSoftmaxLikelihood({num_outputs}) for one of several classes, or else MultiLabelLikelihood."

    def check_targets(self, y: Tensor) -> None:
        targets.check_binary(y)

    def class_log_probs(self, points: Tensor) -> Tensor:
        return torch.special.log_ndtr(torch.cat([-points, points], -2))

    def mean_class_log_probs(self, marginals: Marginals) -> Tensor:
        shrunk = marginals.loc / (1 + marginals.component_variance).sqrt()
        return self.class_log_probs(shrunk.permute(1, 2, 0)).logsumexp(-1) - math.log(len(shrunk))

    def log_prob(self, y: Any, values: Tensor, log_noise: Tensor | None = None, **kwargs: Any) -> Tensor:
        self.check_outputs(values.shape[-1])
        y = match_targets(y, values[0, ..., 0])
        targets.check_binary(y)
        return super().log_prob(torch.stack([1 - y, y], -1), values)

    def _expected_log_prob(self, y: Any, q: MultivariateNormal, **kwargs: Any) -> Tensor:
        if type(self.likelihood).expected_log_prob is not likelihoods.BernoulliLikelihood.expected_log_prob:
            return super()._expected_log_prob(y, q, **kwargs)
        values, weights = targets.integration_points(q, elementwise=True)
        return torch.tensordot(weights, self.log_prob(y, values), 1)


@as_observation_model.register(likelihoods.SoftmaxLikelihood)
class _Softmax(ClassObservations):
    """Its own methods sample the classes independently, and transpose the logits when n equals C."""

    def class_log_probs(self, points: Tensor) -> Tensor:
        weights = self.likelihood.mixing_weights
        return (points if weights is None else weights.to(points.dtype) @ points).log_softmax(-2)
