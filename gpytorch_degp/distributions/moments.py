"""From the members' outputs to the mean and low-rank root of q(f) (Eq. 5)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._internal.checks import match_labels
from .._internal.modes import without_autocast
from .dense import DenseEnsembleNormal
from .normal import EnsembleNormal, ensemble_normal

_LEAST_FACTOR = 1e-10
"""The least ratio of λ to the members' variance."""


def white_variance(variance: Tensor, mean: Tensor, diagonal_factor: float) -> Tensor:
    """λ from the members' ``variance``. Where they all agree, the rounding error of their ``mean`` keeps q proper."""
    limits = torch.finfo(variance.dtype)
    rounding = (limits.eps * mean.detach()).square().clamp_min(limits.tiny / limits.eps)
    return (max(diagonal_factor, _LEAST_FACTOR) * variance).maximum(rounding.to(variance.dtype))


def centring_basis(num_members: int) -> Tensor:
    """An M×(M − 1) matrix Q with QQᵀ = (I − 11ᵀ/M)/M, in float64.

    The members' deviations from their mean have rank M − 1. Multiplying by Q gives a root of
    their covariance with exactly that many columns, so no solve meets a null direction.
    """
    row = torch.arange(num_members, dtype=torch.float64).unsqueeze(-1)
    column = torch.arange(1, num_members, dtype=torch.float64)
    helmert = (row < column).double() - column * (row == column)
    return helmert / (column * (column + 1) * num_members).sqrt()


@dataclass(frozen=True)
class Moments:
    """q(f) = N(mean, root·rootᵀ + diag) at n inputs.

    Attributes:
        mean: …×n×C.
        root: …×n×C×(M − 1).
        diag: λ, …×1×1 if the rows share it and …×n×1 if not.
        log_noise: The members' mean noise output, …×n×C.
        output_shape: For dense outputs, such as an image's, the shape that a row's C values have.
    """

    mean: Tensor
    root: Tensor
    diag: Tensor
    log_noise: Tensor | None
    output_shape: tuple[int, ...] | None = None

    @classmethod
    def of_members(
        cls,
        outputs: Tensor,
        basis: Tensor,
        diagonal_factor: float,
        *,
        shared_dims: tuple[int, ...] = (-2, -1),
        variance_scale: Tensor | None = None,
        units: Tensor | None = None,
    ) -> "Moments":
        """q from the members' ``outputs``, M×…×n×C, and their `centring_basis`.

        Args:
            outputs: Each member's values of f.
            basis: M×(M − 1).
            diagonal_factor: λ over the members' variance.
            shared_dims: The dimensions of …×n×C over which that variance is averaged. A λ that the rows share, as in
                training, carries no gradient.
            variance_scale: Multiplies the covariance.
            units: Each output's typical size. The outputs then share λ in their own units.
        """
        mean = outputs.mean(0)
        with without_autocast(outputs.device):
            root = ((outputs - mean).flatten(1).T @ basis.to(outputs)).view(*mean.shape, -1)
        if variance_scale is not None:
            root = root * variance_scale.sqrt().to(root.dtype)
        variance, size = (root.detach() if -2 in shared_dims else root).square().sum(-1), mean.detach().abs()
        if units is not None:
            variance, size = variance / units.square(), size / units
        if shared_dims:
            variance, size = variance.mean(shared_dims, keepdim=True), size.mean(shared_dims, keepdim=True)
        diag = white_variance(variance, size, diagonal_factor)
        return cls(mean, root, diag if units is None else diag * units.square(), None)

    def first_rows(self, count: int) -> "Moments":
        if count == self.mean.shape[-2]:
            return self
        log_noise = None if self.log_noise is None else self.log_noise[..., :count, :]
        return replace(self, mean=self.mean[..., :count, :], root=self.root[..., :count, :, :], log_noise=log_noise)

    def of_tasks(self, task_indices: Tensor) -> "Moments":
        """Keep one output of each row."""
        try:
            index = match_labels(task_indices, self.mean.shape[:-1], self.mean.shape[-1]).unsqueeze(-1)
        except ValueError:
            raise ValueError(
                f"Expected task_indices of shape {tuple(self.mean.shape[:-1])}, each a whole number from 0 to "
                f"{self.mean.shape[-1] - 1}, got shape {tuple(task_indices.shape)} with values from "
                f"{task_indices.min().item()} to {task_indices.max().item()}."
            ) from None
        mean, diag = self.mean.gather(-1, index), self.diag.expand(self.mean.shape).gather(-1, index)
        log_noise = None if self.log_noise is None else self.log_noise.gather(-1, index)
        root = self.root.take_along_dim(index.unsqueeze(-1), -2)
        return replace(self, mean=mean, root=root, diag=diag, log_noise=log_noise, output_shape=None)

    def distribution(self) -> EnsembleNormal:
        if self.output_shape is not None:
            return DenseEnsembleNormal.from_factors(self.output_shape, self.mean, self.root, self.diag, self.log_noise)
        return ensemble_normal(self.mean, self.root, self.diag, self.log_noise)
