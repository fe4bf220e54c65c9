"""Checking inducing points, and choosing them from data."""

from typing import Any

import torch
from torch import Tensor

from .._internal.checks import as_tensor, check_finite
from .._internal.scaling import Scaling
from ..data.sampling import sample_rows

POOL_ROWS = 4096
"""The points are chosen from a sample of this many rows."""
_LEAST_ROWS = 3
"""Each point is an average of at least this many rows, so that no row is stored with the model."""
_MAX_COVARIANCES = 4
"""All the covariances of q(v) together may be as large as this many of the largest matrix that is factored."""


def is_count(points: Any) -> bool:
    return getattr(points, "ndim", 0) == 0 and not isinstance(points, list | tuple)


def checked_points(points: Any) -> Tensor:
    """A floating-point copy, …×m×d."""
    points = as_tensor("inducing_points", points).detach()
    if points.numel() == 0:
        raise ValueError(f"Expected at least one inducing point, got inducing_points of shape {tuple(points.shape)}.")
    check_finite("inducing_points", points)
    points = points.to(torch.promote_types(points.dtype, torch.get_default_dtype()), copy=True)
    return points.unsqueeze(-1) if points.dim() == 1 else points


def check_width(points: Tensor, width: int) -> None:
    if points.shape[-1] != width:
        raise ValueError(
            f"Expected inducing_points of the width of the prior's inputs, m×{width}, got shape "
            f"{tuple(points.shape)}. The prior reads each row flattened, or what prior_inputs makes of it."
        )


def check_memory(size: int, covariances: int, limit: int) -> None:
    """Refuse a q(v) with so many ``covariances`` of ``size``×``size`` that training would run out of memory."""
    if size > limit or covariances * size**2 > _MAX_COVARIANCES * limit**2:
        most = min(limit, int(limit * (_MAX_COVARIANCES / covariances) ** 0.5))
        raise ValueError(
            f"Expected at most {most:,} inducing points, got {size:,}, which need about "
            f"{(100 + 32 * covariances) * size**2 / 1e9:,.0f} GB in training. The members supply the detail, so 64 to "
            "256 points are enough. If you have the memory, raise the strategy's max_measurement_size."
        )


@torch.no_grad()
def choose_points(rows: Tensor, count: int) -> Tensor:
    """``count`` points that cover these n×d rows: the centres of k-means, none of which is a row.

    A column of whole numbers may hold codes, as for an ``IndexKernel``, so its values are ones that occur.
    """
    from sklearn.cluster import KMeans  # It takes a while to import, and most programs never get here.

    pool = rows[sample_rows(len(rows), max(POOL_ROWS, 4 * count))].unique(dim=0)
    scaled = Scaling.of(pool).standardize((pool := pool.cpu().double()).numpy())
    if len(pool) > count:
        labels = torch.from_numpy(KMeans(count, n_init=1, max_iter=5, random_state=0).fit_predict(scaled.numpy()))
        weights = (labels == torch.arange(count, device="cpu").unsqueeze(-1)).double()
    else:
        weights = torch.eye(len(pool), dtype=pool.dtype, device="cpu")[torch.arange(count, device="cpu") % len(pool)]
    sizes = weights.sum(-1, keepdim=True)
    nearest = torch.cdist(weights @ scaled / sizes.clamp_min(1), scaled).topk(
        min(_LEAST_ROWS, len(pool)), largest=False
    )
    shares = torch.rand(nearest.indices.shape, generator=torch.Generator().manual_seed(0), device="cpu").double()
    weights = weights.where(sizes >= _LEAST_ROWS, torch.zeros_like(weights).scatter(1, nearest.indices, 0.5 + shares))
    points = weights @ pool / weights.sum(-1, keepdim=True)
    if (whole := (pool == pool.round()).all(0)).any():
        values = pool[:, whole].T.sort().values.contiguous()
        above = torch.searchsorted((values[:, 1:] + values[:, :-1]) / 2, points[:, whole].T.contiguous())
        points[:, whole] = values.gather(1, above).T
    return points.to(rows)
