"""Targets that bring an exposure or are known only to lie in an interval, packed into one tensor.

Training, splitting and checkpoints then handle them as any other targets.
"""

import math
from typing import Any, NamedTuple

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from .._internal.checks import as_tensor, check_rows
from .protocol import as_observation_model

_OPEN = 2.0**127  # Stands for an infinite end. Unlike infinity it passes checks, and it is the same in float32.
_NO_EXPOSURE = -1.0


class Observed(NamedTuple):
    """Each target lies from ``low`` to ``high``, which are equal if it is known exactly. All are n×C, in float64."""

    low: Tensor
    high: Tensor
    exposure: Tensor

    @classmethod
    def of(cls, y: Any) -> "Observed":
        """From plain targets, n or n×C, or packed ones."""
        y = as_tensor("targets", y).double()
        if not is_packed(y):
            y = y.reshape(len(y), -1)
            return cls(y, y, torch.ones_like(y))
        low, high, exposure = y.unbind(-1)
        return cls(low.masked_fill(low == -_OPEN, -math.inf), high.masked_fill(high == _OPEN, math.inf), exposure.abs())

    def column(self, position: int) -> "Observed":
        return Observed(*(part[:, position] for part in self))

    def take(self, rows: Tensor | slice) -> "Observed":
        return Observed(*(part[rows] for part in self))

    def snapped(self, *limits: float) -> "Observed":
        """With each limit in place of what it becomes in float32, as 0.1 does."""
        low, high = self.low, self.high
        for limit in limits:
            if (rounded := torch.tensor(limit, dtype=torch.float32, device="cpu").item()) != limit:
                low, high = low.masked_fill(low == rounded, limit), high.masked_fill(high == rounded, limit)
        return Observed(low, high, self.exposure)

    @property
    def exact(self) -> Tensor:
        return self.low == self.high

    @property
    def values(self) -> Tensor:
        """A value in each interval: its middle, or its one finite end."""
        middle = torch.where(self.high.isinf(), self.low, self.low + (self.high - self.low) / 2)
        return torch.where(self.low.isinf(), self.high, middle)

    @property
    def informative(self) -> Tensor:
        """A missing target says nothing, nor does one without exposure."""
        return (self.low == self.low) & (self.exposure > 0)


def pack_targets(y: Any, *, exposure: Any = None, censored: Any = None, upper: Any = None) -> Tensor:
    """Targets for a `TargetLikelihood`, n×C×3, with what else is known of them.

    A censored or bracketed target counts by the probability of its interval. Censoring is assumed to say nothing about
    the real value beyond what the inputs do. The mean is proportional to the exposure: an amount that is often 0
    becomes both likelier and larger, and any other amount is its rate times the exposure. A row with an exposure of 0
    must have a target of 0, and counts for nothing.

    Args:
        y: The targets, n or n×C.
        exposure: The time, area or head count over which each row's counts or amounts arose.
        censored: True where the real value is at least ``y``.
        upper: For values that are known only to lie in an interval, its upper end, with ``y`` as the lower one. Where
            they are equal the value is exact. ``y`` may then be −∞, and ``upper`` ∞.

    Example:
        >>> pack_targets([2.0, 5.0], exposure=[1.0, 0.5], censored=[False, True]).shape
        torch.Size([2, 1, 3])
    """
    low = as_tensor("targets", y)
    if low.dim() not in (1, 2):
        raise ValueError(f"Expected targets of shape n or n×C, got {tuple(low.shape)}.")
    dtype = low.dtype if low.dtype == torch.float32 else torch.float64
    low = high = low.to(dtype).reshape(len(low), -1)
    if upper is not None:
        high, low = each_target("upper", upper, low).clamp_max(_OPEN), low.masked_fill(low == -math.inf, -_OPEN)
        bad = ~(low <= high) & (low == low) | ((low == -_OPEN) & (high == _OPEN))
        refuse("upper to be at least y, and one of the two to be finite", high, bad)
    check_rows("targets", low, missing=True)
    if censored is not None:
        flags = each_target("censored", censored, low)
        refuse("censored to be true or false", flags, (flags != 0) & (flags != 1))
        high = high.masked_fill(flags == 1, _OPEN)
    amounts = torch.full_like(low, _NO_EXPOSURE) if exposure is None else checked_exposure(exposure, low)
    refuse("a target of 0 where the exposure is 0", low, (amounts == 0) & (low.abs() > 0))
    return torch.stack([low, high, amounts], -1)


def is_packed(y: Any) -> bool:
    return y.ndim == 3 and y.shape[-1] == 3


def is_exposed(y: Any) -> bool:
    return is_packed(y) and bool((y[..., 2] != _NO_EXPOSURE).any())


def values_of(y: Any) -> Any:
    """One number for each target, n×C, as an array if ``y`` is one. With an exposure it is the rate."""
    if not is_packed(y):
        return y
    observed = Observed.of(y)
    values = observed.values / observed.exposure.where(observed.exposure > 0, 1)
    return values if isinstance(y, Tensor) else values.numpy()


def check_exposure_given(likelihood: Likelihood, exposure: Any) -> None:
    """A prediction needs an exposure if, and only if, the training targets had one."""
    if (exposure is None) == as_observation_model(likelihood).has_exposure:
        raise ValueError(
            "Expected exposure=, because the model was fitted with one. Pass each row's, or exposure=1 for rates."
            if exposure is None
            else "Expected no exposure, because the model was fitted without one. Fit it with the rows' exposures."
        )


def checked_exposure(exposure: Any, like: Tensor) -> Tensor:
    values = each_target("exposure", exposure, like)
    if not torch.compiler.is_exporting():
        refuse("an exposure for every row, which is neither missing nor infinite", values, ~values.isfinite())
        refuse("an exposure that is not negative", values, values < 0)
    return values


def each_target(name: str, values: Any, like: Tensor) -> Tensor:
    """One value for all rows, for each row or for each target, in the shape of ``like``, n×C."""
    values = as_tensor(name, values).to(like)
    if values.shape not in ((), like.shape[:1], (like.shape[0], 1), like.shape):
        raise ValueError(
            f"Expected {name} to have one value for each of {like.shape[0]} rows, got the shape {tuple(values.shape)}."
        )
    return (values.unsqueeze(-1) if values.dim() == 1 else values).expand_as(like)


def refuse(expected: str, values: Tensor, bad: Tensor, advice: str = "") -> None:
    if bad.any():
        raise ValueError(f"Expected {expected}, got {values[bad][0]:g} at position {int(bad.nonzero()[0, 0])}.{advice}")
