"""The ensemble variational strategy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models.deep_gps import DeepGPLayer
from torch import Tensor, nn

from .._internal.checks import check_count, check_number
from .._internal.modes import in_eval_mode, submodules
from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions import FactoredPrior
from ..distributions.kl import MAX_FACTOR_SIZE, Jitter
from ..distributions.moments import Moments
from ..ensembles import BaseEnsemble
from ..gp.normal import ProcessNormal
from ..measurement.samplers import MeasurementSampler
from . import pyro, refusals
from .batches import OutputBatch
from .guidance import Guidance
from .inducing import InducingPart
from .keywords import routed
from .measurement import Measurement, factored_prior
from .posterior import EnsemblePosterior
from .remainder import Remainder
from .training_calls import MeasuresBatches

_DEFAULT_JITTER, _LEAST_JITTER = 1e-4, 1e-8


class _UnavailableError(RuntimeError, AttributeError):
    """A property has no value yet. Tracing calls ``hasattr`` on every name, which has to come back false."""


class EnsembleVariationalStrategy(MeasuresBatches):
    """Makes an ensemble the posterior of an `ApproximateGP`: q(f) = N(m, RRᵀ + λI).

    m is the members' mean and RRᵀ their covariance. The model's ``forward`` is the prior. It gets
    each row flattened, and a single-output prior is shared by all outputs. As anywhere in GPyTorch,
    the prior's parameters are trained unless they are frozen. It can stand wherever a ``VariationalStrategy`` does:
    on its own, inside the two multitask wrappers, in a deep GP's layer and in a ``PyroGP``.

    A keyword of a call goes to the members or to ``forward``, whichever has an argument of that name.
    ``task_indices`` picks one output for each row.

    Args:
        model: The `ApproximateGP` that owns this strategy.
        ensemble: At least two members.
        inducing_points: m×d points in the prior's inputs, or how many to choose from the data. f is then the kernel's
            own part, through these points as in an SVGP, plus what they leave out, which the members model. The members
            count as far as they predict rows that were hidden from them, and fade away from the data.
            ``diagonal_factor``, ``prior_jitter``, ``prior_gradient`` and ``complete_variance`` then play no part.
        learn_inducing_locations: Whether the inducing points are trained. By default they are.
        measurement_sampler: Gives the extra points at which the KL is taken, besides the batch. A
            `FourierEnsemble` has a default, which draws 16 points between the batch and the ensemble's ``bounds``.
        diagonal_factor: λ over the members' mean variance. In training that mean is over the whole
            measurement set and carries no gradient. In evaluation each row has its own.
        prior_jitter: Added to the prior's diagonal, relative to its mean. For members that follow the kernel, `fit`
            lowers the default wherever they could take it for Gaussian noise.
        noise_outputs: Whether the second half of each member's outputs is a log noise variance, for
            `HeteroscedasticLikelihood`. It is averaged over members and is not part of f.
        max_measurement_size: The largest matrix that the KL may factor.
        prior_inputs: Says what the prior reads. It is called as a member is, and returns a tensor with a row for
            each input. By default the prior reads the floating-point inputs, flattened and joined.
        remainder: A `Remainder`, which adds the prior's own conditional to q in evaluation mode.
        batch_shape: Makes the members' outputs a batch of independent GPs with this shape, in place of one GP with
            several outputs. A multitask wrapper and a deep GP's layer imply it.
        prior_gradient: With ``"sites"``, the prior's parameters follow the exact marginal likelihood of each batch,
            or of its Gaussian approximation. With ``"kl"`` they follow the KL, which tends to collapse a kernel.
        complete_variance: Whether to track by how much the members' variance falls short of the exact posterior's,
            and add that in evaluation mode. By default it is on for a `FourierEnsemble` only. A
            fitted remainder takes its place.

    Attributes:
        variance_scale: Multiplies q's covariance in evaluation mode. `calibrate` sets it.
        conditioning: What `get_fantasy_model` has added to q, or None. Setting it to None forgets that.
        trained: Whether the weights have been trained. A default `fit` calibrates only on rows that they have not seen.

    Example:
        >>> class Model(gpytorch.models.ApproximateGP):
        ...     def __init__(self, train_x):
        ...         super().__init__(EnsembleVariationalStrategy(self, FourierEnsemble(train_x), inducing_points=8))
        ...         self.mean_module, self.covar_module = gpytorch.means.ZeroMean(), gpytorch.kernels.RBFKernel()
        ...
        ...     def forward(self, x):
        ...         return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))
        >>> x = torch.rand(20, 2)
        >>> Model(x)(x).mean.shape
        torch.Size([20])
    """

    _adopted_settings = (*EnsemblePosterior._adopted_settings, "prior_jitter")
    output_batch: OutputBatch | None = None
    row_summary: Callable[[Inputs], Tensor | None] | None = None
    _jitter_limit: Tensor | None = None
    _last: Measurement | None = None
    _last_evaluated: Measurement | None = None

    def __init__(
        self,
        model: gpytorch.models.ApproximateGP,
        ensemble: BaseEnsemble,
        *refused: Any,
        inducing_points: Tensor | int | InducingPart | None = None,
        measurement_sampler: MeasurementSampler | None = None,
        diagonal_factor: float = 0.05,
        prior_jitter: float = _DEFAULT_JITTER,
        noise_outputs: bool = False,
        max_measurement_size: int = MAX_FACTOR_SIZE,
        prior_inputs: Callable[..., Tensor] | None = None,
        remainder: Remainder | None = None,
        batch_shape: Sequence[int] | None = None,
        prior_gradient: Literal["sites", "kl"] = "sites",
        complete_variance: bool | None = None,
        learn_inducing_locations: bool | None = None,
    ) -> None:
        refusals.check_arguments(ensemble, refused, inducing_points is None and learn_inducing_locations is not None)
        if inducing_points is not None and not isinstance(inducing_points, InducingPart):
            inducing_points = InducingPart(inducing_points, learn_locations=learn_inducing_locations is not False)
        super().__init__(model, ensemble, diagonal_factor, noise_outputs, prior_inputs, remainder, inducing_points)
        if measurement_sampler is not None and not callable(measurement_sampler):
            raise TypeError("Expected measurement_sampler to be callable. For a tensor, use DatasetSampler.")
        # GPyTorch would count the members' weights as hyperparameters, and find no variational parameters.
        object.__setattr__(model, "named_variational_parameters", self.named_variational_parameters)
        object.__setattr__(model, "named_hyperparameters", self._named_model_hyperparameters)
        pyro.attach(model)
        self.guidance = Guidance(ensemble, prior_gradient, complete_variance if inducing_points is None else False)
        self.output_batch = None if batch_shape is None else OutputBatch.of(batch_shape)
        self.measurement_sampler = measurement_sampler
        self.prior_jitter = check_number("prior_jitter", prior_jitter)
        self.max_measurement_size = check_count("max_measurement_size", max_measurement_size)
        self._prior_takes_float64 = True

    def __call__(self, x: Inputs | None, prior: bool = False, **kwargs: Any) -> MultivariateNormal:
        if isinstance(prior, Tensor) and prior.dim():
            raise TypeError("Expected True or False for prior, got a tensor. Pass further inputs by keyword.")
        x, prior_options = routed(self.model.forward, self.ensemble, x, kwargs) if kwargs else (x, {})
        if not prior:
            return self.posterior(x, prior_options)
        x, tasks = self._without_tasks(self._checked("inputs", x))
        if tasks is not None:
            raise TypeError("task_indices picks outputs of the posterior. With prior=True, leave it out.")
        batch_dims = self.ensemble.row_dim(x) if isinstance(x, Tensor) else 0
        return self.model.forward(self.prior_rows(x, batch_dims), **prior_options)

    def posterior(
        self, x: Any, prior_options: dict[str, Any] | None = None, *, rows_first: bool = False
    ) -> MultivariateNormal:
        """q at ``x``, tied to the measurement set on which its KL is taken."""
        x, tasks = self._without_tasks(self._checked("inputs", x))
        batch, own_inputs = self._batch(), False
        if batch is not None:
            x, own_inputs = batch.distinct(x)
        if self.training and batch is None and self._is_large(x, rows_first):
            measurement = self._measure_large(x, prior_options or {})
        elif self.training:
            measurement = self._measure(x, prior_options or {}, rows_first)
        else:
            measurement = Measurement(x, None, self.member_moments(x, rows_first=rows_first), prior_options or {})
        if batch is not None:
            measurement = measurement.as_batch(batch, own_inputs)
        lead, processes = () if batch is None else batch.shape, None
        if not self.training and self.has_prior_part:
            members, prior = measurement.moments, self._prior(prior_options, lead)
            processes = list(self._processes(self._points(measurement.batch, members), members, prior))
            measurement = replace(measurement, moments=self._marginals(processes, members))
            if self.inducing_part is not None:
                measurement = replace(measurement, own_kl=partial(self.inducing_part.values.kl, torch.Size(lead)))
        elif self.inducing_part is not None and measurement.own_kl is None:
            measurement = self._with_inducing_points(measurement, self._prior(prior_options, lead))
        moments = measurement.scored
        if self.training:
            if self.inducing_part is None:
                feedback = self.guidance.attend(measurement.moments, moments, measurement.batch, self._prior_parameters)
                if feedback is not None:
                    measurement, moments = replace(measurement, feedback=feedback), feedback.scored
            self._last, self._last_evaluated = measurement, None
        else:
            self._last_evaluated = measurement
        if tasks is not None:
            q = moments.of_tasks(tasks).distribution()
        else:
            q = moments.distribution() if processes is None else ProcessNormal.of(processes, moments)
        q.on_scoring = partial(self._scoring, measurement)
        return q

    def _batch(self) -> OutputBatch | None:
        """The batch of GPs that the members' outputs stand for, if they do."""
        outer = self.model.variational_strategy
        implied = None if outer is self else refusals.wrapped_shape(outer)
        if implied is None and isinstance(self.model, DeepGPLayer) and self.model.output_dims is not None:
            implied = torch.Size([self.model.output_dims])
        return self.output_batch or (None if implied is None else OutputBatch.of(implied))

    def _moments(self, outputs: Tensor, x: Inputs, *, per_row: bool, rows_first: bool = False) -> Moments:
        q = super()._moments(outputs, x, per_row=per_row, rows_first=rows_first)
        return self.guidance.completed(q, self.variance_scale) if per_row and not self.has_prior_part else q

    def get_fantasy_model(self, inputs: Inputs, targets: Tensor, **options: Any) -> Any:  # type: ignore[override]
        if self._batch() is not None:
            raise TypeError("get_fantasy_model takes one GP, got a batch. Build it without batch_shape, or train on.")
        return super().get_fantasy_model(inputs, targets, **options)

    get_fantasy_model.__doc__ = EnsemblePosterior.get_fantasy_model.__doc__

    def _scoring(self, measurement: Measurement) -> None:
        if (self._last if self.training else self._last_evaluated) is not measurement:
            setattr(self, "_last" if self.training else "_last_evaluated", measurement)

    def kl_divergence(self) -> Tensor:
        """The exact KL(q ‖ p) on the measurement set of the output that is being scored, or else of the last call.

        For dense outputs it is the sum of each position's own KL, estimated from a bounded number of them. With
        inducing points it is an SVGP's, plus in training the members' terms on at most 128 rows of the batch.
        """
        if (own_kl := self._measurement().own_kl) is not None:
            return own_kl()
        q, prior, positions = self._compared()
        if positions is not None:
            return positions * prior.kl_from(q.mean, q.root, q.diag).sum()
        divergence = self._measurement().kl_to(prior)
        if isinstance(self.model, DeepGPLayer) and divergence.dim() > (self.model.output_dims is not None):
            return divergence.mean(0)  # Over the samples of the layer before, which a deep GP would sum.
        return divergence

    @property
    def measurement_points(self) -> Any:
        """The last batch, followed by its extra points."""
        last = self._measurement()
        return last.batch if last.extra is None else _rows.join([last.batch, last.extra])

    @property
    def variational_distribution(self) -> MultivariateNormal:
        """q on the last measurement set."""
        last = self._measurement()
        q = last.moments.distribution()
        q.kl_to = last.kl_to
        return q

    @property
    def prior_distribution(self) -> MultivariateNormal:
        """The prior on the last measurement set, for all outputs and with its jitter."""
        if (last := self._measurement()).own_kl is not None:
            distribution = self.model.forward(self._prior_points(last), **last.prior_options)
            distribution.factored = last  # Anything but None makes the wrappers ask q for the KL.
            return distribution
        q, prior, positions = self._compared()
        distribution = prior.to_distribution(q.mean.shape[positions is not None :], q.mean.dtype)
        distribution.factored = prior if positions is None else None
        return distribution

    @property
    def _variational_distribution(self) -> SimpleNamespace:
        """`LMCVariationalStrategy` reads the number of latent functions from it."""
        if self.output_batch is not None:
            return SimpleNamespace(batch_shape=self.output_batch.shape)
        if (outputs := getattr(self.ensemble, "out_features", None)) is None:
            raise _UnavailableError("These members do not say how many outputs they have. Pass batch_shape=[latents].")
        return SimpleNamespace(batch_shape=torch.Size([outputs]))

    @property
    def inducing_points(self) -> Tensor:
        """m×d, or empty if there are none. `LMCVariationalStrategy` reads the dtype from it."""
        if self.inducing_part is not None:
            return self.inducing_part.locations.points
        return self.variance_scale.new_empty(0, dtype=self.ensemble.dtype)

    @property
    def variational_params_initialized(self) -> Tensor:
        """GPyTorch's flag for whether there has been a training call."""
        return torch.tensor(int(self._last is not None))

    def named_variational_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The members' weights and q at any inducing points, by their names in the model."""
        refusals.refuse_natural_gradients()
        members = self._variational_parameters()
        return ((name, parameter) for name, parameter in self.model.named_parameters() if parameter in members)

    def _variational_parameters(self) -> set[nn.Parameter]:
        return {*self.ensemble.parameters(), *(self.inducing_part.values.parameters() if self.inducing_part else ())}

    def _named_model_hyperparameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        members = self._variational_parameters()
        return ((name, parameter) for name, parameter in self.model.named_parameters() if parameter not in members)

    @property
    def jitter_val(self) -> float:
        return self.prior_jitter

    @jitter_val.setter
    def jitter_val(self, value: float) -> None:
        self.prior_jitter = check_number("prior_jitter", value)

    def _measurement(self) -> Measurement:
        last = self._last if self.training else self._last_evaluated or self._last
        if last is None:
            raise _UnavailableError(
                "There is no measurement set yet. Call the model on a batch in training mode first: "
                "model.train(); model(x)."
            )
        return last

    def _compared(self) -> tuple[Moments, FactoredPrior, float | None]:
        """The two sides of the KL, and for dense outputs how many positions each sampled one stands for."""
        last, positions = self._measurement(), None
        q, forward = last.moments, partial(self.model.forward, **last.prior_options)
        points = self._prior_points(last)
        shape = q.mean.shape
        if q.output_shape is not None:
            q, positions = last.at_some_positions(forward(points[:1]).mean.numel())
            shape = q.mean.shape[1:]
        evaluate = partial(factored_prior, forward, jitter=self.prior_jitter, limit=self.max_measurement_size)
        if not (self._prior_takes_float64 and points.is_floating_point()):
            return q, evaluate(points, shape), positions
        try:
            prior = evaluate(points.double(), shape, jitter=self._limited_jitter())
        except RuntimeError:
            # Most kernels promote to float64, but one with float32 weight matrices cannot.
            prior = evaluate(points, shape)
            self._prior_takes_float64 = False
        return q, prior, positions

    @contextmanager
    def jitter_under(self, limit: Tensor | None) -> Iterator[None]:
        """For a block, keep the default jitter under this variance, as far as float64 allows."""
        self._jitter_limit = limit if self.prior_jitter == _DEFAULT_JITTER else None
        try:
            yield
        finally:
            self._jitter_limit = None

    def _limited_jitter(self) -> Jitter:
        if (limit := self._jitter_limit) is None:
            return self.prior_jitter
        return lambda mean: limit.to(mean).clamp(_LEAST_JITTER * mean, _DEFAULT_JITTER * mean)

    def _prior_points(self, last: Measurement) -> Tensor:
        batch_dims = last.moments.mean.dim() - 2
        inputs = last.batch if last.feedback is None else last.feedback.for_the_prior(last.batch)
        if last.extra is None:
            return self.prior_rows(inputs, batch_dims)
        if _rows.row_shapes(inputs) == _rows.row_shapes(last.extra):
            return self.prior_rows(_rows.join([inputs, last.extra]), batch_dims)
        batch, extra = self.prior_rows(inputs), self.prior_rows(last.extra)
        if batch.shape[1:] != extra.shape[1:]:
            raise ValueError(
                f"Expected the prior to read rows of one length, got {batch.shape[1]} values for the batch and "
                f"{extra.shape[1]} for the extra measurement points. Pad them alike, or pass prior_inputs= a "
                "function that pools each row."
            )
        return torch.cat([batch, extra])

    def train(self, mode: bool = True) -> "EnsembleVariationalStrategy":
        ends = self.training and not mode and self.trained and self._last is not None
        super().train(mode)
        if ends and self.inducing_part is None and self.remainder is None and self.prior_inputs is None:
            self._check_structure(self._last)
        return self

    def _check_structure(self, last: Any) -> None:
        modules = submodules(self.model)
        # Networks follow the prior of networks, and GPs in a batch or on dense outputs have no one set of rows.
        if last.moments.mean.dim() != 2 or last.moments.output_shape or any(map(_is_network_prior, modules)):
            return
        with in_eval_mode(modules):
            forward = partial(self.model.forward, **last.prior_options)
            self.guidance.check_structure(forward, lambda x: self.member_moments(x).mean, last.batch)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._last = self._last_evaluated = None  # They would keep the old dtype, device and graph.
        return super()._apply(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if isinstance(found := getattr(type(self), name, None), property):
            return found.__get__(self)  # It has failed, and the base class would replace its message.
        return super().__getattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "guidance" not in self._modules:  # The first release's pickle.
            self.guidance = Guidance(self.ensemble, "kl", complete_variance=False)

    def __getstate__(self) -> dict[str, Any]:
        # Their graphs can be neither copied nor pickled.
        return {**super().__getstate__(), "_last": None, "_last_evaluated": None}


def _is_network_prior(module: nn.Module) -> bool:
    return getattr(module, "describes_networks", False)
