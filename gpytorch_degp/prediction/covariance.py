"""q's covariance between rows, averaged over their outputs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._internal.scaling import Scaling
from ..data.rows import Inputs
from ..distributions import Marginals
from ..gp.process import Process
from ..models import Method
from .readings import row_vectors, sketch


def covariance_between_rows(method: Method, chunks: Iterable[Inputs], logits: bool) -> Tensor:
    """n×n, in float64. With ``logits``, the members' disagreement about a shift of all outputs is left out."""
    if method.has_prior_part:
        return Process.join([method.process(x) for x in chunks]).mean_covariance()
    parts = [(*_factors(method.scaled_marginals(x), logits), row_vectors(method, x)) for x in chunks]
    roots, variances, summaries = zip(*parts, strict=True)
    root, variance = torch.cat(roots), torch.cat(variances)
    if any(summary is None or summary.shape[1] != summaries[0].shape[1] for summary in summaries):
        return root @ root.T + variance.diag()
    # The members span few directions, which a few rows would use up. As in an ensemble Kalman filter, confining their
    # covariance to similar rows gives it full rank.
    rows = torch.cat([sketch(summary) for summary in summaries])
    center, scale = Scaling.of(rows, robust=False, pooled=method.row_summary is not None).tensors(root)
    rows = (rows - center) / scale
    squares = torch.cdist(rows, rows).square()
    similarity = (-squares / squares.mean().clamp_min(1e-300)).exp()
    return (root @ root.T + variance.sqrt().outer(variance.sqrt())) * similarity


def _factors(marginals: Marginals, logits: bool) -> tuple[Tensor, Tensor]:
    """A root of the covariance that rows share (n×K), and each one's further variance (n)."""
    loc = marginals.loc.double()
    root = (loc - loc.mean(0)).permute(1, 2, 0) / len(loc) ** 0.5
    root = root if marginals.root is None else torch.cat([root, marginals.root.double()], -1)
    own = marginals.diag if marginals.epistemic_share is None else marginals.epistemic_share
    variance = root.new_zeros(len(root)) if own is None else own.double().mean(-1)
    if marginals.output_shape is not None:  # One row's positions do not correspond to another's.
        return root[:, 0, :0], variance + root.square().sum(-1).mean(-1)
    root = root - root.mean(1, keepdim=True) if logits and root.shape[1] > 1 else root
    return root.flatten(1) / root.shape[1] ** 0.5, variance
