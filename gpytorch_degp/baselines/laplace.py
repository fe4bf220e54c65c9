"""The linearised Laplace approximation, through laplace-torch."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import scipy.optimize
import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .._internal.checks import check_count, require
from .._internal.modes import copy_module, evaluating
from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions import Marginals
from ..kernels.jacobians import row_jacobians
from ..likelihoods import ObservationModel, as_observation_model
from ..mlls import Regularizer
from ..models import Batch, Objective, TrainingSet
from .observations import log_likelihood
from .post_hoc import PostHocMethod
from .prior import DEFAULT_PRIOR, WeightPrior

_FULL_UP_TO = 2000
_JACOBIAN_ELEMENTS = 2**23
_MAX_LOG_CHANGE = 8.0


class Laplace(PostHocMethod):
    """A normal around the MAP weights, with the generalised Gauss-Newton (GGN) matrix as its curvature.

    Predictions use the network linearised there. It takes a `GaussianLikelihood`, a
    `MultitaskGaussianLikelihood` or a `TemperedSoftmaxLikelihood` without class weights. It takes no sample
    weights or dense outputs, and needs the extra ``laplace``.

    Args:
        network: Maps n inputs to n×C outputs. It is left at the MAP weights.
        prior: p(w) for finding them.
        curvature: The whole GGN, Kronecker factors for each layer (`Linear` and `Conv2d` only), or the
            diagonal. By default the first of these that suits, with ``"full"`` up to 2,000 weights.
        last_layer: Whether only the last `Linear` layer is uncertain.
        tune_prior: Whether to finish by maximising the marginal likelihood over the prior's two variances
            and a `GaussianLikelihood`'s trainable noise, with the weights fixed.
        pretrained: Whether `fit` leaves the weights as they are. One epoch is then enough. The network may have
            seen the training rows, so calibrating it takes ``validation=(x, y)`` with new ones.
        max_curvature_size: The most numbers that the curvature, or one row's Jacobian, may hold.
    """

    takes_sample_weight = False
    export_advice = "its predictions differentiate the network. Save its state_dict instead."
    _checked_settings = (*PostHocMethod._checked_settings, "curvature", "_num_uncertain_weights")

    def __init__(
        self,
        network: nn.Module,
        *,
        prior: WeightPrior = DEFAULT_PRIOR,
        curvature: Literal["full", "kron", "diag"] | None = None,
        last_layer: bool = False,
        tune_prior: bool = True,
        pretrained: bool = False,
        max_curvature_size: int = 10**8,
    ) -> None:
        super().__init__(network, prior, noise_outputs=False)
        self.tune_prior, self.pretrained, self.trained = tune_prior, pretrained, pretrained
        self.max_curvature_size = check_count("max_curvature_size", max_curvature_size)
        owners = {name: self.ensemble.get_submodule(name.rpartition(".")[0]) for name in self._variances}
        if last_layer:
            last = [owner for owner in owners.values() if isinstance(owner, nn.Linear)][-1:]
            if not (owners := {name: owner for name, owner in owners.items() if owner in last}):
                raise ValueError("With last_layer=True, expected a trainable torch.nn.Linear layer, got none.")
        self._uncertain = list(owners)
        weights = [self.ensemble.get_parameter(name) for name in owners]
        self._size = sum(weight.numel() for weight in weights)
        factorises = all(map(_has_kronecker_factors, owners.values()))
        self.curvature = curvature or ("full" if self._size <= _FULL_UP_TO else "kron" if factorises else "diag")
        sizes = {
            "full": self._size**2,
            "kron": sum(len(w) ** 2 + w[0].numel() ** 2 for w in weights if w.dim()),
            "diag": self._size,
        }
        if self.curvature not in sizes:
            raise ValueError(f"Expected curvature to be one of {list(sizes)} or None, got {curvature!r}.")
        if self.curvature == "kron" and not factorises:
            raise ValueError(
                "curvature='kron' needs every trainable layer to be a Linear or an ungrouped Conv2d, not partly "
                "frozen and without weight norm. Use curvature='diag' or last_layer=True."
            )
        self._check_size(f"curvature={self.curvature!r}", sizes[self.curvature])
        require("laplace", "laplace")
        self._cache: tuple[torch.device, Any] | None = None

    @property
    def _num_uncertain_weights(self) -> int:
        return self._size

    @property
    def log_marginal_likelihood(self) -> float:
        """The approximation to log p(y | X) under `tuned_prior`, for comparing priors and networks."""
        return self._fitted()["log_marginal_likelihood"]

    @property
    def tuned_prior(self) -> WeightPrior:
        """The prior of the fitted posterior. Training again under it moves towards the evidence's maximum."""
        return WeightPrior(**self._fitted()["prior"])

    def objective(
        self, likelihood: Likelihood, data: TrainingSet, kl_weight: float, regularizers: Sequence[Regularizer]
    ) -> Objective:
        observations = as_observation_model(likelihood)
        if observations.standard_form() is None:
            raise TypeError(
                "Laplace needs a GaussianLikelihood, a MultitaskGaussianLikelihood or a TemperedSoftmaxLikelihood "
                f"without class weights, got a {observations.name}."
            )
        num_outputs = observations.num_outputs or 1
        self._check_size(f"the Jacobian of {num_outputs} outputs", num_outputs * self._size)
        terms = super().objective(likelihood, data, kl_weight, regularizers)
        return self._pretrained_objective(observations) if self.pretrained else terms

    def _pretrained_objective(self, observations: ObservationModel) -> Objective:
        def terms(batch: Batch) -> dict[str, Tensor]:
            with torch.no_grad(), evaluating(self.ensemble):
                values = self._outputs(batch.x)
            # The loop needs a gradient to take, even when the likelihood is frozen too.
            return {"log likelihood": log_likelihood(observations, batch, values.requires_grad_()).mean()}

        return terms

    def finalize(self, likelihood: Likelihood, data: TrainingSet) -> None:
        assert self.prior is not None
        # In units of the noise or the temperature, these likelihoods are laplace-torch's two standard ones.
        observations = as_observation_model(likelihood)
        form, num_outputs = observations.standard_form(), observations.num_outputs or 1
        assert form is not None
        task, unit = form[0], form[1].detach().double().expand(num_outputs)
        posterior = self._build(task, unit)
        # The Jacobians cost the square of the batch.
        chunk = min(32, max(1, math.isqrt(_JACOBIAN_ELEMENTS // self._size) // num_outputs))

        def batches() -> Iterator[tuple[Tensor, Tensor]]:
            for batch in _labelled(observations, data):
                y = batch.y.reshape(len(batch.y), -1)
                if task == "classification":  # The curvature does not depend on the labels.
                    y = y.flatten().long() if y.shape[1] == 1 else y.argmax(-1)
                posterior.model.inputs = batch.x
                for rows in torch.arange(len(y), device=y.device).split(256 if self.curvature == "kron" else chunk):
                    yield rows, y[rows] if task == "classification" else y[rows] / unit

        num_rows, misfit = 0, unit.new_zeros(())
        with torch.no_grad():
            for batch in _labelled(observations, data):
                num_rows += len(batch.y)
                if task == "classification":
                    misfit -= log_likelihood(observations, batch, self._outputs(batch.x)).sum()
        with torch.enable_grad():
            posterior.fit(_Loader(batches, range(num_rows)))
        if task == "classification":  # That of soft labels too.
            posterior.loss = misfit
        fan_ins = {id(p): fan_in for p, fan_in in self.ensemble.parameters_with_fan_in()}
        is_bias = unit.new_tensor([not fan_ins[id(self.ensemble.get_parameter(n))] for n in self._uncertain]).long()
        precisions = unit.new_tensor([self._kl_weight / self._variances[name] for name in self._uncertain])
        free = observations.free_noise() if self.tune_prior else None
        noise = free if free is not None and free.raw_noise.requires_grad else None

        def evidence(log_changes: Tensor) -> Tensor:
            """For changes of σw², σb² and the noise variance."""
            stddev = None if noise is None else (log_changes[2] / 2).exp()
            return posterior.log_marginal_likelihood(precisions / log_changes[is_bias].exp(), stddev)

        bounds = [(-_MAX_LOG_CHANGE, _MAX_LOG_CHANGE)] * 3
        if noise is not None:
            floor = 1.01 * noise.raw_noise_constraint.lower_bound.item()
            bounds[2] = (math.log(max(floor, 1e-12) / noise.noise.item()), 2 * _MAX_LOG_CHANGE)
        best = _maximise(evidence, bounds, unit) if self.tune_prior else unit.new_zeros(3)
        value = evidence(best).item() - (0 if task == "classification" else posterior.n_data * unit.log().sum().item())
        weight_change, bias_change, noise_change = best.exp().tolist()
        if noise is not None:
            noise.noise = noise.noise.detach() * noise_change
        prior = {
            "weight_variance": self.prior.weight_variance * weight_change / self._kl_weight,
            "bias_variance": self.prior.bias_variance * bias_change / self._kl_weight,
        }
        state = tree_map_only(Tensor, Tensor.detach, posterior.state_dict())
        self.set_extra_state({"task": task, "laplace": state, "prior": prior, "log_marginal_likelihood": value})

    def _checked(self, outputs: Tensor, x: Inputs) -> Tensor:
        if outputs.dim() > 3:
            raise ValueError(
                f"Laplace takes no dense outputs: expected one output vector for each row, got "
                f"{tuple(outputs.shape[1:])}. Use MCDropout or an ensemble."
            )
        return outputs

    def marginals(self, x: Inputs) -> Marginals:
        root = None if self._posterior is None else self._root(self._posterior, x).to(self.ensemble.dtype)
        return Marginals(self._outputs(x), root)

    def _root(self, state: dict[str, Any], x: Inputs) -> Tensor:
        """A root of each row's covariance, n×C×C."""
        device = _rows.first(x).device
        if self._cache is None or self._cache[0] != device:
            posterior = self._build(state["task"], torch.ones((), device=device))
            posterior.load_state_dict(tree_map_only(Tensor, lambda t: t.to(device), state["laplace"]))
            self._cache = device, posterior
        network, roots = _ByRowNumber(self._twin().ensemble, 1.0, x), []
        weights: dict[str, Tensor] = {f"ensemble.{n}": self.ensemble.get_parameter(n) for n in self._uncertain}
        step = max(1, _JACOBIAN_ELEMENTS // (self._size * self._cache[1].n_outputs))
        for rows in torch.arange(_rows.count(x), device=device).split(step):
            parts = row_jacobians(network, weights, rows).values()
            jacobian = torch.cat([part.reshape(*part.shape[:2], -1) for part in parts], -1).double()
            if self.curvature == "full":  # functional_variance would form the weights' covariance on every call.
                projected = jacobian @ self._cache[1].posterior_scale
                covariance = projected @ projected.mT
            else:
                covariance = self._cache[1].functional_variance(jacobian)
            # The symmetric root, unlike the eigenvectors, is continuous in the covariance.
            variances, axes = torch.linalg.eigh(covariance)
            roots.append(axes * variances.clamp_min(0).sqrt().unsqueeze(-2) @ axes.mT)
        return torch.cat(roots)

    def set_extra_state(self, state: dict[str, Any] | None) -> None:
        self._posterior, self._cache = state, None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": None}

    def _build(self, task: str, unit: Tensor) -> Any:
        """laplace-torch's posterior, on a float64 copy of the network in which only uncertain weights are free."""
        library, backends = require("laplace", "laplace"), require("laplace.curvature", "laplace")
        ensemble = copy_module(self.ensemble).double().eval()
        for name, parameter in ensemble.named_parameters():
            parameter.requires_grad_(name in self._uncertain)
        kind = {"full": library.FullLaplace, "kron": library.KronLaplace, "diag": library.DiagLaplace}[self.curvature]
        backend = backends.CurvlinopsGGN if self.curvature == "kron" else backends.GGNInterface
        return kind(_ByRowNumber(ensemble, unit), task, backend=backend)

    def _check_size(self, what: str, size: int) -> None:
        if size > self.max_curvature_size:
            raise ValueError(
                f"For {self._size:,} weights, {what} needs {size:,} numbers, above max_curvature_size="
                f"{self.max_curvature_size:,}. Use last_layer=True or a coarser curvature."
            )


class _ByRowNumber(nn.Module):
    """The network in the likelihood's units, called with row numbers, so that its inputs can have any structure."""

    def __init__(self, ensemble: nn.Module, unit: Tensor | float, inputs: Inputs | None = None) -> None:
        super().__init__()
        self.ensemble, self.unit, self.inputs = ensemble, unit, inputs

    def forward(self, rows: Tensor) -> Tensor:
        return self.ensemble(_rows.take(self.inputs, rows.long()))[0] / self.unit


@dataclass
class _Loader:
    """As much of a `DataLoader` as laplace-torch uses."""

    batches: Callable[[], Iterator[tuple[Tensor, Tensor]]]
    dataset: range

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.batches()


def _labelled(observations: ObservationModel, data: TrainingSet) -> Iterator[Batch]:
    """The rows that have a target."""
    for batch in data:
        present = observations.row_weights(batch.y) > 0
        if batch.y[present].isnan().any():
            raise ValueError("Laplace needs all of a row's targets or none, got a row with only some missing.")
        if present.any():
            yield batch if present.all() else batch.take(present)


def _has_kronecker_factors(layer: nn.Module) -> bool:
    plain = type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
    return plain and all(p.requires_grad and name in ("weight", "bias") for name, p in layer.named_parameters())


def _maximise(function: Callable[[Tensor], Tensor], bounds: list[tuple[float, float]], like: Tensor) -> Tensor:
    @torch.enable_grad()
    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        tensor = like.new_tensor(point, requires_grad=True)
        value = -function(tensor)
        return value.item(), torch.autograd.grad(value, tensor)[0].cpu().numpy()

    options = {"maxiter": 30, "ftol": 1e-6}
    return like.new_tensor(
        scipy.optimize.minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds, options=options).x
    )
