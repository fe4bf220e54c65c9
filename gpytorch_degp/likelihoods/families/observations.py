"""A `TargetLikelihood` under the protocol."""

from typing import Any

from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from ...distributions import Marginals
from .. import targets
from ..noise_output import NoiseOutputHooks
from ..packed import Observed, is_exposed
from ..protocol import Kind, ObservationModel, as_observation_model
from .checks import check_guess, check_support
from .likelihood import TargetLikelihood
from .residuals import FamilyResiduals, has_long_tail


@as_observation_model.register(TargetLikelihood)
class TargetObservations(NoiseOutputHooks, ObservationModel):
    likelihood: TargetLikelihood
    has_families = True

    def __init__(self, likelihood: TargetLikelihood) -> None:
        super().__init__(likelihood)
        self.has_exposure = likelihood.has_exposure

    def _other_outputs(self, num_outputs: int) -> str:
        return (
            f"Give the members likelihood.num_outputs outputs for the families {self.likelihood.names}, or twice as "
            "many with noise_outputs=True on the model."
        )

    def _label(self, column: int) -> str:
        return "y" if len(self.likelihood.families) == 1 else f"y[:, {column}]"

    def check_targets(self, y: Tensor) -> None:
        """Only what was declared holds for all rows. Held-out ones may contradict a guess."""
        observed = self.likelihood.observed(y)
        if self.has_exposure and not is_exposed(y):
            raise ValueError(
                "Expected an exposure, as the likelihood's targets had one. Pass pack_targets(y, exposure=…)."
            )
        for c, family in enumerate(self.likelihood.families):
            name = "count" if family.base == "count" and family.declared is None else "auto"
            lower, upper = family.declared or (family.least, family.upper)
            check_support(observed.column(c), name, self._label(c), (lower, upper))

    def log_prob(self, y: Any, values: Tensor, log_noise: Tensor | None = None, **kwargs: Any) -> Tensor:
        self.check_outputs(values.shape[-1])
        return self.likelihood.expected_log_probs(y, values, values.new_zeros(()), log_noise).sum(-1)

    def _expected_log_prob(self, y: Any, q: MultivariateNormal, **kwargs: Any) -> Tensor:
        shape, log_noise = (*q.batch_shape, q.event_shape[0], -1), targets.log_noise(q)
        if self.likelihood.training:
            observed = self.likelihood.observed(y)
            for c, family in enumerate(self.likelihood.families):
                check_guess(observed.column(c), family, self._label(c))
        moments = q.mean.reshape(shape), q.variance.reshape(shape)
        return self.likelihood.expected_log_probs(y, *moments, log_noise, weighted=log_noise is not None).sum(-1)

    def log_marginal(self, y: Any, q: MultivariateNormal, **kwargs: Any) -> Tensor:
        if q.batch_shape or q.mean.dim() > 2:
            return super().log_marginal(y, q, **kwargs)
        low, high, exposure = (part.to(q.mean.device) for part in self.likelihood.observed(y, len(q.mean)))
        predictive = self.likelihood.predictive(Marginals.from_normal(q), exposure)
        return predictive.interval_log_prob(low, high).sum(-1).to(q.mean)

    def row_weights(self, y: Tensor) -> Tensor:
        return Observed.of(y).informative.any(-1)

    def kind(self, values: Tensor, log_noise: Tensor | None = None) -> Kind:
        return "values"

    def forget_calibration(self) -> None:
        super().forget_calibration()
        self.likelihood.forget_residuals()

    def residual_fit(self) -> FamilyResiduals | None:
        needed = any(family.may_skew or has_long_tail(family) for family in self.likelihood.families)
        return FamilyResiduals(self.likelihood) if needed else None
