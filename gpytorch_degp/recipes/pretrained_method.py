"""How `fit` trains a `PretrainedGP`: which rows are new to it, and whether it needs gradient steps."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from .._internal.modes import evaluating
from .._internal.scaling import Scaling
from ..data import rows as _rows
from ..data.batches import Rows
from ..data.rows import Batch, Inputs
from ..distributions import Marginals
from ..likelihoods import ObservationModel, as_observation_model
from ..likelihoods.protocol import AdditiveObservations
from ..mlls import FunctionalELBO
from ..models import as_method
from ..models.method import Method, TrainingSet
from .closed_form import ClosedForm, max_points
from .labelled import Labelled
from .model import NetworksMethod
from .pretrained import PretrainedGP
from .sample import in_random_order
from .targets import IGNORED, noise_of, set_noise
from .training import steps_beside_closed_form

_ROWS_FOR_UNITS = 1024
_LEAST_GAIN = 0.02
"""Heads that remove a smaller share of the squared error are left out, as they slow down every prediction."""


@as_method.register(PretrainedGP)
def method_of(model: PretrainedGP) -> Method:
    return NetworksMethod(model) if model.closed_form is None else PretrainedMethod(model)


class PretrainedMethod(NetworksMethod):
    """Each run starts by solving for the GP in closed form.

    Under the likelihood that `from_networks` made, that is the result, and only heads on many rows take gradient steps.
    Under any other it is the start, from which the steps train q(v) and the heads as they would an SVGP.
    """

    keeps_noise_network = True

    @property
    def _closed_form(self) -> ClosedForm:
        return self.model.closed_form

    @property
    def left_out(self) -> Marginals | None:
        """For as long as the closed form describes the whole model."""
        heads_count = self.model.variational_strategy.inducing_part.member_weight.any()
        return None if heads_count else self._closed_form.left_out(self.model)

    @property
    def row_summary(self) -> Callable[[Any], Tensor | None]:
        """The closed form's own variance says all that a distance between features would."""
        return self.model.ensemble.row_summary if self.model.plan.by_position or self.left_out is None else _no_summary

    def _without_noise(self, x: Inputs) -> Marginals:
        return self.model.prepared_marginals(x) or super()._without_noise(x)

    def default_steps(self, num_rows: int, batch_size: int) -> int:
        return steps_beside_closed_form(num_rows, batch_size)

    def prepare(self, likelihood: Likelihood, data: TrainingSet) -> None:
        known, labels = self._closed_form.keys.cpu(), []
        self._closed_form.new_share = None
        if len(known):
            keys, labels = zip(*((self._keys(batch), batch.y.unique()) for batch in in_random_order(data)), strict=True)
            self._closed_form.new_share = _new_share(known, torch.cat(keys))
        elif self.model.has_own(likelihood) and data.num_rows < min(
            self._closed_form.num_rows, self.model.plan.num_rows
        ):
            raise ValueError(
                f"Expected all rows that the model was fitted to, got only {data.num_rows}, which would take their "
                "place. It cannot add to them, as it was stored by an earlier release or trained with another "
                "likelihood. Pass the old and the new rows together, once."
            )
        elif isinstance(data, Rows) and data.targets is not None:
            labels = [data.targets.unique()]
        if (plan := self.model.plan).reads != "choices":
            count = as_observation_model(likelihood).add_classes(torch.cat([torch.zeros(0), *map(Tensor.cpu, labels)]))
            if plan.task == "classes" and count > plan.num_outputs:
                self.model.add_classes(count - plan.num_outputs)

    def objective_of(self, elbo: FunctionalELBO, data: TrainingSet) -> Any:
        model, closed_form, likelihood = self.model, self._closed_form, elbo.likelihood
        model.free_posterior(not model.has_own(likelihood))
        if not model.has_own(likelihood):
            if len(closed_form.keys) or not closed_form.num_rows:  # Gradient steps have not changed q(v) yet.
                self._start_from_closed_form(likelihood, data)
            return super().objective_of(elbo, data)
        usual = model.fit_defaults.get("kl_weight")
        num_rows = self._solve(likelihood, data, elbo.kl_weight / usual if isinstance(usual, float) else 1.0)
        if model.plan.task == "regression":
            set_noise(likelihood, closed_form.noise_variance)
        return super().objective_of(elbo, data) if num_rows >= 2 * max_points(model.plan) else closed_form.loss.item()

    def finalize(self, likelihood: Likelihood, data: TrainingSet) -> None:
        super().finalize(likelihood, data)
        if not self.model.has_own(likelihood):
            return
        if (strategy := self.model.variational_strategy).member_gain.mean() < _LEAST_GAIN:
            strategy.inducing_part.restart()
        if self.model.plan.task == "regression":
            # The ELBO adds f's own variance to the noise, and predictions would count it twice.
            set_noise(likelihood, noise_of(likelihood).minimum(self._closed_form.noise_variance))

    def after_calibration(self, likelihood: Likelihood, training: TrainingSet, held_out: TrainingSet | None) -> None:
        if self.model.plan.seen:  # Otherwise the closed form has fitted the noise to its left-out rows.
            super().after_calibration(likelihood, training, held_out)

    @torch.no_grad()
    def _start_from_closed_form(self, likelihood: Likelihood, data: TrainingSet) -> None:
        model = self.model
        self._solve(likelihood, data, 1.0)
        self._closed_form.assign(keys=torch.zeros(0, 2), digest=torch.zeros(()), left_out_variance=torch.zeros(0))
        model.noise_network.clear()
        if model.plan.task == "regression" and not isinstance(as_observation_model(likelihood), AdditiveObservations):
            self._change_units(as_observation_model(likelihood), data)

    def _change_units(self, observations: ObservationModel, data: TrainingSet) -> None:
        """f is not in the targets' unit, as the logarithm of a rate is not. Take the likeliest linear map to it."""
        model, strategy = self.model, self.model.variational_strategy
        with evaluating(model):
            parts = [(self.marginals(batch.x).loc[0], batch.y) for batch in in_random_order(data, _ROWS_FOR_UNITS)]
        mean, y = map(torch.cat, zip(*parts, strict=True))
        centre, scale = Scaling.of(mean, robust=False).tensors(mean)
        standard = (mean - centre) / scale
        shift, slope = (torch.zeros_like(scale, requires_grad=True) for _ in range(2))
        optimizer = torch.optim.LBFGS([shift, slope], line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            value = -observations.log_prob(y, (shift + slope * standard).unsqueeze(0)).mean()
            shift.grad, slope.grad = torch.autograd.grad(value, [shift, slope])
            return value

        optimizer.step(loss)
        factor, (values, root) = slope / scale, strategy.inducing_values()
        strategy.set_inducing_values(None, values * factor.sign().unsqueeze(-1), root)
        model.mean_module.weight.mul_(factor.unsqueeze(-1))
        model.mean_module.bias.sub_(centre).mul_(factor).add_(shift)
        model.covar_module.outputscale = (model.covar_module.outputscale * factor.square()).clamp_min(1e-6).squeeze()

    @torch.no_grad()
    def _solve(self, likelihood: Likelihood, data: TrainingSet, noise_factor: float) -> int:
        """For the rows that are new to the model. Returns how many of them the sample had."""
        closed_form = self._closed_form
        keys = [closed_form.keys[: 0 if closed_form.new_share is None else None].cpu()]
        known = set(keys[0][:, 1].tolist())

        def new_rows() -> Iterator[Batch]:
            for batch in in_random_order(data):
                own = self._keys(batch)
                new = torch.tensor([key not in known for key in own[:, 1].tolist()], device="cpu")
                if new.any():
                    keys.append(own[new])
                    yield batch if new.all() else batch.take(new.to(batch.y.device))

        blocks = (self._checked(likelihood, rows) for rows in Labelled.in_blocks(self.model.ensemble.trunk, new_rows()))
        if (sample := next(blocks, None)) is None:
            if not known:
                raise ValueError(f"Expected at least one label, but all are {IGNORED}, which stands for none.")
            return 0
        count = data.num_rows * (closed_form.new_share or 1.0)
        rest = None if (second := next(blocks, None)) is None else chain([second], blocks)
        closed_form.fit(self.model, sample, rest, share=count / (count + len(keys[0])), noise_factor=noise_factor)
        closed_form.assign(keys=torch.cat(keys), num_rows=torch.tensor(sum(map(len, keys))))
        return len(sample.y)

    def _checked(self, likelihood: Likelihood, rows: Labelled) -> Labelled:
        observations = as_observation_model(likelihood)
        if self.model.plan.reads != "choices":
            observations.check_targets(rows.y)
        if observations.class_weight is not None:
            return rows.weighted_by_class(self.model.plan, observations.class_weight)
        return rows

    def _keys(self, batch: Batch) -> Tensor:
        """For each row, a hash of its inputs and one of them with its targets."""
        inputs = self.model.ensemble.trunk.keys(batch.x)
        y = batch.y.clamp_min(0).sum(1) if self.model.plan.reads == "tokens" else batch.y  # Padding adds nothing.
        return torch.stack([inputs, inputs ^ _rows.row_keys(y)], 1)


def _new_share(known: Tensor, keys: Tensor) -> float | None:
    """None if these rows have all the known inputs, most of them with the same targets: the rest were corrected."""
    if torch.isin(known[:, 0], keys[:, 0]).all() and torch.isin(known[:, 1], keys[:, 1]).double().mean() > 0.5:
        return None
    return 1 - torch.isin(keys[:, 1], known[:, 1]).double().mean().item()


def _no_summary(x: Any) -> None:
    return None
