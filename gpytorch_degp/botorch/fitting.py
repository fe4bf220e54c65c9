"""Fitting a `DEGPModel`: first each outcome's prior and noise, then its members."""

from copy import deepcopy
from typing import TypeVar

import torch

from .._internal.checks import check_count, check_number
from .._internal.random import seeded
from ..measurement.samplers import NearDataSampler
from ._state import ModelState
from ._surrogate import Training, fit_surrogate

_EXTRA_POINTS = 32

Surrogate = TypeVar("Surrogate", bound=ModelState)


def fit_degp_model(
    model: Surrogate,
    *,
    warm_start: ModelState | None = None,
    steps: int | None = None,
    batch_size: int = 128,
    kl_weight: float = 1.0,
    lr: float | None = None,
    progress: bool = False,
    seed: int | None = None,
) -> Surrogate:
    """Fit a `DEGPModel` in place, from its members' current weights, and return it.

    Each member g becomes w·g + GP(y − w·g), where GP is regression under the prior. For each outcome:

    1. The kernel, the mean and the noise maximise the exact marginal likelihood of at most 300 rows. The GP
       conditions on all rows through at most 512. Both samples favour extreme outcomes, since an even sample of many
       rows holds next to none from where an optimiser looks.
    2. Copies of the members are trained on 8 folds, and their held-out errors choose w from 0, ¼, ½, ¾ and 1. There
       is no trial, and w is 0, with fewer than 12 rows. Nor is there one, under the default kernel, with fewer than 50
       that show no roughness, or up to 300 that are clearly smooth.
    3. Unless w is 0, the members maximise the functional ELBO on all rows, with the KL at 32 more points in the
       bounds. Above 1,000 rows, those in peaks and troughs are drawn more often.
    4. The covariance is calibrated on the held-out rows. The factor is at least 1.6, except with many more than 512
       rows. Outcomes beyond three of the prior's standard deviations get a factor of their own.

    Without the remainder, steps 2 and 4 are left out, and the members do not interpolate noiseless data.
    If fitting fails or is interrupted, the model is left as it was.

    Args:
        model: New, fitted before, or the result of `condition_on_observations`.
        warm_start: An earlier model of the same architecture, whose members to start from. It is unchanged.
        steps: Gradient steps for each outcome, rounded up to whole passes over the data. By default
            600, or 200 from fitted weights, and more with thousands of rows.
        batch_size: The most rows in a step.
        kl_weight: α while the data fit in one batch. With N rows it is multiplied by B/N. At 0 the members
            are a plain deep ensemble, without the remainder.
        lr: The first learning rate. By default, that of `fit`, or three times it above 1,000 rows with the remainder.
        progress: Whether to show a progress bar.
        seed: Makes fitting repeatable from the same weights, and leaves the global random state alone.
    """
    if not isinstance(model, ModelState) or not isinstance(warm_start, ModelState | None):
        wrong = warm_start if isinstance(model, ModelState) else model
        raise TypeError(f"Expected a DEGPModel, got {type(wrong).__name__}.")
    if batch_shape := model.train_Y.shape[:-2]:
        raise ValueError(f"Cannot fit a batch {tuple(batch_shape)} of fantasies. Fit the model they came from.")
    kl_weight, batch_size = check_number("kl_weight", kl_weight), check_count("batch_size", batch_size)
    steps = None if steps is None else check_count("steps", steps)
    lr = None if lr is None else check_number("lr", lr, allow_zero=False)
    seed = int(torch.randint(2**31, ())) if seed is None else check_count("seed", seed, minimum=0) % 2**32
    with torch.inference_mode(False), seeded(seed), torch.enable_grad():
        draft, source = deepcopy(model), model if warm_start is None else warm_start
        if warm_start is not None:
            _copy_members(warm_start, draft)
        X, Y, Yvar = draft.transformed_data(learn=True)
        training = Training(steps, batch_size, kl_weight, lr, progress, _measurement_sampler(draft))
        for index, output in enumerate(draft.models):
            if model._fitted:  # Hyperparameters that suited fewer rows can be a local optimum, such as all noise.
                output.reset_prior()
            noise, warm = None if Yvar is None else Yvar[:, index], source.models[index].uses_members
            fit_surrogate(output, X, Y[:, index], noise, training, warm)
        model.adopt_fit(draft)
    return model


def _copy_members(source: ModelState, target: ModelState) -> None:
    given, own = (
        {
            (index, name, value.shape)
            for index, output in enumerate(model.models)
            for name, value in output.ensemble.named_parameters()
        }
        for model in (source, target)
    )
    if given != own:
        index, name, _ = min(given ^ own)
        raise ValueError(
            f"Expected warm_start to have the same inputs, outcomes and members, but {name} of outcome {index} differs."
        )
    for earlier, output in zip(source.models, target.models, strict=True):
        output.ensemble.load_state_dict(earlier.ensemble.state_dict())


def _measurement_sampler(model: ModelState) -> NearDataSampler:
    """Extra points throughout the bounds and around the observations, which is where the next proposals fall."""
    lower, upper = model.bounds
    pool = torch.cat([model.bounds, torch.lerp(lower, upper, torch.rand(1024, len(lower)).to(lower))])
    return NearDataSampler(*model.as_training_inputs(pool).aminmax(dim=0), num_points=_EXTRA_POINTS, move="line")
