"""Points that stand in for the features of training rows, so that a model can be stored without the rows.

The rows are divided into clusters of at least ten. Each cluster's points are computed from its mean and covariance
alone. They span the same directions as its rows, so a smooth kernel's predictions through them are nearly those
through the rows.
"""

import math
from itertools import cycle

import torch
from torch import Tensor

from ..data.clusters import clusters

_SPREADS = 0.8, 1.1, 0.6
"""Of each set of as many points as rows, relative to the rows' own. A little under 1 represents the kernel best.
Further sets reach a cluster's edge and its middle."""


def stand_ins(rows: Tensor, targets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """About ``count`` points in place of n×d ``rows``, and the number of each one's cluster.

    Rows with similar ``targets`` (n×C) share a cluster where they can. For a GP's mean, pass each row's weights in
    it: a cluster's mean and covariance say most about a sum of kernels whose weights are alike.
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
    counts = [max(2, len(part)) for part in torch.arange(count, device="cpu").tensor_split(len(sizes))]
    groups, generator = distinct[numbers.argsort()].split(sizes), torch.Generator().manual_seed(0)
    points = [points_like(*cluster, generator) for cluster in zip(groups, counts, strict=True)]
    return torch.cat(points).to(rows), torch.repeat_interleave(torch.tensor(counts, device=rows.device))


def points_like(rows: Tensor, count: int, generator: torch.Generator | None = None) -> Tensor:
    """``count`` points that depend on the rows only through their number, mean and covariance."""
    mean, size, generator = rows.mean(0), len(rows), generator or torch.Generator().manual_seed(0)
    _, lengths, axes = torch.linalg.svd(rows - mean, full_matrices=False)
    rank = min(size - 1, len(lengths))
    root = (lengths * axes.sum(1).sign()).unsqueeze(-1) * axes  # An axis's own sign would depend on the rows.
    # Each block of these coordinates is orthonormal and has mean 0, as the rows' own along the axes do.
    draws = torch.randn(math.ceil(count / size), size, size, generator=generator, dtype=rows.dtype, device="cpu")
    draws[..., 0] = 1
    spreads = draws.new_tensor([spread for spread, _ in zip(cycle(_SPREADS), draws, strict=False)])
    coordinates = (spreads.view(-1, 1, 1) * torch.linalg.qr(draws).Q).flatten(0, 1)[:count, 1 : 1 + rank]
    return mean + coordinates.to(rows) @ root[:rank]
