"""The members' share of the KL, on a subset of the batch, so that a step's cost is linear in its rows."""

import torch
from torch import Tensor

from ..gp.reader import PriorValues
from ..gp.whitening import inverse_factor

NUGGET = 1.0
"""White noise in K⊥, relative to its mean variance. Without it a smooth kernel would forbid any rough member."""


def leftover_kl(
    prior: PriorValues,
    features: Tensor,
    variance: Tensor,
    subset: Tensor,
    columns: Tensor,
    weight: Tensor,
    share: Tensor,
) -> Tensor:
    """KL(N(w·h, c·K⊥ + w²·RRᵀ) ‖ N(0, K⊥)) at the rows ``subset``, which are also the prior's last points.

    Its gradient reaches the members alone, and is that at w = 1: they are trained as if they counted in full.

    Args:
        prior: At the inducing points, the batch and the subset.
        features: φ on the batch.
        variance: k(x, x) on the batch.
        subset: n positions in the batch.
        columns: [R, h] there, …×n×C×M.
        weight: w, …×1×C.
        share: c, …×1×C.
    """
    tasks, count = prior.tasks, len(subset)
    with torch.no_grad():
        features = features.unflatten(-2, (-1, tasks))[..., subset, :, :].flatten(-3, -2).double()
        last = slice(-count, None)
        covariance = prior.block(last, last) - features @ features.mT
        diagonal = covariance.diagonal(dim1=-2, dim2=-1)
        diagonal += NUGGET * diagonal.mean(-1, keepdim=True).clamp_min(0)
        inverse = inverse_factor(covariance, variance.mean(-1))

    both = torch.stack([columns, columns.detach() * weight.unsqueeze(-1)]).double()
    whitened = inverse @ (both.movedim(-2, -3) if tasks == 1 else both.flatten(-3, -2).unsqueeze(-3))
    shares = share.mT.unsqueeze(-1) if tasks == 1 else share.mean(-1)[..., None, None]
    root = (whitened[..., :-1] / shares.sqrt()).flatten(-3, -2)
    capacitance = root.mT @ root + torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)
    logdet = 2 * torch.linalg.cholesky_ex(capacitance).L.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    in_full, value = (whitened.square().sum((-3, -2, -1)) - logdet) / 2
    return (value - in_full).detach() + in_full + count * (share - 1 - share.log()).sum((-2, -1)) / 2
