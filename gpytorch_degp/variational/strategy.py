"""The ensemble variational strategy."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Literal

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from gpytorch.models.deep_gps import DeepGPLayer
from gpytorch.variational import (
    CholeskyVariationalDistribution,
    _NaturalVariationalDistribution,
    _VariationalDistribution,
    _VariationalStrategy,
)
from torch import Tensor, nn

from .._internal.checks import check_count, check_number
from .._internal.modes import (
    batch_norm_layers,
    copy_module,
    evaluating,
    in_eval_mode,
    reads_integers,
    submodules,
    without_autocast,
)
from .._internal.settings import StoresSettings
from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions import FactoredPrior
from ..distributions.kl import MAX_FACTOR_SIZE
from ..distributions.moments import Moments, centring_basis
from ..distributions.surrogates import when_trained
from ..ensembles import BaseEnsemble
from ..formats.state_dict import upgrade_strategy
from ..gp.normal import process_normal
from ..gp.observations import check_room
from ..gp.process import Process, dense_normal
from ..measurement import MeasurementSampler
from . import arguments, model_methods
from . import inputs as _inputs
from .batches import LatentOutputs, OutputBatch, checked_shape, implied_shape
from .conditioning import (
    Conditioning,
    WeightPosterior,
    condition,
    frozen,
    observe_in_function_space,
    stored_conditioning,
)
from .drift import Drift
from .exact_fantasy import exact_fantasy_model
from .guidance import Guidance
from .inducing import InducingPart
from .inducing_points import check_memory, checked_points, is_count
from .inducing_step import InducingStep
from .inducing_values import InducingValues, leave_zero, whitened_posterior, whitened_prior
from .loading import prepare_to_load
from .measurement import Measurement, default_sampler, extra_points, join_prior_rows
from .members import LEARNING_ROWS, MemberOutputs, learning_from_some, refuse_dense
from .part_data import observed, sample_for_remainder
from .prior_part import CHUNK_ROWS, Paths, Prior, PriorPart, in_chunks, marginals, silent_members
from .remainder import Remainder
from .strategy_record import StrategyRecord
from .units import in_units

_DEFAULT_JITTER, _LEAST_JITTER = 1e-4, 1e-8
_ROWS_FOR_EACH_STORED = 32
"""A remainder's stored rows summarise a sample of the training rows that is at most this many times as large."""


class _UnavailableError(RuntimeError, AttributeError):
    """A property has no value yet. Tracing calls ``hasattr`` on every name, which has to come back false."""


