"""The members' functional KL beside inducing points. It is taken on a few rows, so a step is linear in its batch."""

import torch
from torch import Tensor

from ..distributions.surrogates import with_gradient_of
from .cross_fitting import UNIT, Summary

KL_ROWS = 32


def residual_kl(covariance: Tensor, values: Tensor, summary: Summary, tasks: int) -> Tensor:
    """KL(N(w·h, c·P + w²·RRᵀ) ‖ N(0, P)), where h and R are the members' mean and root, as in prediction.

    P is K⊥ plus white noise, whose variance is K⊥'s own plus that of the residuals. Without it a smooth kernel, or one
    that takes a fine pattern for noise, would forbid the members to fit anything. The gradient is that at w = 1: they
    are trained as if they counted in full.

    Args:
        covariance: K⊥ at n rows, …×G×nT×nT. It is overwritten.
        values: Each member's there, …×n×C×M.
        summary: With fields of shape …×1×C.
        tasks: T. The outputs of a multitask kernel get their mean w and c.
    """
    count, num_members = values.shape[-3], values.shape[-1]
    parts = [part.mT.double() for part in (summary.weight, summary.share, summary.spread, summary.unit / UNIT)]
    values = values.double().movedim(-2, -3)
    if tasks > 1:
        parts = [part.mean(-2, keepdim=True) for part in parts]
        values = values.movedim(-3, -2).flatten(-3, -2).unsqueeze(-3)
    weight, share, spread, size = parts
    diagonal = covariance.diagonal(dim1=-2, dim2=-1)
    level = diagonal.mean(-1, keepdim=True).clamp_min(0)
    diagonal += level + (size.square() if covariance.shape[-3] > 1 else size.square().mean(-2, keepdim=True))
    whitened = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(covariance).L, values, upper=False)
    mean = whitened.mean(-1, keepdim=True)
    root = (whitened - mean) * (spread / num_members**0.5).unsqueeze(-1)
    gram, squares = root.mT @ root, torch.cat([root, mean], -1).square().sum((-2, -1))
    # Two cases side by side: w = 1, for the gradient, and the members' own w, for the value.
    weights = torch.stack([torch.ones_like(weight), weight.square()])
    identity = torch.eye(num_members, dtype=values.dtype, device=values.device)
    capacitance = ((weights / share).unsqueeze(-1) * gram).sum(-3) + identity
    logdet = 2 * torch.linalg.cholesky_ex(capacitance).L.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    in_full, value = ((weights.squeeze(-1) * squares).sum(-1) - logdet) / 2
    return with_gradient_of(value + count * tasks * (share - 1 - share.log()).sum((-2, -1)) / 2, in_full)
