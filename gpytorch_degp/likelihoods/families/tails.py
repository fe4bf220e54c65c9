"""Changes to the upper tail on the logarithmic scale, on which the mean of an amount or a count rests."""

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.transforms import ComposeTransform, Transform

from .base import Outputs
from .family import Family

MAX_COUNT_LOG_VARIANCE = 2.0
"""Of a count's log mean. The mean grows exponentially with it, so uncertainty alone would inflate it."""


class _Stretch(Transform):
    """Multiplies the distance of each value above ``start`` by ``factor``."""

    domain = codomain = constraints.real
    bijective = True

    def __init__(self, start: Tensor, factor: Tensor) -> None:
        super().__init__()
        self._start, self._factor = start, factor

    def _scaled(self, x: Tensor, factor: Tensor) -> Tensor:
        finite = x.clamp_max(1e100)  # An interval's open end would make the factor's gradient NaN.
        return torch.where(x > self._start, self._start + (finite - self._start) * factor, x)

    def _call(self, x: Tensor) -> Tensor:
        return self._scaled(x, self._factor)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._scaled(y, 1 / self._factor)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._factor.log() * (x > self._start)


def upper_tail(family: Family, f: Outputs) -> Transform:
    """The cap on each row's `log_variance`, which leaves its median and all below, and then the family's stretch."""
    parts: list[Transform] = []
    if family.max_log_variance < torch.inf:
        factor = (family.max_log_variance / log_variance(family, f)).clamp_max(1).sqrt()
        parts.append(_Stretch(f.loc.mean(0)[:, ::2].amax(1), factor))
    if family.stretch != 1 and family.base != "count":
        parts.append(_Stretch(f.loc.new_tensor(family.bend), f.loc.new_tensor(family.stretch)))
    return ComposeTransform(parts)


def log_variance(family: Family, f: Outputs) -> Tensor:
    """Each row's variance of the logarithm of a count's mean, or of an amount in its widest mode."""
    variance = f.variance + f.loc.var(0, correction=0)
    if family.base == "count":
        return variance[:, 0].clamp(1e-12, MAX_COUNT_LOG_VARIANCE)
    return family.scale**2 * (variance + f.noise.mean(0))[:, ::2].amax(1)
