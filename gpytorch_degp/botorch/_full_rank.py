"""A BoTorch posterior for outcomes whose q has the prior's remainder."""

from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from typing import Any, cast

import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import BlockDiagLinearOperator, DenseLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from ..distributions import ensemble_normal
from ..gp.process import dense_normal
from ..variational import EnsembleVariationalStrategy
from ._posterior import check_base_samples, normal_by_outcome, scalarizing_weights

MAX_EXACT_POINTS = 2048
"""The most points whose joint covariance is formed. Samples at more are drawn as functions, at a linear cost."""


def _on_demand(compute: Callable[[Any], Any]) -> Any:
    """A cached property that has gradients if the posterior was made with them."""

    @wraps(compute)
    def with_mode(self: Any) -> Any:
        with torch.set_grad_enabled(self._grad_enabled):
            return compute(self)

    return cached_property(with_mode)


class FullRankPosterior(GPyTorchPosterior):
    """The distribution of shift + scale·(f + √noise·ε), or of a weighted sum of its independent outcomes.

    Only what is asked for is computed, so means and variances stay linear in the points. Base samples go point by
    point into a Cholesky factor, so appending points leaves the samples at the earlier ones as they were.

    Args:
        strategies: One for each outcome.
        inputs: Transformed, …×q×d.
        noise: Like ``shift`` and ``scale``, …×q×m.
    """

    def __init__(
        self,
        strategies: Sequence[EnsembleVariationalStrategy],
        inputs: Tensor,
        noise: Tensor,
        shift: Tensor,
        scale: Tensor,
        weights: Tensor | None = None,
    ) -> None:
        self._strategies, self._inputs, self._weights = strategies, inputs, weights
        self._noise, self._shift, self._scale = noise, shift, scale
        self._grad_enabled, self._exact = torch.is_grad_enabled(), inputs.shape[-2] <= MAX_EXACT_POINTS
        self._is_mt = weights is None and len(strategies) > 1
        self._by_outcome = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "distribution":  # The base class would look for it in the distribution.
            raise AttributeError(name)
        return getattr(self.distribution, name)

    def scalarize(self, transform: ScalarizedPosteriorTransform) -> "FullRankPosterior":
        weights = scalarizing_weights(transform, self._shift)
        shift = (self._shift @ weights + transform.offset).unsqueeze(-1)
        return FullRankPosterior(self._strategies, self._inputs, self._noise, shift, self._scale, weights)

    def by_outcome(self) -> "FullRankPosterior":
        """With each outcome's points together in the covariance, which BoTorch's posterior transforms expect."""
        result = FullRankPosterior(self._strategies, self._inputs, self._noise, self._shift, self._scale, self._weights)
        result._by_outcome = self._is_mt
        return result

    def _outputs(self, values: Tensor, power: int = 1) -> Tensor:
        """Deviations, or with ``power=2`` variances, of f as those of the outputs."""
        values = values.to(self._scale) * self._scale**power
        return values if self._weights is None else (values @ self._weights**power).unsqueeze(-1)

    @_on_demand
    def _marginals(self) -> tuple[Tensor, Tensor]:
        parts = [strategy.moments(self._inputs) for strategy in self._strategies]
        variance = torch.cat([q.root.square().sum(-1) + q.diag for q in parts], -1) + self._noise
        return self._shift + self._outputs(torch.cat([q.mean for q in parts], -1)), self._outputs(variance, 2)

    @_on_demand
    def _joint(self) -> tuple[Tensor, Tensor]:
        """Each outcome's mean (…×q×m) and covariance (…×m×q×q), before the shift and the scale."""
        parts = [strategy.process(self._inputs) for strategy in self._strategies]
        covariance = torch.stack([q.covariance() * q.scale for q in parts], -3)
        noise = self._noise.mT.diag_embed() if self._noise.any() else 0.0
        return torch.cat([q.mean for q in parts], -1), covariance + noise

    @_on_demand
    def _paths(self) -> list[Any]:
        return [strategy.paths() for strategy in self._strategies]

    @_on_demand
    def distribution(self) -> MultivariateNormal:
        if not self._exact:  # The distribution of the functions that are drawn.
            root = self._draw_paths(torch.eye(self._path_size).to(self._scale), centred=True).movedim(0, -1)
            diag = self._outputs(self._noise, 2) + 1e-9 * self.variance
            build = normal_by_outcome if self._by_outcome else ensemble_normal
            return build(self.mean, self._outputs(root.movedim(-1, 0)).movedim(0, -1), diag)
        mean, covariance = self._joint
        scale = (self._scale if self._weights is None else self._scale * self._weights).mT
        covariance = (scale.unsqueeze(-1) * covariance * scale.unsqueeze(-2)).to(scale)
        if self._by_outcome:
            blocks = BlockDiagLinearOperator(DenseLinearOperator(covariance))
            return MultitaskMultivariateNormal(self._shift + self._outputs(mean), blocks, interleaved=False)
        if self._is_mt:
            covariance = covariance.movedim(-3, -1).diag_embed(dim1=-3, dim2=-1).flatten(-2).flatten(-3, -2)
        return dense_normal(self._shift + self._outputs(mean), covariance if self._is_mt else covariance.sum(-3))

    @property
    def mean(self) -> Tensor:
        return cast(Tensor, self._marginals[0])

    @property
    def variance(self) -> Tensor:
        return cast(Tensor, self._marginals[1])

    @property
    def device(self) -> torch.device:
        return self._scale.device

    @property
    def dtype(self) -> torch.dtype:
        return self._scale.dtype

    @property
    def batch_shape(self) -> torch.Size:
        return self._shift.shape[:-2]

    @property
    def batch_range(self) -> tuple[int, int]:
        return 0, -1

    @property
    def _path_size(self) -> int:
        return sum(paths.size for paths in self._paths)

    @property
    def base_sample_shape(self) -> torch.Size:
        return torch.Size([*self.batch_shape, self._scale.shape[-2:].numel() + (0 if self._exact else self._path_size)])

    def _extended_shape(self, sample_shape: torch.Size = torch.Size()) -> torch.Size:  # noqa: B008
        return sample_shape + self._shift.shape

    def rsample(self, sample_shape: torch.Size | None = None) -> Tensor:
        sample_shape = torch.Size([1] if sample_shape is None else sample_shape)
        base_samples = torch.randn(sample_shape + self.base_sample_shape, dtype=self.dtype, device=self.device)
        return self.rsample_from_base_samples(sample_shape, base_samples)

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        base = check_base_samples(self, sample_shape, base_samples)
        own = base[..., -self._scale.shape[-2:].numel() :].unflatten(-1, self._scale.shape[-2:])
        if self._exact:
            mean, covariance = self._joint
            values = mean + torch.einsum("...mij,s...jm->s...im", psd_safe_cholesky(covariance), own.double())
        else:
            values = self._draw_paths(base[..., : self._path_size]) + self._noise.sqrt() * own
        return (self._shift + self._outputs(values)).reshape(self._extended_shape(sample_shape)).contiguous()

    def _draw_paths(self, base: Tensor, centred: bool = False) -> Tensor:
        """f for S×…×size weights, S×…×q×m."""
        weights = base.movedim(0, -1).split([paths.size for paths in self._paths], -2)
        return torch.cat([paths(self._inputs, w, centred) for paths, w in zip(self._paths, weights, strict=True)], -1)
