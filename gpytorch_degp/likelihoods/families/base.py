"""What the predictive distributions of all families share. They are of one target at n rows, in float64."""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ...distributions.normals import Normals
from .family import Family
from .mixtures import Moments, log_weights


class Outputs(NamedTuple):
    """The posterior over the W outputs that one target reads: an equal mixture of S normals for each of n rows.

    Attributes:
        loc: S×n×W.
        variance: n×W.
        noise: The noise's squared scale, or for counts the dispersion, S×n×W.
    """

    loc: Tensor
    variance: Tensor
    noise: Tensor

    @classmethod
    def of(cls, family: Family, loc: Tensor, variance: Tensor, noise: Tensor) -> "Outputs":
        """From the members' outputs for this target, to which the family adds its offsets and its drift."""
        width = family.num_outputs
        offsets, noise_factors = (loc.new_tensor(values) for values in family.offsets(width))
        drift = loc.new_tensor([family.drift, 0.0] * width)[:width]
        return cls(loc[..., :width] + offsets, variance[..., :width] + drift, noise[..., :width] * noise_factors)

    def output(self, position: int) -> Normals:
        loc = self.loc[..., position]
        log_weight = loc.new_full((loc.shape[0], 1), -math.log(loc.shape[0]))
        return Normals(log_weight, loc, self.variance[..., position].expand_as(loc))


class FamilyPredictive(Distribution):
    """p(y | f) averaged over the posterior of f. A subclass gives the three methods below, ``cdf`` and ``icdf``."""

    family: Family
    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]

    @property
    def support(self) -> Any:
        interval = constraints.integer_interval if self.family.whole else constraints.interval
        return interval(self.family.least, self.family.upper)

    def moments(self) -> Moments:
        raise NotImplementedError

    def interval_log_prob(self, low: Tensor, high: Tensor) -> Tensor:
        """log P(low ≤ y ≤ high) for intervals that meet the support, or the log density of an exact real value."""
        raise NotImplementedError

    def draw(self, functions: Outputs, random: np.random.Generator) -> Tensor:
        """Targets, D×n, for D functions that were drawn from the posterior."""
        raise NotImplementedError


def takes_second_part(logits: Tensor, random: np.random.Generator, exposure: Tensor | None = None) -> Tensor:
    """Draws of which part of a mixture each value comes from."""
    return logits.new_tensor(random.random(logits.shape)) < torch.exp(log_weights(logits, exposure)[1])
