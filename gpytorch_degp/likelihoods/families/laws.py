"""The predictive distribution of one target at some rows, in its own units and in float64."""

import math
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ...distributions.normals import Normals
from ..packed import Observed
from .counts import Counts, log_mean_of
from .family import Family
from .gates import Gate, Moments, log_chances
from .reins import MAX_LOG_VARIANCE, Reins
from .warped import Warped


class Law(Protocol):
    """Arguments and results have one value for each row."""

    def moments(self) -> Moments: ...

    def log_prob(self, observed: Observed) -> Tensor: ...

    def cdf(self, y: Tensor) -> Tensor: ...

    def quantile(self, probability: Tensor) -> Tensor: ...


class Outputs(NamedTuple):
    """The posterior over one target's W slots: an equal mixture of S normals for each of n rows.

    Attributes:
        loc: S×n×W.
        variance: n×W.
        noise: The noise's squared scale, or for counts the dispersion, S×n×W.
    """

    loc: Tensor
    variance: Tensor
    noise: Tensor

    def slot(self, position: int, shift: float = 0.0, drift: float = 0.0) -> Normals:
        loc = self.loc[..., position] + shift
        log_weight = loc.new_full((loc.shape[0], 1), -math.log(loc.shape[0]))
        return Normals(log_weight, loc, (self.variance[..., position] + drift).expand_as(loc))


def law(family: Family, f: Outputs, mixing: tuple[Tensor, Tensor], exposure: Tensor) -> Law:
    """``mixing`` is the Student-t as a scale mixture of normals: variances and log weights."""
    gate, multiplier = _gate(family, f, exposure)
    base: Law
    if family.base == "count":
        base = Counts(family, f.slot(0, drift=family.drift), f.noise[..., 0], multiplier, Reins.of(family, *f))
    else:
        starts = list(enumerate(family.each_mode))
        modes = [(f.slot(2 * k, z, family.drift), f.noise[..., 2 * k] * math.exp(s)) for k, (_, z, s) in starts]
        gates = [Gate(f.slot(2 * k - 1, odds)) for k, (odds, *_) in starts[1:]]
        base = Warped(family, modes, gates, mixing, multiplier, Reins.of(family, *f))
    return base if gate is None else ZeroInflated(base, gate, whole=family.whole)


def _gate(family: Family, f: Outputs, exposure: Tensor) -> tuple[Gate | None, Tensor]:
    """The gate of a zero-inflated family, and the factor on its base that makes the mean proportional to exposure."""
    relative = family.relative(exposure)
    if family.gate is None:
        return None, relative
    gate = Gate(logits := f.slot(1, family.gate))
    if family.exposure is None or family.base == "count":
        return gate, relative
    exposed = Gate(logits, relative)
    return exposed, relative * (gate.log_open - exposed.log_open).exp()


class ZeroInflated:
    """The base law if the gate is open, and otherwise 0."""

    def __init__(self, base: Law, gate: Gate, *, whole: bool) -> None:
        self._base, self._gate, self._whole = base, gate, whole

    def moments(self) -> Moments:
        zero = torch.zeros_like(self._gate.open)
        return self._gate.moments(self._base.moments(), (zero, zero, zero))

    def log_prob(self, observed: Observed) -> Tensor:
        through, shut = self._gate.log_open + self._base.log_prob(observed), self._gate.log_shut
        at_zero = torch.logaddexp(shut, through).where(~observed.exact | self._whole, shut)
        return at_zero.where((observed.low <= 0) & (observed.high >= 0), through)

    def cdf(self, y: Tensor) -> Tensor:
        return self._gate.open * self._base.cdf(y) + (1 - self._gate.open) * (y >= 0)

    def quantile(self, probability: Tensor) -> Tensor:
        share = self._gate.open
        below = share * self._base.cdf(torch.full_like(probability, -1e-300))
        above = probability > below + 1 - share
        inner = torch.where(above, 1 - (1 - probability) / share, probability / share)
        outside = above | (probability < below)
        return torch.where(outside, self._base.quantile(torch.where(outside, inner, 0.5).clamp(1e-300, 1 - 1e-16)), 0)


def draw(
    family: Family,
    f: Outputs,
    values: Tensor,
    noise: Tensor,
    deg_free: float,
    exposure: Tensor,
    random: np.random.Generator,
) -> Tensor:
    """The targets, D×n, for D draws of the function, D×n×W, and their noise. ``f`` is the posterior they came from."""

    def chance(log_probability: Tensor) -> Tensor:
        return values.new_tensor(random.random(values.shape[:2])) < log_probability.exp()

    shape, multiplier, reins = values.shape[:2], _gate(family, f, exposure)[1], Reins.of(family, *f)
    level = values.new_tensor(random.normal(0, math.sqrt(family.drift), (shape[0], 1)))  # It moves for all rows.
    if family.base == "count":
        center, variance = f.loc[..., 0].mean(0), f.variance[..., 0] + family.drift
        z = center + (values[..., 0] + level - center) * (MAX_LOG_VARIANCE / variance).clamp_max(1).sqrt()
        mean = log_mean_of(family, reins(z), multiplier).exp().cpu().numpy()
        size = 1 / (noise[..., 0] + variance.clamp_max(MAX_LOG_VARIANCE) / 100 + 1e-7).cpu().numpy()
        y = values.new_tensor(random.poisson(random.gamma(size, mean / size).clip(0, 9e18)))
    else:
        errors = values.new_tensor(_errors(family, deg_free, shape, random))
        z = values[..., 0]
        for k, (odds, center_k, log_noise) in enumerate(family.each_mode):
            own = values[..., 2 * k] + center_k + errors * (noise[..., 2 * k] * math.exp(log_noise)).sqrt()
            z = own.where(chance(log_chances(values[..., 2 * k - 1] + odds)[1]), z) if k else own
        y = multiplier * family.from_working(family.bent(reins(z + level)))
    y = family.rounded(y.clamp(family.least, family.upper))
    if family.gate is None:
        return y
    chances = None if family.base == "count" else family.relative(exposure)
    return y.where(chance(log_chances(values[..., 1] + family.gate, chances)[1]), 0)


def _errors(family: Family, deg_free: float, shape: torch.Size, random: np.random.Generator) -> np.ndarray:
    errors = random.standard_t(deg_free, shape)
    if family.skew is None:
        return errors
    weights, means, spreads = np.array(family.skew)
    chosen = random.choice(len(weights), shape, p=weights / weights.sum())
    skewed = random.normal(means[chosen], spreads[chosen])
    return np.where(random.random(shape) < family.skew_share, skewed, errors + weights @ means)
