"""Prediction in chunks, for any method and likelihood."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .._internal.checks import check_count, check_finite, check_rows, match_targets
from .._internal.modes import copy_module, device_of, evaluating, without_autocast
from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions import Marginals
from ..likelihoods import ObservationModel, as_observation_model
from ..likelihoods.packed import check_exposure_given
from ..likelihoods.protocol import AdditiveObservations
from ..models import Method, as_method
from .classification import ClassificationPrediction, as_prediction, integrate_classes, rows_at_once
from .functions import PriorPartFunctions
from .grid import Grid
from .inputs import input_chunks
from .readings import RowScores
from .regression import RegressionPrediction, mixture_of

Prediction = RegressionPrediction | ClassificationPrediction

NUM_SAMPLES, DENSE_SAMPLES = 1024, 64
_DENSE_OUTPUTS = 2**20
"""The most dense outputs of each member that are computed at once."""


def predict(
    model: nn.Module,
    likelihood: Likelihood,
    x: Inputs | Dataset | DataLoader,
    *,
    batch_size: int = 1024,
    num_samples: int | None = None,
    noise: Tensor | None = None,
    exposure: Tensor | float | None = None,
) -> Any:
    """Predict each row of ``x``, with its uncertainty split into an epistemic and an aleatoric part.

    It runs in evaluation mode without gradients or autocast, and leaves the modes and the random state as they
    were. A row's prediction is repeatable and does not depend on the other rows.

    Args:
        model: A DE-GP model or any other `Method`.
        likelihood: The one it was trained with.
        x: A tensor, or a dict or tuple of tensors, on any device. Or a `Dataset` or `DataLoader` of those, whose
            items may have the targets too.
        batch_size: The most rows that go through the networks at once.
        num_samples: Points for integrating class probabilities: by default 1,024, or 64 for dense outputs.
        noise: Each row's noise variance, for a `FixedNoiseGaussianLikelihood`.
        exposure: Each row's exposure, for a `TargetLikelihood` whose targets had one. Pass 1 for rates.

    Returns:
        A `RegressionPrediction` or a `ClassificationPrediction`, on the model's device. After `fit`, it also has each
        row's ``familiarity``.

    Example:
        >>> x = torch.randn(200, 2)
        >>> model = degp.DeepEnsembleGP(degp.MLPEnsemble(2, (16,), 1, num_members=4), degp.NNGPKernel(1))
        >>> likelihood = gpytorch.likelihoods.GaussianLikelihood()
        >>> history = degp.fit(model, likelihood, (x, x[:, 0].sin()), epochs=2, kl_weight=0.1, progress=False)
        >>> prediction = predict(model, likelihood, torch.tensor([[0.0, 0.0], [9.0, 9.0]]))
        >>> lower, upper = prediction.interval(0.9)
        >>> prediction.familiarity < 0.05  # The rows to reject.
        tensor([False,  True])
    """
    method, observations = as_method(model), as_observation_model(likelihood)
    check_exposure_given(likelihood, exposure)
    if num_samples is not None:
        check_count("num_samples", num_samples)
    chunks, device = input_chunks(x, check_count("batch_size", batch_size), method), device_of(model)
    noises = [] if noise is None else [check_rows("noise", noise)]
    scores = None if method.record.familiarity is None else RowScores(method.record.familiarity)
    functions = PriorPartFunctions(method) if observations.predicts_values and method.has_prior_part else None

    def marginals() -> Iterator[Marginals]:
        for chunk, own_noise in chunks:
            if own_noise is not None and noise is None:
                noises.append(own_noise)
            if noises and not observations.takes_known_noise:
                raise ValueError(f"noise= is for a FixedNoiseGaussianLikelihood, got a {observations.name}.")
            for part in bounded_parts(method, _rows.move(chunk, device)):
                posterior = method.scaled_marginals(part) if scores is None else scores.scaled_marginals(method, part)
                if functions is not None:
                    functions.add(part, posterior)
                yield posterior

    with torch.no_grad(), without_autocast(device), evaluating(method, model, likelihood):
        prediction = from_marginals(likelihood, marginals(), num_samples, noises).with_familiarity(scores)
    if functions is not None and isinstance(prediction, RegressionPrediction):
        prediction.functions = functions
    return prediction if exposure is None else prediction.with_exposure(exposure)  # type: ignore[union-attr]


def bounded_parts(method: Method, x: Inputs) -> Iterable[Inputs]:
    """The rows at once, or a few at a time if the first row of large inputs turns out to have many outputs."""
    if _rows.first(x).numel() <= _DENSE_OUTPUTS // 8 or _rows.count(x) == 1:
        return [x]
    return _rows.chunks(x, max(1, _DENSE_OUTPUTS // method.marginals(_rows.take(x, slice(1))).loc.shape[-1]))


def from_marginals(
    likelihood: Likelihood, chunks: Iterable[Marginals], num_samples: int | None, noises: list[Tensor] | None = None
) -> Prediction:
    """Pass consecutive chunks of rows through a likelihood that is in evaluation mode.

    ``noises`` holds the rows' known variances once the chunks have been read.
    """
    observations, grid = as_observation_model(likelihood), Grid()
    chunks = _checked(observations, chunks, grid)
    if (first := next(chunks, None)) is None:
        raise ValueError("Expected at least one row of inputs, got an empty data set.")
    chunks, dense = chain([first], chunks), grid if grid.batches else None
    if (kind := kind_of(observations, first)) != "values":
        count = num_samples or (NUM_SAMPLES if dense is None else DENSE_SAMPLES)
        step = rows_at_once(first, count)
        parts = (part for m in chunks for part in _at_most(step, m))
        log_probs, entropy = _concatenate(integrate_classes(observations, part, count) for part in parts)
        return as_prediction(kind, log_probs, entropy, observations.ignore_index, dense)

    if observations.elementwise and dense:  # Only draws need more than each value's own variance, and it is large.
        chunks = (m if m.root is None else replace(m, root=None, diag=m.component_variance) for m in chunks)
    marginals = joined(chunks)
    if observations.takes_known_noise and not noises:
        warnings.warn("No noise= was given for these rows; using the mean training noise.", stacklevel=3)
    noise = _known_noise(noises, marginals, dense) if noises else None
    if is_kept(observations) and not torch.compiler.is_exporting():  # Further training must not change the prediction.
        observations = as_observation_model(copy_module(likelihood).double().requires_grad_(False))
    return RegressionPrediction.from_mixture(mixture_of(observations, marginals, noise), dense)


def is_kept(observations: ObservationModel) -> bool:
    """Whether a prediction of values goes on using the likelihood, in float64. Additive noise is read only once."""
    return not isinstance(observations, AdditiveObservations)


def kind_of(observations: ObservationModel, marginals: Marginals) -> str:
    return observations.kind(marginals.loc[:, :1], None if marginals.log_noise is None else marginals.log_noise[:, :1])


def _at_most(size: int, marginals: Marginals) -> Iterable[Marginals]:
    count = marginals.loc.shape[1]
    if torch.compiler.is_exporting() or count <= size:  # A graph takes all rows at once.
        return [marginals]
    return (marginals[start : start + size] for start in range(0, count, size))


def by_position(observations: ObservationModel, marginals: Marginals, grid: Grid) -> Marginals:
    """Make each position of dense outputs a row, and note their shape in ``grid``."""
    if marginals.output_shape is None:
        return marginals
    layout = observations.layout(marginals.output_shape)
    grid.dim = layout.dim
    grid.batches.append((marginals.loc.shape[1], *layout.positions))
    return marginals.by_position(layout)


def _known_noise(noises: list[Tensor], marginals: Marginals, grid: Grid | None) -> Tensor:
    noise = torch.cat(noises)
    if grid is not None:
        each_row = noise.numel() == grid.shape[0]
        noise = grid.gather(noise.view(-1, *[1] * len(grid.shape[1:])).expand(grid.shape) if each_row else noise)
    noise = match_targets(noise, marginals.loc[0])
    if (noise < 0).any():
        raise ValueError("Expected noise variances of at least 0.")
    return noise


def _checked(observations: ObservationModel, chunks: Iterable[Marginals], grid: Grid) -> Iterator[Marginals]:
    first_row = 0
    for given in chunks:
        for values in (given.loc.transpose(0, 1), given.component_variance):
            check_finite("model outputs (are the inputs too large, or did training diverge?)", values, first_row)
        marginals = by_position(observations, given, grid)
        observations.check_outputs(marginals.loc.shape[-1])
        if not torch.compiler.is_exporting() and first_row == 0:
            observations.check_values(marginals.loc[0])
        first_row += given.loc.shape[1]
        yield marginals


def joined(chunks: Iterator[Marginals]) -> Marginals:
    """As `Marginals.concatenate`, without keeping every chunk until the end."""

    def fields(marginals: Marginals) -> list[Tensor]:
        found: list[Tensor] = []
        marginals.map_rows(lambda values, dim: found.append(values.movedim(dim, 0)) or values)  # type: ignore[func-returns-value]
        return found

    first = next(chunks)
    if (second := next(chunks, None)) is None:
        return first
    joined = iter(_concatenate(map(fields, chain([first, second], chunks))))
    return first.map_rows(lambda _, dim: next(joined).movedim(0, dim))


def _concatenate(chunks: Iterator[Any]) -> list[Tensor]:
    """Join each field's rows in buffers that double in size.

    Keeping every small chunk until the end would fragment the heap between the networks' large temporaries.
    """
    buffers, used = list(next(chunks)), None
    for fields in chunks:
        start = len(buffers[0]) if used is None else used
        if (used := start + len(fields[0])) > len(buffers[0]):
            buffers = [torch.cat([buffer[:start], buffer.new_empty(used, *buffer.shape[1:])]) for buffer in buffers]
        for buffer, field in zip(buffers, fields, strict=True):
            buffer[start:used] = field
    return buffers if used is None else [buffer[:used] for buffer in buffers]
