"""The one protocol that `fit` and `predict` use, whatever the method."""

from collections.abc import Callable, Iterator, Sequence
from functools import singledispatch
from typing import Any, NotRequired, Protocol, TypedDict

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.optim import Optimizer

from .._internal.modes import uncompiled
from ..data.rows import Batch
from ..distributions import Marginals
from ..gp.process import Process
from ..mlls import Regularizer
from ..variational.record import TrainingRecord


class TrainingSet(Protocol):
    """All rows of a run. Iterating gives one pass over them, on the model's device, in every process."""

    num_rows: int
    batch_size: int

    def __iter__(self) -> Iterator[Batch]: ...


Objective = Callable[[Batch], dict[str, Tensor]]
"""From a batch to named scalar terms, per row. Training maximises their sum."""

_POSTERIOR_BATCH_SIZE = 256  # The KL on a batch stands for that on all rows only if the batch spans the function.


class ParameterGroup(TypedDict):
    """Parameters that a method wants to be trained in a way of their own.

    Attributes:
        lr: The first learning rate.
        schedule: From the share of the run that is done to a factor of ``lr``. By default a cosine from 1 to 0.
        optimizer: Called as ``optimizer(params, lr=lr)``. These gradients are then not clipped. By default Adam.
    """

    params: list[nn.Parameter]
    lr: float
    schedule: NotRequired[Callable[[float], float]]
    optimizer: NotRequired[Callable[..., Optimizer]]


class Method(TrainingRecord):
    """A way to get a posterior over functions. Implement `objective` and `marginals`.

    Attributes:
        tunes_kl_weight: Whether ``kl_weight="auto"`` should search on held-out rows. If not, it means 1.
        reaches_posterior: Whether the ordinary ELBO, α = B/N, takes q to the prior's own posterior. ``"auto"`` then
            means that α, and held-out rows only check the result.
        validates_itself: Whether training guards against overfitting without held-out rows. ``kl_weight="auto"`` then
            means one run on all rows, at α = B/N.
        takes_sample_weight: Whether `objective` honours a batch's ``weight``. If not, `fit` refuses weights.
        steps_are_replayed: Set by `fit` if it captures the step, which must then do the same work each time.
        export_advice: If the model cannot be exported, what to do instead.
        max_grad_norm: Where the default optimiser clips the gradient, unless the caller has said.
        likelihood_schedule: A `ParameterGroup`'s ``schedule`` for the likelihood, if not the default.
        familiarity_centers: The most cluster means that its familiarity keeps.
        variance_scale: Multiplies the variance of `marginals` in predictions. `calibrate` sets it.

    Example:
        >>> class Line(Method):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = nn.Linear(2, 1)
        ...
        ...     def objective(self, likelihood, data, kl_weight, regularizers):
        ...         return lambda batch: {"fit": -(self.layer(batch.x)[:, 0] - batch.y).square().mean()}
        ...
        ...     def marginals(self, x):
        ...         return Marginals(self.layer(x).unsqueeze(0))
        >>> degp.predict(Line(), gpytorch.likelihoods.GaussianLikelihood(), torch.randn(4, 2)).mean.shape
        torch.Size([4])
    """

    tunes_kl_weight = False
    reaches_posterior = False
    validates_itself = False
    takes_sample_weight = False
    steps_are_replayed = False
    export_advice: str | None = None
    max_grad_norm = 1.0
    likelihood_schedule: Callable[[float], float] | None = None
    familiarity_centers = 256

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("variance_scale", torch.tensor(1.0))

    @property
    def record(self) -> TrainingRecord:
        """The module that holds the calibration, and knows whether the weights have been trained."""
        return self

    def prepare(self, likelihood: Likelihood, data: TrainingSet) -> None:
        """Called once on all training rows, before they are checked or split."""

    def default_batch_size(self, num_rows: int) -> int | None:
        """The most rows in a step, if the caller has not said. None leaves it to `fit`."""
        return _POSTERIOR_BATCH_SIZE if self.reaches_posterior else None

    def default_steps(self, num_rows: int, batch_size: int) -> int | None:
        """The length of a run, if the caller has not said. None leaves it to `fit`."""
        return None

    def objective(
        self, likelihood: Likelihood, data: TrainingSet, kl_weight: float, regularizers: Sequence[Regularizer]
    ) -> Objective | float:
        """Called at the start of a run, also a resumed one. The place to refuse what the method cannot do.

        A method that has now been solved in closed form returns its loss per row, and no steps are taken.
        """
        raise NotImplementedError

    def parameter_groups(self, lr: float, data: TrainingSet) -> list[ParameterGroup]:
        """Called after `objective`, unless the caller has an optimiser. Other parameters get Adam at rate ``lr``."""
        return []

    def on_progress(self, progress: float) -> None:
        """Called before each step, with the share of the run's schedule that is done."""

    def has_converged(self) -> bool:
        """Whether more steps would gain nothing. It is asked after each epoch, if the caller has set no length."""
        return False

    def finalize(self, likelihood: Likelihood, data: TrainingSet) -> None:
        """Called once after the last gradient step, in evaluation mode."""

    def after_calibration(self, likelihood: Likelihood, training: TrainingSet, held_out: TrainingSet | None) -> None:
        """Called once when all runs and any calibration are over, in evaluation mode."""

    def marginals(self, x: Any) -> Marginals:
        """Each row's posterior over f, before `variance_scale`. Called in evaluation mode."""
        raise NotImplementedError

    def scaled_marginals(self, x: Any) -> Marginals:
        return self.marginals(x).scale_variance(self.variance_scale)

    @property
    def left_out(self) -> Marginals | None:
        """Each training row's posterior had it been left out, if the method knows that."""
        return None

    @property
    def row_summary(self) -> Callable[[Any], Tensor | None] | None:
        """From inputs to a vector for each row, if familiarity should read other values than the inputs."""
        return None

    @property
    def feature_layer(self) -> nn.Module | None:
        """The layer whose input is a network's learned features, if there is one."""
        return None

    @property
    def has_prior_part(self) -> bool:
        """Whether the covariance between rows has full rank. `process` and `sample_functions` then give it."""
        return False

    def process(self, x: Any) -> Process:
        """The terms of the joint covariance at ``x``."""
        raise NotImplementedError

    def sample_functions(self, num_samples: int) -> Callable[[Any], Tensor]:
        """Functions drawn from the posterior, as a map from n inputs to ``num_samples``×n×C values."""
        raise NotImplementedError


@singledispatch
def as_method(model: nn.Module) -> Method:
    """View a model as a `Method` that shares its parameters and buffers."""
    if uncompiled(model) is not model:
        return as_method(uncompiled(model))
    if not isinstance(model, Method):
        raise TypeError(
            f"Expected a DE-GP model or another Method, got {type(model).__name__}. Wrap an ensemble as "
            "DeepEnsembleGP(ensemble, kernel)."
        )
    return model
