"""The negative binomial with the mean μ and the variance μ + μ² / size."""

import math
from collections.abc import Callable

import numpy as np
import scipy.special
import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...distributions.outcomes import normal_cdf

ENDLESS = 2.0**50
"""An upper end from here on counts as none."""
_SUMMED = 128
_NUDGE = 1e-5


def log_mass(y: Tensor, log_mean: Tensor, size: Tensor) -> Tensor:
    log_odds = log_mean - size.log()
    return (y + size).lgamma() - size.lgamma() - (y + 1).lgamma() + y * log_odds - (y + size) * softplus(log_odds)


def log_interval_mass(low: Tensor, high: Tensor, log_mean: Tensor, size: Tensor) -> Tensor:
    """log P(low ≤ Y ≤ high), where ``high`` may be infinite.

    PyTorch has no incomplete beta function, so the value is SciPy's, and the slopes are differences of it.
    """
    low, high, log_mean, log_size = torch.broadcast_tensors(low.clamp_min(0), high, log_mean.double(), size.log())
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

    result = found = value(center, shape)
    if log_mean.requires_grad or log_size.requires_grad:
        for own, nudged in ((log_mean, (center + _NUDGE, shape)), (log_size, (center, shape + _NUDGE))):
            result = result + (value(*nudged) - found) / _NUDGE * (own - own.detach())
    # Where that underflows, the nearest count has almost all of the mass.
    return result.where(found > -600, log_mass(log_mean.detach().exp().clamp(low, high), log_mean, size))


def cumulative(log_mean: Tensor, size: Tensor) -> Callable[[Tensor], Tensor]:
    """The CDF, as a function of whole numbers with one for each entry of the last dimension. NaN is skipped."""
    if torch.compiler.is_exporting():
        return _in_a_graph(log_mean, size)
    sizes, chances = (part.detach().cpu().numpy() for part in (size, (size.log() - log_mean).sigmoid()))

    def cdf(k: Tensor) -> Tensor:
        counts, result = k.cpu().numpy(), np.zeros(chances.shape)
        rows = np.flatnonzero(counts >= 0)
        result[..., rows] = scipy.special.betainc(sizes[..., rows], counts[rows].clip(0, 1e300) + 1, chances[..., rows])
        return k.new_tensor(result)

    return cdf


def _in_a_graph(log_mean: Tensor, size: Tensor) -> Callable[[Tensor], Tensor]:
    """Sums for small counts, and past them Camp and Paulson's normal approximation."""
    counts, log_odds = torch.arange(_SUMMED).to(log_mean).view(-1, *[1] * log_mean.dim()), log_mean - size.log()
    ratios = ((counts - 1 + size).abs() / counts.clamp_min(1)).log() - softplus(-log_odds)
    table = (ratios.where(counts > 0, -size * softplus(log_odds))).cumsum(0).exp().cumsum(0)

    def cdf(k: Tensor) -> Tensor:
        summed = table.gather(0, k.clamp(0, _SUMMED - 1).long().expand_as(table[:1]))[0] * (k >= 0)
        first, second = 1 / (9 * k.clamp_min(0) + 9), 1 / (9 * size)
        root = (((k.clamp_min(0) + 1).log() - log_mean) / 3).exp()
        z = (root * (1 - first) - (1 - second)) / (root.square() * first + second).sqrt()
        return summed.where(k < _SUMMED, torch.maximum(normal_cdf(z), summed))

    return cdf


def limited_moments(log_mean: Tensor, size: Tensor, lower: float, upper: float) -> tuple[Tensor, Tensor]:
    """The mean and the variance of Y clipped to the limits."""
    mean = log_mean.exp()
    if lower <= 0 and upper == math.inf:
        return mean, mean + mean.square() / size
    # Weighting by y or by y(y − 1) gives another negative binomial, shifted, and with a size that is 1 or 2 larger.
    cdfs = [cumulative(log_mean + (j / size).log1p(), size + j) for j in range(3)]
    ends = mean.new_ones(mean.shape[-1])

    def below(j: int, limit: float) -> Tensor | float:
        return 1.0 if limit == math.inf else cdfs[j](ends * (limit - 1 - j))

    lower, top = max(lower, 0), 0.0 if upper == math.inf else upper
    first, second = (mean**j * (below(j, upper) - below(j, lower)) for j in (1, 2))
    under, over = below(0, lower), 1 - below(0, upper)
    limited = first + lower * under + top * over
    square = first + second * (1 + 1 / size) + lower**2 * under + top**2 * over
    return limited, (square - limited.square()).clamp_min(0)
