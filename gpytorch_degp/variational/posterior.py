"""q(f) as it is used in prediction: calibrated, conditioned and sampled."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, cast

import gpytorch
import torch
from gpytorch.likelihoods import Likelihood
from gpytorch.variational import _VariationalStrategy
from torch import Tensor, nn

from .._internal.checks import check_count, check_finite, check_number
from .._internal.modes import batch_norm_layers, copy_module, in_eval_mode, reads_integers, submodules, without_autocast
from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions import Layout
from ..distributions.dense_moments import dense_training_moments
from ..distributions.moments import Moments, centring_basis, white_variance
from ..ensembles import BaseEnsemble
from ..gp.observations import Observations
from .conditioning import WeightPosterior, condition, frozen, noisy_targets
from .fitting import FitsPriorPart
from .inducing import InducingPart, Prior
from .remainder import Remainder

# Layers that read several positions of a row, or indices. Without them, n×T×d inputs can be a batch of n data sets.
_ROW_READERS = (
    *(nn.modules.conv._ConvNd, nn.RNNBase, nn.MultiheadAttention, nn.Embedding),
    *(nn.modules.batchnorm._NormBase, nn.GroupNorm),
)


class EnsemblePosterior(FitsPriorPart, _VariationalStrategy):
    """The half of `EnsembleVariationalStrategy` that needs no measurement set."""

    _adopted_settings = (*FitsPriorPart._adopted_settings, "diagonal_factor", "noise_outputs")
    model: Any
    conditioning: WeightPosterior | Observations | None

    def __init__(
        self,
        model: gpytorch.models.ApproximateGP,
        ensemble: BaseEnsemble,
        diagonal_factor: float,
        noise_outputs: bool,
        prior_inputs: Callable[..., Tensor] | None,
        remainder: Remainder | None,
        inducing_part: InducingPart | None = None,
    ) -> None:
        gpytorch.Module.__init__(self)  # The base class's constructor needs inducing points.
        if not isinstance(ensemble, BaseEnsemble):
            raise TypeError(
                f"Expected an Ensemble, MLPEnsemble or MultiHeadEnsemble, got {type(ensemble).__name__}. For a "
                "list of networks, use Ensemble.from_modules. To compile an ensemble, call its compile method."
            )
        if ensemble.num_members < 2:
            raise ValueError("Expected at least 2 members, got 1: one member has no covariance. Try num_members=10.")
        if prior_inputs is not None and not callable(prior_inputs):
            raise TypeError(f"Expected prior_inputs to be a function of the members' inputs, got {prior_inputs!r}.")
        if not isinstance(remainder, Remainder | None):
            raise TypeError(f"Expected remainder to be Remainder() or None, got {remainder!r}.")
        if remainder is not None and inducing_part is not None:
            raise ValueError(
                "Got both inducing_points and a remainder, which do the same job. Leave the remainder out."
            )
        object.__setattr__(self, "model", model)  # As a submodule it would make a cycle.
        self.ensemble = ensemble
        self.diagonal_factor = check_number("diagonal_factor", diagonal_factor)
        self.noise_outputs = noise_outputs
        self.prior_inputs = prior_inputs
        self.register_buffer("variance_scale", torch.tensor(1.0))
        self.conditioning = None
        self.remainder, self.inducing_part = remainder, inducing_part
        if inducing_part is not None:  # As far as the members say. The first call settles the rest.
            if ensemble.dtype == torch.float64:
                inducing_part.double()
            outputs, width = getattr(ensemble, "out_features", None), getattr(ensemble, "in_features", None)
            inducing_part.prepare(width if prior_inputs is None else None, outputs and outputs // (1 + noise_outputs))
        self._basis = centring_basis(ensemble.num_members)  # Not a buffer, which float() would round.

    def _learner(self) -> nn.Module:
        return self.model

    def _prior_parameters(self) -> list[nn.Parameter]:
        """The trainable ones. This runs at every step, so it stays out of the members."""
        outside = [part for part in self.model.children() if part is not self.model.variational_strategy]
        parts = [part for part in (*outside, self.prior_inputs) if isinstance(part, nn.Module)]
        parts = [part for part in parts if not isinstance(part, gpytorch.likelihoods.Likelihood)]
        owners = [self.model, *(module for part in parts for module in submodules(part))]
        found = (p for module in owners for p in module._parameters.values())
        return list(dict.fromkeys(p for p in found if p is not None and p.requires_grad))

    def unit_sized_parameters(self) -> list[nn.Parameter]:
        """Those that train at an SVGP's learning rate, whatever the members': the inducing part's and the prior's."""
        return [] if self.inducing_part is None else [*self.inducing_part.parameters(), *self._prior_parameters()]

    def _prior(self, options: Mapping[str, Any] | None = None, lead: Sequence[int] = ()) -> Prior:
        fixed = self.inducing_part is None or not self._prior_parameters()
        return Prior(partial(self.model.forward, **(options or {})), torch.Size(lead), fixed)

    def moments(self, x: Inputs, *, rows_first: bool = False) -> Moments:
        """q at ``x`` as used in prediction: calibrated, and with a λ for each row.

        With ``rows_first``, the first dimension counts rows even if it could be one of GPyTorch's batch dimensions.
        """
        x, tasks = self._without_tasks(x)
        x = self.ensemble.cast(x)
        q = self.member_moments(x, rows_first=rows_first)
        q = self._marginals(self._processes(self._points(x, q), q), q) if self.has_prior_part else q
        return q if tasks is None else q.of_tasks(tasks)

    def member_moments(self, x: Inputs, *, rows_first: bool = False) -> Moments:
        """q at ``x`` from the members alone."""
        return self._moments(self.ensemble(x), x, per_row=True, rows_first=rows_first)

    def prior_rows(self, x: Inputs, batch_dims: int = 0) -> Tensor:
        """What the prior reads of the members' inputs: …×n×d, in floating point unless it has an embedding layer."""
        if self.prior_inputs is not None:
            rows = _rows.call(self.prior_inputs, x)
            if not isinstance(rows, Tensor) or rows.shape[:1] != _rows.first(x).shape[:1]:
                got = f"shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
                raise ValueError(f"Expected prior_inputs to return a tensor of {_rows.count(x)} rows, got {got}.")
        else:
            rows = x if isinstance(x, Tensor) else _rows.flat(x)
        rows = rows.unsqueeze(-1) if rows.dim() == 1 else rows.flatten(batch_dims + 1)
        if rows.is_floating_point() or any(reads_integers(part) for part in self.model.children() if part is not self):
            return rows
        if self.prior_inputs is None and not isinstance(x, Tensor):
            warnings.warn(
                f"No input is of floating point, so the prior reads the integers of {next(_rows.items(x))[0]!r} as "
                "numbers. For tokens, pass prior_inputs= a function that gives each row's embedding.",
                stacklevel=1,
            )
        return rows.to(self.ensemble.dtype)

    def _without_tasks(self, x: Any) -> tuple[Any, Tensor | None]:
        if not isinstance(x, Mapping) or "task_indices" not in x or self.ensemble.names_keyword("task_indices"):
            return x, None
        others = {key: part for key, part in x.items() if key != "task_indices"}
        return (others[0] if list(others) == [0] else others), x["task_indices"]

    def _checked(self, name: str, x: Any) -> Any:
        given, tasks = self._without_tasks(_rows.as_inputs(name, x))
        x = self.ensemble.cast(given)
        for (_, part), (_, before) in zip(_rows.items(x), _rows.items(given), strict=True):
            if part.dtype != before.dtype:
                check_finite(name, part)  # A float64 can overflow a float32.
        return x if tasks is None else {**dict(_rows.items(x)), "task_indices": tasks}

    def _is_dense(self, outputs: Tensor, x: Inputs, rows_first: bool) -> bool:
        """Whether outputs of more than two dimensions belong to positions of a row, rather than to a batch."""
        if not isinstance(x, Tensor):
            return True
        if self.ensemble.row_dim(x) > 0:
            return False
        pointwise = outputs.shape[1:-1] == x.shape[: outputs.dim() - 2] and x.dim() >= outputs.dim() - 1
        return rows_first or not pointwise or any(isinstance(m, _ROW_READERS) for m in self.ensemble.modules())

    def _moments(self, outputs: Tensor, x: Inputs, *, per_row: bool, rows_first: bool = False) -> Moments:
        outputs = outputs.to(
            torch.promote_types(outputs.dtype, torch.float32)
        )  # Half precision would lose their spread.
        dense, log_noise, shape = outputs.dim() > 3 and self._is_dense(outputs, x, rows_first), None, None
        if self.noise_outputs:
            dim = 2 + (Layout.guess(tuple(outputs.shape[2:])).dim or 0) if dense else -1
            if outputs.shape[dim] % 2:
                raise ValueError(
                    f"With noise_outputs=True, expected a value and a noise output for each target, got "
                    f"{outputs.shape[dim]} outputs a row."
                )
            outputs, noise = outputs.chunk(2, dim)
            log_noise = noise.mean(0).flatten(1) if dense else noise.mean(0)
        if dense and not per_row and self.conditioning is None and not torch.compiler.is_compiling():
            return dense_training_moments(outputs, self._basis, self.diagonal_factor, log_noise)
        if dense:
            shape, outputs = tuple(outputs.shape[2:]), outputs.flatten(2)
        mean = outputs.mean(0)
        if self._basis.device != outputs.device:
            self._basis = self._basis.to(outputs.device)
        with without_autocast(outputs.device):
            root = ((outputs - mean).flatten(1).T @ self._basis.to(outputs.dtype)).view(*mean.shape, -1)
        size, units = mean.detach().abs(), getattr(self.ensemble, "output_units", None)
        root = root * self.variance_scale.sqrt().to(root.dtype) if per_row else root
        spread = root if per_row else root.detach()
        if units is not None:  # The outputs share λ in their own units.
            spread, size = spread / units.unsqueeze(-1), size / units
        if per_row:
            variance = spread.square().sum(-1)
            if not dense:  # Padding must not reach other positions.
                variance, size = variance.mean(-1, keepdim=True), size.mean(-1, keepdim=True)
        else:
            variance = spread.square().sum(-1).mean((-2, -1), keepdim=True)
            size = size.mean((-2, -1), keepdim=True)
        white = white_variance(variance, size, self.diagonal_factor)
        moments = Moments(mean, root, white if units is None else white * units.square(), log_noise, shape)
        if not isinstance(self.conditioning, WeightPosterior):
            return moments
        return self.conditioning(moments, self.variance_scale if per_row else torch.ones_like(self.variance_scale))

    def get_fantasy_model(
        self,
        inputs: Inputs,
        targets: Tensor,
        *,
        noise: Tensor | float | None = None,
        likelihood: Likelihood | None = None,
    ) -> gpytorch.models.ApproximateGP:
        """A copy of the model, in evaluation mode, whose q is conditioned on Gaussian observations.

        The update is exact and takes no gradient step. With inducing points or a `Remainder` it has full rank.
        Otherwise it moves q only within the M − 1 directions that the members span, and leaves λ as it is.
        Call it as ``model.get_fantasy_model(...)``.

        Args:
            inputs: The n new rows. The update is differentiable in them and in the targets, but not in the weights.
            targets: …×n for one output, else …×n×C. Leading dimensions make a batch of fantasies.
            noise: The observations' noise variance: a number, or a tensor that broadcasts to the targets.
            likelihood: A Gaussian likelihood to take the noise from instead. By default, ``model.likelihood``.
        """
        if noise is not None and likelihood is not None:
            raise ValueError("Got both noise and a likelihood. Pass one of them.")
        inputs = self._checked("inputs", inputs)
        model = copy_module(self.model).eval()
        strategy = model.variational_strategy
        likelihood = getattr(model, "likelihood", None) if likelihood is None else deepcopy(likelihood).eval()
        # A graph through the weights would be kept for as long as the copy, and serve only one backward pass.
        with frozen(model, likelihood):
            if self.has_prior_part:
                strategy._observe(inputs, lambda q: noisy_targets(q, targets, noise, likelihood))
            else:
                q, earlier = strategy.moments(inputs), cast(WeightPosterior | None, self.conditioning)
                strategy.conditioning = condition(q, self.variance_scale, earlier, targets, noise, likelihood)
        return model.eval()

    def sample_functions(self, num_samples: int) -> Callable[[Inputs], Tensor]:
        """Draw functions m + Rε from q. The result maps any n inputs to ``num_samples``×n×C values.

        The white-noise term λ is left out, so the samples are as smooth as the members. They follow
        the members' current weights, and carry gradients to the weights and the inputs.

        With inducing points or a `Remainder` they include the prior's part, and are as smooth as its kernel. Their
        means and variances are then exact, their correlations are approximate, and they last until the model is
        trained again.
        """
        if self.has_prior_part:
            return self._full_rank_functions(check_count("num_samples", num_samples))
        weights = torch.randn(self.ensemble.num_members - 1, check_count("num_samples", num_samples))

        def functions(x: Inputs) -> Tensor:
            x = self._checked("inputs", x)
            with in_eval_mode(batch_norm_layers(self.ensemble)):
                q = self._moments(self.ensemble(x), x, per_row=not self.training)
            values = q.mean + (q.root @ weights.to(q.root)).movedim(-1, 0)
            return values if q.output_shape is None else values.unflatten(-1, q.output_shape)

        return functions

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # An update belongs to the weights that it was made with, so it comes and goes with them.
        saved: list[Any] = [state_dict.get(f"{prefix}conditioning.{name}") for name in ("shift", "factor")]
        if all(part is not None for part in saved):
            device = self.variance_scale.device
            self.conditioning = WeightPosterior(*(part.detach().to(device, copy=True) for part in saved))
        elif any(key.startswith(f"{prefix}ensemble.") for key in state_dict):
            self.conditioning = None
        self._load_prior_part(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "prior_inputs" not in state and "prior_inputs" not in state["_modules"]:  # The first release's pickle.
            state = {**state, "prior_inputs": None, "trained": True, "calibrated": True}
        super().__setstate__(state)
