"""The model on one frozen network: a GP on its features, and heads for what that leaves out."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.means import ZeroMean
from torch import Tensor

from ..data.identity import ids_from
from ..data.rows import Inputs
from ..distributions import Marginals
from ..distributions.moments import Moments
from ..ensembles import BaseEnsemble
from ..ensembles.shared import FEATURES, SharedEnsemble, from_arguments, with_more
from ..variational import EnsembleVariationalStrategy
from . import priors, training
from .closed_form import ClosedForm
from .feature_space import LastLayerMean
from .model import NetworksGP
from .plan import Plan
from .prepared import PreparedCache
from .remoteness import Remoteness

_IMPOSSIBLE = 30.0
"""How far a new class's logit lies below the others until it has labels."""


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

    def row_ids(self, x: Inputs) -> Tensor | None:
        """From the inputs, as padding changes the last digits of the features."""
        trunk = self.shared.trunk
        if (isinstance(x, Mapping) and FEATURES in x) or (real := trunk.real_positions(x)) is None:
            return None
        return ids_from(trunk.keys(x)).to(real.device)

    def evaluate_members(self, x: Inputs) -> Tensor:
        return self.shared.heads(self.shared.frozen(x, keep=True)) / self.shared.unit


class PretrainedGP(NetworksGP):
    """An RBF kernel on the features, through inducing points that stand in for the training rows.

    Attributes:
        closed_form: Fixes the kernel and q(v). It is None once a state without inducing points has been loaded.
    """

    closed_form: ClosedForm | None
    variational_strategy: Any
    _heads_count = True

    def __init__(self, shared: SharedEnsemble, plan: Plan) -> None:
        regression, outputs = plan.task == "regression", len(shared.last_layer.bias)
        mean = LastLayerMean(shared.last_layer, capped=not regression, dtype=plan.output_dtype)
        kernel = ScaleKernel(RBFKernel(), batch_shape=torch.Size([outputs] if regression and outputs > 1 else []))
        super().__init__(
            Heads(shared),
            kernel.to(shared.dtype).requires_grad_(False),
            mean_module=mean,
            inducing_points=mean.space(shared.centre[None]),
            learn_inducing_locations=False,
            shared_covariance=True,
            prior_inputs=self._points,
        )
        self.closed_form, self.plan, self._prepared = ClosedForm().to(shared.dtype), plan, PreparedCache()
        self.variational_strategy.row_summary = shared.row_summary
        self.variational_strategy.inducing_part.settle_outputs(torch.Size(), outputs)
        self.free_posterior(False)

    @property
    def ensemble(self) -> SharedEnsemble:
        """The members as networks: the frozen one with a head each, and without the inducing points' term."""
        members = self.variational_strategy.ensemble
        return members if self.closed_form is None else members.shared

    def _points(self, *positional: Tensor, **keywords: Tensor) -> Tensor:
        return self.mean_module.space(self.ensemble.frozen(from_arguments(positional, keywords)))

    def forward(self, x: Tensor) -> MultivariateNormal:
        if self.closed_form is None:
            return super().forward(x)
        mean, covariance = self.mean_module(x), self.covar_module(x)
        return MultivariateNormal(mean.squeeze(-1) if mean.shape[-1] == 1 else mean.mT, covariance)

    def prepared_marginals(self, x: Inputs) -> Marginals | None:
        """The strategy's calibrated marginals, if the inducing points' term is all that they have."""
        strategy, prior_mean = self.variational_strategy, self.mean_module
        has_more = strategy.conditioning is not None or strategy.record.drift is not None
        if has_more or self.plan.by_position or torch.jit.is_tracing():
            return None
        if not torch.compiler.is_exporting():  # A graph cannot read the heads' weight. The call before it has.
            self._heads_count = not strategy.inducing_part.is_silent
        if self._heads_count or (prepared := self._prepared(strategy, self.covar_module)) is None:
            return None
        shared = self.ensemble
        points = prior_mean.space(shared.frozen(shared.cast(x)))
        (mean, variance), offset = prepared(points), prior_mean.forward(points)
        root = offset.new_zeros(*mean.shape, shared.num_members - 1)  # So classes are integrated with the same draws.
        return Marginals((offset + mean).to(offset)[None], root, (variance * strategy.variance_scale).to(offset))

    def free_posterior(self, free: bool) -> None:
        """Let gradient steps train q(v), or leave it to the closed form."""
        self.variational_strategy._variational_distribution.requires_grad_(free)

    @torch.no_grad()
    def add_classes(self, count: int) -> None:
        """They are all but impossible until the model is fitted again. The heads count for nothing until then."""
        strategy, mean = self.variational_strategy, self.mean_module
        values, root = strategy.inducing_values()
        self.ensemble.add_outputs(count)
        mean.assign(weight=with_more(mean.weight, count), bias=with_more(mean.bias, count))
        mean.bias[-count:] -= _IMPOSSIBLE
        strategy.set_inducing_values(None, F.pad(values, (0, 0, 0, count)), root)
        self.plan.num_outputs += count
        self.plan.layer_shape = self.plan.layer_shape[0], self.plan.num_outputs

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.closed_form is not None and f"{prefix}variational_strategy.ensemble.remoteness.anchors" in state_dict:
            self._use_heads_alone()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _use_heads_alone(self) -> None:
        """Replace the submodules with those of a state whose heads were trained against the KL, as adapters are."""
        shared, prior = self.ensemble, priors.prior_for(self.plan, 1, None)
        shared.remoteness = Remoteness.blank(shared.centre)
        self.covar_module, self.mean_module = prior.kernel, prior.mean or ZeroMean()
        self.variational_strategy = EnsembleVariationalStrategy(self, shared, prior_inputs=shared.prior_inputs)
        self.variational_strategy.row_summary, self.closed_form = shared.row_summary, None
        self.fit_defaults.clear()  # type: ignore[attr-defined]
        self.fit_defaults.update(training.fit_defaults(self.plan, self, shared.trunk.network))
        for part in (self.covar_module, self.mean_module):
            part.to(shared.dtype)
        self.to(shared.centre.device).train(self.training)


