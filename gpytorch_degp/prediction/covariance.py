"""q's covariance between rows, averaged over their outputs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..data.rows import Inputs
from ..distributions import Marginals
from ..gp.process import Process
from ..models import Method
from .unusualness import sketch, summary_of


def covariance_between_rows(method: Method, chunks: Iterable[Inputs], logits: bool) -> Tensor:
    """n×n, in float64. With ``logits``, the members' disagreement about a shift of all outputs is left out."""
    strategy: Any = method.record
    if getattr(strategy, "has_prior_part", False) and not method._has_own_call:
        return _of_process(Process.join([strategy.process(strategy.ensemble.cast(x)) for x in chunks]))
    parts = [(*_factors(method.scaled_marginals(x), logits), summary_of(method, x)) for x in chunks]
    roots, variances, summaries = zip(*parts, strict=True)
    root, variance = torch.cat(roots), torch.cat(variances)
    if any(summary is None or summary.shape[1] != summaries[0].shape[1] for summary in summaries):
        return root @ root.T + variance.diag()
    # The members span few directions, which a few rows would use up. As in an ensemble Kalman filter, confining their
    # covariance to similar rows gives it full rank.
    rows = torch.cat([sketch(summary) for summary in summaries]).double()
    rows = rows - rows.mean(0)
    rows = rows if hasattr(strategy, "row_summary") else rows / rows.std(0).clamp_min(1e-300)
    squares = torch.cdist(rows, rows).square()
    similarity = (-squares / squares.mean().clamp_min(1e-300)).exp()
    return (root @ root.T + variance.sqrt().outer(variance.sqrt())) * similarity


def _factors(marginals: Marginals, logits: bool) -> tuple[Tensor, Tensor]:
    """A root of the covariance that rows share (n×K), and each one's further variance (n)."""
    loc = marginals.loc.double()
    root = (loc - loc.mean(0)).permute(1, 2, 0) / len(loc) ** 0.5
    root = root if marginals.root is None else torch.cat([root, marginals.root.double()], -1)
    variance = root.new_zeros(len(root)) if marginals.diag is None else marginals.diag.double().mean(-1)
    if marginals.output_shape is not None:  # One row's positions do not correspond to another's.
        return root[:, 0, :0], variance + root.square().sum(-1).mean(-1)
    root = root - root.mean(1, keepdim=True) if logits and root.shape[1] > 1 else root
    return root.flatten(1) / root.shape[1] ** 0.5, variance


def _of_process(q: Process) -> Tensor:
    count = len(q.rows)

    def gram(factor: Tensor) -> Tensor:
        """Of G×nT×Z, averaged over the G and the T."""
        rows = factor.unflatten(1, (count, -1)).movedim(1, 0).flatten(1, 2)
        return rows.flatten(1) @ rows.flatten(1).T / rows.shape[1]

    prior, gate = q.shared(q.kernel(q.rows, q.rows), count), q.gate.square().mean(-1).sqrt()
    covariance = gate.outer(gate) * (prior - gram(q.explained))
    covariance += prior / q.prior_std.outer(q.prior_std) * gram(q.root.flatten(0, 1).unsqueeze(0).double())
    if q.carried is not None:
        covariance += gram(q.carried)
    return covariance if q.observed is None else covariance - gram(q.observed.unsqueeze(0))
