"""The law of a target that is an increasing function of f plus noise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...distributions.normals import Normals, even_nodes, hermite
from ...distributions.outcomes import normal_cdf
from ..packed import Observed
from .family import Family
from .gates import Gate, Moments
from .reins import Reins

_WINDOW = 6  # The values on each side of the mean whose rounding is accounted for. Further out it averages away.


class Warped:
    """f plus noise, put through the family's increasing map, its limits and its rounding.

    Args:
        family: The target's.
        modes: For each mode, the posterior over its working value, and the noise's squared scale in that shape.
        gates: For each mode but the first, its chance against all earlier ones.
        mixing: The Student-t as a scale mixture of normals: variances and log weights.
        multiplier: Each row's factor on the target before it is limited.
        reins: Each row's own narrowing of its upper tail.
    """

    def __init__(
        self,
        family: Family,
        modes: Sequence[tuple[Normals, Tensor]],
        gates: Sequence[Gate],
        mixing: tuple[Tensor, Tensor],
        multiplier: Tensor,
        reins: Reins,
    ) -> None:
        variances, log_weights = mixing
        shifts = torch.zeros_like(variances)
        if family.skew is not None:
            weights, means, spreads = variances.new_tensor(family.skew)
            shifts = torch.cat([shifts + weights @ means, means])
            variances = torch.cat([variances, spreads.square()])
            share = family.skew_share
            log_weights = torch.cat([log_weights + math.log(1 - share), (share * weights).log()])
        shifts, variances, log_weights = (part.view(-1, 1, 1) for part in (shifts, variances, log_weights))
        self._family, self._gates, self._multiplier, self._modes = family, gates, multiplier, []
        self._reins = reins
        for f, noise in modes:
            parts = log_weights + f.log_weight, f.loc + shifts * noise.sqrt(), f.variance + variances * noise
            self._modes.append((f, Normals(*(part.flatten(0, 1) for part in parts))))
        self._z = self._modes[0][1]
        for gate, (_, z) in zip(gates, self._modes[1:], strict=True):
            shut = self._z._replace(log_weight=self._z.log_weight + gate.log_shut)
            opened = z._replace(log_weight=z.log_weight + gate.log_open)
            self._z = Normals(*map(torch.cat, zip(shut, opened, strict=True)))

    def moments(self) -> Moments:
        result = self._moments(*self._modes[0])
        for gate, mode in zip(self._gates, self._modes[1:], strict=True):
            result = gate.moments(self._moments(*mode), result)
        return result

    def _moments(self, f: Normals, z: Normals) -> Moments:
        family, known = self._family, f.moments()[1]
        kinked = family.stretch != 1 or math.isfinite(family.lower) or math.isfinite(family.upper) or family.coarse
        if not (kinked or family.knee or math.isfinite(family.floor)):
            (center, spread), square = z.moments(), (self._multiplier * family.scale).square()
            return self._unrounded(center), known * square, (spread - known) * square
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
        # By Stein's lemma this is the map's mean slope, which carries f's variance into the target's units.
        slope = ((weights * nodes.to(center).view(-1, 1, 1) * (values - center)).sum(0) / z.variance.sqrt()).sum(0)
        epistemic = torch.minimum(known * slope.square(), variance)
        return mean, epistemic, variance - epistemic

    def _rounding(self, z: Normals, center: Tensor, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """What rounding adds to the mean, and to the mean squared distance from ``center``."""
        family, reach = self._family, 1 if self._family.base == "binary" else _WINDOW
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

    def log_prob(self, observed: Observed) -> Tensor:
        family, (low, high) = self._family, self._family.interval(observed)
        exact = (low == high) & (not family.step)
        result = torch.zeros_like(low)
        if exact.any():
            y = low.where(exact, 0)
            z, slope = self._to_working(y), family.slope(y / self._multiplier) / self._multiplier
            slope = slope.where(self._reins(z) <= family.bend, slope / family.stretch) / self._reins.slope(z)
            result = self._z.log_density(z) + slope.log()
        if not exact.all():
            low = low.masked_fill(low <= family.floor, -math.inf)
            ends = self._to_working(low - family.step / 2), self._to_working(high + family.step / 2)
            rows = ~exact
            z_rows = self._z if rows.all() else Normals(*(part.expand_as(self._z.loc)[:, rows] for part in self._z))
            result = result.masked_scatter(rows, z_rows.log_mass(ends[0][rows], ends[1][rows]))
        return result.masked_fill((observed.high < family.least) | (observed.low > family.upper), -math.inf)

    def cdf(self, y: Tensor) -> Tensor:
        family = self._family
        edge = torch.full_like(y, family.center) if family.base == "binary" else y.floor() + 0.5 if family.whole else y
        return torch.where(y >= family.upper, 1, self._z.cdf(self._to_working(edge)) * (y >= family.least))

    def quantile(self, probability: Tensor) -> Tensor:
        return self._family.rounded(self._unrounded(self._z.quantile(probability)))

    def _to_working(self, y: Tensor) -> Tensor:
        return self._reins(self._family.bent(self._family.to_working(y / self._multiplier), -1), -1)

    def _unrounded(self, z: Tensor) -> Tensor:
        family = self._family
        return (self._multiplier * family.from_working(family.bent(self._reins(z)))).clamp(family.least, family.upper)