class EnsembleVariationalStrategy(StoresSettings, _VariationalStrategy):
    """Makes an ensemble of networks the posterior of an `ApproximateGP`, alone or beside inducing points.

    With m the members' mean and RRᵀ their covariance, q(f) = N(m, RRᵀ + λI). With inducing points,
    f = μ + φᵀv + w·h: an SVGP, plus the members' model h of its residuals. They get the weight w that their errors on
    held-out rows earn, and fade away from the data. With w = 0 the model is an SVGP.

    The model's ``forward`` is the prior. It gets each row flattened, and a single-output prior is shared by all
    outputs. The strategy can stand wherever a ``VariationalStrategy`` does: on its own, inside the two multitask
    wrappers, in a deep GP's layer and in a ``PyroGP``. A keyword of a call goes to the members or to ``forward``,
    whichever has an argument of that name, and ``task_indices`` picks one output for each row.

    Args:
        model: The `ApproximateGP` that owns this strategy.
        ensemble: At least two members.
        inducing_points: m×d points in the prior's inputs, with any batch dimensions first, or how many to choose from
            the data. ``diagonal_factor``, ``prior_jitter``, ``prior_gradient`` and ``complete_variance`` then play no
            part.
        variational_distribution: q(v), the whitened inducing values, as any of GPyTorch's classes. Its batch shape
            makes a batch of GPs, with one output of the members for each. By default it is a Cholesky distribution
            for each output.
        learn_inducing_locations: Whether the inducing points are trained. By default they are.
        jitter_val: Added to the diagonal at the inducing points. By default, a millionth of its mean.
        shared_covariance: Whether the outputs share one covariance of v, which many classes need to fit in memory.
        measurement_sampler: Gives the extra points at which the members' KL is taken, besides the batch. Without
            inducing points, a `FourierEnsemble` has a default: 16 points between the batch and its ``bounds``.
        diagonal_factor: λ over the members' mean variance. In training that mean is over the whole
            measurement set and carries no gradient. In evaluation each row has its own.
        prior_jitter: Added to the prior's diagonal, relative to its mean. For members that follow the kernel, `fit`
            lowers the default wherever they could take it for Gaussian noise.
        noise_outputs: Whether the second half of each member's outputs is a log noise variance, for
            `HeteroscedasticLikelihood`. It is averaged over members and is not part of f.
        max_measurement_size: The largest matrix that may be factored, for the KL or at the inducing points.
        prior_inputs: Says what the prior reads. It is called as a member is, and returns a tensor with a row for
            each input. By default the prior reads the floating-point inputs, flattened and joined.
        remainder: A `Remainder`, which adds the prior's own conditional to q in evaluation mode.
        batch_shape: Makes the members' outputs a batch of independent GPs with this shape, in place of one GP with
            several outputs. A multitask wrapper and a deep GP's layer imply it.
        prior_gradient: With ``"sites"``, the prior's parameters follow the exact marginal likelihood of each batch,
            or of its Gaussian approximation. With ``"kl"`` they follow the KL, which tends to collapse a kernel.
        complete_variance: Whether to track by how much the members' variance falls short of the exact posterior's,
            and add that to λ in evaluation mode. By default it is on for a `FourierEnsemble` only. A fitted remainder
            takes its place.

    Attributes:
        inducing_points: Z: a parameter, or a buffer if it is not learned. Without any it is empty.
        conditioning: What `get_fantasy_model` has added to q, or None. Setting it to None forgets that.
        record: Whether the model has been trained and calibrated, and on which rows.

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

    _adopted_settings = ("diagonal_factor", "noise_outputs", "prior_jitter")
    model: Any
    inducing_points: Tensor
    variational_params_initialized: Tensor
    _variational_distribution: Any
    inducing_part: InducingPart | None
    conditioning: Conditioning | None
    row_summary: Callable[[Inputs], Tensor | None] | None = None
    """From inputs to a vector for each row, if familiarity should read other values than the inputs."""
    _jitter_limit: Tensor | None = None
    _last: Measurement | None = None
    _last_evaluated: Measurement | None = None

    def __init__(
        self,
        model: gpytorch.models.ApproximateGP,
        ensemble: BaseEnsemble,
        *refused: Any,
        inducing_points: Tensor | int | None = None,
        variational_distribution: _VariationalDistribution | None = None,
        learn_inducing_locations: bool | None = None,
        jitter_val: float | None = None,
        shared_covariance: bool = False,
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
    ) -> None:
        arguments.check_members(ensemble, refused, measurement_sampler, prior_inputs)
        arguments.check_prior_part(
            inducing_points, remainder, variational_distribution, learn_inducing_locations, jitter_val
        )
        gpytorch.Module.__init__(self)  # The base class's constructor needs inducing points.
        object.__setattr__(self, "model", model)  # As a submodule it would make a cycle.
        model_methods.attach(model, self)
        self.ensemble, self.record = ensemble, StrategyRecord(self)
        self.guidance = Guidance(ensemble, prior_gradient, complete_variance if inducing_points is None else False)
        self.remainder, self.inducing_part, self.conditioning = remainder, None, None
        self.measurement_sampler, self.prior_inputs, self.noise_outputs = (
            measurement_sampler,
            prior_inputs,
            noise_outputs,
        )
        self.diagonal_factor = check_number("diagonal_factor", diagonal_factor)
        self.prior_jitter = check_number("prior_jitter", prior_jitter)
        self.max_measurement_size = check_count("max_measurement_size", max_measurement_size)
        self._basis = centring_basis(ensemble.num_members)  # Not a buffer, which float() would round.
        self.batch_shape = checked_shape(batch_shape)
        self.register_buffer("variational_params_initialized", torch.tensor(0), persistent=inducing_points is not None)
        outputs = ensemble.out_features and ensemble.out_features // (1 + noise_outputs)
        if inducing_points is None:  # `LMCVariationalStrategy` reads these two.
            self.register_buffer("inducing_points", torch.empty(0, dtype=ensemble.dtype), persistent=False)
            self._variational_distribution = LatentOutputs(self.batch_shape, outputs)
            return

        chooses = is_count(inducing_points)
        count = check_count("inducing_points", inducing_points) if chooses else 0
        points = torch.zeros(count, 0) if chooses else checked_points(inducing_points)
        points = points.double() if ensemble.dtype == torch.float64 else points
        check_memory(points.shape[-2], 1, self.max_measurement_size)
        if learn_inducing_locations is False:
            self.register_buffer("inducing_points", points)
        else:
            self.register_parameter("inducing_points", nn.Parameter(points))
        self.register_buffer("updated_strategy", torch.tensor(True))  # GPyTorch's mark of a whitened q(v).
        given = variational_distribution is not None
        distribution = variational_distribution or CholeskyVariationalDistribution(points.shape[-2]).to(points)
        self._variational_distribution = distribution
        leave_zero(distribution)
        batch = OutputBatch.of(self.batch_shape, points.shape[:-2], torch.Size(distribution.batch_shape))
        self.batch_shape = lead = torch.Size() if batch is None else batch.shape
        jitter = 0.0 if jitter_val is None else check_number("jitter_val", jitter_val)
        self.inducing_part = InducingPart(
            self, chooses=chooses, resizes=not given, shared=shared_covariance, jitter=jitter
        )
        # As far as the members say. The first call settles the rest.
        if ensemble.in_features is not None and prior_inputs is None:
            self.inducing_part.settle_width(ensemble.in_features)
        if lead:
            self.inducing_part.settle_outputs(lead, 1)
        elif outputs is not None and not given:
            self.inducing_part.settle_outputs(lead, outputs)

    # q at some inputs

    def __call__(self, x: Inputs | None, prior: bool = False, **kwargs: Any) -> MultivariateNormal:
        if isinstance(prior, Tensor) and prior.dim():
            raise TypeError("Expected True or False for prior, got a tensor. Pass further inputs by keyword.")
        x, prior_options = _inputs.routed(self.model.forward, self.ensemble, x, kwargs) if kwargs else (x, {})
        if not prior:
            return self.posterior(x, prior_options)
        x, tasks = _inputs.checked(self.ensemble, x)
        if tasks is not None:
            raise TypeError("task_indices picks outputs of the posterior. With prior=True, leave it out.")
        batch_dims = self.ensemble.row_dim(x) if isinstance(x, Tensor) else 0
        return self.prior_forward(self.prior_rows(x, batch_dims), **prior_options)

    def posterior(
        self,
        x: Any,
        prior_options: Mapping[str, Any] | None = None,
        *,
        rows_first: bool = False,
        row_ids: Tensor | None = None,
    ) -> MultivariateNormal:
        """q at ``x``, tied to the measurement set on which its KL is taken.

        Args:
            x: The members' inputs.
            prior_options: Keywords for the model's ``forward``.
            rows_first: Whether the first dimension counts rows, even if it could be a batch dimension.
            row_ids: A whole number for each row. With inducing points it decides from which members the row is held
                out in training, which its values decide otherwise.
        """
        (x, tasks), options = _inputs.checked(self.ensemble, x), dict(prior_options or {})
        batch, own_inputs, processes = self._batch(), False, None
        if batch is not None:
            x, own_inputs = batch.distinct(x)
        if not self.training:
            measurement, processes = self._evaluate(x, options, batch, own_inputs, rows_first)
        elif self.conditioning is not None:
            raise RuntimeError(
                "This model comes from get_fantasy_model, and training would invalidate its update. To predict, call "
                "eval(). To refit, train the original model on the old and the new data together."
            )
        elif self.inducing_part is None:
            measurement = self._train_members(x, options, batch, own_inputs, rows_first)
        else:
            measurement = self._train_beside_points(x, options, batch, own_inputs, rows_first, row_ids)
        moments = measurement.scored if measurement.feedback is None else measurement.feedback.scored
        if tasks is not None:
            q = moments.of_tasks(tasks).distribution()
        else:
            q = moments.distribution() if processes is None else process_normal(processes, moments)
        self._select(measurement)
        q.on_scoring = partial(self._select, measurement)
        return q

    def _evaluate(
        self, x: Inputs, options: dict[str, Any], batch: OutputBatch | None, own_inputs: bool, rows_first: bool
    ) -> tuple[Measurement, list[Process] | None]:
        if batch is None and self.has_prior_part:
            rows, members = self._rows_and_members(x, rows_first)
            measurement = Measurement(x, None, members, options)
        else:
            measurement = Measurement(x, None, self.member_moments(x, rows_first=rows_first), options)
            measurement = measurement if batch is None else measurement.as_batch(batch, own_inputs)
            if not self.has_prior_part:
                return self._with_drift(measurement), None
            members = measurement.moments
            rows = self._real_rows(measurement.batch, members.mean.dim() - 2)
        prior, part = self._prior(options, batch), self.inducing_part
        processes = [self._process(*chunk, prior) for chunk in in_chunks(rows, members)]
        own_kl = None if part is None else lambda: part.values(prior.lead, members.mean.dtype).kl()
        return replace(measurement, moments=marginals(processes, members), own_kl=own_kl), processes

    def _with_drift(self, measurement: Measurement) -> Measurement:
        if self.record.drift is None:
            return measurement
        q = measurement.moments
        variance = Drift.of(self.record.drift).variance(self._real_rows(measurement.batch, q.mean.dim() - 2))
        return replace(measurement, moments=replace(q, diag=q.diag + (self.variance_scale * variance).to(q.diag)))

    def _train_members(
        self, x: Inputs, options: dict[str, Any], batch: OutputBatch | None, own_inputs: bool, rows_first: bool
    ) -> Measurement:
        """q = N(m, RRᵀ + λI) on the batch and its extra points."""
        x, extra, num_rows = self._with_extra_points(x, self.measurement_sampler or default_sampler(self.ensemble, x))
        updates: list[Callable[[], None]] = []
        q = self._moments(self.member_outputs(x, extra, rows_first=rows_first), predicts=False)
        q = replace(q, mean=self._watched(q.mean, self.ensemble.parameters(), updates))
        seed = 0 if q.output_shape is None else int(torch.randint(2**31, (), device="cpu"))
        measurement = Measurement(x, extra, q, options, seed, num_rows, updates=updates)
        measurement = measurement if batch is None else measurement.as_batch(batch, own_inputs)
        trainable = self.prior_parameters()
        if feedback := self.guidance.attend(measurement.moments, measurement.scored, measurement.batch, trainable):
            updates.append(partial(self.guidance.learn, feedback.observed))
        return replace(measurement, feedback=feedback)

    def _train_beside_points(
        self,
        x: Inputs,
        options: dict[str, Any],
        batch: OutputBatch | None,
        own_inputs: bool,
        rows_first: bool,
        row_ids: Tensor | None,
    ) -> Measurement:
        """q = an SVGP's, plus the mean of the members from which each row is mostly held out."""
        assert self.inducing_part is not None
        row_ids = self.ensemble.row_ids(x) if row_ids is None else row_ids
        x, extra, num_rows = self._with_extra_points(x, self.measurement_sampler)
        constant = _rows.apply(Tensor.detach, x)  # The members' own loss must not move what made their inputs.
        plain = extra is None and (not isinstance(x, Tensor) or x.dim() == 2 or rows_first)
        if plain and _rows.count(x) > 1.5 * LEARNING_ROWS and _rows.first(x).is_cpu and torch.is_grad_enabled():
            outputs = learning_from_some(self.ensemble, constant, int(self.inducing_part.steps))
        else:
            outputs = self.ensemble.cross_fitted(constant, extra)
        values, log_noise, dense = MemberOutputs.of(self.ensemble, x, outputs, self.noise_outputs, rows_first)
        refuse_dense(dense)
        values, row_dim = values.movedim(0, -1), values.dim() - 3
        rows = self._real_rows(x, row_dim)
        num_rows = num_rows or rows.shape[-2]
        if extra is not None:
            rows = join_prior_rows(rows, self._real_rows(extra))
            row_ids = None if row_ids is None else nn.functional.pad(row_ids, (0, len(rows) - num_rows))
        if batch is not None:
            rows, values = rows if own_inputs else batch.repeat(rows, row_dim), batch.split(values, own_inputs)
            log_noise = None if log_noise is None else batch.split_values(log_noise, own_inputs)
        prior = self._prior(options, batch)
        updates: list[Callable[[], None]] = []
        with without_autocast(rows.device):
            step = InducingStep(self.inducing_part, prior, rows, values, num_rows, row_ids)
            q = step.moments(lambda mean: self._watched(mean, chain(self.parameters(), prior.trainable), updates))
        updates.append(step.learn)
        return Measurement(x, extra, replace(q, log_noise=log_noise), options, 0, num_rows, None, step.kl, updates)

    def _with_extra_points(self, x: Any, sampler: MeasurementSampler | None) -> tuple[Any, Inputs | None, int | None]:
        """The inputs and the extra points. A batch of inputs gets them joined, and comes with its own row count."""
        extra = extra_points(self.ensemble, sampler, x)
        if isinstance(x, Tensor) and isinstance(extra, Tensor) and (row_dim := self.ensemble.row_dim(x)) > 0:
            return torch.cat([x, extra.expand(*x.shape[:row_dim], -1, -1)], -2), None, x.shape[row_dim]
        return x, extra, None

    def _watched(self, mean: Tensor, parameters: Iterable[Tensor], updates: list[Callable[[], None]]) -> Tensor:
        """Only training changes a model, so ``updates`` wait for a backward pass that reaches these parameters."""
        parameter = next((parameter for parameter in parameters if parameter.requires_grad), None)
        if parameter is None or not torch.is_grad_enabled():
            return mean
        record, flag = self.record, self.variational_params_initialized

        def note() -> None:
            record.note_training()
            flag.fill_(1)
            for update in updates:
                update()

        return when_trained(mean, parameter, note)

    def when_trained(self, update: Callable[[], None]) -> None:
        """Call ``update`` if the model is trained on the output that is being scored."""
        self._measurement().updates.append(update)

    def _select(self, measurement: Measurement) -> None:
        """Make this the measurement set of `kl_divergence`."""
        self._last_evaluated = None if self.training else measurement
        if self.training:
            self._last = measurement

    # The members and the prior

    def member_outputs(self, x: Inputs, extra: Inputs | None = None, *, rows_first: bool = False) -> MemberOutputs:
        outputs = MemberOutputs.of(self.ensemble, x, self.ensemble(x, extra), self.noise_outputs, rows_first)
        units = self.record.member_units
        return outputs if units is None else outputs._replace(values=units[0] + units[1] * outputs.values)

    def prior_forward(self, rows: Tensor, **options: Any) -> MultivariateNormal:
        """The model's ``forward``, in the targets' units if `fit` has had to supply those."""
        prior, units = self.model.forward(rows, **options), self.record.prior_units
        return prior if units is None else in_units(prior, units, as_batch=self.has_inducing_points)

    def member_moments(self, x: Inputs, *, rows_first: bool = False) -> Moments:
        """q at ``x`` from the members alone."""
        return self._moments(self.member_outputs(x, rows_first=rows_first), predicts=True)

    def _moments(self, members: MemberOutputs, *, predicts: bool) -> Moments:
        if (len(self._basis), self._basis.device) != (len(members.values), members.values.device):
            self._basis = centring_basis(len(members.values)).to(members.values.device)
        scale, given = self.variance_scale, self.record.member_units
        units = self.ensemble.output_units if given is None else given[1]
        q = members.moments(self._basis, self.diagonal_factor, scale if predicts else None, units)
        if isinstance(self.conditioning, WeightPosterior):
            q = self.conditioning(q, scale if predicts else torch.ones_like(scale))
        return self.guidance.completed(q, scale) if predicts and not self.has_prior_part else q

    def prior_rows(self, x: Inputs, batch_dims: int = 0) -> Tensor:
        """What the prior reads of the members' inputs: …×n×d, in floating point unless it has an embedding layer."""
        rows = _inputs.flat_rows(x, self.prior_inputs, batch_dims)
        if rows.is_floating_point() or any(reads_integers(part) for part in self.model.children() if part is not self):
            return rows
        if self.prior_inputs is None and not isinstance(x, Tensor):
            _inputs.warn_of_integers(x)
        return rows.to(self.ensemble.dtype)

    def _real_rows(self, x: Inputs, batch_dims: int = 0) -> Tensor:
        return _inputs.real_rows(self.prior_rows(x, batch_dims))

    def _prior(self, options: Mapping[str, Any] | None = None, batch: OutputBatch | None = None) -> Prior:
        trainable = self.prior_parameters() if self.inducing_part is not None and torch.is_grad_enabled() else ()
        forward = partial(self.prior_forward, **options) if options else self.prior_forward
        return Prior(forward, torch.Size() if batch is None else batch.shape, trainable)

    def prior_parameters(self) -> list[nn.Parameter]:
        """The trainable ones. This runs at every step, so it stays out of the members."""
        outer = self.model.variational_strategy
        parts = [part for part in (*self.model._modules.values(), self.prior_inputs) if isinstance(part, nn.Module)]
        parts = [part for part in parts if part is not outer and not isinstance(part, Likelihood)]
        owners = [self.model, *(module for part in parts for module in submodules(part))]
        found = (p for module in owners for p in module._parameters.values())
        return list(dict.fromkeys(p for p in found if p is not None and p.requires_grad))

    def _batch(self) -> OutputBatch | None:
        """The batch of GPs that the members' outputs stand for, if they do."""
        return OutputBatch.of(self.batch_shape, implied_shape(self.model, self))

    # The KL

    def kl_divergence(self) -> Tensor:
        """The exact KL(q ‖ p) on the measurement set of the output that is being scored, or else of the last call.

        For dense outputs it is the sum of each position's own KL, estimated from a bounded number of them. With
        inducing points it is an SVGP's, plus in training the members' terms on 32 rows of the batch.
        """
        if self.inducing_part is not None:
            return self._inducing_kl()
        q, prior, positions = self._compared()
        if positions is not None:
            return positions * prior.kl_from(q.mean, q.root, q.diag).sum()
        divergence = self._measurement().kl_to(prior)
        if isinstance(self.model, DeepGPLayer) and divergence.dim() > (self.model.output_dims is not None):
            return divergence.mean(0)  # Over the samples of the layer before, which a deep GP would sum.
        return divergence

    def _inducing_kl(self) -> Tensor:
        last = self._last if self.training else self._last_evaluated or self._last
        return self._inducing_values().kl() if last is None or last.own_kl is None else last.own_kl()

    def _inducing_values(self) -> InducingValues:
        return self._inducing().values(self._prior(batch=self._batch()).lead, self.inducing_points.dtype)

    @property
    def variational_distribution(self) -> Any:
        """q(v), as in an SVGP. Without inducing points, q(f) on the last measurement set."""
        if self.inducing_part is not None:
            return whitened_posterior(self._variational_distribution)
        last = self._measurement()
        q = last.moments.distribution()
        q.kl_to = last.kl_to
        return q

    @property
    def prior_distribution(self) -> MultivariateNormal:
        """p(v) = N(0, I). Without inducing points, p(f) on the last measurement set, with its jitter."""
        if self.inducing_part is not None:
            return whitened_prior(self._variational_distribution, self._inducing_kl)
        q, prior, positions = self._compared()
        distribution = prior.to_distribution(q.mean.shape[positions is not None :], q.mean.dtype)
        distribution.factored = prior if positions is None else None
        return distribution

    @property
    def measurement_points(self) -> Any:
        """The last batch, followed by its extra points."""
        return self._measurement().points

    def _measurement(self) -> Measurement:
        last = self._last if self.training else self._last_evaluated or self._last
        if last is None:
            raise _UnavailableError(
                "There is no measurement set yet. Call the model on a batch in training mode first: "
                "model.train(); model(x)."
            )
        return last

    def _compared(self) -> tuple[Moments, FactoredPrior, float | None]:
        return self._measurement().compared(
            self.prior_forward, self.prior_rows, self._jitter, self.max_measurement_size
        )

    def _jitter(self, dtype: torch.dtype, variance: Tensor) -> Tensor:
        if self._jitter_limit is None or dtype != torch.float64:
            return self.prior_jitter * variance
        return self._jitter_limit.to(variance).clamp(_LEAST_JITTER * variance, _DEFAULT_JITTER * variance)

    @contextmanager
    def jitter_under(self, limit: Tensor | None) -> Iterator[None]:
        """For a block, keep the default jitter under this variance, as far as float64 allows."""
        self.__dict__["_jitter_limit"] = limit if self.prior_jitter == _DEFAULT_JITTER else None
        try:
            yield
        finally:
            self.__dict__["_jitter_limit"] = None

    @property
    def jitter_val(self) -> float:
        """With inducing points, the absolute jitter there, or 0 for a relative one. Without, ``prior_jitter``."""
        return self.prior_jitter if self.inducing_part is None else self.inducing_part.jitter

    @jitter_val.setter
    def jitter_val(self, value: float) -> None:
        if self.inducing_part is None:
            self.prior_jitter = check_number("prior_jitter", value)
        else:
            self.inducing_part.jitter = check_number("jitter_val", value)
            self.inducing_part.forget()

    # Predictions

    @property
    def has_inducing_points(self) -> bool:
        return self.inducing_part is not None

    @property
    def has_remainder(self) -> bool:
        """Whether predictions include the prior's remainder."""
        return self.remainder is not None and self.remainder.is_fitted

    @property
    def prior_part(self) -> PriorPart | None:
        """The part through which the prior reaches a prediction, if there is one."""
        return self.remainder if self.has_remainder else self.inducing_part

    @property
    def has_prior_part(self) -> bool:
        return self.prior_part is not None

    @property
    def variance_scale(self) -> Tensor:
        """Multiplies q's covariance in evaluation mode. `calibrate` sets it."""
        return self.record.variance_scale

    @property
    def trained(self) -> bool:
        """Whether the weights have been trained. A default `fit` calibrates only on rows that they have not seen."""
        return self.record.trained

    @trained.setter
    def trained(self, value: bool) -> None:
        self.record.trained = value

    @property
    def member_gain(self) -> Tensor:
        """For each output, the share of the SVGP term's squared error on held-out rows that the members remove."""
        if self.inducing_part is None:
            raise _UnavailableError("Without inducing points the members are the whole model, so they have no gain.")
        return self.inducing_part.cross_fit.summary_for(torch.Size(), self.inducing_points.dtype).gain[0]

    def moments(self, x: Inputs, *, rows_first: bool = False) -> Moments:
        """q at ``x`` as used in prediction: calibrated, and with a λ for each row.

        With ``rows_first``, the first dimension counts rows even if it could be one of GPyTorch's batch dimensions.
        """
        x, tasks = _inputs.without_tasks(self.ensemble, x)
        q = self._evaluate(self.ensemble.cast(x), {}, None, False, rows_first)[0].moments
        return q if tasks is None else q.of_tasks(tasks)

    def process(self, x: Any) -> Process:
        """The terms of q's joint covariance at ``x``, with the prior's part and any later observations."""
        return self._process(*self._rows_and_members(self._without_tasks(x)))

    def joint_distribution(self, x: Any) -> MultivariateNormal:
        """q at ``x`` with all its covariances. With inducing points or a remainder these are dense, and in float64.

        Calling the model gives the same means and variances at a linear cost, and approximates the correlations among
        more than 256 values.
        """
        if not self.has_prior_part:
            x, tasks = _inputs.checked(self.ensemble, x)
            return (self.moments(x) if tasks is None else self.moments(x).of_tasks(tasks)).distribution()
        q = self.process(x)
        return dense_normal(q.mean, q.covariance() * q.scale)

    def members_mean(self, x: Tensor) -> Tensor:
        """What the members add to the mean of a model with inducing points, …×n×C."""
        return self._inducing().members_mean(self._prior(), *self._rows_and_members(x))

    def leftover_share(self, x: Any) -> Tensor:
        """For each row, the share of the prior's variance that the inducing points leave out. It runs no member."""
        if (part := self.inducing_part) is None:
            raise ValueError("This strategy has no inducing points. Build it with inducing_points=.")
        rows = self._real_rows(_inputs.checked(self.ensemble, x)[0])
        return part.residual_ratio(self._prior(), rows, part.num_outputs or 1)

    def sample_functions(self, num_samples: int) -> Callable[[Inputs], Tensor]:
        """Draw functions m + Rε from q. The result maps any n inputs to ``num_samples``×n×C values.

        The white-noise term λ is left out, so the samples are as smooth as the members. They follow
        the members' current weights, and carry gradients to the weights and the inputs.

        With inducing points or a `Remainder` they include the prior's part, and are as smooth as its kernel. Their
        means and variances are then exact, their correlations are approximate, and they last until the model is
        trained again.
        """
        with evaluating(*[self.model] * self.has_prior_part):
            paths = self.paths() if self.has_prior_part else None
        size = self.ensemble.num_members - 1 if paths is None else paths.size
        weights = torch.randn(size, check_count("num_samples", num_samples))

        def functions(x: Inputs) -> Tensor:
            if paths is not None:
                with evaluating(self.model):
                    return paths(x, weights)
            with in_eval_mode(batch_norm_layers(self.ensemble)):
                q = self._moments(self.member_outputs(self._without_tasks(x)), predicts=not self.training)
            values = q.mean + (q.root @ weights.to(q.root)).movedim(-1, 0)
            return values if q.output_shape is None else values.unflatten(-1, q.output_shape)

        return functions

    def paths(self) -> Paths:
        """The map from normal weights to functions drawn from q with the prior's part."""
        part, rank = self._part(), self.ensemble.num_members - 1

        def at_rows(rows: Tensor) -> Process:
            return self._unconditioned(rows, silent_members(rows, part.num_outputs, rank))

        def at_inputs(x: Any) -> Iterator[Process]:
            return (self._process(*chunk) for chunk in in_chunks(*self._rows_and_members(self._without_tasks(x))))

        dtype = torch.promote_types(self.ensemble.dtype, torch.float32)
        return Paths(part, at_rows, at_inputs, self.conditioning or (lambda q: q), dtype)

    def _without_tasks(self, x: Any) -> Inputs:
        x, tasks = _inputs.checked(self.ensemble, x)
        if tasks is not None:
            raise ValueError("Here task_indices cannot pick outputs: it works for means and variances. Leave it out.")
        return x

    def _rows_and_members(self, x: Inputs, rows_first: bool = False) -> tuple[Tensor, Moments]:
        """What the prior reads of ``x``, and the members alone there. Members without any weight are not run."""
        part, is_eager = self.inducing_part, not (torch.compiler.is_exporting() or torch.jit.is_tracing())
        plain = rows_first or not isinstance(x, Tensor) or x.dim() == 2
        if part is not None and is_eager and plain and not self.noise_outputs and part.is_silent:
            rows = self._real_rows(x)
            return rows, silent_members(rows, part.num_outputs, self.ensemble.num_members - 1, self.ensemble.dtype)
        members = self.member_moments(x, rows_first=rows_first)
        refuse_dense(members.output_shape is not None)
        return self._real_rows(x, members.mean.dim() - 2), members

    def _part(self) -> PriorPart:
        if (part := self.prior_part) is None:
            raise ValueError("Expected a strategy with inducing points or a fitted remainder, got one with neither.")
        return part

    def _process(self, rows: Tensor, members: Moments, prior: Prior | None = None) -> Process:
        q = self._unconditioned(rows, members, prior)
        return q if self.conditioning is None else self.conditioning(q)

    def _unconditioned(self, rows: Tensor, members: Moments, prior: Prior | None = None) -> Process:
        q = self._part().process(prior or self._prior(), rows, members, self.variance_scale)
        return q if self.record.drift is None else Drift.of(self.record.drift).added_to(q)

    def get_fantasy_model(  # type: ignore[override]
        self,
        inputs: Any,
        targets: Tensor,
        *,
        noise: Tensor | float | None = None,
        likelihood: Likelihood | None = None,
        **prior_modules: Any,
    ) -> gpytorch.models.GP:
        """A copy of the model, in evaluation mode, whose q is conditioned on Gaussian observations.

        The update is exact and takes no gradient step. With inducing points or a `Remainder` it has full rank.
        Otherwise it moves q only within the M − 1 directions that the members span, and leaves λ as it is.
        Call it as ``model.get_fantasy_model(...)``.

        Args:
            inputs: The n new rows. The update is differentiable in them and in the targets, but not in the weights.
            targets: …×n for one output, else …×n×C. Leading dimensions make a batch of fantasies.
            noise: The observations' noise variance: a number, or a tensor that broadcasts to the targets.
            likelihood: A Gaussian likelihood to take the noise from instead. By default, ``model.likelihood``.
            **prior_modules: GPyTorch's ``mean_module`` and ``covar_module``. With either, even as None, the result is
                GPyTorch's own: an ``ExactGP`` on pseudo-observations at the inducing points. It takes batches of GPs.
        """
        if prior_modules:
            self._inducing()
            return exact_fantasy_model(self, self._prior(batch=self._batch()).lead, inputs, targets, **prior_modules)
        if self._batch() is not None:
            raise TypeError("get_fantasy_model takes one GP, got a batch. Build it without batch_shape, or train on.")
        if noise is not None and likelihood is not None:
            raise ValueError("Got both noise and a likelihood. Pass one of them.")
        model = copy_module(self.model, share_frozen=True).eval()
        likelihood = getattr(model, "likelihood", None) if likelihood is None else deepcopy(likelihood).eval()
        # A graph through the weights would be kept for as long as the copy, and serve only one backward pass.
        with frozen(model, likelihood):
            model.variational_strategy._condition(inputs, targets, noise, likelihood)
        return model.eval()

    def _condition(self, x: Any, targets: Any, noise: Any, likelihood: Likelihood | None) -> None:
        earlier: Any = self.conditioning
        if not self.has_prior_part:
            x, tasks = _inputs.checked(self.ensemble, x)
            q = self.moments(x) if tasks is None else self.moments(x).of_tasks(tasks)
            self.conditioning = condition(q, self.variance_scale, earlier, targets, noise, likelihood)
            return
        rows, members = self._rows_and_members(self._without_tasks(x))
        check_room(earlier, members.mean.shape[-2:].numel())
        process = self._process(rows, members)
        self.conditioning = observe_in_function_space(process, members, earlier, targets, noise, likelihood)

    # Closed forms

    def _inducing(self) -> InducingPart:
        if self.inducing_part is None:
            raise ValueError("This strategy has no inducing points. Build it with inducing_points=.")
        return self.inducing_part

    def _refuse_if_conditioned(self) -> None:
        if self.conditioning is not None:
            raise ValueError("This model comes from get_fantasy_model. Change the original instead.")

    @torch.no_grad()
    def choose_inducing_points(self, inputs: Any) -> None:
        """Choose the points from these training rows, if a number was given. Otherwise the first batches are used.

        It also gives the parameters their shapes, so call it before wrapping the model for several processes. Points
        that have been given or chosen stay as they are.
        """
        self._refuse_if_conditioned()
        part, x = self._inducing(), _inputs.checked(self.ensemble, inputs)[0]
        with evaluating(self.model):
            rows = torch.cat([self._real_rows(chunk) for chunk in _rows.chunks(x, CHUNK_ROWS)])
            part.settle_width(rows.shape[-1])
            part.learn_rows(rows, last=True)
            self.posterior(_rows.take(x, slice(2)), rows_first=True)  # The outputs decide the shape of q(v).

    @torch.no_grad()
    def fit_inducing_values(self, batches: Iterable[tuple[Any, ...]]) -> None:
        """Set q at the inducing points to its optimum under Gaussian noise, given the prior and the members.

        Args:
            batches: Of inputs, targets (n or n×C, with NaN where one is unknown), and noise variances that broadcast to
                the targets. Any ``row_ids`` come fourth. Points that have not been chosen come from the first batch.
        """
        self._refuse_if_conditioned()
        with evaluating(self.model):
            self._inducing().solve(self._prior(), (part for batch in batches for part in observed(self, *batch)))

    def inducing_values(self) -> tuple[Tensor, Tensor | None]:
        """The whitened q(v): its mean (C×m), and a lower triangular root of its covariance (C×m×m or 1×m×m)."""
        return self._inducing_values()

    def set_inducing_values(self, points: Tensor | None, mean: Tensor, root: Tensor) -> None:
        """Replace q(v), given as `inducing_values` gives it, and Z unless ``points`` is None. The sizes may change."""
        self._refuse_if_conditioned()
        self._inducing().replace(None if points is None else checked_points(points), mean, root)

    def fit_remainder(self, inputs: Any, targets: Tensor | None = None) -> None:
        """Set the remainder up for the members' current weights. `fit` does this, and a loop of your own should.

        Args:
            inputs: The n training rows.
            targets: Noisy values of f there, n or n×C, with NaN where one is unknown. Leave them out for labels,
                counts and any other targets that are not f plus noise. The members' mean then stands for them.
        """
        self.fit_remainder_in_parts([(inputs, targets)])

    @torch.no_grad()
    def fit_remainder_in_parts(self, parts: Iterable[tuple[Any, Tensor | None]]) -> None:
        """`fit_remainder` for batches of (inputs, targets), in bounded memory."""
        if self.remainder is None:
            raise ValueError("This strategy has no remainder to fit. Build it with remainder=Remainder().")
        self._refuse_if_conditioned()
        kernel, size = self.remainder.kernel_for(self.model), _ROWS_FOR_EACH_STORED * self.remainder.max_rows
        with evaluating(self.model):
            sample = sample_for_remainder((chunk for part in parts for chunk in observed(self, *part)), size)
        self.remainder.fit(kernel, *sample, self.variance_scale)

    # As a module

    def named_variational_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """q(v) and the members' weights. If q(v) has natural parameters, those alone, so that ``NGD`` can take them."""
        if self.inducing_part is not None:
            yield from self._variational_distribution.named_parameters("_variational_distribution")
        if not isinstance(self._variational_distribution, _NaturalVariationalDistribution):
            yield from self.ensemble.named_parameters("ensemble")

    def extra_repr(self) -> str:
        settings: dict[str, Any] = {"diagonal_factor": self.diagonal_factor, "prior_jitter": self.prior_jitter}
        if self.inducing_part is not None:
            gains = ", ".join(f"{gain:.2f}" for gain in self.member_gain[:8].tolist())
            settings = {
                "inducing_points": tuple(self.inducing_points.shape),
                "learn_inducing_locations": self.inducing_points.requires_grad,
                "member_gain": f"[{gains}{', ...' * (len(self.member_gain) > 8)}]",
            }
        unusual = {"batch_shape": tuple(self.batch_shape), "noise_outputs": self.noise_outputs}
        settings = {"num_members": self.ensemble.num_members} | settings | {k: v for k, v in unusual.items() if v}
        return ", ".join(f"{name}={value}" for name, value in settings.items())

    def train(self, mode: bool = True) -> "EnsembleVariationalStrategy":
        ends = self.training and not mode and self.trained
        super().train(mode)
        members_alone = self.inducing_part is None and self.remainder is None and self.prior_inputs is None
        if ends and members_alone and (last := self._last) is not None:
            forward = partial(self.prior_forward, **last.prior_options)
            self.guidance.check_structure(self.model, forward, self.member_moments, last.batch, last.moments)
        return self

    def _clear_cache(self) -> None:
        if self.inducing_part is not None:
            self.inducing_part.clear_cache()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._last = self._last_evaluated = None  # They would keep the old dtype, device and graph.
        self._clear_cache()
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        upgrade_strategy(state_dict, prefix, metadata)
        if f"{prefix}record.variance_scale" in state_dict:
            self.record.keep_first_weights()
        prepare_to_load(self.inducing_part, state_dict, prefix)
        self._last = self._last_evaluated = None
        # An update and a remainder belong to the weights that they were made with, so they come and go with those.
        device = self.variance_scale.device
        has_weights = any(key.startswith((f"{prefix}ensemble.", f"{prefix}inducing_points")) for key in state_dict)
        if (conditioning := stored_conditioning(state_dict, f"{prefix}conditioning.", device)) or has_weights:
            self.conditioning = conditioning
        if f"{prefix}remainder.rows" in state_dict:
            if self.remainder is None:
                raise ValueError("This state was saved with a remainder. Build the model with one, as it was then.")
            self.remainder.prepare_to_load(self.model, state_dict, f"{prefix}remainder.", device)
        elif self.remainder is not None and has_weights:
            self.remainder.clear()
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def __getattr__(self, name: str) -> Any:
        if isinstance(found := getattr(type(self), name, None), property):
            return found.__get__(self)  # It has failed, and the base class would replace its message.
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        # Their graphs can be neither copied nor pickled.
        return {**super().__getstate__(), "_last": None, "_last_evaluated": None}
