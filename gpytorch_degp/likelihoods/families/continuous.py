"""The predictive distribution of a target that is an increasing function of f plus noise."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...distributions import AdditiveNoise
from ...distributions.normals import Normals, even_nodes, hermite
from ...distributions.outcomes import normal_cdf
from .base import FamilyPredictive, Outputs, takes_second_part
from .family import Family
from .mixtures import MixingWeight, Moments
from .tails import upper_tail

_WINDOW = 6  # The values on each side of the mean whose rounding is accounted for. Further out it averages away.


class Warped(FamilyPredictive):
    """z = f plus noise, put through the family's increasing map, its limits and its rounding.

    Args:
        family: The target's.
        f: The posterior over its outputs.
        multiplier: Each row's factor on the target before it is limited.
        deg_free: Of the Student-t noise.
    """

    def __init__(self, family: Family, f: Outputs, multiplier: Tensor, deg_free: Tensor) -> None:
        super().__init__(multiplier.shape, validate_args=False)
        self.family, self._f, self._multiplier, self._tail = family, f, multiplier, upper_tail(family, f)
        self._noise, self._modes = _standard_noise(family, deg_free), range(0, family.num_outputs, 2)

    def _z_in_mode(self, output: int) -> Normals:
        f, noise = self._f.output(output), self._f.noise[..., output]
        log_weight, shift, variance = (part.view(-1, 1, 1) for part in self._noise)
        parts = log_weight + f.log_weight, f.loc + shift * noise.sqrt(), f.variance + variance * noise
        return Normals(*(part.flatten(0, 1) for part in parts))

    @cached_property
    def _z(self) -> Normals:
        z = self._z_in_mode(0)
        for output in self._modes[1:]:
            weight, other = MixingWeight(self._f.output(output - 1)), self._z_in_mode(output)
            first = z._replace(log_weight=z.log_weight + weight.log_first)
            second = other._replace(log_weight=other.log_weight + weight.log_second)
            z = Normals(*map(torch.cat, zip(first, second, strict=True)))
        return z

    def moments(self) -> Moments:
        result = self._moments_in_mode(0)
        for output in self._modes[1:]:
            result = MixingWeight(self._f.output(output - 1)).moments(result, self._moments_in_mode(output))
        return result

    def _moments_in_mode(self, output: int) -> Moments:
        family, z, f_variance = self.family, self._z_in_mode(output), self._f.output(output).moments()[1]
        kinked = family.stretch != 1 or math.isfinite(family.lower) or math.isfinite(family.upper) or family.coarse
        if not (kinked or family.knee or math.isfinite(family.floor)):
            (center, spread), square = z.moments(), (self._multiplier * family.scale).square()
            return self._unrounded(center), f_variance * square, (spread - f_variance) * square
        z = z.likely(-14)
        z = z._replace(log_weight=z.log_weight.log_softmax(0))
        nodes, log_weights = even_nodes(49, 6.0) if kinked else hermite(20)
        points, weights = z.grid(nodes, log_weights)
        values, weights = self._unrounded(points), weights.exp()
        center = (weights * values).sum((0, 1))
        mean, variance = center, (weights * (values - center).square()).sum((0, 1))
        if family.coarse:
            shift, square = self._rounding(z, center, values, weights)
            mean, variance, values = center + shift, (variance + square - shift.square()).abs(), family.rounded(values)
        # By Stein's lemma this is the map's mean derivative, which carries f's variance into the target's units.
        covariance = (weights * nodes.to(center).view(-1, 1, 1) * (values - center)).sum(0)
        derivative = (covariance / z.variance.sqrt()).sum(0)
        epistemic = torch.minimum(f_variance * derivative.square(), variance)
        return mean, epistemic, variance - epistemic

    def _rounding(self, z: Normals, center: Tensor, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """What rounding adds to the mean, and to the mean squared distance from ``center``."""
        family, reach = self.family, 1 if self.family.base == "binary" else _WINDOW
        offsets = family.step * torch.arange(-reach, reach + 1).to(center).unsqueeze(1)
        levels = (family.rounded(center) + offsets).clamp(family.least, family.upper)
        standard = (z.loc - self._to_working(levels[:-1] + family.step / 2).unsqueeze(1)) * z.variance.rsqrt()
        above = (z.log_weight.exp() * normal_cdf(standard)).sum(1)
        levels = levels - center
        smooth = (values - center).clamp(levels[0], levels[-1])
        first, second = (
            steps[0] + (above * (steps[1:] - steps[:-1])).sum(0) - (weights * own).sum((0, 1))
            for steps, own in ((levels, smooth), (levels.square(), smooth.square()))
        )
        return first, second

    def interval_log_prob(self, low: Tensor, high: Tensor) -> Tensor:
        family, (low, high) = self.family, self.family.unclipped(low, high)
        exact = (low == high) & (not family.step)
        result = torch.zeros_like(low)
        if exact.any():
            rate = low.where(exact, 0) / self._multiplier
            z = self._tail.inv(stretched := family.to_working(rate))
            jacobian = family.jacobian(rate) / self._multiplier
            result = self._z.log_density(z) + jacobian.log() - self._tail.log_abs_det_jacobian(z, stretched)
        if not exact.all():
            low, rows = low.masked_fill(low <= family.floor, -math.inf), ~exact
            ends = self._to_working(low - family.step / 2), self._to_working(high + family.step / 2)
            z_rows = self._z if rows.all() else Normals(*(part.expand_as(self._z.loc)[:, rows] for part in self._z))
            result = result.masked_scatter(rows, z_rows.log_mass(ends[0][rows], ends[1][rows]))
        return result

    def cdf(self, value: Tensor) -> Tensor:
        family, edge = self.family, value.floor() + 0.5 if self.family.whole else value
        edge = torch.full_like(value, family.center) if family.base == "binary" else edge
        return torch.where(value >= family.upper, 1, self._z.cdf(self._to_working(edge)) * (value >= family.least))

    def icdf(self, value: Tensor) -> Tensor:
        return self.family.rounded(self._unrounded(self._z.quantile(value)))

    def draw(self, functions: Outputs, random: np.random.Generator) -> Tensor:
        errors = self._noise.draw((*functions.loc.shape[:2], 1), random)
        in_each_mode = torch.addcmul(functions.loc, errors, functions.noise.sqrt())
        z = in_each_mode[..., 0]
        for output in self._modes[1:]:
            z = in_each_mode[..., output].where(takes_second_part(functions.loc[..., output - 1], random), z)
        return self.family.rounded(self._unrounded(z))

    def _to_working(self, y: Tensor) -> Tensor:
        return self._tail.inv(self.family.to_working(y / self._multiplier))

    def _unrounded(self, z: Tensor) -> Tensor:
        return (self._multiplier * self.family.from_working(self._tail(z))).clamp(self.family.least, self.family.upper)


def _standard_noise(family: Family, deg_free: Tensor) -> Normals:
    """The noise at a scale of 1: a Student-t, and beside it the family's own mixture if it has one."""
    deg_free = deg_free.clamp_min(family.min_deg_free)
    variances, log_weights = AdditiveNoise(torch.ones_like(deg_free), deg_free).mixing()
    if family.skew is None:
        return Normals(log_weights, torch.zeros_like(variances), variances)
    weights, means, stddevs = variances.new_tensor(family.skew)
    return Normals(
        torch.cat([log_weights + math.log(1 - family.skew_share), (family.skew_share * weights).log()]),
        torch.cat([(weights @ means).expand_as(variances), means]),
        torch.cat([variances, stddevs.square()]),
    )
