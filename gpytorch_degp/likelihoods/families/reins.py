"""Keeping a row's mean from growing without end when its logarithm is very uncertain."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .family import Family

MAX_LOG_VARIANCE = 2.0
"""Of a count's log mean. The mean grows exponentially with it, so doubt alone would inflate it."""


class Reins(NamedTuple):
    """Above each row's ``center``, deviations of z are multiplied by ``factor``. The median and all below it stay."""

    center: Tensor | None = None
    factor: Tensor | None = None

    @classmethod
    def of(cls, family: Family, loc: Tensor, variance: Tensor, noise: Tensor) -> "Reins":
        """The factor that brings a row's `log_variance` down to the family's ``widest``. The tensors are `Outputs`."""
        if family.widest == math.inf:
            return cls()
        centers = loc.mean(0)[:, : family.slots : 2] + loc.new_tensor([z for _, z, _ in family.each_mode])
        return cls(centers.amax(1), (family.widest / log_variance(family, loc, variance, noise)).clamp_max(1).sqrt())

    def __call__(self, z: Tensor, power: int = 1) -> Tensor:
        if self.center is None or self.factor is None:
            return z
        finite = z.clamp_max(1e100)  # An interval's open end would make the factor's gradient NaN.
        return torch.where(z > self.center, self.center + (finite - self.center) * self.factor**power, z)

    def slope(self, z: Tensor) -> Tensor | float:
        return 1.0 if self.center is None or self.factor is None else self.factor.where(z > self.center, 1)


def log_variance(family: Family, loc: Tensor, variance: Tensor, noise: Tensor) -> Tensor:
    """Each row's variance of the logarithm of a count's mean, or of an amount in its widest mode."""
    variance = (variance + loc.var(0, correction=0) + family.drift)[:, : family.slots : 2]
    if family.base == "count":
        return variance[:, 0].clamp(1e-12, MAX_LOG_VARIANCE)
    starts = loc.new_tensor([log_noise for *_, log_noise in family.each_mode]).exp()
    return family.scale**2 * (variance + noise.mean(0)[:, : family.slots : 2] * starts).amax(1)
