"""Predictive distributions over classes."""

import math
from dataclasses import dataclass

import torch
from gpytorch.likelihoods import BernoulliLikelihood, Likelihood
from torch import Tensor

from .._checks import match_labels
from ..distributions import Marginals
from ..likelihoods.compatibility import class_logits

_CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True)
class ClassificationPrediction:
    """Each row's class probabilities, and their entropy in nats split into its two sources.

    Attributes:
        log_probs: n×C. A Bernoulli likelihood gives two columns.
        expected_entropy: The aleatoric part: the mean entropy of p(y | f) over the posterior.
    """

    log_probs: Tensor
    expected_entropy: Tensor

    @property
    def probs(self) -> Tensor:
        """n×C."""
        return self.log_probs.exp()

    @property
    def entropy(self) -> Tensor:
        """The total uncertainty."""
        return torch.special.entr(self.probs).sum(-1)

    @property
    def mutual_information(self) -> Tensor:
        """The epistemic part (Eq. 17): high on inputs unlike the training data."""
        return (self.entropy - self.expected_entropy).clamp_min(0)

    def log_prob(self, y: Tensor) -> Tensor:
        """The log probability of each row's label."""
        labels = match_labels(y, self.log_probs.shape[:1], self.log_probs.shape[1])
        return self.log_probs.gather(-1, labels.to(self.log_probs.device).unsqueeze(-1)).squeeze(-1)


def integrate_classes(likelihood: Likelihood, marginals: Marginals, num_samples: int) -> tuple[Tensor, Tensor]:
    """The log probabilities and expected entropy of all rows at once."""
    log_probs = class_logits(likelihood, marginals.points(num_samples)).log_softmax(-2)
    expected_entropy = -(log_probs.exp() * log_probs).sum(-2).mean(-1)
    if isinstance(likelihood, BernoulliLikelihood):  # The probit has a closed form.
        shrunk = marginals.loc / (1 + marginals.component_variance).sqrt()
        log_probs = class_logits(likelihood, shrunk.permute(1, 2, 0))
    return log_probs.logsumexp(-1) - math.log(log_probs.shape[-1]), expected_entropy


def classify(likelihood: Likelihood, marginals: Marginals, num_samples: int) -> tuple[Tensor, Tensor]:
    """`integrate_classes`, on as many rows at a time as stay in the cache."""
    _, num_rows, num_outputs = marginals.loc.shape
    step = max(1, _CHUNK_ELEMENTS // (num_outputs * num_samples))
    log_probs = marginals.loc.new_empty(num_rows, getattr(likelihood, "num_classes", 2))
    expected_entropy = marginals.loc.new_empty(num_rows)
    for start in range(0, num_rows, step):
        rows = slice(start, start + step)
        log_probs[rows], expected_entropy[rows] = integrate_classes(likelihood, marginals[rows], num_samples)
    return log_probs, expected_entropy
