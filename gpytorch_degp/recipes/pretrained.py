"""The model on one frozen network: a GP on its features, and heads for what that leaves out."""

from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from ..data.rows import Batch, Inputs
from ..distributions import Marginals
from ..distributions.moments import Moments
from ..ensembles import BaseEnsemble
from ..ensembles.shared import FEATURES, SharedEnsemble, from_arguments
from ..mlls import FunctionalELBO
from ..models import as_method
from ..models.ensemble_gp import EnsembleGPMethod
from ..models.method import Objective, TrainingSet
from .closed_form import ClosedForm
from .feature_space import LastLayerMean
from .plan import NetworksGP, Plan


class Heads(BaseEnsemble):
    """What the members of a `SharedEnsemble` add to its last layer, which is the prior's mean."""

    def __init__(self, shared: SharedEnsemble) -> None:
        super().__init__(shared.num_members)
        self.shared, self.channels_last = shared, False

    @property
    def dtype(self) -> torch.dtype:
        return self.shared.dtype

    def positional_inputs(self) -> tuple[int, int]:
        return self.shared.positional_inputs()

    def names_keyword(self, name: str) -> bool:
        return self.shared.names_keyword(name)

    def parameters_with_fan_in(self) -> Any:
        return self.shared.parameters_with_fan_in()

    def evaluate_members(self, x: Inputs) -> Tensor:
        return self.shared.heads(self.shared.frozen(x, keep=True)) / self.shared.unit


class PretrainedGP(NetworksGP):
    """Its kernel and its inducing values are fixed in closed form. Gradient steps train only the heads."""

    def __init__(self, shared: SharedEnsemble, plan: Plan) -> None:
        regression, outputs = plan.task == "regression", shared.last_layer.out_features
        mean = LastLayerMean(shared.last_layer, capped=not regression, dtype=plan.output_dtype)
        kernel = ScaleKernel(RBFKernel(), batch_shape=torch.Size([outputs] if regression and outputs > 1 else []))
        options = {"learn_inducing_locations": False, "shared_covariance": True, "prior_inputs": self._points}
        points = mean.space(shared.centre[None])
        super().__init__(Heads(shared), kernel, mean_module=mean, inducing_points=points, **options)
        self.closed_form, self.plan = ClosedForm(), plan
        strategy = self.variational_strategy
        strategy.inducing_part.settle_outputs(torch.Size(), outputs)
        strategy.inducing_points = strategy.inducing_points.to(shared.dtype)
        for fixed in (kernel, strategy.inducing_part, strategy._variational_distribution):
            fixed.to(shared.dtype).requires_grad_(False)

    @property
    def ensemble(self) -> SharedEnsemble:
        """The members as networks: the frozen one with a head each, and without the prior's own part."""
        return self.variational_strategy.ensemble.shared

    def suits(self, likelihood: Likelihood) -> bool:
        return type(likelihood).__name__ == self.choices.likelihood

    def adapt_to(self, likelihood: Likelihood) -> None:
        """The closed form is for the likelihood that `from_networks` made. With any other, the heads do the work."""
        if not self.suits(likelihood):
            self.as_released()

    def _points(self, *positional: Tensor, **keywords: Tensor) -> Tensor:
        return self.mean_module.space(self.ensemble.frozen(from_arguments(positional, keywords)))

    def forward(self, x: Tensor) -> MultivariateNormal:
        mean, covariance = self.mean_module(x), self.covar_module(x)
        return MultivariateNormal(mean.squeeze(-1) if mean.shape[-1] == 1 else mean.mT, covariance)


class PositionsGP(PretrainedGP):
    """Each token or choice is a row of the GP."""

    def __call__(self, inputs: Any = None, prior: Any = False, *more: Tensor, **kwargs: Any) -> MultivariateNormal:
        if isinstance(prior, Tensor) and prior.dim():
            inputs, prior = (inputs, prior, *more), False
        x: Any = inputs if not kwargs else kwargs if inputs is None else from_arguments((inputs,), kwargs)
        features = self.ensemble.frozen(self.ensemble.cast(dict(x) if hasattr(x, "keys") else x))
        rows, strategy = {FEATURES: features.flatten(0, 1)}, self.variational_strategy
        if prior:
            return strategy(rows, prior=True)
        count, shape = features.shape[0], (features.shape[1], self.plan.num_outputs)
        if self.training:
            q: Any = Marginals.from_normal(strategy.posterior(rows))
            mean, root, diag = q.loc[0], q.root, q.diag
        else:
            q = strategy.moments(rows)
            mean, root, diag = q.mean, q.root, q.diag.expand_as(q.mean)
        mean, root, diag = (part.unflatten(0, (count, -1)).flatten(1, 2) for part in (mean, root, diag))
        return Moments(mean, root, diag, None, shape if self.plan.reads == "tokens" else None).distribution()


@as_method.register(PretrainedGP)
class PretrainedMethod(EnsembleGPMethod):
    """Each run starts by solving for the prior's own part on its rows."""

    model: Any

    @property
    def left_out(self) -> Marginals | None:
        """Each training row's posterior without it, for as long as that describes the whole model."""
        return None if self.model.closed_form.heads_learn else self.model.closed_form.left_out

    def objective_of(self, elbo: FunctionalELBO, data: TrainingSet) -> Objective:
        closed_form, likelihood, usual = (
            self.model.closed_form,
            elbo.likelihood,
            self.model.fit_defaults.get("kl_weight"),
        )
        if not self.model.suits(likelihood):
            raise TypeError(
                f"Expected the {self.model.choices.likelihood} that from_networks made, got a "
                f"{type(likelihood).__name__}. Train with fit, or call model.adapt_to(likelihood) first."
            )
        closed_form.fit_rows(self.model, likelihood, data, elbo.kl_weight / usual if isinstance(usual, float) else 1.0)

        def terms(batch: Batch) -> dict[str, Tensor]:
            return elbo.terms(self.posterior(batch.x), batch.y, sample_weight=batch.weight)

        def at_rest(batch: Batch) -> dict[str, Tensor]:
            """There is nothing left to learn: the left-out rows' log likelihood, with a gradient of zero."""
            trained = (p for part in (self.model, likelihood) for p in part.parameters() if p.requires_grad)
            return {"log likelihood": 0 * torch.stack([p.sum() for p in trained]).sum() - closed_form.loss}

        return terms if closed_form.heads_learn else at_rest

    def finalize(self, likelihood: Likelihood, data: TrainingSet) -> None:
        """The inducing values stay as the closed form has set them."""
