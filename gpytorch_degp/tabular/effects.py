"""Linear effects and random effects of a table's columns, with prior variances that the marginal likelihood chooses.

They see the likelihood only through `Sites`, so they suit every family of targets, and classes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..gp.sites import Sites
from ..gp.solver import WeightSolver

SitesAt = Callable[[Tensor], Sites]
"""From f at some rows, n×O, to their sites there."""

NEWTON_STEPS, MAX_STEP = 4, 2.0
_UNSEEN, _FIRST_LEVEL = 1, 2  # Slot 0 is that of a missing value.
_TINY, _ELEMENTS = 1e-12, 2**20


def prior_variance(precision: Tensor, natural_mean: Tensor) -> Tensor:
    """The variance, O, of K effects that were each measured as ``natural_mean / precision``, K×O, with that precision.

    It is the posterior mean under a prior that is flat in its logarithm, since few effects say little about it.
    """
    grid, squares = torch.logspace(-6, 1, 29).to(precision), natural_mean.square()
    parts = grid.view(-1, 1, 1).split(1 + _ELEMENTS // max(1, precision.numel()))
    evidence = torch.cat([(v * squares / (1 + v * precision) - (v * precision).log1p()).sum(1) for v in parts]) / 2
    return grid @ evidence.softmax(0) * (precision.sum(0) > _TINY)


def linear_root(features: Tensor, precision: Tensor, natural_mean: Tensor) -> Tensor:
    """R, (k + 1)², such that a Bayesian linear model of one output's sites has the covariance [x, 1]RRᵀ[x′, 1]ᵀ."""
    total, size = precision.sum(), features.shape[1]
    root = features.new_zeros(size + 1, size + 1)
    if total > _TINY:  # The intercept has a flat prior, so it is independent of the slopes of centred features.
        center = precision @ features / total
        centred = features - center
        gram, projection = (centred.T * precision) @ centred, centred.T @ natural_mean.unsqueeze(1)
        eigenvalues, directions = torch.linalg.eigh(gram)
        variance = prior_variance(eigenvalues.clamp_min(0).unsqueeze(1), directions.T @ projection)
        root[:size, :size] = variance.sqrt() * WeightSolver(variance * gram, variance.sqrt() * projection).root
        root[size] = -center @ root[:size]
        root[size, size] = total.rsqrt()
    return root


class LevelEffects(nn.Module):
    """A random effect for each level of one categorical column.

    It has S slots: one for a missing value, one for all unseen levels, and then one for each code.

    Attributes:
        column: The column's position in a read table, as a tensor of one element.
        mean: What each slot adds to the members' mean, S×O.
        variance: Each slot's, S×O. That of an unseen level is the prior's.
        seen: The slots that the members were trained on, S.
        shared: The part of their variance that is the intercept's, and is counted there, O.
    """

    column: Tensor
    mean: Tensor
    variance: Tensor
    seen: Tensor
    shared: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, values in tensors.items():
            self.register_buffer(name, values.clone())

    @classmethod
    def zeros(cls, column: Tensor, seen: Tensor, outputs: int) -> "LevelEffects":
        zeros = seen.new_zeros(len(seen), outputs, dtype=torch.float64)
        return cls(column=column.view(1), mean=zeros, variance=zeros, seen=seen, shared=zeros[0])

    def codes(self, x: Tensor) -> Tensor:
        """Each row's slot, were there one for every code."""
        return (x.index_select(1, self.column)[:, 0] + _FIRST_LEVEL).nan_to_num().long()

    def slots(self, x: Tensor) -> Tensor:
        codes = self.codes(x)
        return torch.where((codes >= 0) & (codes < len(self.seen)), codes, _UNSEEN)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What is added to these rows' mean and variance, each n×O."""
        slots = self.slots(x)
        return self.mean[slots], (self.variance[slots] - self.shared * self.seen[slots].unsqueeze(1)).clamp_min(0)

    def draw(self, x: Tensor, normal: Callable[..., Tensor]) -> Tensor:
        """Joint draws with mean 0, n×O×D. ``normal(*shape)`` gives standard normal ones, …×D."""
        distinct, level = self.codes(x).unique(return_inverse=True)  # New levels share a slot, but not a code.
        slots = level.new_empty(len(distinct)).scatter_(0, level, self.slots(x))
        stddev, seen = self.variance[slots].sqrt().unsqueeze(-1), self.seen[slots].view(-1, 1, 1)
        white, shared = normal(*stddev.shape[:2]), self.shared.unsqueeze(-1)
        # The known levels' average, by precision. One more draw stands for those that no row here has.
        shares = (shared / stddev).nan_to_num(0) * seen
        rest = (shared - shares.square().sum(0)).clamp_min(0).sqrt()
        average = (shares * white).sum(0) + rest * normal(len(shared))
        return (stddev * white - average * seen)[level]

    def make_room(self, x: Tensor) -> None:
        """Give these rows' new levels slots of their own, which start from the prior."""
        count = max(0, int(self.codes(x).max()) + 1 - len(self.seen))
        self.mean, self.seen = pad(self.mean, (0, 0, 0, count)), pad(self.seen, (0, count))
        self.variance = torch.cat([self.variance, self.variance[_UNSEEN].expand(count, -1)])

    def totals(self, slots: Tensor, values: Tensor) -> Tensor:
        """The sum of the rows' ``values`` in each slot."""
        return torch.zeros_like(self.mean).index_add_(0, slots, values)


def fit_levels(columns: list[LevelEffects], x: Tensor, loc: Tensor, learned: list[Tensor], sites_at: SitesAt) -> Tensor:
    """Fit the columns' effects in turn, in place, and return f at the training rows ``x`` with them.

    Their means are fitted to what the members leave, so that they stay 0 where the members have done as well. Their
    variances are those of the whole effects, since what the members learned of a level came from the same few rows.

    Args:
        columns: With means of 0.
        x: The training rows.
        loc: The members' mean there, n×O.
        learned: For each column, what the members already add in each slot, S×O.
        sites_at: Of these rows.
    """
    terms: list[Any] = [(effects, effects.slots(x), own) for effects, own in zip(columns, learned, strict=True)]
    for effects, slots, own in terms * NEWTON_STEPS:
        sites = sites_at(loc)
        gradient, precision = effects.totals(slots, sites.gradient), effects.totals(slots, sites.precision)
        left, variance = _centred(precision, gradient + precision * effects.mean)
        step = (left * variance / (1 + variance * precision) - effects.mean).clamp(-MAX_STEP, MAX_STEP)
        variance = _centred(precision, gradient + precision * (effects.mean + own))[1]
        effects.mean, effects.variance = effects.mean + step, variance / (1 + variance * precision)
        effects.shared, loc = 1 / (1 / effects.variance[effects.seen]).sum(0), loc + step[slots]
    return loc


def _centred(precision: Tensor, natural_mean: Tensor) -> tuple[Tensor, Tensor]:
    """The natural means without the effects' common mean, which belongs to no level, and the effects' variance."""
    variance = precision.new_zeros(())
    for _ in range(2):
        shares = 1 / (1 + variance * precision)
        common = (shares * natural_mean).sum(0) / (shares * precision).sum(0).clamp_min(_TINY)
        natural_mean = natural_mean - precision * common
        variance = prior_variance(precision, natural_mean)
    return natural_mean, variance
