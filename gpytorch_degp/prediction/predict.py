"""Prediction in chunks, for any method and likelihood."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, Likelihood
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

from .._checks import check_count, check_finite, check_rows, match_targets
from .._modes import evaluating
from ..distributions import Marginals
from ..likelihoods.compatibility import CLASSIFICATION, check_outputs
from ..models import as_method
from .classification import ClassificationPrediction, classify
from .noise import additive_noise
from .regression import RegressionPrediction

Prediction = RegressionPrediction | ClassificationPrediction


def predict(
    model: nn.Module,
    likelihood: Likelihood,
    x: Tensor | Dataset | DataLoader,
    *,
    batch_size: int = 1024,
    num_samples: int = 1024,
    noise: Tensor | None = None,
) -> Any:
    """Predict each row of ``x``, with its uncertainty split into an epistemic and an aleatoric part.

    It runs in evaluation mode without gradients, and leaves the modes and the random state as they
    were. A row's prediction is repeatable and does not depend on the other rows.

    Args:
        model: A DE-GP model or any other `Method`.
        likelihood: The one it was trained with.
        x: Rows on any device, or a `Dataset` or `DataLoader` whose items are inputs or start with one.
        batch_size: Rows that go through the networks at once.
        num_samples: Points for integrating class probabilities.
        noise: Each row's noise variance, for a `FixedNoiseGaussianLikelihood`.

    Returns:
        A `RegressionPrediction` or a `ClassificationPrediction`, on the model's device.
    """
    method = as_method(model)
    check_count("num_samples", num_samples)
    if not isinstance(likelihood, FixedNoiseGaussianLikelihood):
        if noise is not None:
            raise ValueError(f"noise= is for a FixedNoiseGaussianLikelihood, got a {type(likelihood).__name__}.")
    elif noise is None:
        warnings.warn("No noise= was given for these rows; using the mean training noise.", stacklevel=2)
    chunks, device = _input_chunks(x, check_count("batch_size", batch_size)), device_of(model)
    with torch.no_grad(), evaluating(model, likelihood):
        marginals = (method.scaled_marginals(chunk.to(device)) for chunk in chunks)
        return from_marginals(likelihood, marginals, num_samples, noise)


def from_marginals(
    likelihood: Likelihood, chunks: Iterable[Marginals], num_samples: int, noise: Tensor | None = None
) -> Prediction:
    """Pass consecutive chunks of rows through a likelihood that is in evaluation mode."""
    chunks = _checked(likelihood, chunks)
    if isinstance(likelihood, CLASSIFICATION):
        return ClassificationPrediction(*_concatenate(classify(likelihood, m, num_samples) for m in chunks))
    variance, *per_component = _concatenate(
        (m.component_variance, *(t.transpose(0, 1) for t in (m.loc, m.log_noise) if t is not None)) for m in chunks
    )
    loc, *log_noise = (t.transpose(0, 1) for t in per_component)
    if noise is not None:
        noise = match_targets(noise, variance)
        if (noise < 0).any():
            raise ValueError("Expected noise variances of at least 0.")
    additive = additive_noise(likelihood, log_noise[0] if log_noise else None, noise)
    if additive is None:
        return RegressionPrediction(loc, variance, likelihood)
    # Copied so that further training cannot change a prediction that has been made.
    return RegressionPrediction(loc, variance, replace(additive, squared_scale=additive.squared_scale.clone()))


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def _input_chunks(x: Any, batch_size: int) -> Iterator[Tensor]:
    if isinstance(x, Dataset):
        x = DataLoader(x, batch_size, generator=torch.Generator())
    if not isinstance(x, DataLoader):
        rows = check_rows("inputs", x)
        yield from (rows.unsqueeze(-1) if rows.dim() == 1 else rows).split(batch_size)
        return
    if isinstance(x.sampler, RandomSampler) or x.drop_last:
        raise ValueError("Expected a DataLoader with shuffle=False and drop_last=False, to keep rows in order.")
    for batch in x:
        rows = check_rows("inputs", batch[0] if isinstance(batch, tuple | list) else batch)
        yield rows.unsqueeze(-1) if rows.dim() == 1 else rows


def _checked(likelihood: Likelihood, chunks: Iterable[Marginals]) -> Iterator[Marginals]:
    first_row = 0
    for marginals in chunks:
        check_outputs(likelihood, marginals.loc.shape[-1])
        for values in (marginals.loc.transpose(0, 1), marginals.component_variance):
            check_finite("model outputs (are the inputs too large, or did training diverge?)", values, first_row)
        first_row += marginals.loc.shape[1]
        yield marginals
    if first_row == 0:
        raise ValueError("Expected at least one row of inputs, got an empty data set.")


def _concatenate(chunks: Iterable[tuple[Tensor, ...]]) -> list[Tensor]:
    """Join each field's rows in buffers that double in size.

    Keeping every small chunk until the end would fragment the heap between the networks' large temporaries.
    """
    buffers: list[Tensor] = []
    used = 0
    for fields in chunks:
        end = used + len(fields[0])
        if not buffers:
            buffers = list(fields)
        else:
            if end > len(buffers[0]):
                buffers = [torch.cat([b[:used], b.new_empty(end, *b.shape[1:])]) for b in buffers]
            for buffer, field in zip(buffers, fields, strict=True):
                buffer[used:end] = field
        used = end
    return [buffer[:used] for buffer in buffers]
