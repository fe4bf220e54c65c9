"""Each column's centre and scale, for every part of the package that standardises."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A spread below this share of a column's size is rounding error.
_ROUNDING_IN_FLOAT32, _ROUNDING_IN_FLOAT64 = 1e-6, 1e-13


class Scaling(NamedTuple):
    """Each column's centre and scale, in float64."""

    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(
        cls,
        values: np.ndarray | Tensor,
        constant_spread: float = 1.0,
        *,
        robust: bool = True,
        damp_rare: bool = False,
        pooled: bool = False,
    ) -> "Scaling":
        """The mean and standard deviation of each column of n×d values, leaving out NaN.

        A column is constant if its spread is within the rounding error of its dtype.

        Args:
            values: An array or a tensor, in the dtype that the data came in.
            constant_spread: A constant column's scale, as a multiple of its size (of 1, for a column of zeros).
                With 0, ``scale > 0`` tells which columns vary.
            robust: Whether values far beyond the middle 90% of the rows are pulled in first.
            damp_rare: Whether a column that is nearly always 0, such as a rare flag, gets a scale of at least a
                quarter of its largest value, so that it does not swamp the others where it is not 0. A constant
                column is then never magnified, as its size may be a mere rounding error.
            pooled: Whether the columns share a unit, and so get one scale: the root of their mean variance.
        """
        values, rounding = _in_float64(values)
        known = ~np.isnan(values)
        known |= ~known.any(0)  # A column without values counts as one of zeros.
        values = np.where(known & np.isnan(values), 0.0, values)
        if robust:
            values = _winsorized(values, known)
        size = np.nanmax(np.abs(values), 0)
        size[size == 0] = 1
        relative = values / size  # Squares of the values themselves could overflow.
        center, spread = relative.mean(0, where=known), relative.std(0, where=known)
        spread[spread <= rounding] = 0
        if damp_rare:
            rare = (spread > 0) & ((values == 0).mean(0, where=known) >= 0.95)
            spread[rare] = spread[rare].clip(0.25)
        scale = spread * size
        if pooled:
            scale[:] = np.hypot.reduce(scale) / np.sqrt(len(scale))
        return cls(center * size, np.where(scale > 0, scale, constant_spread * size.clip(float(damp_rare))))

    def tensors(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The centres and the scales, with the dtype and device of a floating-point tensor."""
        return like.new_tensor(self.center), like.new_tensor(self.scale)

    def standardize(self, values: np.ndarray) -> Tensor:
        scaled = values - self.center
        scaled /= self.scale
        return torch.from_numpy(np.ascontiguousarray(scaled))


def _in_float64(values: np.ndarray | Tensor) -> tuple[np.ndarray, float]:
    """The values, and the relative rounding error that they carry."""
    if isinstance(values, Tensor):
        coarse = values.is_floating_point() and values.dtype != torch.float64
        values = values.detach().cpu().double().numpy()
    else:
        coarse = values.dtype.kind == "f" and values.dtype.itemsize < 8
    return values.astype(np.float64, copy=False), _ROUNDING_IN_FLOAT32 if coarse else _ROUNDING_IN_FLOAT64


def _winsorized(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    quantile = np.quantile if known.all() else np.nanquantile
    low, high = quantile(values, 0.05, axis=0, method="higher"), quantile(values, 0.95, axis=0, method="lower")
    reach = np.where((high > low) & (known.sum(0) >= 5), 3 * (high - low), np.inf)
    return values.clip(low - reach, high + reach)
