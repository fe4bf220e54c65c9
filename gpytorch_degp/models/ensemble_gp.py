"""A model with an `EnsembleVariationalStrategy`, seen as a `Method`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from gpytorch.models import ApproximateGP
from gpytorch.variational import IndependentMultitaskVariationalStrategy, LMCVariationalStrategy
from torch import Tensor, nn

from ..data.identity import RowIds, row_ids
from ..data.rows import Batch, Inputs
from ..data.sampling import sample_batches
from ..distributions import Marginals
from ..gp.process import Process
from ..likelihoods.protocol import AdditiveObservations, as_observation_model
from ..mlls import FunctionalELBO, Regularizer
from ..variational import EnsembleVariationalStrategy
from ..variational.conditioning import frozen
from ..variational.record import TrainingRecord
from . import convergence, inducing_schedule
from .deep_ensemble_gp import DeepEnsembleGP
from .held_prior import fit_and_hold_prior
from .inducing_fit import choose_points, solve_values
from .method import Method, Objective, ParameterGroup, TrainingSet, as_method

_JITTER_SHARE = 0.03
_SOLVED_ROWS = 4096
_CATCHING_UP = 0.3
"""For this share of a run the noise keeps its exact fit, which the errors of untrained members would inflate."""
_MULTITASK_WRAPPERS = IndependentMultitaskVariationalStrategy, LMCVariationalStrategy


@as_method.register(ApproximateGP)
class EnsembleGPMethod(Method):
    """A view with no state of its own: the strategy holds the calibration."""

    tunes_kl_weight = True
    takes_sample_weight = True
    plain_calls: tuple[Callable[..., Any], ...] = (ApproximateGP.__call__, DeepEnsembleGP.__call__)
    strategy: EnsembleVariationalStrategy
    _fits_remainder = _is_exact = False
    _tempering = _progress = 0.0
    _row_ids: RowIds | None = None

    def __init__(self, model: ApproximateGP) -> None:
        nn.Module.__init__(self)
        outer = model.variational_strategy
        strategy = outer.base_variational_strategy if isinstance(outer, _MULTITASK_WRAPPERS) else outer
        if not isinstance(strategy, EnsembleVariationalStrategy):
            raise TypeError(
                "Expected a model with an EnsembleVariationalStrategy, alone or in one of GPyTorch's two multitask "
                f"wrappers, got one with a {type(strategy).__name__}. Train it in a loop of your own."
            )
        if strategy.batch_shape and strategy is outer:
            raise TypeError("Expected one GP, got a strategy with a batch_shape. Train it in a loop of your own.")
        self.model, self.training = model, model.training
        object.__setattr__(self, "strategy", strategy)  # It is a submodule of the model already.
        # A wrapper or a model's own __call__ can transform the inputs or the result, in training and in prediction.
        self.has_own_call = strategy is not outer or type(model).__call__ not in self.plain_calls
        self.validates_itself = strategy.has_inducing_points
        self.reaches_posterior = strategy.ensemble.follows_the_kernel
        if strategy.has_inducing_points:
            # Its gradients grow as the error falls. Clipping them together would stall the noise, which has to follow.
            self.max_grad_norm, self.likelihood_schedule = math.inf, inducing_schedule.falling_last

    @property
    def record(self) -> TrainingRecord:
        return self.strategy.record

    @property
    def variance_scale(self) -> Tensor:  # type: ignore[override]
        return self.record.variance_scale

    @property
    def row_summary(self) -> Callable[[Any], Tensor | None] | None:
        return self.strategy.row_summary

    @property
    def feature_layer(self) -> nn.Module | None:
        return self.strategy.ensemble.feature_layer

    @property
    def has_prior_part(self) -> bool:
        return self.strategy.has_prior_part and not self.has_own_call

    def process(self, x: Inputs) -> Process:
        strategy = self.strategy
        return strategy.process(strategy.ensemble.cast(x))

    def sample_functions(self, num_samples: int) -> Callable[[Inputs], Tensor]:
        return self.strategy.sample_functions(num_samples)

    def posterior(self, x: Inputs, row_ids: Tensor | None = None) -> MultivariateNormal:
        """q at the rows of ``x``."""
        if self.has_own_call:
            return self.model(x)
        return self.strategy.posterior(x, rows_first=True, row_ids=row_ids)

    def objective(
        self, likelihood: Likelihood, data: TrainingSet, kl_weight: float, regularizers: Sequence[Regularizer]
    ) -> Objective:
        elbo = FunctionalELBO(likelihood, self.model, kl_weight=kl_weight, regularizers=regularizers)
        return self.objective_of(elbo, data)

    def objective_of(self, elbo: FunctionalELBO, data: TrainingSet) -> Objective:
        """`objective`, for a caller who keeps the ELBO and may change its α between steps."""
        likelihood, kl_weight = elbo.likelihood, elbo.kl_weight
        noise_model = as_observation_model(likelihood).free_noise()
        exact = kl_weight > 0 and not self.has_own_call and noise_model is not None
        strategy = self.strategy
        held = fit_and_hold_prior(self.model, data, noise_model) if exact else []

        if strategy.has_inducing_points and not self.has_own_call:
            choose_points(strategy, data)
            self._row_ids = row_ids(data)
            # The weight of the KL against all rows. A penalty would move q from the optimum that has a closed form.
            steps = max(1.0, data.num_rows / getattr(data, "batch_size", data.num_rows))
            self._tempering = 0.0 if elbo.regularizers else kl_weight * steps
            if not self._steps_with_points():
                self._solve_values(likelihood, data, roughly=True)
            self._is_exact = bool(held and self._tempering) and convergence.equals_exact_gp(strategy, data, noise_model)
        self._fits_remainder = unchecked = strategy.remainder is not None and kl_weight > 0
        free_noise = noise_model if exact and self.reaches_posterior else None
        noise_waits = held and self.reaches_posterior and not (strategy.has_inducing_points or self.steps_are_replayed)

        def terms(batch: Batch) -> dict[str, Tensor]:
            nonlocal unchecked
            # Whatever the remainder cannot do should be refused before the run, not after it.
            if unchecked and strategy.remainder is not None:
                unchecked = False
                self._fit_remainder(likelihood, [batch.take(slice(2))], weighted=False)
                strategy.remainder.clear()
            noise: dict[str, Any] = {} if batch.noise is None else {"noise": batch.noise}
            # The prior's jitter is white noise in f, which such members would fit to the noise of the targets.
            limit = None if free_noise is None else free_noise.noise.detach().min() * _JITTER_SHARE * elbo.kl_weight
            can_rest = strategy.has_inducing_points and not self.steps_are_replayed
            resting: list[Any] = inducing_schedule.resting(strategy, self._progress) if can_rest else []
            if self._is_exact and convergence.members_add_nothing(strategy):  # Steps could only lead off the optimum.
                resting = [likelihood, strategy.inducing_points, strategy._variational_distribution]
            elif noise_waits and 0 < self._progress < _CATCHING_UP:
                resting = [likelihood]
            with frozen(*held, *resting), strategy.jitter_under(limit):
                q = self.posterior(batch.x, self._row_ids and self._row_ids(batch))
                return elbo.terms(q, batch.y, sample_weight=batch.weight, **noise)

        return terms

    def default_batch_size(self, num_rows: int) -> int | None:
        own = inducing_schedule.batch_size(self.strategy, num_rows)
        return own or super().default_batch_size(num_rows)

    def default_steps(self, num_rows: int, batch_size: int) -> int | None:
        return inducing_schedule.steps(self.strategy, num_rows)

    def parameter_groups(self, lr: float, data: TrainingSet) -> list[ParameterGroup]:
        strategy = self.strategy
        return inducing_schedule.parameter_groups(strategy, lr, data.num_rows) if strategy.has_inducing_points else []

    def on_progress(self, progress: float) -> None:
        self._progress = progress

    def has_converged(self) -> bool:
        tried = self._is_exact and self._steps_with_points() >= convergence.TRIAL_STEPS
        return tried and convergence.members_add_nothing(self.strategy)

    def _steps_with_points(self) -> int:
        part = self.strategy.inducing_part
        return 0 if part is None else int(part.steps)

    def finalize(self, likelihood: Likelihood, data: TrainingSet) -> None:
        if self._fits_remainder:
            self._fit_remainder(likelihood, data)
        part = self.strategy.inducing_part
        self._solve_values(likelihood, data, roughly=part is not None and part.cross_fit.has_taken_over)

    def _solve_values(self, likelihood: Likelihood, data: TrainingSet, *, roughly: bool) -> None:
        """``roughly`` lets a sample stand for many rows: at the start, or if the members have replaced the mean."""
        if self._tempering and self._row_ids:
            strategy, observations = self.strategy, as_observation_model(likelihood)
            share = min(1.0, _SOLVED_ROWS / data.num_rows) if roughly else 1.0
            batches = data if share == 1 else sample_batches(data, _SOLVED_ROWS)
            solve_values(strategy, observations, batches, self._tempering * share, self._row_ids)

    def _fit_remainder(self, likelihood: Likelihood, batches: Iterable[Batch], *, weighted: bool = True) -> None:
        strategy = self.strategy
        # A model's own __call__ can put the targets in other units than those of f.
        additive = isinstance(as_observation_model(likelihood), AdditiveObservations) and not self.has_own_call

        def parts() -> Iterator[tuple[Inputs, Tensor | None]]:
            for batch in batches:
                batch = batch.take(batch.weight > 0) if weighted and batch.weight is not None else batch
                if len(batch.y) and self.has_own_call:
                    self.model(batch.x)
                    yield strategy.measurement_points, None
                elif len(batch.y):
                    yield batch.x, batch.y if additive else None

        strategy.fit_remainder_in_parts(parts())

    def marginals(self, x: Inputs) -> Marginals:
        return self.scaled_marginals(x).scale_variance(1 / self.variance_scale)

    def scaled_marginals(self, x: Inputs) -> Marginals:
        if self.has_own_call:
            normal = self.model(x)
            if normal.batch_shape:
                raise _batched(normal.mean)
            return Marginals.from_normal(normal)
        q = self.strategy.moments(x, rows_first=True)
        if q.mean.dim() != 2:
            raise _batched(q.mean)
        log_noise = None if q.log_noise is None else q.log_noise.unsqueeze(0)
        return Marginals(q.mean.unsqueeze(0), q.root, q.diag.expand(q.mean.shape), log_noise, q.output_shape)


def _batched(mean: Tensor) -> ValueError:
    return ValueError(f"Expected one output vector for each row, got {tuple(mean.shape)}. Pass n×d inputs.")
