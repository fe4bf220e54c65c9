"""Softmax classification with joint samples of the logits."""

import math
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.distributions import Categorical

from .._checks import check_count, check_number, match_labels
from ..operators import EnsembleCovariance

_CHUNK_ELEMENTS = 2**18
"""A CPU samples this many logits at a time, which stay in its cache however many classes there are."""


class TemperedSoftmaxLikelihood(Likelihood):
    """p(y | f) = softmax(f / T), with a trainable temperature T.

    GPyTorch's `SoftmaxLikelihood` samples each class on its own in training, which discards the
    members' covariance between classes, and it transposes the logits when n equals C. This one
    does neither.

    Args:
        num_classes: C.
        num_samples: Samples of f for the expected log likelihood (U in the paper).
        temperature: T's first value. Freeze ``log_temperature`` to keep it.
    """

    def __init__(self, num_classes: int, *, num_samples: int = 256, temperature: float = 1.0) -> None:
        super().__init__()
        self.num_classes = check_count("num_classes", num_classes, minimum=2)
        self.num_samples = check_count("num_samples", num_samples)
        temperature = check_number("temperature", temperature, allow_zero=False)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)))

    @property
    def temperature(self) -> Tensor:
        return self.log_temperature.exp()

    def _check_classes(self, shape: torch.Size) -> None:
        if shape[-1:] != (self.num_classes,):
            raise ValueError(
                f"Expected {self.num_classes} outputs a row, one for each class, got function values of shape "
                f"{tuple(shape)}. Give the members num_classes outputs."
            )

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Categorical:
        self._check_classes(function_samples.shape)
        return Categorical(logits=function_samples / self.temperature, validate_args=False)

    def marginal(self, function_dist: MultivariateNormal, *args: Any, **kwargs: Any) -> Categorical:
        """One categorical for each sample of f, as in GPyTorch: average ``probs`` over dimension 0."""
        return self.forward(function_dist.rsample(torch.Size([self.num_samples])))

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        return self._sampled_log_probs(observations, function_dist).mean(-1)

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        return self._sampled_log_probs(observations, function_dist).logsumexp(-1) - math.log(self.num_samples)

    def _sampled_log_probs(self, labels: Tensor, q: MultivariateNormal) -> Tensor:
        """log p(y | f) for each row and sample, …×n×U."""
        self._check_classes(q.event_shape[1:])
        labels = match_labels(labels, q.mean.shape[:-1], self.num_classes)
        covariance, scale = q.lazy_covariance_matrix, 1 / self.temperature
        if not isinstance(covariance, EnsembleCovariance):
            return _log_probs(q.rsample(torch.Size([self.num_samples])).movedim(0, -1) * scale, labels)
        root, diag = covariance.factors
        # Each row's term needs only that row's distribution, so the rows can share their noise.
        shared = root.new_empty(root.shape[-1], self.num_samples).normal_()
        own = root.new_empty(self.num_classes, self.num_samples).normal_()
        shared = torch.cat([shared, shared.new_ones(1, self.num_samples)])
        factors = (torch.cat([root, q.loc.unsqueeze(-1)], -1) * scale).unflatten(-2, q.event_shape)
        spread = (diag.sqrt() * scale).unflatten(-1, q.event_shape).unsqueeze(-1)
        rows = max(1, _CHUNK_ELEMENTS // own.numel()) if root.is_cpu else labels.shape[-1]
        chunks = zip(factors.split(rows, -3), spread.split(rows, -3), labels.split(rows, -1), strict=True)
        return torch.cat([_log_probs((f @ shared).addcmul(s, own), y) for f, s, y in chunks], -2)


def _log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    """The labels' log probabilities, …×n×U, under logits …×n×C×U."""
    index = labels[..., None, None].expand(*labels.shape, 1, logits.shape[-1])
    return logits.log_softmax(-2).gather(-2, index).squeeze(-2)
