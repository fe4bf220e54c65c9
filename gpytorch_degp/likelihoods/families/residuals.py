"""What is fitted to a trained model's residuals: the shape of the noise, and the weight of a long tail."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from ...distributions import Marginals
from ...distributions.normals import normal_log_mass
from ..packed import Observed
from .base import Outputs
from .family import Family
from .likelihood import TargetLikelihood
from .predictive import TargetPredictive, outputs_of
from .tails import log_variance
from .terms import Encoded

_MIN_ROWS = 100
_GAIN = 8.0  # In nats: one for each of the mixture's parameters.
_TOLERANCE, _BEND = 0.025, 0.9
_SEARCHED_ROWS, _ROWS_AT_ONCE = 128, 512
_ORDINARY, _HARMLESS_LOG_VARIANCE = 0.95, 0.5
_ISOLATING_GAP = 20.0
_LOG_STRETCH_RANGE = (-3.0, 1.0)


class FamilyResiduals:
    """The `ResidualFit` of a `TargetLikelihood`."""

    def __init__(self, likelihood: TargetLikelihood) -> None:
        self._likelihood = likelihood

    @torch.no_grad()
    def with_noise_shape(self, marginals: Marginals, y: Tensor, weight: Tensor) -> TargetLikelihood | None:
        other, observed, mean = deepcopy(self._likelihood), Observed.of(y), marginals.loc.mean(0)
        noise = other.noise(None) if marginals.log_noise is None else other.raw_noise(marginals.log_noise.mean(0))
        other.families = [
            _with_noise_shape(family, observed.column(c), mean[:, c], noise.expand_as(mean)[:, c], weight.to(mean))
            for c, family in enumerate(other.families)
        ]
        return None if other.families == self._likelihood.families else other

    def adopt(self, other: Any, better: Sequence[bool] | None = None) -> None:
        choices = zip(self._likelihood.families, other.families, better or [True] * len(other.families), strict=True)
        self._likelihood.families = [theirs if chosen else own for own, theirs, chosen in choices]

    @torch.no_grad()
    def match_mean(self, marginals: Marginals, y: Tensor, weight: Tensor) -> None:
        likelihood, observed = deepcopy(self._likelihood).double().eval(), Observed.of(y)
        families, f = likelihood.families, likelihood.outputs(marginals)

        def matched(c: int, family: Family) -> Family:
            def means(trial: Family, rows: Tensor) -> Tensor:
                columns, exposure = slice(c, None, len(families)), observed.exposure[rows, c : c + 1]
                own = Outputs(*(part[..., rows, columns] for part in f))
                return TargetPredictive([trial], own, likelihood.deg_free, exposure, exposure).mean[:, 0]

            family = _with_capped_log_variance(family, outputs_of(families, c, f))
            return _with_matched_mean(family, observed.column(c), weight.to(f.loc), means)

        self._likelihood.families = [matched(c, family) for c, family in enumerate(families)]


def _with_noise_shape(family: Family, observed: Observed, mean: Tensor, noise: Tensor, weight: Tensor) -> Family:
    """The family, with a mixture for the noise if the residuals are clearly not a Student-t's.

    A Student-t is centred on the bulk of skewed residuals, and so misses their mean.
    """
    targets = Encoded.of(family, observed)
    kept = observed.informative & family.from_base(observed.values) & (weight > 0)
    if not family.may_skew or (kept & (targets.inexact == 0)).sum() < _MIN_ROWS:
        return family
    dither = (12 * targets.rounding).sqrt() * mean.new_tensor(np.random.default_rng(0).uniform(-0.5, 0.5, len(mean)))
    ends = (end.where(targets.inexact > 0, targets.value + dither) for end in (targets.low, targets.high))
    low, high = (((end - mean) / noise.sqrt())[kept].cpu() for end in ends)
    shares = (weight[kept] / weight[kept].mean()).cpu()
    shape, own = _fit_mixture(low, high, shares)
    if own - _best_student_t(low.numpy(), high.numpy(), shares.numpy()) <= _GAIN:
        return family
    return family._replace(skew=shape.tolist())


def _fit_mixture(low: Tensor, high: Tensor, weight: Tensor) -> tuple[Tensor, float]:
    """Three normals by expectation maximisation, and their log likelihood. Errors lie from ``low`` to ``high``."""
    exact = low == high
    errors, ends = low[exact], torch.stack([low[~exact], high[~exact]]).unsqueeze(1)
    weight, least = torch.cat([weight[exact], weight[~exact]]), 0.02 * errors.square().median() + 1e-9
    mean = errors.quantile(errors.new_tensor([0.1, 0.5, 0.9])).unsqueeze(1)
    share, variance, total = torch.full_like(mean, 1 / 3), least + errors.var().expand(3, 1) / 3, -math.inf
    for _ in range(100):
        stddev = variance.sqrt()
        log_masses, standard = normal_log_mass(ends[0], ends[1], mean, 1 / stddev), (ends - mean) / stddev
        edges = (-standard.square() / 2 - log_masses).exp() / math.sqrt(2 * math.pi)
        # The first two moments of each standardised error: as it is, or of the normal cut to its interval.
        first = torch.cat([known := (errors - mean) / stddev, edges[0] - edges[1]], 1)
        second = torch.cat([known.square(), 1 + standard[0] * edges[0] - standard[1] * edges[1]], 1)
        joint = share.log() + torch.cat([-(known.square() + (2 * math.pi * variance).log()) / 2, log_masses], 1)
        before, total = total, float(weight @ joint.logsumexp(0))
        if total - before < 3e-4 * len(weight):
            break
        responsibilities = joint.softmax(0) * weight + 1e-12
        sizes = responsibilities.sum(1, keepdim=True)
        move, square = ((responsibilities * part.nan_to_num()).sum(1, keepdim=True) / sizes for part in (first, second))
        share, mean = sizes / sizes.sum(), mean + stddev * move
        variance = least + variance * (square - move.square()).clamp_min(0)
    return torch.cat([share, mean, variance.sqrt()], 1).T, total


def _best_student_t(low: np.ndarray, high: np.ndarray, weight: np.ndarray) -> float:
    exact = low == high

    def score(deg_free: float, log_scale: float) -> float:
        first, last = (end[~exact] / math.exp(log_scale) for end in (low, high))
        masses = scipy.special.stdtr(deg_free, -first) - scipy.special.stdtr(deg_free, -last)
        log_densities = scipy.stats.t.logpdf(low[exact], deg_free, 0, math.exp(log_scale))
        return float(weight[exact] @ log_densities + weight[~exact] @ np.log(masses.clip(1e-16)))

    typical = math.log(1.4 * np.median(np.abs(low[exact])) + 1e-9)
    options = {"bounds": (typical - 1, typical + 1), "options": {"xatol": 0.02}}
    return max(-scipy.optimize.minimize_scalar(lambda s, n=n: -score(n, s), **options).fun for n in (2.5, 4, 8, 30))


def has_long_tail(family: Family) -> bool:
    """Whether its mean rests on values far from the typical ones."""
    return (family.base == "count" or bool(family.knee)) and family.upper == math.inf


def _with_capped_log_variance(family: Family, f: Outputs) -> Family:
    """The family with upper tails that are no wider than those of ordinary rows like these.

    Away from the data the members' variance and their noise output can be anything, and the mean of an amount is
    exponential in both. Up to a variance of 0.5 that does no harm.
    """
    if family.base not in ("count", "positive") or family.upper < math.inf:
        return family
    return family._replace(
        max_log_variance=max(_HARMLESS_LOG_VARIANCE, float(log_variance(family, f).quantile(_ORDINARY)))
    )


def _isolated(y: Tensor) -> Tensor:
    """The positions of a few targets that lie many times further out than all others, whether real or mistyped.

    The members train on them. But an average that rests on them says nothing about the other rows' tails.
    """
    distances, order = (y - y.median()).abs().sort(descending=True)
    distances = distances[: 4 + len(y) // 1000]
    gaps = ((distances[:-1] > _ISOLATING_GAP * distances[1:]) & (distances[1:] > 0)).nonzero()
    return order[: int(gaps.max()) + 1 if len(gaps) else 0]


def _with_matched_mean(
    family: Family, observed: Observed, weight: Tensor, means: Callable[[Family, Tensor], Tensor]
) -> Family:
    """The family with its upper tail stretched or shrunk, until the average of the rows' means is near their targets'.

    The likelihood hardly notices how heavy the far tail of a logarithm is, and the mean rests on it. ``means``
    gives those of some rows under a family.
    """
    weight = weight * observed.informative
    if not has_long_tail(family) or not observed.exact[weight > 0].all() or not weight.any():
        return family
    y, rows = observed.values.nan_to_num(), weight.nonzero()[:, 0]
    weight = weight.index_fill(0, rows[_isolated((y / family.relative(observed.exposure))[rows])], 0)
    weight = weight / weight.sum()
    z = Encoded.of(family, observed).value[(weight > 0) & family.from_base(y)]
    # Rounded, as the quantile itself would give a target away.
    family = family._replace(stretch=1.0, bend=round(float(z.quantile(_BEND)), 1) if len(z) else 0.0)
    actual = float(weight @ y)
    slack = _TOLERANCE * abs(actual - family.origin * float(weight @ family.relative(observed.exposure)))
    each = torch.cat([means(family, rows) for rows in torch.arange(len(y), device=y.device).split(_ROWS_AT_ONCE)])
    found = float(weight @ each)
    if not abs(found - actual) > slack > 0:
        return family
    wanted = actual + math.copysign(slack, found - actual)
    # The search looks at a few rows, picked in proportion to their part in the average.
    sizes, order = ((each - each.min()) + (found - each.min())).sort()
    ends = (weight[order] * sizes).cumsum(0)
    picks = torch.searchsorted(ends, ends[-1] * (torch.arange(_SEARCHED_ROWS).to(ends) + 0.5) / _SEARCHED_ROWS)
    rows, shares = order[picks], ends[-1] / _SEARCHED_ROWS / sizes[picks].clamp_min(1e-300)

    @cache
    def excess(log_stretch: float) -> float:
        return (
            found - wanted + float(shares @ (means(family._replace(stretch=math.exp(log_stretch)), rows) - each[rows]))
        )

    end = _LOG_STRETCH_RANGE[found < actual]
    reached = excess(end) * excess(0) < 0
    return family._replace(stretch=math.exp(scipy.optimize.brentq(excess, 0, end, xtol=0.005) if reached else end))
