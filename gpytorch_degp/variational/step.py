"""A training call of a strategy with inducing points."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._internal.modes import without_autocast
from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions.moments import Moments
from ..ensembles import BaseEnsemble
from ..gp.reader import Folding
from ..gp.whitening import squared_norm
from .cross_fitting import CrossFit, hidden_members, member_values
from .inducing import InducingPart, Prior
from .leftover_kl import leftover_kl
from .locations import scramble

KL_ROWS = 128
LEARNING_ROWS = 256
"""Of a batch over twice as large, the members learn from this many rows. The kernel's part learns from all."""
_CLEAR_LEFTOVER = 1e-4
"""If r(x)/k(x, x) is above this, a large batch can spare the time of float64."""

Members = Callable[[Tensor, Tensor], Moments]
"""Runs the members for a large batch, given the mask of the hidden ones (n×M) and the rows to learn from."""


def training_call(
    part: InducingPart, prior: Prior, rows: Tensor, members: Moments | Members, basis: Tensor, num_rows: int
) -> tuple[Moments, Callable[[], Tensor]]:
    """The q that the likelihood sees, and a function that gives the KL.

    Args:
        part: The strategy's.
        prior: The model's.
        rows: What it reads, …×n×d.
        members: Their own moments there, or for a large batch the way to get them.
        basis: Their `centring_basis`.
        num_rows: How many of the rows are data. Any others are extra measurement points.
    """
    folding, locations, steps = Folding.of(rows, prior.lead), part.locations, part.evidence.steps
    part.prepare(rows.shape[-1], None)
    still_choosing = (locations.vacant > 0) & (steps * num_rows < 2 * len(locations.start))
    if (locations.scaled == 0) | still_choosing:
        locations.choose(rows[..., :num_rows, :], last=False)
    keys, sampled = locations.keys(folding.fold(rows)), callable(members)
    hidden = hidden_members(keys, len(basis))
    # Other rows at each step, whatever their order.
    order = scramble(scramble(keys.reshape(-1, keys.shape[-1])[0]) ^ steps.long())
    chosen = order.topk(min(LEARNING_ROWS if sampled else KL_ROWS, len(order))).indices
    moments = members(hidden.squeeze(-2), chosen) if callable(members) else members
    roles = _Roles(num_rows, hidden, chosen[:KL_ROWS], len(chosen) / len(order) if sampled else 1.0)
    with without_autocast(rows.device):
        return _joined(part, prior, rows, moments, basis, roles)


class _Roles(NamedTuple):
    """What each row of a training call is for."""

    num_rows: int
    hidden: Tensor  # Of `hidden_members`.
    subset: Tensor  # The rows of the members' KL.
    learning_share: float


def _joined(
    part: InducingPart, prior: Prior, rows: Tensor, members: Moments, basis: Tensor, roles: _Roles
) -> tuple[Moments, Callable[[], Tensor]]:
    lead, folding, locations, evidence = prior.lead, Folding.of(rows, prior.lead), part.locations, part.evidence
    (num_rows, hidden, subset, learning_share), rows = roles, folding.fold(rows)
    flat = replace(members, mean=folding.fold(members.mean), root=folding.fold(members.root, -3))
    dtype, outputs, learns = flat.mean.dtype, flat.mean.shape[-1], torch.is_grad_enabled()
    part.prepare(None, lead.numel() * outputs)

    precise = not (learning_share < 1 and evidence.leftover_share > _CLEAR_LEFTOVER)
    values, features, variance, leftover = part.split(prior, rows, outputs, rows[..., subset, :], precise=precise)
    mean, carried = part.values(features.to(dtype), lead, values.tasks)
    with torch.no_grad():
        squared = locations.squared_distance(rows)
        if learns:
            part.token = object()
            evidence.steps.add_(1)
            data, distances = (folding.unfold(each)[..., :num_rows, :] for each in (rows, squared))
            locations.note(data, distances, evidence.rate)
            evidence.note("leftover", values.by_row(leftover).mean(-2).expand(*lead, outputs))
            evidence.note("leftover_share", (leftover / variance).mean(-1).min())
        gate = locations.gate(rows, squared).to(dtype)
        weight, share = (each.view(*lead, 1, -1).to(dtype) for each in evidence.summary()[:2])
        factor, kept = gate * part.unit(lead).to(dtype), 1 - gate.square() * (1 - share)
    own, leftover = values.by_row(squared_norm(carried)), values.by_row(leftover).to(dtype)
    diag = (own + kept * leftover).clamp_min(torch.finfo(dtype).tiny).expand(mean.shape)
    mean, each = mean + values.mean.to(dtype), member_values(flat, basis, factor)
    mean, diag = map(folding.unfold, CrossFit.apply(mean, diag, each, hidden.to(dtype), weight, own.detach(), evidence))

    def kl() -> Tensor:
        columns = torch.cat([flat.root[..., subset, :, :], flat.mean[..., subset, :, None]], -1)
        columns = scale_gradient(columns * factor[..., subset, :, None], learning_share)  # The KL is not a sample.
        of_members = leftover_kl(values, features, variance, subset, columns, weight, share)
        return (part.values.kl(lead) + of_members).to(dtype)

    return Moments(mean, mean.new_zeros(*mean.shape, 1), diag, members.log_noise), kl


def sampled_outputs(ensemble: BaseEnsemble, x: Inputs, hidden: Tensor, chosen: Tensor, learning: Tensor) -> Tensor:
    """M×n×C, with ``learning`` at the ``chosen`` rows. Of the other rows only the hidden members' outputs count."""
    with torch.no_grad():
        if (evaluate := getattr(ensemble, "evaluate_where", None)) is not None:
            outputs, mask = evaluate(x, hidden.T.bool()), hidden.T.unsqueeze(-1)
            outputs = outputs.where(mask > 0, (outputs * mask).sum(0) / hidden[0].sum())  # For the noise outputs' mean.
        else:  # A few rows at a time stay in the processor's cache.
            outputs = torch.cat([ensemble(chunk) for chunk in _rows.chunks(x, 2 * LEARNING_ROWS)], 1)
    return outputs.to(learning.dtype).index_copy(1, chosen, scale_gradient(learning, len(hidden) / len(chosen)))


def scale_gradient(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values.detach() + factor * (values - values.detach())
