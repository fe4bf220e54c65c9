"""Posteriors of a table's linear effects and level effects, with prior variances that the evidence chooses.

Both see the likelihood through each row's score, d log p / df, and its information, so they suit any family.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Linearized = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a shift of f at the training rows to their score and information there. All are n×O."""

_SWEEPS, _MAX_STEP = 3, 2.0
_TINY, _ELEMENTS = 1e-12, 2**20


def prior_variance(precision: Tensor, pull: Tensor) -> Tensor:
    """The variance, O, of K effects that were each measured as ``pull / precision`` (K×O) with that precision.

    It is the posterior mean under a prior that is flat in its logarithm, since few effects say little about it.
    """
    grid = torch.logspace(-6, 1, 29).to(pull)
    parts = grid.view(-1, 1, 1).split(1 + _ELEMENTS // max(1, pull.numel()))
    evidence = (
        torch.cat([(v * pull.square() / (1 + v * precision) - (v * precision).log1p()).sum(1) for v in parts]) / 2
    )
    return grid @ evidence.softmax(0) * (precision.sum(0) > _TINY)


def linear_root(features: Tensor, values: Tensor, information: Tensor) -> Tensor:
    """R, (k + 1)², such that a Bayesian linear model of ``values`` has the covariance [x, 1]RRᵀ[x′, 1]ᵀ."""
    total, size = information.sum(), features.shape[1]
    root = features.new_zeros(size + 1, size + 1)
    if total > _TINY:
        center = information @ features / total
        weighted = (features - center).T * information
        precision, directions = torch.linalg.eigh(weighted @ (features - center))
        precision, pull = precision.clamp_min(0), (weighted @ values) @ directions
        variance = prior_variance(precision.unsqueeze(1), pull.unsqueeze(1))
        root[:size, :size] = directions * (variance / (1 + variance * precision)).sqrt()
        root[size] = -center @ root[:size]
        root[size, size] = total.rsqrt()
    return root


def level_effects(
    levels: list[Tensor], learned: list[Tensor], linearized: Linearized, shape: torch.Size
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Random effects for categorical columns, fitted in turn with the rest of f held fixed.

    Their means are fitted to what the members leave, so that they stay 0 where the members have done as well. Their
    variances are those of the whole effects, since what the members learned of a level came from the same few rows.

    Args:
        levels: For each column, each training row's level, from 0 to L − 1.
        learned: For each column, what the members already add for each level, L×O.
        linearized: At the members' mean.
        shape: n×O.

    Returns:
        For each column: the means (L×O), the posterior variances (L×O) and the prior variance (O).
    """
    if not levels:
        return []
    shift, found = learned[0].new_zeros(shape), [(torch.zeros_like(own), own, own) for own in learned]
    for _ in range(_SWEEPS):
        for column, (level, own) in enumerate(zip(levels, learned, strict=True)):
            before, parts = found[column][0], linearized(shift)
            pull, precision = (torch.zeros_like(own).index_add_(0, level, part) for part in parts)
            left, variance = _centred(precision, pull + precision * before)
            step = (left * variance / (1 + variance * precision) - before).clamp(-_MAX_STEP, _MAX_STEP)
            variance = _centred(precision, pull + precision * (before + own))[1]
            found[column], shift = (before + step, variance / (1 + variance * precision), variance), shift + step[level]
    return found


def _centred(precision: Tensor, pull: Tensor) -> tuple[Tensor, Tensor]:
    """The pulls about their common mean, which belongs to no level, and the effects' variance."""
    variance = pull.new_zeros(())
    for _ in range(2):
        shares = 1 / (1 + variance * precision)
        pull = pull - precision * (shares * pull).sum(0) / (shares * precision).sum(0).clamp_min(_TINY)
        variance = prior_variance(precision, pull)
    return pull, variance
