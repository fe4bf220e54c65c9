"""Standardising columns in a way that one wild value cannot spoil."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_LINEAR_RANGE = 5.0


class Scaling(NamedTuple):
    """Each column's centre and scale."""

    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, constant_spread: float = 1.0, *, robust: bool = True) -> "Scaling":
        """The mean and standard deviation of each column of an n×d array.

        A constant column's scale is ``constant_spread`` times its size. If ``robust``, values far beyond the
        middle 90% of the rows are pulled in first.
        """
        if robust:
            low = np.quantile(values, 0.05, axis=0, method="higher")
            high = np.quantile(values, 0.95, axis=0, method="lower")
            reach = np.where((high > low) & (len(values) >= 5), 3 * (high - low), np.inf)
            values = values.clip(low - reach, high + reach)
        size = np.abs(values).max(0)
        size[size == 0] = 1
        center, spread = (values / size).mean(0), (values / size).std(0)  # Squares of the values could overflow.
        return cls(center * size, np.where(spread > 1e-13, spread, constant_spread) * size)

    def standardize(self, values: np.ndarray) -> Tensor:
        scaled = values - self.center
        scaled /= self.scale
        return torch.from_numpy(np.ascontiguousarray(scaled))

    def squash(self, values: np.ndarray) -> Tensor:
        """Standardise, and continue logarithmically past 5: far inputs stay far, but cannot overflow."""
        scaled = self.standardize(values)
        for block in scaled.split(8192):
            excess = (block.abs() - _LINEAR_RANGE).clamp_(0, 1e300)
            block.clamp_(-_LINEAR_RANGE, _LINEAR_RANGE).addcmul_(block.sign(), excess.log1p_())
        return scaled
