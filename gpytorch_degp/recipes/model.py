"""The model that `from_networks` returns, and how `fit` and `predict` see it."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from .._internal.modes import device_of
from .._internal.settings import StoresSettings
from ..data.rows import Batch, Inputs
from ..distributions import Marginals
from ..formats import networks as formats
from ..mlls import FunctionalELBO
from ..models import DeepEnsembleGP, FitDefaults, as_method
from ..models.ensemble_gp import EnsembleGPMethod
from ..models.method import Objective, TrainingSet
from ..prediction.calibration import calibrate_on, hold_out
from . import noise
from .choices import Choices
from .noise import Errors, NoiseNetwork
from .plan import Plan
from .sample import in_random_order
from .targets import noise_of

_STEPS_WITH_EVERY_KL = 50


class NetworksGP(StoresSettings, DeepEnsembleGP):
    """A `DeepEnsembleGP` that knows how it was built and how it wants to be trained.

    Attributes:
        noise_network: If it is fitted, `predict` multiplies a Gaussian likelihood's noise by its factor.
        kl_interval: After its first steps, `fit` takes the KL and its extra points at one step in so many, with as many
            times the weight. The objective stays the same on average. A captured step always takes it.
        steps: Those of the latest run.
    """

    _adopted_settings = ("kl_interval", "steps")
    kl_interval, steps = 1, 0
    has_target_units = True  # So `fit` need not supply any.
    variational_strategy: Any
    plan: Plan
    choices: Choices
    fit_defaults: FitDefaults

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.noise_network = NoiseNetwork()

    def has_own(self, likelihood: Likelihood) -> bool:
        """Whether this is the kind of likelihood that `from_networks` made."""
        return type(likelihood).__name__ == self.choices.likelihood

    def noise_inputs(self, x: Inputs, mean: Tensor) -> Tensor:
        """What the noise may depend on: each row's summary, and the mean of f there (n×C)."""
        return torch.cat([self.variational_strategy.row_summary(x).double(), mean.double()], 1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if formats.is_outdated(state_dict, prefix):
            odd = [self.plan.standardised_inputs.index(key) for key in self.plan.odd_inputs]
            formats.upgrade_state(state_dict, prefix, self.state_dict(), odd)
        device = device_of(self)  # An empty noise network has no tensor to say where its entries belong.
        state_dict |= {k: v.to(device) for k, v in state_dict.items() if k.startswith(f"{prefix}noise_network.")}
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


@as_method.register(NetworksGP)
class NetworksMethod(EnsembleGPMethod):
    """Gives a regression varying noise where held-out rows show it."""

    model: Any
    keeps_noise_network = False

    def objective_of(self, elbo: FunctionalELBO, data: TrainingSet) -> Any:
        if not self.keeps_noise_network:  # It describes the errors of the weights as they were.
            self.model.noise_network.clear()
        objective, self.model.steps = super().objective_of(elbo, data), 0
        every_step = self.model.kl_interval == 1 or self.steps_are_replayed
        return objective if every_step else partial(self._terms_with_some_kl, objective, elbo)

    def _terms_with_some_kl(self, objective: Objective, elbo: FunctionalELBO, batch: Batch) -> dict[str, Tensor]:
        model, strategy = self.model, self.model.variational_strategy
        kl_weight, sampler, later = elbo.kl_weight, strategy.measurement_sampler, model.steps - _STEPS_WITH_EVERY_KL
        model.steps += 1
        if later < 0 or not kl_weight:
            return objective(batch)
        takes_kl = later % model.kl_interval == 0
        elbo.kl_weight = kl_weight * model.kl_interval * takes_kl
        strategy.measurement_sampler = sampler if takes_kl else None
        try:
            terms = objective(batch)
        finally:
            elbo.kl_weight, strategy.measurement_sampler = kl_weight, sampler
        return terms if takes_kl else terms | {"KL": torch.zeros_like(terms["log likelihood"])}

    @torch.no_grad()
    def after_calibration(self, likelihood: Likelihood, training: TrainingSet, held_out: TrainingSet | None) -> None:
        model = self.model
        means_only = model.plan.task == "regression" and model.plan.variance is None and model.has_own(likelihood)
        if not (means_only and self.record.calibrated) or held_out is None or held_out.num_rows < noise.FEWEST_HELD_OUT:
            return
        seen, unseen = self._errors(training), self._errors(held_out)
        if seen is not None and unseen is not None and seen.inputs.shape[1] == unseen.inputs.shape[1]:
            model.noise_network.fit(seen, unseen, noise_of(likelihood))
        if model.noise_network.is_fitted:  # The posterior's spread may have stood in for it.
            calibrate_on(self, likelihood, [hold_out(self, likelihood, held_out)])

    def _errors(self, rows: TrainingSet) -> Errors | None:
        """None if the rows' summaries differ in width."""
        parts = []
        for batch in in_random_order(rows, noise.MAX_ROWS):
            q = self._without_noise(batch.x)
            squares = (batch.y.double().view_as(q.loc[0]) - q.loc[0]).square()
            parts.append(Errors(self.model.noise_inputs(batch.x, q.loc[0]), squares, q.component_variance.double()))
        alike = len({part.inputs.shape[1] for part in parts}) == 1
        return Errors(*map(torch.cat, zip(*parts, strict=True))) if alike else None

    def _without_noise(self, x: Inputs) -> Marginals:
        return super().scaled_marginals(x)

    def scaled_marginals(self, x: Inputs) -> Marginals:
        q = self._without_noise(x)
        if not self.model.noise_network.is_fitted:
            return q
        return replace(q, log_noise=self.model.noise_network(self.model.noise_inputs(x, q.loc[0])).to(q.loc)[None])
