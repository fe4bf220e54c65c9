"""Between a `DEGPModel`'s transforms and outcomes, and the fitting of one surrogate for each."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from .._internal.checks import check_finite
from .._internal.random import seeded
from ..measurement.samplers import NearDataSampler
from . import _transforms
from ._surrogate import Training, fit_surrogate, recondition

_EXTRA_POINTS = 32


def transformed_data(model: Any, *, learn: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The training data after the transforms, which with ``learn`` first learn from it."""
    X, Y, Yvar = model.train_X, model.train_Y, model.train_Yvar
    if hasattr(model, "outcome_transform"):
        transform = model.outcome_transform
        Y, Yvar = _transforms.learn(transform, Y, Yvar, X) if learn else transform.eval()(Y, Yvar, X=X)
        check_finite("train_Y after the outcome transform", Y)
    if hasattr(model, "input_transform"):
        X = model.input_transform.train()(X) if learn else model.input_transform.preprocess_transform(X)
        model.input_transform.eval()
        check_finite("train_X after the input transform", X)
    return X, Y, Yvar


@torch.inference_mode(False)
def train(model: Any, training: Training, seed: int, warm_start: Any = None, *, keep_exact_gps: bool = False) -> None:
    """Fit a copy and then adopt it, so that a failure changes nothing.

    With ``keep_exact_gps`` the transforms stay, and so do the hyperparameters of outcomes that use no members.
    """
    draft = deepcopy(model)
    warm = [bool(model._fitted) and output.uses_members for output in model.models]
    if warm_start is not None:
        _copy_weights(warm_start, draft)
        warm = [bool(warm_start._fitted) and output.uses_members for output in warm_start.models]
    elif draft._loaded is not None and draft._loaded.members is not None:
        for output, members in zip(draft.models, draft._loaded.members, strict=True):
            output.ensemble.load_state_dict(members)
        warm = [False] * len(warm)
    with seeded(seed), torch.enable_grad():
        X, Y, Yvar = transformed_data(draft, learn=not keep_exact_gps)
        sampler = _measurement_sampler(draft)
        for index, output in enumerate(draft.models):
            data = X, Y[:, index], None if Yvar is None else Yvar[:, index]
            if keep_exact_gps and not output.uses_members:
                recondition(output, *data)
            else:
                fit_surrogate(output, *data, training, sampler, warm[index])
    for name, module in draft.named_children():
        setattr(model, name, module)
    model._fitted, model._loaded = torch.ones_like(model._fitted), None
    model._training = (*training._replace(progress=False), seed)
    model.eval()


def _copy_weights(source: Any, target: Any) -> None:
    given, own = (
        {name: value for name, value in model.models.named_parameters() if ".remainder." not in name}
        for model in (source, target)
    )
    if misfits := {(k, v.shape) for k, v in given.items()} ^ {(k, v.shape) for k, v in own.items()}:
        raise ValueError(
            f"Expected warm_start to have the same inputs, outcomes, members and kernel, but {min(misfits)[0]} differs."
        )
    for name, parameter in own.items():
        if name.split(".", 1)[1] in target.models[0].trainable:
            parameter.data.copy_(given[name])


def _measurement_sampler(model: Any) -> NearDataSampler:
    """Extra points throughout the bounds and around the observations, which is where the next proposals fall."""
    lower, upper = model.bounds
    pool = torch.cat([model.bounds, torch.lerp(lower, upper, torch.rand(1024, len(lower)).to(lower))])
    if hasattr(model, "input_transform"):
        pool = model.input_transform.preprocess_transform(pool)
    return NearDataSampler(*pool.aminmax(dim=0), num_points=_EXTRA_POINTS, move="line")
