"""The negative binomial, with what torch's lacks: a CDF, the mass of an interval, and moments under clipping."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import softplus

from .surrogates import with_gradient_of

ENDLESS = 2.0**50
"""An upper end from here on counts as none."""
_SUMMED = 128
_DIFFERENCE_STEP = 1e-5


class NegativeBinomial(torch.distributions.NegativeBinomial):
    """Counts with the mean μ = exp(``log_mean``) and the variance μ + μ² / ``size``."""

    def __init__(self, log_mean: Tensor, size: Tensor) -> None:
        self.log_mean, self.size = log_mean, size
        super().__init__(size, logits=log_mean - size.log(), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "NegativeBinomial":
        return NegativeBinomial(self.log_mean.expand(batch_shape), self.size)

    def log_prob(self, value: Tensor) -> Tensor:
        """As torch's, which would repeat the gamma functions for each of many means that share a size."""
        total = value + self.size
        ways = total.lgamma() - self.size.lgamma() - (value + 1).lgamma()
        return ways + value * self.logits - total * softplus(self.logits)

    def interval_log_prob(self, low: Tensor, high: Tensor) -> Tensor:
        """log P(low ≤ Y ≤ high), where either end may be infinite."""
        low = low.clamp_min(0)
        result = self.log_prob(low)
        if not (wide := low != high).any():
            return result
        wide = wide.expand_as(result)
        low, high, log_mean, size = (part.expand_as(result)[wide] for part in (low, high, self.log_mean, self.size))
        return result.masked_scatter(wide, _log_mass_between(low, high, log_mean.double(), size.double()).to(result))

    def cdf(self, value: Tensor) -> Tensor:
        """P(Y ≤ value) at whole numbers. An entry of NaN costs nothing, and gives 0."""
        if torch.compiler.is_exporting():
            return self._cdf_in_a_graph(value)
        counts, sizes, chances = np.broadcast_arrays(value.detach().cpu().numpy(), *self._beta_arguments)
        result, asked = np.zeros(counts.shape), counts >= 0
        result[asked] = scipy.special.betainc(
            sizes[asked], counts[asked].astype(float).clip(0, 1e300) + 1, chances[asked]
        )
        return value.new_tensor(result)

    @cached_property
    def _beta_arguments(self) -> list[np.ndarray]:
        return [part.detach().cpu().numpy() for part in (self.size, (-self.logits).sigmoid())]

    @cached_property
    def _cdf_of_small_counts(self) -> Tensor:
        counts = torch.arange(_SUMMED).to(self.logits).view(-1, *[1] * self.logits.dim())
        ratios = ((counts - 1 + self.size).abs() / counts.clamp_min(1)).log() - softplus(-self.logits)
        return ratios.where(counts > 0, -self.size * softplus(self.logits)).cumsum(0).exp().cumsum(0)

    def _cdf_in_a_graph(self, k: Tensor) -> Tensor:
        """Sums for small counts, and past them Camp and Paulson's normal approximation."""
        table = self._cdf_of_small_counts
        summed = table.gather(0, k.clamp(0, _SUMMED - 1).long().expand_as(table[:1]))[0] * (k >= 0)
        first, second = 1 / (9 * k.clamp_min(0) + 9), 1 / (9 * self.size)
        root = (((k.clamp_min(0) + 1).log() - self.log_mean) / 3).exp()
        z = (root * (1 - first) - (1 - second)) / (root.square() * first + second).sqrt()
        return summed.where(k < _SUMMED, torch.maximum((1 + (z / math.sqrt(2)).erf()) / 2, summed))

    def clipped_moments(self, lower: float, upper: float) -> tuple[Tensor, Tensor]:
        """The mean and the variance of Y clipped to these limits."""
        mean, size = self.log_mean.exp(), self.size
        if lower <= 0 and upper == math.inf:
            return mean, mean + mean.square() / size
        # Weighting by y or by y(y − 1) gives another negative binomial, shifted, with a size that is 1 or 2 larger.
        weighted = [NegativeBinomial(self.log_mean + (j / size).log1p(), size + j) for j in range(3)]

        def below(j: int, limit: float) -> Tensor | float:
            return 1.0 if limit == math.inf else weighted[j].cdf(mean.new_full((1,), limit - 1 - j))

        lower, top = max(lower, 0), 0.0 if upper == math.inf else upper
        first, second = (mean**j * (below(j, upper) - below(j, lower)) for j in (1, 2))
        under, over = below(0, lower), 1 - below(0, upper)
        clipped = first + lower * under + top * over
        square = first + second * (1 + 1 / size) + lower**2 * under + top**2 * over
        return clipped, (square - clipped.square()).clamp_min(0)


def _log_mass_between(low: Tensor, high: Tensor, log_mean: Tensor, size: Tensor) -> Tensor:
    """PyTorch has no incomplete beta function, so the value is SciPy's, and the gradient is a finite difference."""
    log_size = size.log()
    first, last, center, shape = (part.detach().cpu().double().numpy() for part in (low, high, log_mean, log_size))
    above, closed = np.log(first + 1e-300) > center, last < ENDLESS

    def tail(k: np.ndarray, center: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """P(Y ≥ k) for intervals above the mean, and P(Y < k) for the others: neither rounds to 1."""
        a, b = np.where(above, k, np.exp(shape)), np.where(above, np.exp(shape), k)
        chance, usable = scipy.special.expit(np.where(above, center - shape, shape - center)), (k > 0) & np.isfinite(k)
        result = np.where(above == (k == 0), 1.0, 0.0)
        result[usable] = scipy.special.betainc(a[usable], b[usable], chance[usable])
        return result

    def value(center: np.ndarray, shape: np.ndarray) -> Tensor:
        gap = tail(first, center, shape) - tail(np.where(closed, last + 1, np.inf), center, shape)
        return log_mean.new_tensor(np.log(np.abs(gap).clip(1e-300)))

    result = value(center, shape)
    if log_mean.requires_grad or log_size.requires_grad:
        by_mean, by_size = value(center + _DIFFERENCE_STEP, shape), value(center, shape + _DIFFERENCE_STEP)
        linear = ((by_mean - result) * log_mean + (by_size - result) * log_size) / _DIFFERENCE_STEP
        result = with_gradient_of(result, linear)
    # Where that underflows, the nearest count has almost all of the mass.
    nearest = log_mean.detach().exp().clamp(low, high)
    return result.where(result > -600, NegativeBinomial(log_mean, size).log_prob(nearest))
