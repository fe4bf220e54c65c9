"""The one protocol through which training, prediction, calibration and export see a likelihood."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import singledispatch
from typing import Any, Literal

import torch
from gpytorch import likelihoods
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, OneHotCategorical
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .._internal.checks import check_rows
from .._internal.modes import device_of
from ..distributions import AdditiveNoise, DenseEnsembleNormal, Layout, Marginals
from ..distributions.outcomes import unwrapped
from . import targets
from .calibration import CalibrationHooks

Kind = Literal["values", "classes", "ordered", "labels"]


class ObservationModel(CalibrationHooks):
    """A likelihood as the rest of the package sees it. It holds no state of its own.

    This class needs nothing but the likelihood's ``forward``. A `Categorical` or `Bernoulli` from it gives a prediction
    over classes, and a missing ``mean`` or ``cdf`` is estimated from fixed draws, which is slower and less exact.

    To add closed forms, decorate a subclass with ``@as_observation_model.register(YourLikelihood)``. They are never
    used for a subclass of that likelihood with a ``forward`` of its own. Function values are …×n×C, also when C is 1.

    A likelihood may describe itself by these attributes:

    - ``num_outputs``: the function values that one observation needs. Other members are refused.
    - ``elementwise = True``: each function value has a target of its own, so quadrature replaces sampling.
    - ``reads_log_noise = True``: ``forward`` takes the members' noise output as the keyword ``log_noise``.
    - ``adapt(y)``: `fit` calls it with the training targets before an untrained model's first step.
    - ``ignore_index``: the class label that stands for none.

    `calibrate` fits every trainable parameter that is a number or a vector. The methods that change this are inherited
    from `CalibrationHooks`.

    Attributes:
        learning_rate: The default for the likelihood's parameters. A noise has orders of magnitude to travel.
        takes_known_noise: Whether rows bring their own noise variances.
        has_families: Whether the likelihood gives its own predictive distribution, as `TargetLikelihood` does.
        has_exposure: Whether the training targets had an exposure, which every prediction then needs.
        predicts_values: False if it is known to predict classes or labels.
        ignore_index: The label of a row or position that has none.
        class_weight: The factor on each class's log likelihood, if there is one.
    """

    learning_rate = 0.05
    takes_known_noise = has_families = has_exposure = False
    predicts_values = True
    class_weight: Tensor | None = None

    def __init__(self, likelihood: Any) -> None:
        self.likelihood = likelihood
        self.name = type(likelihood).__name__
        self.ignore_index: int | None = self._declared("ignore_index")

    def _declared(self, name: str, default: Any = None) -> Any:
        """One of the optional attributes by which any GPyTorch likelihood may describe itself."""
        return getattr(self.likelihood, name, default)

    # What it takes

    @property
    def num_outputs(self) -> int | None:
        """The function values that one observation needs, or None for any number."""
        return self._declared("num_outputs") or self._declared("num_features") or self._declared("num_tasks")

    @property
    def elementwise(self) -> bool:
        """Whether each function value has a target of its own, which depends on no other."""
        stock = likelihoods._OneDimensionalLikelihood | likelihoods._GaussianLikelihoodBase
        return self._declared("elementwise", isinstance(self.likelihood, stock))

    @property
    def reads_log_noise(self) -> bool:
        """Whether ``forward`` takes the members' noise output, as the keyword ``log_noise``."""
        return self._declared("reads_log_noise", False)

    def check_outputs(self, num_outputs: int) -> None:
        """Raise unless the likelihood can take this many function values a row."""
        if self.num_outputs not in (None, num_outputs):
            raise ValueError(
                f"This {self.name} expects {self.num_outputs} output(s) a row, but the model has {num_outputs}. "
                + self._other_outputs(num_outputs)
            )

    def _other_outputs(self, num_outputs: int) -> str:
        return f"Give the members {self.num_outputs} output(s), or build the likelihood for {num_outputs}."

    def check_values(self, values: Tensor) -> None:
        """Raise if the members' first outputs, n×C, show that they do part of the likelihood's work."""

    def add_classes(self, labels: Tensor) -> int:
        """Take on the labels that follow its classes without a gap. Returns their new number, or 0 if it has none."""
        return 0

    def check_targets(self, y: Tensor) -> None:
        """Raise for a data set's targets, as far as that can be told without the model's outputs."""
        size = self.num_outputs or self.elementwise
        if not size or y.dim() > 1 or targets.has_own_expectation(self.likelihood):
            return
        like = next(self.likelihood.parameters(), torch.zeros((), device=device_of(self.likelihood)))
        with torch.no_grad():
            for part in y.tensor_split(1 + len(y) // 2**16):
                zeros = like.new_zeros(1, len(part), int(size))
                self.log_prob(part.to(like.device), zeros, zeros[0])

    def layout(self, shape: tuple[int, ...]) -> Layout:
        """Which dimension of a row's dense outputs holds one observation's function values."""
        return Layout.guess(shape, self.num_outputs or (1 if self.elementwise else None))

    def targets_by_position(self, y: Any, layout: Layout, num_rows: int) -> Tensor:
        """Dense targets with each position of each row as a row."""
        y = check_rows("targets", y, missing=True)
        if tuple(y.shape) == (num_rows, *layout.shape):
            return layout.to_rows(y.flatten(1))
        if targets.squeezed(y.shape) != targets.squeezed((num_rows, *layout.positions)):
            raise ValueError(
                f"Expected targets of shape {(num_rows, *layout.positions)}, one for each position of the model's "
                f"outputs {(num_rows, *layout.shape)}, got {tuple(y.shape)}."
            )
        return y.reshape(-1)

    def training_noise(self) -> Tensor | None:
        """The known noise variances of the training rows, if the likelihood holds them."""
        return None

    def surrogate_targets(self) -> tuple[Tensor, Tensor] | None:
        """If it turns classes into a regression, the n labels and the C×n targets that stand for them."""
        return None

    # Training

    @property
    def adapts(self) -> bool:
        """Whether the likelihood needs `adapt`, so that it is worth reading all targets for it."""
        return self._declared("adapt") is not None

    def adapt(self, y: Tensor, weight: Tensor | None = None) -> None:
        """Take the targets' unit from the training rows of positive weight, before an untrained model's first step."""
        if self.adapts:
            self.likelihood.adapt(y if weight is None else y[weight.to(y.device) > 0])

    def conditional(self, values: Tensor, log_noise: Tensor | None = None, **kwargs: Any) -> Distribution:
        """p(y | f). One output reaches ``forward`` without its last dimension, as in GPyTorch."""
        if log_noise is not None and self.reads_log_noise:
            kwargs["log_noise"] = log_noise.squeeze(-1)
        if isinstance(self.likelihood, likelihoods.SoftmaxLikelihood) and values.shape[-2] == values.shape[-1]:
            # GPyTorch's softmax would transpose as many rows as there are classes.
            padded: Any = self.conditional(torch.cat([values, values[..., :1, :]], -2), **kwargs)
            return Categorical(logits=padded.logits[..., :-1, :], validate_args=False)
        own = type(self.likelihood).forward.__module__.startswith(("gpytorch.", "gpytorch_degp."))
        with nullcontext() if own or values.dtype != torch.float64 else _ProductsInFloat64():
            result = self.likelihood.forward(values.squeeze(-1), **kwargs)
        if not isinstance(result, Distribution):
            raise TypeError(f"Expected {self.name}.forward to return a distribution, got {type(result).__name__}.")
        return unwrapped(result)

    def log_prob(self, y: Any, values: Tensor, log_noise: Tensor | None = None, **kwargs: Any) -> Tensor:
        """log p(y | f), S×…×n, for function values S×…×n×C. The targets are checked, and missing ones count 0."""
        self.check_outputs(values.shape[-1])
        outcome = self.conditional(values, log_noise, **kwargs)
        return targets.log_prob(self.name, outcome, y, values.shape[:-1], self.ignore_index)

    def expected_log_prob(self, y: Any, q: MultivariateNormal, **kwargs: Any) -> Tensor:
        """E_q log p(y | f) of each row, …×n. Dense outputs are summed over their positions."""
        if not isinstance(q, DenseEnsembleNormal):
            self.check_outputs(q.event_shape[1:].numel())
            return self._expected_log_prob(y, q, **kwargs)
        layout, num_rows = self.layout(tuple(q.mean.shape[1:])), len(q.mean)
        if "noise" in kwargs:
            kwargs["noise"] = kwargs["noise"].repeat_interleave(q.mean[0].numel() // layout.channels)
        y = self.targets_by_position(y, layout, num_rows)
        return self.expected_log_prob(y, q.by_position(layout), **kwargs).view(num_rows, -1).sum(-1)

    def _expected_log_prob(self, y: Any, q: MultivariateNormal, **kwargs: Any) -> Tensor:
        if targets.has_own_expectation(self.likelihood):
            return targets.own_expectation(self.likelihood, y, q, self.elementwise, **kwargs)
        values, weights = targets.integration_points(q, self.elementwise)
        return torch.tensordot(weights, self.log_prob(y, values, targets.log_noise(q), **kwargs), 1)

    def log_marginal(self, y: Any, q: MultivariateNormal, **kwargs: Any) -> Tensor:
        """log E_q p(y | f) of each row, …×n. The positions of dense outputs count as independent."""
        if isinstance(q, DenseEnsembleNormal):
            layout, num_rows = self.layout(tuple(q.mean.shape[1:])), len(q.mean)
            y = self.targets_by_position(y, layout, num_rows)
            return self.log_marginal(y, q.by_position(layout), **kwargs).view(num_rows, -1).sum(-1)
        values, weights = targets.integration_points(q, elementwise=False)
        return (self.log_prob(y, values, targets.log_noise(q), **kwargs).movedim(0, -1) + weights.log()).logsumexp(-1)

    def row_weights(self, y: Tensor) -> Tensor:
        """How much each row counts by its targets alone, when held-out rows are scored: 0 if it has none."""
        present = y == y if self.ignore_index is None else (y == y) & (y != self.ignore_index)
        return present.reshape(len(y), -1).any(-1)

    # Prediction

    def kind(self, values: Tensor, log_noise: Tensor | None = None) -> Kind:
        """What is predicted from function values like these, S×n×C."""
        with torch.no_grad():
            outcome = self.conditional(values, log_noise)
        if isinstance(outcome, Bernoulli):
            return "classes" if outcome.batch_shape == values.shape[:-1] else "labels"
        if isinstance(outcome, Categorical | OneHotCategorical):
            return "ordered" if values.shape[-1] == 1 and outcome.param_shape[-1] > 2 else "classes"
        return "values"

    def additive_noise(self, log_noise: Tensor | None, noise: Tensor | None) -> AdditiveNoise | None:
        """The noise, if y is f plus noise of a kind with closed forms. ``noise`` holds known variances, n×1."""
        return None

    def gaussian_noise(self, log_noise: Tensor | None) -> tuple[Tensor, Tensor | None] | None:
        """For Gaussian noise, its independent variance and any C×C covariance that adds to it."""
        noise = self.additive_noise(log_noise, None)
        return None if noise is None or noise.deg_free is not None or noise.laplace else (noise.variance, None)

    def class_log_probs(self, points: Tensor) -> Tensor:
        """From n×C×P function values to normalised log probabilities n×classes×P, or n×L×2×P for labels."""
        values = points.permute(2, 0, 1)
        outcome: Any = self.conditional(values)
        logits = outcome.logits.movedim(0, -1)
        return targets.binary_log_probs(logits) if isinstance(outcome, Bernoulli) else logits

    def mean_class_log_probs(self, marginals: Marginals) -> Tensor | None:
        """The log probabilities averaged over q, if they have a closed form."""
        return None

    def standard_form(self) -> tuple[Literal["regression", "classification"], Tensor] | None:
        """The unit in which p(y | f) is a standard normal around f or a softmax of f, if there is one."""
        return None

    @property
    def gradient_is_exact(self) -> bool:
        """Whether `log_prob` has the gradient of its value, as a sampler needs."""
        return True

    def free_noise(self) -> likelihoods.noise_models.HomoskedasticNoise | None:
        """The module that holds the variance, if y is f plus normal noise with a single one."""
        return None


class _ProductsInFloat64(TorchFunctionMode):
    """Predictions work in float64. A user's constant that is not a buffer stays in float32, which products refuse."""

    _PRODUCTS = ("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "dot", "linear", "einsum", "tensordot")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in self._PRODUCTS:
            args, kwargs = tree_map_only(Tensor, Tensor.double, (args, kwargs))
        return function(*args, **kwargs or {})


class AdditiveObservations(ObservationModel):
    """y = f + noise, with closed forms for prediction."""

    elementwise = True

    def kind(self, values: Tensor, log_noise: Tensor | None = None) -> Kind:
        return "values"

    def check_targets(self, y: Tensor) -> None:
        pass


@singledispatch
def _registered(likelihood: Any) -> ObservationModel:
    return ObservationModel(likelihood)


class _Dispatch:
    """View a likelihood as an `ObservationModel`. ``as_observation_model.register(cls)`` adds one for a class."""

    register: Callable[..., Any] = staticmethod(_registered.register)

    def __call__(self, likelihood: Likelihood) -> ObservationModel:
        if not isinstance(likelihood, likelihoods.likelihood._Likelihood):
            raise TypeError(f"Expected a GPyTorch likelihood, got {type(likelihood).__name__}.")
        kind = type(likelihood)
        known = next(base for base in kind.__mro__ if base in _registered.registry)
        # Closed forms describe the registered class's p(y | f), so they do not hold for a subclass that has its own.
        if any(getattr(kind, n, None) is not getattr(known, n, None) for n in ("forward", "_shaped_noise_covar")):
            return _Derived(likelihood, _registered(likelihood)) if known is not object else _registered(likelihood)
        return _registered(likelihood)


class _Derived(ObservationModel):
    """A subclass with its own ``forward``. It keeps only what its parent says about rows and calibration."""

    def __init__(self, likelihood: Any, parent: ObservationModel) -> None:
        super().__init__(likelihood)
        self._parent = parent
        self.learning_rate = parent.learning_rate

    @property
    def elementwise(self) -> bool:
        return self._parent.elementwise

    def check_outputs(self, num_outputs: int) -> None:
        if self._parent.takes_known_noise:
            raise TypeError(
                f"{self.name} changes the forward of a likelihood with fixed noise, and each row's noise cannot be "
                "passed on to it. Use FixedNoiseGaussianLikelihood itself, or subclass GaussianLikelihood."
            )
        super().check_outputs(num_outputs)

    def layout(self, shape: tuple[int, ...]) -> Layout:
        return self._parent.layout(shape)

    def log_prob(self, y: Any, values: Tensor, log_noise: Tensor | None = None, **kwargs: Any) -> Tensor:
        log_probs = super().log_prob(y, values, log_noise, **kwargs)
        if self._parent.class_weight is None:
            return log_probs
        return log_probs * self.row_weights(torch.as_tensor(y)).view(log_probs.shape[1:])

    def row_weights(self, y: Tensor) -> Tensor:
        return self._parent.row_weights(y)

    def calibration_start(self, log_noise: Tensor | None) -> dict[str, Tensor]:
        return self._parent.calibration_start(log_noise)

    def forget_calibration(self) -> None:
        self._parent.forget_calibration()


as_observation_model = _Dispatch()