class PositionsGP(PretrainedGP):
    """Each token or choice is a row of the GP."""

    def __call__(self, inputs: Any = None, prior: Any = False, *more: Tensor, **kwargs: Any) -> MultivariateNormal:
        if self.closed_form is None:
            return super().__call__(inputs, prior, *more, **kwargs)
        if isinstance(prior, Tensor) and prior.dim():
            inputs, prior = (inputs, prior, *more), False
        x: Any = inputs if not kwargs else kwargs if inputs is None else from_arguments((inputs,), kwargs)
        features = self.ensemble.frozen(self.ensemble.cast(dict(x) if isinstance(x, Mapping) else x))
        rows, strategy = {FEATURES: features.flatten(0, 1)}, self.variational_strategy
        if prior:
            return strategy(rows, prior=True)
        count, shape = features.shape[0], (features.shape[1], self.plan.num_outputs)
        if self.training:
            q: Any = Marginals.from_normal(strategy.posterior(rows, row_ids=self._position_ids(x, features)))
            mean, root, diag = q.loc[0], q.root, q.diag
        else:
            q = strategy.moments(rows)
            mean, root, diag = q.mean, q.root, q.diag.expand_as(q.mean)
        mean, root, diag = (part.unflatten(0, (count, -1)).flatten(1, 2) for part in (mean, root, diag))
        return Moments(mean, root, diag, None, shape if self.plan.reads == "tokens" else None).distribution()

    def _position_ids(self, x: Any, features: Tensor) -> Tensor:
        """From the inputs, as padding changes the last digits of the features."""
        trunk = self.ensemble.trunk
        real = trunk.real_positions(x)
        real = real if real is not None and real.shape == features.shape[:2] else torch.ones_like(features[..., 0])
        return (ids_from(trunk.keys(x)).to(features.device).unsqueeze(-1) + real.long().cumsum(1)).flatten()
