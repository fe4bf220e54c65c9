"""The mean and the root of dense outputs, of which every temporary copy would take hundreds of megabytes."""

from typing import Any

import torch
from torch import Tensor

from .moments import Moments, white_variance


def dense_training_moments(outputs: Tensor, basis: Tensor, diagonal_factor: float, log_noise: Tensor | None) -> Moments:
    """q from outputs M×n×… and the `centring_basis`, with one λ for all values."""
    mean, root = _MeanAndRoot.apply(outputs, basis.to(outputs))
    variance = torch.linalg.vector_norm(root.detach(), dim=-1).square().mean((-2, -1), keepdim=True)
    diag = white_variance(variance, torch.linalg.vector_norm(mean.detach()) / mean.numel() ** 0.5, diagonal_factor)
    return Moments(mean, root, diag, log_noise, tuple(outputs.shape[2:]))


class _MeanAndRoot(torch.autograd.Function):
    """One row at a time forwards, and in a single product backwards."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
        ctx.basis, ctx.shape = basis, outputs.shape
        mean = outputs.mean(0).flatten(1)
        root = mean.new_empty(*mean.shape, basis.shape[1])
        for row in range(len(mean)):
            torch.mm((outputs[:, row].flatten(1) - mean[row]).T, basis, out=root[row])
        return mean, root

    @staticmethod
    def backward(ctx: Any, by_mean: Tensor, by_root: Tensor) -> tuple[Tensor, None]:
        # The basis's columns sum to zero, so nothing reaches the outputs through the root's centring.
        gradient = torch.addmm(by_mean.flatten() / len(ctx.basis), ctx.basis, by_root.flatten(0, 1).T)
        return gradient.view(ctx.shape), None
