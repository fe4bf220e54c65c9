"""A BoTorch posterior that keeps q's low-rank structure."""

from typing import Self, cast

import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal
from torch import Tensor

from ..distributions import ensemble_normal
from ..distributions.operators import EnsembleCovariance


def check_base_samples(posterior: GPyTorchPosterior, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
    """Return them with one dimension of samples."""
    if base_samples.shape != (expected := (*sample_shape, *posterior.base_sample_shape)):
        raise ValueError(
            f"Expected base samples of shape {expected}, which is sample_shape + base_sample_shape, got "
            f"{tuple(base_samples.shape)}."
        )
    return base_samples.reshape(-1, *posterior.base_sample_shape)


def scalarizing_weights(transform: ScalarizedPosteriorTransform, mean: Tensor) -> Tensor:
    weights = cast(Tensor, transform.weights).to(mean)
    if weights.shape != mean.shape[-1:]:
        raise ValueError(f"Expected a weight for each of {mean.shape[-1]} outputs, got {len(weights)}.")
    return weights


def normal_by_outcome(mean: Tensor, root: Tensor, diag: Tensor) -> MultitaskMultivariateNormal:
    """`ensemble_normal`, with each outcome's points together in the covariance."""
    covariance = EnsembleCovariance.from_factors(root.transpose(-3, -2).flatten(-3, -2), diag.mT.flatten(-2))
    return MultitaskMultivariateNormal(mean, covariance, interleaved=False)


class LowRankPosterior(GPyTorchPosterior):
    """The distribution of mean + root·w + √diag·ε, with ``mean`` and ``diag`` …×q×m and ``root`` …×q×m×K.

    A base sample is w followed by each point's ε. Appending points therefore leaves the samples at the
    earlier ones as they were. The noisy acquisition functions rely on that to compare candidates with a
    baseline that they sampled once; BoTorch's own models get it from a Cholesky factor.
    """

    def __init__(self, mean: Tensor, root: Tensor, diag: Tensor) -> None:
        super().__init__(ensemble_normal(mean, root, diag))
        self._mean, self._root, self._diag = mean, root, diag.expand(mean.shape)

    @property
    def base_sample_shape(self) -> torch.Size:
        return torch.Size([*self._mean.shape[:-2], self._root.shape[-1] + self._mean.shape[-2:].numel()])

    @property
    def batch_range(self) -> tuple[int, int]:
        return 0, -1

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        rank, base = self._root.shape[-1], check_base_samples(self, sample_shape, base_samples)
        smooth = (self._root.flatten(-3, -2) @ base[..., :rank].movedim(0, -1)).movedim(-1, 0)
        deviation = torch.addcmul(smooth, self._diag.sqrt().flatten(-2), base[..., rank:])
        return (self._mean + deviation.reshape(*sample_shape, *self._mean.shape)).contiguous()

    def by_outcome(self) -> Self:
        """With each outcome's points together in the covariance, which BoTorch's posterior transforms expect."""
        result = type(self)(self._mean, self._root, self._diag)
        if self._is_mt:
            result.distribution = normal_by_outcome(self._mean, self._root, self._diag)
        return result

    def scalarize(self, transform: ScalarizedPosteriorTransform) -> "LowRankPosterior":
        """The transform's weighted sum of outputs. Its own method would form the dense covariance."""
        weights = scalarizing_weights(transform, self._mean)
        return LowRankPosterior(
            (self._mean @ weights + transform.offset).unsqueeze(-1),
            (weights @ self._root).unsqueeze(-2),
            (self._diag @ weights.square()).unsqueeze(-1),
        )
