"""The families as a likelihood."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..._internal.checks import check_rows
from ..._internal.settings import StoresSettings
from ...distributions import Marginals
from ...distributions.outcomes import Support
from ...formats.likelihoods import family_entries, pop_families
from .._base import ForwardLikelihood
from ..noise_output import NoiseOutputLikelihood
from ..packed import Observed, each_target, is_exposed, is_packed
from .base import Outputs
from .checks import described
from .choice import candidates
from .family import BINARY_NOISE, Family
from .predictive import TargetPredictive, support_of
from .terms import TargetTerms


class TargetLikelihood(StoresSettings, NoiseOutputLikelihood, ForwardLikelihood):
    """Real numbers, amounts or counts on their raw scale, with limits, censoring and exposure.

    It takes each target's family and unit from the training targets, so the members model values of unit size. They
    need `num_outputs` outputs. With ``noise_outputs=True`` on the model, and twice as many, the noise depends on the
    input. Pass exposures and censoring with the targets, through `pack_targets`.

    When `fit` calibrates, it also fits three things to the training rows' residuals. The state dict holds them all.

    - If the noise is clearly skewed or has several modes, a mixture of three normals replaces most of the Student-t,
      provided that it also does better on held-out rows. A family that you name ``"symmetric"`` stays so.
    - The mean of an amount rests on its far tail, which training hardly notices. If the average prediction is over
      2.5% from the average target, the tail above the targets' 90th percentile is stretched or shrunk until it is not.
      A count's mean is multiplied instead. This is left out with censored targets, which have no known average.
    - A row's variance of the logarithm is capped at that of 95% of the training rows, or at 0.5 if that is more.

    Args:
        y: The training targets: n, n×C, or packed.
        distribution: ``"auto"``, ``"symmetric"``, ``"skewed"``, ``"positive"``, ``"count"``, ``"zero_inflated"``,
            ``"binary"`` or ``"multimodal"``, or a list with one for each target.
        bounds: (low, high), of which either may be None, or a list with a pair for each target. A target at a limit
            stands for one at or beyond it, and predictions are of the limited value. By default ``"auto"`` takes a
            value at either end that many targets share for a limit, though values beyond it stay possible.
        sample_weight: Those that `fit` will get. Rows of weight 0 then set no scale.

    Attributes:
        num_outputs: The function values that one row needs.

    Example:
        >>> likelihood = TargetLikelihood([120.0, 0.0, 4500.0, 0.0, 830.0], "zero_inflated")
        >>> likelihood.num_outputs, likelihood.names
        (2, ['zero_inflated'])
    """

    deg_free: Tensor

    def __init__(
        self, y: Any, distribution: str | Sequence[str] = "auto", *, bounds: Any = None, sample_weight: Any = None
    ) -> None:
        observed = Observed.of(y := check_rows("targets", y, missing=True))
        if sample_weight is not None:
            observed = observed._replace(
                exposure=observed.exposure * (each_target("sample_weight", sample_weight, observed.low) > 0)
            )
        about = described(observed.low.shape[1], distribution, bounds)
        self._build(
            [candidates(observed.column(c), *each, exposed=is_exposed(y))[0] for c, each in enumerate(about)], None
        )

    @classmethod
    def of(cls, families: Sequence[Family], num_outputs: int | None = None) -> Self:
        """For families that are already chosen. Outputs beyond those that they need are ignored."""
        likelihood = cls.__new__(cls)
        likelihood._build(families, num_outputs)
        return likelihood

    def _build(self, families: Sequence[Family], num_outputs: int | None) -> None:
        num_outputs = num_outputs or len(families) * max(family.num_outputs for family in families)
        super().__init__(num_outputs, heavy_tails=True)
        self.families, self.num_outputs = list(families), num_outputs

    @property
    def names(self) -> list[str]:
        """The name of each target's family."""
        return [family.name for family in self.families]

    @property
    def bounds(self) -> list[tuple[float | None, float | None]]:
        """Each target's limits, whether they were declared or guessed."""
        ends = ((family.lower, family.upper) for family in self.families)
        return [(low if low > -math.inf else None, high if high < math.inf else None) for low, high in ends]

    @property
    def has_exposure(self) -> bool:
        return any(family.exposure is not None for family in self.families)

    @property
    def support(self) -> Support:
        """The smallest that holds all targets."""
        return support_of(self.families)

    @property
    def binary_outputs(self) -> list[bool]:
        """Which outputs belong to a target with two values, whose noise is fixed."""
        return [family.base == "binary" for family in self.families] * (self.num_outputs // len(self.families))

    def raw_noise(self, log_noise: Tensor) -> Tensor:
        """Each output's squared scale of noise, or for counts its dispersion, before calibration."""
        noise, binary = super().raw_noise(log_noise), self.binary_outputs
        return noise.masked_fill(noise.new_tensor(binary) > 0, BINARY_NOISE) if any(binary) else noise

    def forget_residuals(self) -> None:
        """Drop the noise's shape and the changes to the upper tail, which suited the members as they were."""
        self.families = [each._replace(skew=None, stretch=1.0, max_log_variance=math.inf) for each in self.families]

    def observed(self, y: Any, num_rows: int | None = None) -> Observed:
        """Plain or packed targets, whose shape is checked."""
        y, count = check_rows("targets", y, missing=True), len(self.families)
        observed = Observed.of(y)
        if observed.low.shape != (num_rows or len(y), count) or (y.dim() > 2 and not is_packed(y)):
            raise ValueError(
                f"Expected {count} target(s) for each of {num_rows or len(y)} rows, as they are or from pack_targets, "
                f"got the shape {tuple(y.shape)}."
            )
        if is_exposed(y) and not self.has_exposure:
            raise ValueError("Expected no exposure, as the likelihood was built from targets without one.")
        return observed

    def expected_log_probs(
        self, y: Any, mean: Tensor, variance: Tensor, log_noise: Tensor | None, *, weighted: bool = False
    ) -> Tensor:
        """What training maximises: E_q log p(y | f) or a lower bound on it, for each target in its working unit.

        Args:
            y: Plain or packed targets of n rows.
            mean: Of f, …×n×O. It broadcasts with the next two, and the result is …×n×C.
            variance: Of f.
            log_noise: The members' noise output, if they have one.
            weighted: Whether to weight each row's gradient by its noise, as `HeteroscedasticLikelihood` does.
        """
        y = check_rows("targets", y, missing=True).to(mean.device)
        self.observed(y, mean.shape[-2])
        parts = torch.broadcast_tensors(mean, variance, self.noise(log_noise))
        terms, stacked = TargetTerms([self.families], self.num_outputs), (p.reshape(-1, *p.shape[-2:]) for p in parts)
        return terms(terms.encode(y, mean.dtype), *stacked, weighted=weighted).view(*parts[0].shape[:-1], -1)

    def outputs(self, marginals: Marginals, column: int | None = None) -> Outputs:
        """The posterior over all outputs with their noise, in float64, or over those of one target."""
        marginals = marginals.map_rows(lambda values, _: values.double())
        noise = self.noise(marginals.log_noise).expand_as(marginals.loc)
        own = slice(None) if column is None else slice(column, None, len(self.families))
        return Outputs(marginals.loc[..., own], marginals.component_variance[..., own], noise[..., own])

    def predictive(self, marginals: Marginals, exposure: Tensor) -> TargetPredictive:
        """The distribution of the targets under this posterior, at exposures n×C in float64."""
        return TargetPredictive(self.families, self.outputs(marginals), self.deg_free, exposure, exposure)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> TargetPredictive:
        """p(y | f) at an exposure of 1, given the keyword ``log_noise`` if the members have that output.

        As GPyTorch expects, its shape is …×n for one target, and …×n×C for several.
        """

        def as_rows(values: Tensor) -> Tensor:
            return values.expand_as(function_samples).reshape(1, -1, self.num_outputs)

        log_noise, count = kwargs.get("log_noise"), len(self.families)
        f = self.outputs(
            Marginals(as_rows(function_samples), log_noise=None if log_noise is None else as_rows(log_noise))
        )
        like = function_samples if self.num_outputs == 1 else function_samples[..., :count].squeeze(-1)
        return TargetPredictive(self.families, f, self.deg_free, torch.ones_like(f.variance[:, :count]), like)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:  # Tracing and export ask for the variables, and expect only parameters and buffers.
            destination.update(family_entries([family._asdict() for family in self.families], prefix))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.families = [Family(**fields) for fields in pop_families(state_dict, prefix)] or self.families
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
