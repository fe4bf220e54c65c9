"""Points that stand in for the features of training rows, so that a model can be stored without the rows.

The rows are divided into clusters of at least ten. Each cluster's points are computed from its mean and covariance
alone. They span the same directions as its rows, so a smooth kernel's predictions through them are nearly those
through the rows.
"""

import math

import torch
from torch import Tensor

from ..data.clusters import clusters

_SPREAD = 0.7
"""Of the points, relative to their cluster's rows. Nearer its mean they represent the kernel better than at 1."""


def stand_ins(rows: Tensor, targets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """About ``count`` points in place of n×d ``rows``, and the number of each one's cluster.

    Rows with similar ``targets`` (n×C) share a cluster where they can. The order of the rows does not matter.
    """
    distinct, copy_of = rows.double().cpu().unique(dim=0, return_inverse=True)
    targets = (targets - targets.nanmean(0)).nan_to_num().double().cpu()
    targets = targets.new_zeros(len(distinct), targets.shape[1]).index_add(0, copy_of, targets)
    targets = targets / copy_of.bincount().unsqueeze(-1)
    targets = targets / targets.std(0, correction=0).clamp_min(1e-300)
    # The targets have as much say in the clusters as the rows do.
    ratio = distinct.var(0, correction=0).sum() / targets.var(0, correction=0).sum().clamp_min(1e-300)
    numbers = clusters(torch.cat([distinct, ratio.sqrt() * targets], 1), max(1, count // 2))
    sizes = numbers.bincount().tolist()
    each, generator = max(2, count // len(sizes)), torch.Generator().manual_seed(0)
    points = [_around(cluster, each, generator) for cluster in distinct[numbers.argsort()].split(sizes)]
    return torch.cat(points).to(rows), torch.arange(len(sizes), device=rows.device).repeat_interleave(each)


def _around(rows: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """``count`` points that depend on the rows only through their number, mean and covariance."""
    mean, size = rows.mean(0), len(rows)
    _, lengths, axes = torch.linalg.svd(rows - mean, full_matrices=False)
    rank = min(size - 1, len(lengths))
    root = (lengths * axes.sum(1).sign()).unsqueeze(-1) * axes  # An axis's own sign would depend on the rows.
    # Each block of these coordinates is orthonormal and has mean 0, as the rows' own along the axes do.
    draws = torch.randn(math.ceil(count / size), size, size, generator=generator, dtype=rows.dtype, device="cpu")
    draws[..., 0] = 1
    coordinates = torch.linalg.qr(draws).Q.flatten(0, 1)[:count, 1 : 1 + rank]
    return mean + _SPREAD * coordinates @ root[:rank]
