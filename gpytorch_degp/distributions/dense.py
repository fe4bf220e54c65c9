"""Dense outputs: function values for each pixel or token of a row."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .normal import EnsembleNormal, ensemble_normal
from .operators import EnsembleCovariance


@dataclass(frozen=True)
class Layout:
    """How one row's outputs divide into positions and channels.

    Attributes:
        shape: Of a row's outputs, such as (C, H, W).
        dim: The dimension of ``shape`` that holds a position's C values, or None if each value is a position.
    """

    shape: tuple[int, ...]
    dim: int | None

    @classmethod
    def guess(cls, shape: tuple[int, ...], channels: int | None = None) -> "Layout":
        """Channels come first in images and last in sequences, unless only the other end has their number."""
        if channels == 1:
            return cls(shape, None)
        ends = (0, len(shape) - 1) if len(shape) > 2 else (len(shape) - 1, 0)
        return cls(shape, next((dim for dim in ends if shape[dim] == channels), ends[0]))

    @property
    def channels(self) -> int:
        return 1 if self.dim is None else self.shape[self.dim]

    @property
    def positions(self) -> tuple[int, ...]:
        if self.dim is None:
            return self.shape[:-1] if self.shape[-1] == 1 else self.shape
        return self.shape[: self.dim] + self.shape[self.dim + 1 :]

    def to_rows(self, values: Tensor, row_dim: int = 0) -> Tensor:
        """From …×n×D×…, with a row's outputs flat, to …×(n·positions)×C×…."""
        before = math.prod(self.shape[: self.dim])
        values = values.unflatten(row_dim + 1, (before, self.channels, -1)).transpose(row_dim + 2, row_dim + 3)
        return values.flatten(row_dim, row_dim + 2)

    def indices(self, positions: Tensor) -> Tensor:
        """Where these positions' values lie among a row's flat outputs, positions×C."""
        after = 1 if self.dim is None else math.prod(self.shape[self.dim + 1 :])
        starts = positions // after * (after * self.channels) + positions % after
        return starts.unsqueeze(-1) + after * torch.arange(self.channels, device=positions.device)


class DenseEnsembleNormal(EnsembleNormal):
    """q(f) at n rows with dense outputs. Its mean, variance and samples have the shape of the members' outputs."""

    def __init__(self, mean: Tensor, covariance_matrix: Any, validate_args: bool = False) -> None:
        super().__init__(mean.reshape(-1), covariance_matrix, validate_args)
        self._event_shape = mean.shape

    @classmethod
    def from_factors(
        cls, shape: tuple[int, ...], mean: Tensor, root: Tensor, diag: Tensor, log_noise: Tensor | None
    ) -> "DenseEnsembleNormal":
        """The arguments after a row's ``shape`` are those of `ensemble_normal`."""
        covariance = EnsembleCovariance.from_factors(root.flatten(0, 1), diag.expand(mean.shape).flatten())
        result = cls(mean.unflatten(1, shape), covariance)
        result.log_noise = None if log_noise is None else log_noise.unflatten(1, shape)
        return result

    @property
    def mean(self) -> Tensor:
        return self.loc.view(self._event_shape)

    def rsample(self, sample_shape: torch.Size = torch.Size(), base_samples: Tensor | None = None) -> Tensor:  # noqa: B008
        flat = None if base_samples is None else base_samples.flatten(-len(self._event_shape))
        return super().rsample(torch.Size(sample_shape), flat).unflatten(-1, self._event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value.flatten(-len(self._event_shape)))

    def by_position(self, layout: Layout) -> EnsembleNormal:
        """The same distribution with each position of each row as a row."""
        root, diag = self.lazy_covariance_matrix.factors
        parts = [layout.to_rows(part.unflatten(0, (len(self.mean), -1))) for part in (self.loc, root, diag)]
        log_noise = None if self.log_noise is None else layout.to_rows(self.log_noise.flatten(1))
        return ensemble_normal(parts[0], parts[1], parts[2], log_noise)
