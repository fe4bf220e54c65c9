"""The prior part of a table's posterior: the uncertainty that members who saw the same rows cannot have."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .effects import LevelEffects, SitesAt, fit_levels, linear_root
from .features import Encoder

_MAX_LINEAR = 256  # More features are projected to this many, which keeps their inner products roughly.
_PROBES = 3  # Rows of each level at which to read what the members make of it.


class TablePriorPart(nn.Module):
    """A linear model's posterior covariance, random effects for the columns with many levels, and a far field.

    The members agree on what they all learned from the same noise, such as the overall mean or a rare level's effect.
    The first two terms say how well the rows determine such things, and which rows share the error. The far field
    adds variance where a GP on the columns has more than it has at ordinary rows.

    Attributes:
        levels: A `LevelEffects` for each such column.
        projection: From the features to the linear model's k inputs, d×k. Classes have only the intercept.
        root: For each output, `linear_root`.
        amplitude: Each output's variance over the training rows, which is what is not known of it far from them.
        rate: For each output, the most variance that a unit of excess novelty adds. It starts at a typical row's noise.
    """

    levels: Any
    projection: Tensor
    root: Tensor
    amplitude: Tensor
    rate: Tensor

    def __init__(self, levels: Sequence[LevelEffects], **tensors: Tensor) -> None:
        super().__init__()
        self.levels = nn.ModuleList(levels)
        for name, values in tensors.items():
            self.register_buffer(name, values.contiguous())

    @classmethod
    def fit(
        cls,
        encoder: Encoder,
        x: Tensor,
        mean_at: Callable[[Tensor], Tensor],
        loc: Tensor,
        sites_at: SitesAt,
        slopes: bool,
    ) -> "TablePriorPart":
        """Condition on the training rows ``x``, where the members' mean, which ``mean_at`` gives, is ``loc``."""
        seen = encoder.seen.split(encoder.offsets.diff().tolist())
        levels = [LevelEffects.zeros(encoder.categories[c], seen[c], loc.shape[1]) for c in encoder.averaged.tolist()]
        fitted = fit_levels(levels, x, loc, [_learned(effects, x, loc, mean_at) for effects in levels], sites_at)
        projection, root = _projection(encoder, x, _MAX_LINEAR * slopes), loc.new_zeros(loc.shape[1], 1, 1)
        sites = sites_at(fitted)
        if slopes:
            features = torch.cat([encoder(chunk) @ projection for chunk in x.split(4096)])
            outputs = zip(sites.precision.T, (sites.gradient + sites.precision * fitted).T, strict=True)
            root = torch.stack([linear_root(features, *output) for output in outputs])
        amplitude, rate = loc.var(0, correction=0), 1 / sites.precision.median(0).values.clamp_min(1e-12)
        return cls(levels, projection=projection, root=root, amplitude=amplitude, rate=rate)

    def forward(self, x: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """What the linear model and the levels add to the mean and to the variance, each n×O."""
        variance = self.linear_features(features).square().sum(-1).T
        shift = torch.zeros_like(variance)
        for effects in self.levels:
            own_shift, own_variance = effects(x)
            shift, variance = shift + own_shift, variance + own_variance
        return shift, variance

    def linear_features(self, features: Tensor) -> Tensor:
        """O×n×(k + 1). Their inner products are the linear model's covariance."""
        return pad(features @ self.projection, (0, 1), value=1) @ self.root

    def far_field(self, excess: Tensor) -> Tensor:
        """The variance, n×O, that is added where the novelty is 1 + ``excess`` times the usual.

        It rises towards the ``amplitude``. The bound by the ``rate`` keeps the outermost ordinary rows of a table with
        little noise from being blurred.
        """
        return torch.minimum(self.amplitude * (excess / (1 + excess)).square(), self.rate * excess)


def _learned(effects: LevelEffects, x: Tensor, loc: Tensor, mean_at: Callable[[Tensor], Tensor]) -> Tensor:
    """What the members add in each slot: how far their mean moves when the level is taken from a few of its rows."""
    slots = effects.slots(x)
    order, counts = slots.argsort(stable=True), slots.bincount(minlength=len(effects.seen)).unsqueeze(1)
    steps, probed = torch.arange(_PROBES, device=x.device), counts.clamp(1, _PROBES)
    rows = order[(counts.cumsum(0) - counts + steps * counts // probed)[steps < counts]]
    return effects.totals(slots[rows], loc[rows] - mean_at(x[rows].index_fill(1, effects.column, -1))) / probed


def _projection(encoder: Encoder, x: Tensor, most: int) -> Tensor:
    """It leaves out the features that were learned from targets, and the indicators of levels that have effects."""
    kept = torch.ones(encoder(x[:1]).shape[1], dtype=torch.bool, device=x.device)
    kept[len(encoder.numbers) : encoder.num_continuous] = False
    kept[len(kept) - len(encoder.indicator_sources) :] = ~torch.isin(encoder.indicator_sources, encoder.averaged)
    size = int(kept.sum())
    projection = x.new_zeros(len(kept), min(size, most))
    mixed = np.eye(size) if size <= most else np.random.default_rng(0).normal(size=(size, most)) / math.sqrt(most or 1)
    projection[kept] = x.new_tensor(mixed)
    return projection
