"""The rows of `fit`, checked against the likelihood and shown to it."""

import warnings
from itertools import islice

import torch
from gpytorch.likelihoods import Likelihood

from .._internal import processes
from .._internal.random import seeded
from ..data.batches import Rows
from ..likelihoods import ObservationModel, as_observation_model

_ROWS_TO_ADAPT_TO = 1000


def check_against(observations: ObservationModel, rows: Rows, held_out: Rows | None) -> None:
    """Find bad targets before any weight has changed, where they are all at hand, and give rows their known noise."""
    for part in (rows, held_out):
        if part is not None and part.targets is not None:
            observations.check_targets(part.targets)
        if part is not None and "noise" in part.columns and not observations.takes_known_noise:
            raise ValueError(f"Known noise is for a FixedNoiseGaussianLikelihood, got a {observations.name}.")
    if (noise := observations.training_noise()) is None or observations.surrogate_targets() is not None:
        return
    if "noise" not in rows.columns:
        if rows.size is not None and noise.shape[-1] != rows.size:
            raise ValueError(f"Expected a fixed noise for each of {rows.size} rows, got {noise.shape[-1]}.")
        rows.attach({"noise": noise})
    if held_out is not None and "noise" not in held_out.columns:
        warnings.warn(
            "The validation rows have no noise of their own; using the mean training noise. Pass them as "
            "(x, y, {'noise': variances}).",
            stacklevel=2,
        )


def adapt_likelihood(likelihood: Likelihood, rows: Rows) -> None:
    """Show it the targets, or if it takes its unit from them and they are not at hand, a few batches of them."""
    observations = as_observation_model(likelihood)
    if rows.targets is not None:
        observations.adapt(torch.cat(list(rows.each_target())), rows.column("sample_weight"))
    elif observations.adapts:
        with seeded(0):
            batches = list(islice(rows, 1 + _ROWS_TO_ADAPT_TO // rows.batch_size))
        parts = [(b.y if b.weight is None else b.y[b.weight > 0]).cpu() for b in batches]
        parts = parts if len({part.shape[1:] for part in parts}) == 1 else [part.flatten() for part in parts]
        observations.adapt(processes.gather(torch.cat(parts))[0])
