"""The ensemble variational strategy."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from gpytorch.variational import _VariationalStrategy
from torch import Tensor, nn

from .._checks import check_count, check_finite, check_number, check_rows
from .._modes import batch_norm_layers, in_eval_mode
from ..distributions import FactoredPrior
from ..distributions.kl import MAX_FACTOR_SIZE, check_factor_size
from ..ensembles import BaseEnsemble
from ..measurement import MeasurementSampler
from .conditioning import WeightPosterior, condition, frozen
from .moments import MIN_DIAGONAL, Moments, centring_basis


@dataclass(frozen=True)
class _Measurement:
    """A training call: its batch followed by the extra points, and q there."""

    points: Tensor
    moments: Moments
    prior_options: dict[str, Any]


class EnsembleVariationalStrategy(_VariationalStrategy):
    """Makes an ensemble the posterior of an `ApproximateGP`: q(f) = N(m, RRᵀ + λI).

    m is the members' mean and RRᵀ their covariance. The model's ``forward`` is the prior. It gets
    each row flattened, and a single-output prior is shared by all outputs. As anywhere in GPyTorch,
    the prior's parameters are trained unless they are frozen.

    Args:
        model: The `ApproximateGP` that owns this strategy.
        ensemble: At least two members.
        measurement_sampler: Gives the extra points at which the KL is taken, besides the batch.
        diagonal_factor: λ over the members' mean variance. In training that mean is over the whole
            measurement set and carries no gradient. In evaluation each row has its own.
        prior_jitter: Added to the prior's diagonal, relative to its mean.
        noise_outputs: Whether the second half of each member's outputs is a log noise variance, for
            `HeteroscedasticLikelihood`. It is averaged over members and is not part of f.
        max_measurement_size: The largest matrix that the KL may factor.

    Attributes:
        variance_scale: Multiplies q's covariance in evaluation mode. `calibrate` sets it.
        conditioning: What `get_fantasy_model` has added to q, or None. Setting it to None forgets that.
    """

    variance_scale: Tensor
    conditioning: WeightPosterior | None

    def __init__(
        self,
        model: gpytorch.models.ApproximateGP,
        ensemble: BaseEnsemble,
        *,
        measurement_sampler: MeasurementSampler | None = None,
        diagonal_factor: float = 0.05,
        prior_jitter: float = 1e-4,
        noise_outputs: bool = False,
        max_measurement_size: int = MAX_FACTOR_SIZE,
    ) -> None:
        gpytorch.Module.__init__(self)  # The base class's constructor needs inducing points.
        if not isinstance(ensemble, BaseEnsemble):
            raise TypeError(
                f"Expected an Ensemble, MLPEnsemble or MultiHeadEnsemble, got {type(ensemble).__name__}. For a "
                "list of networks, use Ensemble.from_modules."
            )
        if ensemble.num_members < 2:
            raise ValueError("Expected at least 2 members, got 1: one member has no covariance. Try num_members=10.")
        if measurement_sampler is not None and not callable(measurement_sampler):
            raise TypeError("Expected measurement_sampler to be callable. For a tensor, use DatasetSampler.")
        object.__setattr__(self, "model", model)  # As a submodule it would make a cycle.
        # GPyTorch would count the members' weights as hyperparameters, and find no variational parameters.
        object.__setattr__(model, "named_variational_parameters", self.named_variational_parameters)
        object.__setattr__(model, "named_hyperparameters", self._named_model_hyperparameters)
        self.ensemble = ensemble
        self.measurement_sampler = measurement_sampler
        self.diagonal_factor = check_number("diagonal_factor", diagonal_factor)
        self.prior_jitter = check_number("prior_jitter", prior_jitter)
        self.noise_outputs = noise_outputs
        self.max_measurement_size = check_count("max_measurement_size", max_measurement_size)
        self.register_buffer("variance_scale", torch.tensor(1.0))
        self.conditioning = None
        self._basis = centring_basis(ensemble.num_members)  # Not a buffer, which float() would round.
        self._prior_takes_float64 = True
        self._last: _Measurement | None = None

    def __call__(self, x: Tensor, prior: bool = False, **kwargs: Any) -> MultivariateNormal:
        x = self._checked("inputs", x)
        if prior:
            return self.model.forward(x.flatten(self.ensemble.row_dim(x) + 1), **kwargs)
        if not self.training:
            return self.moments(x).distribution()
        if self.conditioning is not None:
            raise RuntimeError(
                "This model comes from get_fantasy_model, and training would invalidate its update. To predict, call "
                "eval(). To refit, train the original model on the old and the new data together."
            )
        extra = self._extra_points(x)
        moments = self._moments(self.ensemble(x, extra), per_row=False)
        self._last = _Measurement(x if extra is None else torch.cat([x, extra]), moments, kwargs)
        return (moments if extra is None else moments.first_rows(len(x))).distribution()

    def moments(self, x: Tensor) -> Moments:
        """q at ``x`` as used in prediction: calibrated, and with a λ for each row."""
        return self._moments(self.ensemble(x), per_row=True)

    def _checked(self, name: str, x: Tensor) -> Tensor:
        given = check_rows(name, x)
        x = self.ensemble.cast(given)
        if x.dtype != given.dtype:
            check_finite(name, x)  # A float64 can overflow a float32.
        return x

    def _extra_points(self, x: Tensor) -> Tensor | None:
        if self.measurement_sampler is None:
            return None
        if self.ensemble.row_dim(x) > 0:
            raise ValueError(f"A measurement sampler needs n×d training inputs, got a batch {tuple(x.shape)}.")
        extra = self.measurement_sampler(x)
        if isinstance(extra, Tensor) and extra.numel() == 0:
            return None
        extra = self._checked("extra measurement points", extra)
        if extra.shape[1:] != x.shape[1:]:
            raise ValueError(
                f"Expected extra measurement points shaped like a row of the inputs, {tuple(x.shape[1:])}, got "
                f"{tuple(extra.shape[1:])}."
            )
        return extra

    def _moments(self, outputs: Tensor, *, per_row: bool) -> Moments:
        log_noise = None
        if self.noise_outputs:
            if outputs.shape[-1] % 2:
                raise ValueError(
                    f"With noise_outputs=True, expected a value and a noise output for each target, got "
                    f"{outputs.shape[-1]} outputs a row."
                )
            outputs, noise = outputs.chunk(2, -1)
            log_noise = noise.mean(0)
        mean = outputs.mean(0)
        if self._basis.device != outputs.device:
            self._basis = self._basis.to(outputs.device)
        with torch.autocast(outputs.device.type, enabled=False):
            root = ((outputs - mean).flatten(1).T @ self._basis.to(outputs.dtype)).view(*mean.shape, -1)
        if per_row:
            root = root * self.variance_scale.sqrt().to(root.dtype)
            variance = root.square().sum(-1).mean(-1, keepdim=True)
        else:
            variance = root.detach().square().sum(-1).mean((-2, -1), keepdim=True)
        moments = Moments(mean, root, (self.diagonal_factor * variance).clamp_min(MIN_DIAGONAL), log_noise)
        if self.conditioning is None:
            return moments
        return self.conditioning(moments, self.variance_scale if per_row else torch.ones_like(self.variance_scale))

    def get_fantasy_model(
        self,
        inputs: Tensor,
        targets: Tensor,
        *,
        noise: Tensor | float | None = None,
        likelihood: Likelihood | None = None,
    ) -> gpytorch.models.ApproximateGP:
        """A copy of the model, in evaluation mode, whose q is conditioned on Gaussian observations.

        The update is exact and takes no gradient step. It can move q only within the M − 1 directions
        that the members span, and leaves λ as it is. Call it as ``model.get_fantasy_model(...)``.

        Args:
            inputs: The n new rows. The update is differentiable in them and in the targets, but not in the weights.
            targets: …×n for one output, else …×n×C. Leading dimensions make a batch of fantasies.
            noise: The observations' noise variance: a number, or a tensor that broadcasts to the targets.
            likelihood: A Gaussian likelihood to take the noise from instead. By default, ``model.likelihood``.
        """
        if noise is not None and likelihood is not None:
            raise ValueError("Got both noise and a likelihood. Pass one of them.")
        inputs = self._checked("inputs", inputs)
        # A sampler may hold a data set, which is shared rather than copied.
        data = getattr(self.measurement_sampler, "inputs", None)
        model = deepcopy(self.model, {id(data): data}).eval()
        strategy = model.variational_strategy
        likelihood = getattr(model, "likelihood", None) if likelihood is None else deepcopy(likelihood).eval()
        # A graph through the weights would be kept for as long as the copy, and serve only one backward pass.
        with frozen(model, likelihood):
            q = strategy.moments(inputs)
            strategy.conditioning = condition(q, self.variance_scale, self.conditioning, targets, noise, likelihood)
        return model.eval()

    def sample_functions(self, num_samples: int) -> Callable[[Tensor], Tensor]:
        """Draw functions m + Rε from q. The result maps any n inputs to ``num_samples``×n×C values.

        The white-noise term λ is left out, so the samples are as smooth as the members. They follow
        the members' current weights, and carry gradients to the weights and the inputs.
        """
        weights = torch.randn(self.ensemble.num_members - 1, check_count("num_samples", num_samples))

        def functions(x: Tensor) -> Tensor:
            with in_eval_mode(batch_norm_layers(self.ensemble)):
                moments = self._moments(self.ensemble(self._checked("inputs", x)), per_row=not self.training)
            return moments.mean + (moments.root @ weights.to(moments.root)).movedim(-1, 0)

        return functions

    def kl_divergence(self) -> Tensor:
        """The exact KL(q ‖ p) on the measurement set of the last call in training mode."""
        q = self._measurement().moments
        return self._prior().kl_from(q.mean, q.root, q.diag)

    @property
    def measurement_points(self) -> Tensor:
        """The last training batch, followed by its extra points."""
        return self._measurement().points

    @property
    def variational_distribution(self) -> MultivariateNormal:
        """q on the last measurement set."""
        return self._measurement().moments.distribution()

    @property
    def prior_distribution(self) -> MultivariateNormal:
        """The prior on the last measurement set, for all outputs and with its jitter."""
        mean = self._measurement().moments.mean
        return self._prior().to_distribution(mean.shape, mean.dtype)

    @property
    def variational_params_initialized(self) -> Tensor:
        """GPyTorch's flag for whether there has been a training call."""
        return torch.tensor(int(self._last is not None))

    def named_variational_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The members' weights, by their names in the model."""
        members = set(self.ensemble.parameters())
        return ((name, parameter) for name, parameter in self.model.named_parameters() if parameter in members)

    def _named_model_hyperparameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        members = set(self.ensemble.parameters())
        return ((name, parameter) for name, parameter in self.model.named_parameters() if parameter not in members)

    @property
    def jitter_val(self) -> float:
        return self.prior_jitter

    @jitter_val.setter
    def jitter_val(self, value: float) -> None:
        self.prior_jitter = check_number("prior_jitter", value)

    def _measurement(self) -> _Measurement:
        if self._last is None:
            raise RuntimeError(
                "There is no measurement set yet. Call the model on a batch in training mode first: "
                "model.train(); model(x)."
            )
        return self._last

    def _prior(self) -> FactoredPrior:
        last = self._measurement()
        shape = last.moments.mean.shape
        check_factor_size(shape[-2], self.max_measurement_size, "this measurement set")
        points = last.points.flatten(len(shape) - 1)
        if len(shape) == 2 and shape.numel() > self.max_measurement_size and shape[-2] > 2:
            # A dense prior would be too large. Two points show its structure before it is built.
            probe = self._factored_prior(points[:2], torch.Size([2, shape[-1]]))
            if probe.covariance.shape[-1] > 2:
                check_factor_size(shape.numel(), self.max_measurement_size, "a prior that is not a Kronecker product")
        return self._factored_prior(points, shape)

    def _factored_prior(self, points: Tensor, shape: torch.Size) -> FactoredPrior:
        def evaluate(inputs: Tensor) -> FactoredPrior:
            # Lazy evaluation would only add overhead, as the whole matrix is needed at once.
            with gpytorch.settings.lazily_evaluate_kernels(False):
                prior = self.model.forward(inputs, **self._measurement().prior_options)
            return FactoredPrior.from_distribution(
                prior, shape, jitter=self.prior_jitter, limit=self.max_measurement_size
            )

        if self._prior_takes_float64 and points.is_floating_point():
            try:
                return evaluate(points.double())
            except RuntimeError:
                # Most kernels promote to float64, but one with float32 weight matrices cannot.
                prior = evaluate(points)
                self._prior_takes_float64 = False
                return prior
        return evaluate(points)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # An update belongs to the weights that it was made with, so it comes and goes with them.
        saved: list[Any] = [state_dict.get(f"{prefix}conditioning.{name}") for name in ("shift", "factor")]
        if all(part is not None for part in saved):
            device = self.variance_scale.device
            self.conditioning = WeightPosterior(*(part.detach().to(device, copy=True) for part in saved))
        elif any(key.startswith(f"{prefix}ensemble.") for key in state_dict):
            self.conditioning = None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last": None}  # Its graph can be neither copied nor pickled.
