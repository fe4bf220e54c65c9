"""Softmax classification with joint samples of the logits."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.utils.checkpoint import checkpoint

from .._internal.checks import as_tensor, check_count, check_finite, check_number
from .._internal.settings import StoresSettings
from ..distributions import DenseEnsembleNormal, Layout
from ..distributions.operators import EnsembleCovariance
from . import targets
from .classes import ClassObservations
from .protocol import as_observation_model

_CHUNK_ELEMENTS = 2**18
"""A CPU samples this many logits at a time, which stay in its cache however many classes there are."""
_TRAINING_SAMPLES = 32
"""The gradient is unbiased with any number. Opposite pairs cancel the larger part of its noise."""
_DENSE_ELEMENTS = 2**20
"""The sampled logits of one row with dense outputs. Its many positions average the noise of few samples."""


class TemperedSoftmaxLikelihood(StoresSettings, Likelihood):
    """p(y | f) = softmax(f / T), with a trainable temperature T.

    Targets are class indices, or floating-point soft labels shaped as the outputs, as mixup makes. GPyTorch's
    `SoftmaxLikelihood` samples each class on its own in training, which discards the members' covariance between
    classes, and it transposes the logits when n equals C. This one does neither.

    Args:
        num_classes: C.
        class_dim: The dimension of dense outputs that holds the classes: 1 for n×C×H×W, or -1 for n×T×C.
        num_samples: Samples of f (U in the paper), drawn in opposite pairs. By default the expected log likelihood
            takes 32, and the marginal 256. Dense outputs take no more than fit in 4 MB a row.
        temperature: T's first value. Freeze ``log_temperature`` to keep it.
        class_weight: Multiplies each class's log likelihood in training and calibration. The predicted
            probabilities are then those of the reweighted classes.
        ignore_index: The label of a row or position that has none.

    Example:
        >>> TemperedSoftmaxLikelihood(3)(torch.tensor([[0.0, 9.0, 0.0]])).probs.argmax(-1)
        tensor([1])
    """

    _adopted_settings = ("class_dim", "ignore_index")
    class_weight: Tensor | None

    def __init__(
        self,
        num_classes: int,
        class_dim: int = -1,
        *,
        num_samples: int | None = None,
        temperature: float = 1.0,
        class_weight: Tensor | Sequence[float] | None = None,
        ignore_index: int = -100,
    ) -> None:
        super().__init__()
        self.num_classes = check_count("num_classes", num_classes, minimum=2)
        if class_dim not in (1, -1):
            raise ValueError(f"Expected class_dim to be 1 or -1, got {class_dim!r}. Permute the members' outputs.")
        self.class_dim = int(class_dim)
        self.ignore_index = check_count("ignore_index", ignore_index, minimum=-(2**31))
        self.num_samples = 256 if num_samples is None else check_count("num_samples", num_samples)
        self._most_training_samples = num_samples or _TRAINING_SAMPLES
        temperature = check_number("temperature", temperature, allow_zero=False)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)))
        if class_weight is not None:
            class_weight = as_tensor("class_weight", class_weight).detach().to(self.log_temperature, copy=True)
            check_finite("class_weight", class_weight)
            if class_weight.shape != (num_classes,) or (class_weight < 0).any() or not class_weight.any():
                raise ValueError(
                    f"Expected class_weight to hold {num_classes} weights, none negative and not all zero, got "
                    f"{class_weight.tolist()}."
                )
        self.register_buffer("class_weight", class_weight, persistent=False)

    @property
    def temperature(self) -> Tensor:
        return self.log_temperature.exp()

    def _check_classes(self, shape: Sequence[int]) -> None:
        if tuple(shape[-1:]) != (self.num_classes,):
            raise ValueError(
                f"Expected {self.num_classes} outputs a row, one for each class, got function values of shape "
                f"{tuple(shape)}. Give the members num_classes outputs."
            )

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Categorical:
        """The classes are the last dimension here, whatever ``class_dim`` is."""
        self._check_classes(function_samples.shape)
        return Categorical(logits=function_samples / self.temperature, validate_args=False)

    def marginal(self, function_dist: MultivariateNormal, *args: Any, **kwargs: Any) -> Categorical:
        """One categorical for each sample of f, as in GPyTorch: average ``probs`` over dimension 0."""
        if not isinstance(function_dist, DenseEnsembleNormal):
            return self.forward(function_dist.rsample(torch.Size([self.num_samples])))
        samples = function_dist.rsample(torch.Size([self._dense_samples(function_dist)]))
        return self.forward(samples.movedim(2, -1) if self.class_dim == 1 else samples)

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        if type(self).forward is not TemperedSoftmaxLikelihood.forward:
            return as_observation_model(self).expected_log_prob(observations, function_dist, **kwargs)

        def score(log_probs: Tensor, y: Tensor) -> Tensor:
            return targets.pick(log_probs, y, self.class_weight).mean(-1)

        return self._score(observations, function_dist, score, min(self.num_samples, self._most_training_samples))

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        if type(self).forward is not TemperedSoftmaxLikelihood.forward:
            return as_observation_model(self).log_marginal(observations, function_dist, **kwargs)

        def score(log_probs: Tensor, y: Tensor) -> Tensor:
            mean = log_probs.logsumexp(-1, keepdim=True) - math.log(log_probs.shape[-1])
            return targets.pick(mean, y, self.class_weight).squeeze(-1)

        return self._score(observations, function_dist, score, self.num_samples)

    def _score(self, y: Tensor, q: MultivariateNormal, score: Callable[[Tensor, Tensor], Tensor], count: int) -> Tensor:
        """``score`` of each row, from sampled log probabilities …×n×C×U and the labels."""
        if isinstance(q, DenseEnsembleNormal):
            return self._score_dense(y, q, score)
        self._check_classes(q.event_shape[1:])
        labels = targets.class_shares(y, q.mean.shape[:-1], self.num_classes, self.ignore_index)
        covariance, scale = q.lazy_covariance_matrix, 1 / self.temperature
        if not isinstance(covariance, EnsembleCovariance):
            logits = q.rsample(torch.Size([count])).movedim(0, -1) * scale
            return score(logits.log_softmax(-2), labels)
        # Each row's term needs only that row's distribution, so the rows can share their noise.
        root, diag = covariance.within_rows.factors
        noise = root.new_empty(root.shape[-1] + self.num_classes, (count + 1) // 2).normal_()
        shared, own = torch.cat([noise, -noise], -1).split([root.shape[-1], self.num_classes])
        shared = torch.cat([shared, torch.ones_like(own[:1])])
        factors = (torch.cat([root, q.loc.unsqueeze(-1)], -1) * scale).unflatten(-2, q.event_shape)
        spread = (diag.sqrt() * scale).unflatten(-1, q.event_shape).unsqueeze(-1)
        row_dim = len(q.batch_shape)
        rows = max(1, _CHUNK_ELEMENTS // own.numel()) if root.is_cpu else labels.shape[row_dim]
        chunks = zip(*(part.split(rows, row_dim) for part in (factors, spread, labels)), strict=True)
        return torch.cat([score((f @ shared).addcmul(s, own).log_softmax(-2), y) for f, s, y in chunks], -1)

    def _dense_samples(self, q: DenseEnsembleNormal) -> int:
        return 2 * max(1, min(self.num_samples, _DENSE_ELEMENTS // q.mean[0].numel()) // 2)

    def _score_dense(self, y: Tensor, q: DenseEnsembleNormal, score: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """One row at a time, and again in the backward pass, so that no sample of the whole batch is ever held."""
        observations, num_rows = _TemperedSoftmax(self), len(q.mean)
        layout, count = observations.layout(tuple(q.mean.shape[1:])), self._dense_samples(q) // 2
        y = observations.targets_by_position(y, layout, num_rows)
        labels = targets.class_shares(y, y.shape[:1], self.num_classes, self.ignore_index)
        root, diag = q.lazy_covariance_matrix.factors

        def one_row(mean: Tensor, root: Tensor, diag: Tensor, y: Tensor, shared: Tensor, own: Tensor) -> Tensor:
            mean, step, diag = (layout.to_rows(part.unsqueeze(0)) for part in (mean[:, None], root @ shared, diag))
            step = step.addcmul(diag.sqrt().unsqueeze(-1), own)
            logits = torch.cat([mean + step, mean - step], -1) / self.temperature
            return score(logits.log_softmax(-2), y).sum()

        draws = (root.new_empty(num_rows, size, count).normal_() for size in (root.shape[-1], self.num_classes))
        parts = [part.unflatten(0, (num_rows, -1)) for part in (q.loc, root, diag, labels)]
        rows = zip(*parts, *draws, strict=True)
        return torch.stack([checkpoint(one_row, *row, use_reentrant=False, preserve_rng_state=False) for row in rows])


@as_observation_model.register(TemperedSoftmaxLikelihood)
class _TemperedSoftmax(ClassObservations):
    def __init__(self, likelihood: TemperedSoftmaxLikelihood) -> None:
        super().__init__(likelihood)
        self.ignore_index, self.class_weight = likelihood.ignore_index, likelihood.class_weight

    def add_classes(self, labels: Tensor) -> int:
        while self.class_weight is None and self.num_classes in labels:
            self.likelihood.num_classes += 1
        return self.num_classes

    def layout(self, shape: tuple[int, ...]) -> Layout:
        layout = Layout(shape, 0 if self.likelihood.class_dim == 1 else len(shape) - 1)
        if layout.channels != self.num_classes:
            other = -self.likelihood.class_dim
            advice = f" Pass class_dim={other}." if shape[0 if other == 1 else -1] == self.num_classes else ""
            raise ValueError(
                f"Expected {self.num_classes} classes in dimension {self.likelihood.class_dim} of the members' "
                f"outputs, got shape {('n', *shape)}.{advice}"
            )
        return layout

    def expected_log_prob(self, y: Any, q: MultivariateNormal, **kwargs: Any) -> Tensor:
        if not isinstance(q, DenseEnsembleNormal):
            self.check_outputs(q.event_shape[1:].numel())
        return self.likelihood.expected_log_prob(y, q, **kwargs)

    def class_log_probs(self, points: Tensor) -> Tensor:
        return (points / self.likelihood.temperature.to(points.dtype)).log_softmax(-2)

    def standard_form(self) -> tuple[Literal["classification"], Tensor] | None:
        return None if self.class_weight is not None else ("classification", self.likelihood.temperature)
