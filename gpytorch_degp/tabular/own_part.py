"""The prior's own part of a table's posterior: the doubt that members who saw the same rows cannot have."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from .evidence import Linearized, level_effects, linear_root
from .features import Encoder

_MAX_LINEAR = 256  # More features are projected to this many, which keeps their inner products roughly.
_PROBES = 3  # Rows of each level at which to read what the members make of it.


class OwnPart(nn.Module):
    """A linear model's posterior covariance, and a random effect for each level of the columns with many levels.

    The members agree on what they all learned from the same noise, such as the overall mean or a rare level's effect.
    These terms say how well the rows determine such things, and which rows share the error.

    Attributes:
        projection: From the features to the linear model's k inputs, d×k.
        root: For each output, `linear_root`. Classes have none.
        shift: What each of the encoder's slots adds to the mean, S×O.
        variance: Each slot's effect's, S×O. That of an unseen level is the prior's.
        shared: For each such column, the part of that variance which is the overall mean's, and is counted there.
        amplitude: Each output's variance over the training rows, which is what is not known of it far from them.
        noise: For each output, the variance with which a typical training row measures it.
    """

    projection: Tensor
    root: Tensor
    shift: Tensor
    variance: Tensor
    shared: Tensor
    amplitude: Tensor
    noise: Tensor

    def __init__(self, arrays: dict[str, Tensor]) -> None:
        super().__init__()
        for name, values in arrays.items():
            self.register_buffer(name, values.contiguous())

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        x: Tensor,
        loc: Tensor,
        mean_at: Callable[[Tensor], Tensor],
        linearized: Linearized,
        *,
        linear: bool,
    ) -> "OwnPart":
        """Condition on the training rows ``x``, where the members' mean, which ``mean_at`` gives, is ``loc``."""
        slots, columns = _level_slots(encoder, x), encoder.categories[encoder.averaged]
        distinct = [column.unique(return_inverse=True) for column in slots.T]
        levels = [level for _, level in distinct]
        learned = [_learned(x, loc, mean_at, *pair) for pair in zip(columns, levels, strict=True)]
        shift, variance = loc.new_zeros(2, len(encoder.seen), loc.shape[1])
        shared = loc.new_zeros(len(columns), loc.shape[1])
        for place, (own, posterior, prior) in enumerate(level_effects(levels, learned, linearized, loc.shape)):
            start, end = encoder.offsets[encoder.averaged[place] :][:2]
            known = encoder.seen[distinct[place][0]]  # After an update, some rows' levels are still read as unseen.
            variance[start:end], rows = prior, distinct[place][0][known]
            shift[rows], variance[rows] = own[known], posterior[known]
            shared[place] = 1 / (1 / variance[start:end][encoder.seen[start:end]]).sum(0)
        projection, roots = _projection(encoder, x, _MAX_LINEAR * linear), loc.new_zeros(loc.shape[1], 1, 1)
        score, information = linearized(shift[slots].sum(1))
        if linear:
            features = torch.cat([encoder(chunk) @ projection for chunk in x.split(4096)])
            values = loc + shift[slots].sum(1) + score / information.clamp_min(1e-12)
            roots = torch.stack([linear_root(features, *pair) for pair in zip(values.T, information.T, strict=True)])
        arrays = {"projection": projection, "root": roots, "shift": shift, "variance": variance, "shared": shared}
        return cls(
            arrays | {"amplitude": loc.var(0, correction=0), "noise": 1 / information.median(0).values.clamp_min(1e-12)}
        )

    def far_spread(self, excess: Tensor) -> Tensor:
        """The standard deviation, n×O, that is added where the prior's variance is 1 + ``excess`` times the usual.

        Even if all of a usual row's error were the prior's, it would grow only in proportion. That bound keeps the
        outermost ordinary rows of a table with little noise from being blurred.
        """
        excess = excess.unsqueeze(1)
        return torch.minimum(self.amplitude * (excess / (1 + excess)).square(), self.noise * excess).sqrt()

    def forward(self, encoder: Encoder, x: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """What is added to the mean and to the variance, each n×O."""
        slots = _level_slots(encoder, x)
        levels = (self.variance[slots] - self.shared * encoder.seen[slots].unsqueeze(-1)).clamp_min(0).sum(1)
        return self.shift[slots].sum(1), levels + (self._inputs(features) @ self.root).square().sum(-1).T

    def draw(self, encoder: Encoder, x: Tensor, features: Tensor, normal: Callable[..., Tensor]) -> Tensor:
        """Joint draws of what is added, n×O×D. ``normal(*shape)`` gives standard normal ones, …×D."""
        draws = (self._inputs(features) @ (self.root @ normal(*self.root.shape[:2]))).transpose(0, 1)
        codes = x[:, encoder.categories[encoder.averaged]].nan_to_num(-2)  # New levels share a slot, but not a code.
        for place, slots in enumerate(_level_slots(encoder, x).T):
            distinct, level = codes[:, place].unique(return_inverse=True)
            slots = slots.new_empty(len(distinct)).scatter_(0, level, slots)
            spread, seen = self.variance[slots].sqrt().unsqueeze(-1), encoder.seen[slots].view(-1, 1, 1)
            white, shared = normal(*spread.shape[:2]), self.shared[place].unsqueeze(-1)
            # The known levels' average, by precision. One more draw stands for those that no row here has.
            shares = (shared / spread).nan_to_num(0) * seen
            rest = (shared - shares.square().sum(0)).clamp_min(0).sqrt()
            average = (shares * white).sum(0) + rest * normal(len(shared))
            draws += (self.shift[slots].unsqueeze(-1) + spread * white - average * seen)[level]
        return draws

    def _inputs(self, features: Tensor) -> Tensor:
        return torch.cat([features @ self.projection, torch.ones_like(features[:, :1])], 1)


def _level_slots(encoder: Encoder, x: Tensor) -> Tensor:
    return encoder.slots(x)[:, encoder.averaged]


def _learned(x: Tensor, loc: Tensor, mean_at: Callable[[Tensor], Tensor], column: Tensor, level: Tensor) -> Tensor:
    """What the members add for each level: how far their mean moves when it is taken from a few of its rows."""
    order, counts = level.argsort(stable=True), level.bincount()
    steps = torch.arange(_PROBES, device=x.device)
    probed = counts.clamp_max(_PROBES).unsqueeze(1)
    rows = order[((counts.cumsum(0) - counts).unsqueeze(1) + steps * counts.unsqueeze(1) // probed)[steps < probed]]
    moves = loc[rows] - mean_at(x[rows].index_fill(1, column, -1))
    return loc.new_zeros(len(counts), loc.shape[1]).index_add_(0, level[rows], moves) / probed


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
