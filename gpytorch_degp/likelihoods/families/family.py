"""How one target arises from the members' outputs."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats.likelihoods import upgrade_family

BINARY_NOISE = 0.64
"""The noise's squared scale for a target with two values, whose data cannot tell it from the scale of f."""


class Family(NamedTuple):
    """How one target arises from its working value z, which is what the members model. It holds plain values only.

    For counts, z is the log of the mean of a negative binomial, less ``center``. Otherwise z plus noise gives
    u = ``center`` + ``scale``·z, and the target is u or, with a ``knee``, ``origin`` + ``knee``·sinh u. That is
    exponential far from the origin, and goes on in a straight line outside ``low`` to ``high``, so that the mean
    stays finite under heavy tails.

    A target reads `num_outputs` of the members' outputs. The first is z. Then comes the logit of a zero-inflated
    family, or for each further mode a logit and its own z.

    No field is a training target, apart from a limit or a binary value that many rows share.

    Attributes:
        base: "symmetric", "skewed", "positive", "count" or "binary".
        high: For a count, if it is finite, a cap on the mean of about twice this.
        floor: Lower values are raised to it.
        whole: Whether values are rounded.
        nonzero_logit: If the target is zero-inflated, the log odds of the base family when the outputs are 0.
        skew: The weights, means and standard deviations of a mixture of normals that the noise follows, if any.
        may_skew: Whether such a mixture may be fitted.
        drift: A variance that is added to z's, for the change of its level over time.
        lower: A limit. A target at it stands for one at or below it.
        upper: Likewise, at or above.
        coarse: Whether there are so few values that rounding changes the moments.
        modes: For each mode, when the outputs are 0: its log odds against all earlier ones, its z and its log noise.
        skew_share: The mixture's share of the noise. The rest stays Student-t, whose tails outlast any normal's.
        stretch: The factor on a count's mean, or else on how far z plus noise lies above ``bend``.
        max_log_variance: A cap on the variance of the logarithm, past which a row's upper tail widens no further.
        exposure: If the target is proportional to an exposure, the one that the other fields describe.
        declared: If the limits, the floor or the rounding were guessed, the limits that the user declared. Every
            value between these keeps some probability.
        min_deg_free: Calibration makes the Student-t no heavier than this.
    """

    base: str
    center: float
    scale: float = 1.0
    origin: float = 0.0
    knee: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    floor: float = -math.inf
    whole: bool = False
    nonzero_logit: float | None = None
    skew: list[list[float]] | None = None
    may_skew: bool = False
    drift: float = 0.0
    lower: float = -math.inf
    upper: float = math.inf
    coarse: bool = False
    modes: list[list[float]] | None = None
    skew_share: float = 0.9
    stretch: float = 1.0
    bend: float = 0.0
    max_log_variance: float = math.inf
    exposure: float | None = None
    declared: list[float] | None = None
    min_deg_free: float = 0.0

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Family":
        """From what ``_asdict`` gave, in this release or an earlier one."""
        return cls(**upgrade_family(stored))

    @property
    def name(self) -> str:
        if self.nonzero_logit is not None or self.modes:
            return "multimodal" if self.modes else "zero_inflated"
        return "skewed" if self.base == "symmetric" and self.skew else self.base

    @property
    def num_modes(self) -> int:
        return len(self.modes) if self.modes else 1

    @property
    def num_outputs(self) -> int:
        return 2 * self.num_modes - 1 + (self.nonzero_logit is not None)

    def offsets(self, width: int) -> tuple[list[float], list[float]]:
        """For each of ``width`` outputs, what is added to it, and the factor on its noise."""
        offsets, factors = [0.0] * width, [1.0] * width
        if self.base == "count":
            offsets[0] = self.center
        if self.nonzero_logit is not None:
            offsets[1] = self.nonzero_logit
        for k, (logit, z, log_noise) in enumerate(self.modes or ()):
            offsets[2 * k], factors[2 * k] = z, math.exp(log_noise)
            if k:
                offsets[2 * k - 1] = logit
        return offsets, factors

    @property
    def least(self) -> float:
        """The smallest value that a target can take."""
        return max(self.floor, self.lower)

    @property
    def step(self) -> float:
        """The distance between the values that a target can take, or 0 if they are continuous."""
        return self.upper - self.lower if self.base == "binary" else float(self.whole)

    def to_working(self, y: Tensor) -> Tensor:
        if self.base == "count":
            return (y + 0.5).log() - self.center
        if self.knee:
            inside = y.clamp(self.low, self.high)
            y = ((inside - self.origin) / self.knee).asinh() + (y - inside) * self.jacobian(y) * self.scale
        return (y - self.center) / self.scale

    def from_working(self, z: Tensor) -> Tensor:
        u = self.center + self.scale * z
        if not self.knee:
            return u.exp() - 0.5 if self.base == "count" else u
        inside = u.clamp(*(math.asinh((end - self.origin) / self.knee) for end in (self.low, self.high)))
        rising = inside.exp()
        return self.origin + self.knee / 2 * ((1 + u - inside) * rising - (1 - u + inside) / rising)

    def jacobian(self, y: Tensor) -> Tensor:
        """dz/dy."""
        if not self.knee:
            return torch.full_like(y, 1 / self.scale)
        inside = (y.clamp(self.low, self.high) - self.origin) / self.knee
        return (inside.square() + 1).rsqrt() / self.knee / self.scale

    def rounded(self, y: Tensor) -> Tensor:
        if self.base == "binary":
            return torch.where(y > self.lower + self.step / 2, y.new_tensor(self.upper), y.new_tensor(self.lower))
        return y.round() if self.whole else y

    def from_base(self, y: Any) -> Any:
        """Which targets come from the base family: all but the zeros of a zero-inflated one."""
        return (y != 0) | (self.nonzero_logit is None)

    def relative(self, exposure: Tensor) -> Tensor:
        """Exposures in the family's own unit, with 1 in place of none."""
        return torch.ones_like(exposure) if self.exposure is None else (exposure / self.exposure).where(exposure > 0, 1)

    def multiplier(self, exposure: Tensor) -> Tensor:
        """The factor on the base family, for a typical row.

        More exposure makes a zero-inflated amount both likelier and larger, so that its mean grows in proportion.
        """
        relative = self.relative(exposure)
        if self.nonzero_logit is None or self.base == "count" or self.exposure is None:
            return relative
        logit = relative.new_tensor(self.nonzero_logit)
        return relative * logit.sigmoid() / -(-relative * torch.nn.functional.softplus(logit)).expm1()

    def unclipped(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Where a value from ``low`` to ``high`` lay before it was limited. Some families have zeros of their own."""
        has_zeros = self.lower == 0 and (self.base == "count" or self.nonzero_logit is not None)
        low = low if has_zeros else low.masked_fill(low <= self.lower, -math.inf)
        return low, high.masked_fill(high >= self.upper, math.inf)
