"""Fitting a `DEGPModel`: first each outcome's prior and noise, then its members."""

import torch

from .._internal.checks import check_count, check_number
from ._surrogate import Training
from ._training import train
from .model import DEGPModel

_PRIOR_ROWS = 300
"""The prior's few hyperparameters are fitted exactly, at a cubic cost, on at most this many rows."""


def fit_degp_model(
    model: DEGPModel,
    *,
    warm_start: DEGPModel | None = None,
    steps: int | None = None,
    batch_size: int = 128,
    kl_weight: float = 1.0,
    lr: float | None = None,
    progress: bool = False,
    seed: int | None = None,
) -> DEGPModel:
    """Fit the model in place, from its current weights, and return it.

    For each outcome, the prior's hyperparameters and the noise maximise the exact marginal likelihood of
    at most 300 rows. Cross-validation then decides how much weight the members get beside the exact GP. Unless
    that is none, they maximise the functional ELBO on all rows. Without the remainder they are the whole model.
    If fitting fails or is interrupted, the model is left as it was.

    Args:
        model: New, fitted before, or the result of `condition_on_observations`.
        warm_start: An earlier model of the same architecture, whose weights to start from. It is unchanged.
        steps: Gradient steps for each outcome, rounded up to whole passes over the data. By default
            600, or 200 from fitted weights, and more with thousands of rows.
        batch_size: The most rows in a step.
        kl_weight: α while the data fit in one batch. With N rows it is multiplied by B/N. At 0 the members
            are a plain deep ensemble, without the remainder.
        lr: The first learning rate. By default, that of `fit`, or three times it above 1,000 rows with the remainder.
        progress: Whether to show a progress bar.
        seed: Makes fitting repeatable from the same weights, and leaves the global random state alone.
    """
    if not isinstance(model, DEGPModel) or not isinstance(warm_start, DEGPModel | None):
        wrong = warm_start if isinstance(model, DEGPModel) else model
        raise TypeError(f"Expected a DEGPModel, got {type(wrong).__name__}.")
    if model.batch_shape:
        raise ValueError(f"Cannot fit a batch {tuple(model.batch_shape)} of fantasies. Fit the model they came from.")
    kl_weight, batch_size = check_number("kl_weight", kl_weight), check_count("batch_size", batch_size)
    steps = None if steps is None else check_count("steps", steps)
    lr = None if lr is None else check_number("lr", lr, allow_zero=False)
    seed = int(torch.randint(2**31, ())) if seed is None else check_count("seed", seed, minimum=0) % 2**32
    train(model, Training(steps, batch_size, kl_weight, lr, progress, _PRIOR_ROWS), seed, warm_start)
    return model
