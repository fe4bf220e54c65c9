"""A training call of a strategy with inducing points."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..distributions.moments import Moments
from .held_out import CrossFit, hidden_members, member_values
from .inducing import InducingPart, Prior
from .leftover_kl import leftover_kl
from .locations import scramble
from .reader import Folding

KL_ROWS = 128
LEARNING_ROWS = 512
"""Of a batch over twice as large, the members learn from this many rows. The kernel's part learns from all."""


def training_call(
    part: InducingPart,
    prior: Prior,
    rows: Tensor,
    members: Moments,
    basis: Tensor,
    num_rows: int,
    rerun: Callable[[Tensor], Moments] | None = None,
) -> tuple[Moments, Callable[[], Tensor]]:
    """The q that the likelihood sees, and a function that gives the KL.

    Args:
        part: The strategy's.
        prior: The model's.
        rows: What it reads, …×n×d.
        members: Their own moments there.
        basis: Their `centring_basis`.
        num_rows: How many of the rows are data. Any others are extra measurement points.
        rerun: If ``members`` has no graph, gives them with one at some of the rows.
    """
    lead, folding, dtype = prior.lead, Folding.of(rows, prior.lead), members.mean.dtype
    outputs, locations, evidence = members.mean.shape[-1], part.locations, part.evidence
    part.prepare(rows.shape[-1], lead.numel() * outputs)
    still_choosing = (locations.vacant > 0) & (evidence.steps * num_rows < 2 * len(locations.start))
    if (locations.scaled == 0) | still_choosing:
        locations.choose(rows[..., :num_rows, :], last=False)
    rows, learns = folding.fold(rows), torch.is_grad_enabled()
    flat = replace(members, mean=folding.fold(members.mean), root=folding.fold(members.root, -3))

    with torch.no_grad():
        keys, squared = locations.keys(rows), locations.squared_distance(rows)
        if learns:
            part.token = object()
            evidence.steps.add_(1)
            locations.note_distances(folding.unfold(squared)[..., :num_rows, :], evidence.rate)
        # Other rows at each step, whatever their order.
        order = scramble(scramble(keys.reshape(-1, keys.shape[-1])[0]) ^ evidence.steps.long())
        chosen = order.topk(min(KL_ROWS if rerun is None else LEARNING_ROWS, len(order))).indices
        subset = chosen[:KL_ROWS]
    if rerun is not None:
        flat = _with_rows(flat, chosen, rerun(chosen))
    values, features, variance, leftover = part.split(prior, rows, outputs, rows[..., subset, :])
    mean, carried = part.values(features.to(dtype), lead, values.tasks)
    leftover = values.by_row(leftover)

    with torch.no_grad():
        if learns:
            evidence.note("leftover", leftover.mean(-2).expand(*lead, outputs))
        gate = locations.gate(squared).to(dtype)
        weight, share = (each.view(*lead, 1, -1).to(dtype) for each in evidence.summary()[:2])
        factor, hidden = gate * part.unit(lead).to(dtype), hidden_members(keys, len(basis)).to(dtype)
    diag = values.by_row(carried.square().sum(-1)) + (1 - gate.square() * (1 - share)) * leftover.to(dtype)
    diag = diag.clamp_min(torch.finfo(dtype).tiny).expand(mean.shape)
    mean = mean + values.mean.to(dtype)
    mean, diag = CrossFit.apply(mean, diag, member_values(flat, basis, factor), hidden, weight, evidence)
    mean, diag = folding.unfold(mean), folding.unfold(diag)

    def kl() -> Tensor:
        columns = torch.cat([flat.root, flat.mean.unsqueeze(-1)], -1) * factor.unsqueeze(-1)
        if rerun is not None:
            columns = _scale_gradient(columns, len(chosen) / len(order))
        of_members = leftover_kl(values, features, variance, subset, columns[..., subset, :, :], weight, share)
        return (part.values.kl(lead) + of_members).to(dtype)

    return Moments(mean, mean.new_zeros(*mean.shape, 1), diag, flat.log_noise), kl


def _with_rows(members: Moments, positions: Tensor, some: Moments) -> Moments:
    """``members`` with ``some`` at these positions, whose gradients stand for those of all rows."""

    def put(values: Tensor, new: Tensor) -> Tensor:
        return values.index_copy(0, positions, _scale_gradient(new, len(values) / len(new)))

    log_noise = None if members.log_noise is None or some.log_noise is None else put(members.log_noise, some.log_noise)
    return replace(members, mean=put(members.mean, some.mean), root=put(members.root, some.root), log_noise=log_noise)


def _scale_gradient(values: Tensor, factor: float) -> Tensor:
    return values.detach() + factor * (values - values.detach())
