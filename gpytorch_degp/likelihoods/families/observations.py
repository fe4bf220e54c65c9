"""A `TargetLikelihood` under the protocol, alone and side by side."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor, nn

from ..._internal.checks import check_rows
from ...distributions import Marginals
from .. import targets
from ..packed import Observed, is_exposed, is_packed
from ..protocol import Kind, ObservationModel, as_observation_model
from ..stack import LikelihoodStack
from .checks import check_support
from .family import Family
from .likelihood import TargetLikelihood
from .refinement import has_long_tail, with_matched_mean, with_noise_shape, with_reins
from .terms import TargetTerms

_WIDENINGS = [(factor, share) for factor in (0.5, 1.0, 2.0, 4.0) for share in (0.0, 0.5, 2.0, 8.0)]
_ROWS_AT_ONCE = 512


@as_observation_model.register(TargetLikelihood)
class TargetObservations(ObservationModel):
    likelihood: TargetLikelihood
    has_laws = True

    def _other_outputs(self, num_outputs: int) -> str:
        return (
            f"Give the members likelihood.num_outputs outputs for the families {self.likelihood.names}, or twice as "
            "many with noise_outputs=True on the model."
        )

    def observed(self, y: Any, num_rows: int | None = None) -> Observed:
        """Plain or packed targets, whose shape is checked."""
        y, count = check_rows("targets", y, missing=True), len(self.likelihood.families)
        observed = Observed.of(y)
        if observed.low.shape != (num_rows or len(y), count) or (y.dim() > 2 and not is_packed(y)):
            raise ValueError(
                f"Expected {count} target(s) for each of {num_rows or len(y)} rows, as they are or from pack_targets, "
                f"got the shape {tuple(y.shape)}."
            )
        if is_exposed(y) and not self.likelihood.has_exposure:
            raise ValueError("Expected no exposure, as the likelihood was built from targets without one.")
        return observed

    def check_targets(self, y: Tensor) -> None:
        observed = self.observed(y)
        if self.likelihood.has_exposure and not is_exposed(y):
            raise ValueError(
                "Expected an exposure, as the likelihood's targets had one. Pass pack_targets(y, exposure=…)."
            )
        for c, family in enumerate(self.likelihood.families):
            label, name = f"y[:, {c}]" if y.dim() > 1 else "y", "count" if family.base == "count" else "auto"
            check_support(observed.column(c), name, label, (family.least, family.upper))

    def _terms(
        self, y: Any, mean: Tensor, variance: Tensor, log_noise: Tensor | None, weighted: bool = False
    ) -> Tensor:
        """For …×n×O moments, …×n."""
        y = check_rows("targets", y, missing=True).to(mean.device)
        self.observed(y, mean.shape[-2])
        terms, noise = TargetTerms([self.likelihood.families]), self.likelihood.noise(log_noise)
        center, variance, noise = (
            part.expand_as(mean).reshape(-1, *mean.shape[-2:]) for part in (mean, variance, noise)
        )
        return (
            terms(terms.encode(y, mean.dtype), center, variance, noise, weighted=weighted).sum(-1).view(mean.shape[:-1])
        )

    def log_prob(self, y: Any, values: Tensor, log_noise: Tensor | None = None, **kwargs: Any) -> Tensor:
        self.check_outputs(values.shape[-1])
        return self._terms(y, values, values.new_zeros(()), log_noise)

    def _expected_log_prob(self, y: Any, q: MultivariateNormal, **kwargs: Any) -> Tensor:
        shape, log_noise = (*q.batch_shape, q.event_shape[0], -1), targets.log_noise(q)
        return self._terms(
            y, q.mean.reshape(shape), q.variance.reshape(shape), log_noise, weighted=log_noise is not None
        )

    def log_marginal(self, y: Any, q: MultivariateNormal, **kwargs: Any) -> Tensor:
        if q.batch_shape or q.mean.dim() > 2:
            return super().log_marginal(y, q, **kwargs)
        marginals = Marginals.from_normal(q).map_rows(lambda values, _: values.double())
        observed = self.observed(y, len(q.mean))
        return self.log_probs(marginals, observed, observed.exposure).sum(-1).to(q.mean)

    def log_probs(self, marginals: Marginals, observed: Observed, exposure: Tensor) -> Tensor:
        """The log predictive density or probability of each target, n×C. Missing ones count 0."""
        known = observed.low == observed.low
        observed = Observed(observed.low.where(known, 1), observed.high.where(known, 1), exposure)
        columns = (observed.column(c).snapped(f.lower, f.upper) for c, f in enumerate(self.likelihood.families))
        result = torch.stack(
            [self.likelihood.law(marginals, exposure, c).log_prob(y) for c, y in enumerate(columns)], 1
        )
        certain = ((observed.low <= 0) & (observed.high >= 0)).to(result).log()
        return result.where(exposure > 0, certain).where(known, 0)

    def row_weights(self, y: Tensor) -> Tensor:
        return Observed.of(y).informative.any(-1)

    def side_by_side(self, runs: Sequence[ObservationModel]) -> LikelihoodStack:
        return _Stack(runs)

    def kind(self, values: Tensor, log_noise: Tensor | None = None) -> Kind:
        return "values"

    def calibration_start(self, log_noise: Tensor | None) -> dict[str, Tensor]:
        """The offset is almost 0 after training, where it has no slope. Start it near the typical noise."""
        return {} if log_noise is None else {"log_offset": self.likelihood.raw_noise(log_noise).log().mean((0, 1)) - 1}

    def forget_calibration(self) -> None:
        self.likelihood.reset_calibration()

    @property
    def refines(self) -> bool:
        return any(family.may_skew or has_long_tail(family) for family in self.likelihood.families)

    def with_noise_shape(self, marginals: Marginals, y: Tensor, weight: Tensor) -> ObservationModel | None:
        likelihood, observed, mean = deepcopy(self.likelihood), Observed.of(y), marginals.loc.mean(0)
        log_noise = mean.new_zeros(()) if marginals.log_noise is None else marginals.log_noise.mean(0)
        noise = likelihood.noise(None) if marginals.log_noise is None else likelihood.raw_noise(log_noise)
        likelihood.families = [
            with_noise_shape(family, observed.column(c), mean[:, c], noise.expand_as(mean)[:, c], weight)
            for c, family in enumerate(likelihood.families)
        ]
        return None if likelihood.families == self.likelihood.families else as_observation_model(likelihood)

    def adopt(self, other: ObservationModel, better: Sequence[bool] | None = None) -> None:
        better = better or [True] * len(self.likelihood.families)
        pairs = zip(self.likelihood.families, other.likelihood.families, better, strict=True)
        self.likelihood.families = [theirs if chosen else own for own, theirs, chosen in pairs]

    def match_mean(self, marginals: Marginals, y: Tensor, weight: Tensor) -> None:
        likelihood, observed = deepcopy(self.likelihood).double().eval(), Observed.of(y)

        def matched(column: int, family: Family) -> Family:
            def means(trial: Family, rows: Tensor) -> Tensor:
                parts = ((marginals[part], observed.exposure[part]) for part in rows.split(_ROWS_AT_ONCE))
                return torch.cat([likelihood.law(*part, column, trial).moments()[0] for part in parts])

            family = with_reins(family, likelihood.outputs(marginals, column))
            return with_matched_mean(family, observed.column(column), weight, means)

        self.likelihood.families = [matched(*pair) for pair in enumerate(likelihood.families)]


class _Stack(LikelihoodStack):
    def __init__(self, runs: Sequence[ObservationModel]) -> None:
        super().__init__(runs)
        self._terms = TargetTerms([run.likelihood.families for run in runs])
        self._any_binary = any("binary" in run.likelihood.names for run in runs)

    def parameters(self) -> list[nn.Parameter]:
        """They get a gradient only if the members have no noise output."""
        return [run.likelihood.log_scale for run in self.runs]

    def encode(self, y: Tensor) -> Tensor:
        return self._terms.encode(y)

    def _moments(self, values: Tensor, log_noise: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        mean = values.mean(1)
        if log_noise is None:
            log_noise = torch.stack([*self.parameters()]).to(mean)[:, None, None].expand_as(values)
        noise = log_noise.mean(1).clamp(-16, 16).exp()
        if self._any_binary:
            noise = torch.stack(
                [run.likelihood.raw_noise(own) for run, own in zip(self.runs, noise.log(), strict=True)]
            )
        return mean, (values - mean.unsqueeze(1)).square().mean(1), noise

    def expected_log_prob(self, y: Tensor, values: Tensor, log_noise: Tensor | None, diagonal_factor: float) -> Tensor:
        mean, variance, noise = self._moments(values, log_noise)
        variance = variance + diagonal_factor * variance.detach()[..., : y.shape[2]].mean((1, 2), keepdim=True)
        return self._terms(y, mean, variance, noise, weighted=True).sum(-1)

    def rough_losses(self, y: Tensor, values: Tensor, log_noise: Tensor | None) -> Tensor:
        """Under factors on the noise, and shares of the typical noise to add to it."""
        mean, variance, noise = self._moments(values, log_noise)
        factor, share = mean.new_tensor(_WIDENINGS).T.view(2, -1, 1, 1, 1)
        noise = factor * noise + share * noise.log().mean(1, keepdim=True).exp()
        return -self._terms(y, mean, variance, noise, predictive=True)
