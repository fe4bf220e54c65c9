"""Checks and workarounds that keep GPyTorch's stock likelihoods from giving silently wrong numbers."""

from typing import Any

import torch
from gpytorch import likelihoods, settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from .._checks import as_tensor, check_rows, match_labels, match_targets
from .heteroscedastic import HeteroscedasticLikelihood
from .softmax import TemperedSoftmaxLikelihood

SOFTMAX = (TemperedSoftmaxLikelihood, likelihoods.SoftmaxLikelihood)
CLASSIFICATION = (*SOFTMAX, likelihoods.BernoulliLikelihood)
_ONE_OUTPUT = (
    likelihoods.GaussianLikelihood,
    likelihoods.FixedNoiseGaussianLikelihood,
    likelihoods.BernoulliLikelihood,
)
_REAL_TARGETS = (
    likelihoods._GaussianLikelihoodBase,
    likelihoods._OneDimensionalLikelihood,
    HeteroscedasticLikelihood,
)


def check_outputs(likelihood: Likelihood, num_outputs: int) -> None:
    """Raise unless ``likelihood`` can take this many function values a row."""
    if isinstance(likelihood, likelihoods.DirichletClassificationLikelihood):
        raise TypeError(
            "DirichletClassificationLikelihood needs a batch of independent normals, which an ensemble does "
            "not give. Use TemperedSoftmaxLikelihood."
        )
    expected = 1 if isinstance(likelihood, _ONE_OUTPUT) else num_outputs
    for attribute in ("num_features", "num_classes", "num_tasks"):
        if hasattr(likelihood, attribute):
            expected = getattr(likelihood, attribute)
            break
    if num_outputs != expected:
        raise ValueError(
            f"This {type(likelihood).__name__} expects {expected} output(s) a row, but the model has "
            f"{num_outputs}. Use MultitaskGaussianLikelihood(num_tasks={num_outputs}) for several targets, or "
            f"TemperedSoftmaxLikelihood({num_outputs}) for classes."
        )
    if num_outputs == 1 and isinstance(likelihood, likelihoods.MultitaskGaussianLikelihood):
        raise ValueError("A model with one output is not multitask. Use GaussianLikelihood.")


def match_observations(likelihood: Likelihood, y: Any, mean: Tensor, num_outputs: int) -> Tensor:
    """Check ``y`` against the model's ``mean`` (…×n for one output, else …×n×C), and give it the right type."""
    check_outputs(likelihood, num_outputs)
    if isinstance(likelihood, SOFTMAX):
        return match_labels(y, mean.shape[:-1], likelihood.num_classes)
    if isinstance(likelihood, likelihoods.BernoulliLikelihood):
        return match_labels(y, mean.shape, 2).to(mean)
    if not isinstance(likelihood, _REAL_TARGETS):
        return check_rows("targets", y)  # A user's own likelihood: only it knows the targets' shape.
    y = as_tensor("targets", y)
    if settings.observation_nan_policy.value() != "ignore" and y.shape == mean.shape:
        return y.to(mean)  # The user has asked GPyTorch to treat NaN as missing.
    y = match_targets(y, mean)
    if isinstance(likelihood, likelihoods.BetaLikelihood) and ((y <= 0) | (y >= 1)).any():
        raise ValueError("Expected BetaLikelihood's targets strictly between 0 and 1. Rescale or clip them.")
    return y


def class_logits(likelihood: Likelihood, values: Tensor) -> Tensor:
    """Unnormalised log probabilities of the classes (dimension -2) from function values …×C×P."""
    if isinstance(likelihood, TemperedSoftmaxLikelihood):
        return values / likelihood.temperature.to(values.dtype)
    if isinstance(likelihood, likelihoods.BernoulliLikelihood):
        return torch.special.log_ndtr(torch.cat([-values, values], -2))
    weights = likelihood.mixing_weights
    return values if weights is None else weights.to(values.dtype) @ values


def expected_log_prob(likelihood: Likelihood, y: Any, q: MultivariateNormal, **kwargs: Any) -> Tensor:
    """Σ E_q log p(y | f) over the rows of ``q``, with ``y`` checked first."""
    y = match_observations(likelihood, y, q.mean, q.event_shape[1:].numel())
    if type(likelihood) is likelihoods.SoftmaxLikelihood:  # Its own method fails when n equals C.
        values = q.rsample(torch.Size([settings.num_likelihood_samples.value()])).movedim(0, -1)
        log_probs = class_logits(likelihood, values).log_softmax(-2).mean(-1)
        return log_probs.gather(-1, y.unsqueeze(-1)).sum((-2, -1))
    if isinstance(likelihood, likelihoods.FixedNoiseGaussianLikelihood):
        noise = kwargs.get("noise", likelihood.noise_covar.noise)
        if noise.shape[-1] != y.shape[-1]:
            raise ValueError(
                f"Expected a fixed noise for each of the batch's {y.shape[-1]} rows, got {noise.shape[-1]}. "
                "Pass noise=... with the batch's own values."
            )
    return likelihood.expected_log_prob(y, q, **kwargs).flatten(len(q.batch_shape)).sum(-1)
