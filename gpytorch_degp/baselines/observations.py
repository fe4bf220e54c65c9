"""The log likelihood of sampled function values."""

import math

from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from torch import Tensor

from ..likelihoods import HeteroscedasticLikelihood
from ..likelihoods.compatibility import CLASSIFICATION, class_logits, match_observations
from ..models.method import Batch, batch_noise


def split_noise(outputs: Tensor, noise_outputs: bool) -> tuple[Tensor, Tensor | None]:
    """The function values, and the log noise variances if the second half of the outputs holds them."""
    if not noise_outputs:
        return outputs, None
    if outputs.shape[-1] % 2:
        raise ValueError(
            f"With noise_outputs=True, expected a value and a noise output for each target, got "
            f"{outputs.shape[-1]} outputs a row."
        )
    values, log_noise = outputs.chunk(2, -1)
    return values, log_noise


def log_likelihood(likelihood: Likelihood, batch: Batch, values: Tensor, log_noise: Tensor | None = None) -> Tensor:
    """log p(y | f), S×n, for function values S×n×C. The targets are checked first."""
    num_samples, num_rows, num_outputs = values.shape
    if log_noise is not None and not isinstance(likelihood, HeteroscedasticLikelihood):
        raise ValueError(f"Expected a HeteroscedasticLikelihood for noise outputs, got a {type(likelihood).__name__}.")
    f = values.squeeze(-1)
    y = match_observations(likelihood, batch.y, f[0], num_outputs)
    if isinstance(likelihood, CLASSIFICATION):
        log_probs = class_logits(likelihood, values.permute(1, 2, 0)).log_softmax(-2)
        return log_probs.gather(1, y.long().view(-1, 1, 1).expand(-1, 1, num_samples)).squeeze(1).T
    if isinstance(likelihood, HeteroscedasticLikelihood):
        return likelihood.weighted_log_prob((y.view(num_rows, -1) - values).square(), log_noise).sum(-1)
    if type(likelihood) is GaussianLikelihood:  # Its own forward builds an operator at every step.
        noise = likelihood.noise
        return -0.5 * ((y - f).square() / noise + (2 * math.pi * noise).log())
    log_probs = likelihood.forward(f, **batch_noise(likelihood, batch)).log_prob(y)
    return log_probs.reshape(num_samples, num_rows, -1).sum(-1)
