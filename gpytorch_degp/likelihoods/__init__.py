"""Likelihoods that suit an ensemble's posterior, and checks for GPyTorch's own."""

from .heteroscedastic import HeteroscedasticLikelihood
from .softmax import TemperedSoftmaxLikelihood

__all__ = ["HeteroscedasticLikelihood", "TemperedSoftmaxLikelihood"]
