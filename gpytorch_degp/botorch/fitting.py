"""Fitting a `DEGPModel`: first each outcome's prior and noise, then its members."""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.priors import LogNormalPrior
from torch import Tensor

from .._internal.checks import check_count, check_number
from .._internal.random import seeded
from ..measurement import NearDataSampler
from ..models.prior_fitting import fit_prior
from ..prior_part.remainder_correction import CorrectingRemainder
from ..training.optimization import default_lr
from ..tuning import fit
from . import _correction
from ._output import OutputGP
from .model import DEGPModel

_PRIOR_ROWS = 300
"""The prior's few hyperparameters are fitted exactly, at a cubic cost, on at most this many rows."""
_MIN_TRAINING_NOISE = 1e-2
"""Against less noise than this the KL is so small a part of the gradient that training would not reach it."""
_EXTRA_POINTS = 32
_TRIAL_STEPS = 300
_MANY_ROWS = 1000
"""Above this, members at the usual rate, on evenly drawn rows, do not reach the rare peaks in their few passes."""


class _Training(NamedTuple):
    """How one outcome's members are trained."""

    steps: int
    batch_size: int
    kl_weight: float
    lr: float | None
    progress: bool
    sampler: Callable[[Tensor], Tensor]

    def options(self, num_rows: int) -> dict[str, Any]:
        """The arguments of `fit`."""
        batches = math.ceil(num_rows / self.batch_size)
        sizes = {"epochs": math.ceil(self.steps / batches), "batch_size": self.batch_size}
        return sizes | {"kl_weight": self.kl_weight / batches, "lr": self.lr, "progress": self.progress}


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
    growth = min(max(1.0, len(model.train_X) / _MANY_ROWS) ** 0.5, 4.0)
    source = model if warm_start is None else warm_start
    seed = int(torch.randint(2**31, ())) if seed is None else check_count("seed", seed, minimum=0) % 2**32

    draft = deepcopy(model)
    if warm_start is not None:
        _copy_weights(warm_start, draft)
    with seeded(seed), torch.enable_grad():
        X, Y, Yvar = draft._fit_transforms()
        sampler = _measurement_sampler(draft)
        for index, output in enumerate(draft.models):
            output.variational_strategy.conditioning = None  # Those observations are among the rows.
            known = None if Yvar is None else Yvar[:, index]
            warm = source._fitted and source.models[index].uses_members
            own_steps = steps or round((200 if warm else 600) * growth)
            training = _Training(own_steps, batch_size, kl_weight, lr, progress, sampler)
            if (remainder := output.variational_strategy.remainder) is not None:
                remainder.clear()
            if remainder is None or kl_weight == 0:
                _fit_members(output, X, Y[:, index], known, training)
            else:
                trial_steps = round(_TRIAL_STEPS * min(growth, 2.0)) if steps is None else math.ceil(steps / 2)
                _fit_with_remainder(output, X, Y[:, index], known, training, trial_steps)
    for name, module in draft.named_children():
        setattr(model, name, module)
    model._fitted.fill_(True)
    return model.eval()


def _copy_weights(source: DEGPModel, target: DEGPModel) -> None:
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


def _measurement_sampler(model: DEGPModel) -> NearDataSampler:
    """Extra points throughout the bounds and around the observations, which is where the next proposals fall."""
    lower, upper = model.bounds
    pool = torch.cat([model.bounds, torch.lerp(lower, upper, torch.rand(1024, len(lower)).to(lower))])
    if hasattr(model, "input_transform"):
        pool = model.input_transform.preprocess_transform(pool)
    return NearDataSampler(*pool.aminmax(dim=0), num_points=_EXTRA_POINTS, move="line")


def _fit_with_remainder(
    output: OutputGP, X: Tensor, y: Tensor, known_noise: Tensor | None, training: _Training, trial_steps: int
) -> None:
    """Fit the exact GP, train the members only if they would improve on it, and join the two."""
    strategy, inputs, y64 = output.variational_strategy, X.double(), y.double()
    remainder: CorrectingRemainder = strategy.remainder
    known = None if known_noise is None else known_noise.double()
    prior = _correction.fit_kernel(remainder.kernel_for(output), inputs, y64, known, _PRIOR_ROWS, remainder.max_rows)
    choice = _correction.choose(prior, output.untrained[0], inputs, y64, trial_steps, training.batch_size)
    noise = prior.noise
    if choice.member_weight:
        rows: Any = slice(None)
        if len(y) > _MANY_ROWS:
            rows = _correction.with_extremes_repeated(prior, y64)
            training = training._replace(lr=3 * default_lr(output) if training.lr is None else training.lr)
        _fit_members(output, X[rows], y[rows], None if known_noise is None else known_noise[rows], training)
        if known is None:  # The GP takes for noise whatever it cannot follow.
            noise = noise.clamp_max(choice.errors.square().mean())
    with torch.no_grad():
        q = strategy.eval().member_moments(X)
    settings = {"offset": prior.offset, "member_weight": choice.member_weight, "amplitude": choice.amplitude}
    settings["inflation"] = _correction.inflation(choice, prior, q.root[:, 0], noise)
    settings["rare_amplitude"] = _correction.rare_amplitude(choice, prior, y64, noise)
    remainder.correct(prior.basis, q, y64.unsqueeze(-1), prior.noise, **settings)
    output.noise = noise.mean().to(X)


def _fit_prior(output: OutputGP, X: Tensor, y: Tensor, known_noise: Tensor | None) -> None:
    output.unfreeze("covar_module", "mean_module")
    noise_prior = LogNormalPrior(*_correction.NOISE_PRIOR)
    options: dict[str, Any] = {"noise": known_noise, "noise_prior": noise_prior, "max_rows": _PRIOR_ROWS}
    found = fit_prior(output.covar_module, X, y, mean_module=output.mean_module, **options)
    output.noise = X.new_tensor(found.noise) if known_noise is None else known_noise.mean()
    output.requires_grad_(False)


def _fit_members(output: OutputGP, X: Tensor, y: Tensor, known_noise: Tensor | None, training: _Training) -> None:
    _fit_prior(output, X, y, known_noise)
    # A few of many rows lie too far apart to tell noise from signal, and their estimate of it can be far too low.
    learn_noise = known_noise is None and len(y) > _PRIOR_ROWS
    if learn_noise:
        likelihood = GaussianLikelihood(noise_constraint=GreaterThan(_MIN_TRAINING_NOISE)).to(X.device)
        likelihood.noise = output.noise.item() + 2 * _MIN_TRAINING_NOISE
    else:
        noise = output.noise.expand(len(y)) if known_noise is None else known_noise
        if known_noise is None and output.variational_strategy.remainder is not None:
            noise = torch.zeros_like(y)  # These members have been seen to follow what the prior takes for noise.
        likelihood = FixedNoiseGaussianLikelihood(noise.float().clamp_min(_MIN_TRAINING_NOISE))
    strategy = output.variational_strategy
    remainder, strategy.remainder, strategy.measurement_sampler = strategy.remainder, None, training.sampler
    output.unfreeze("variational_strategy")
    output.ensemble.float()  # Faster, and the KL is in float64 regardless.
    fit(output, likelihood, (X.float(), y.float()), **training.options(len(y)))
    strategy.remainder, strategy.measurement_sampler = remainder, None
    output.requires_grad_(False).to(X)
    if learn_noise:
        q = output.eval()(X)
        output.noise = ((y - q.mean).square() + q.variance).mean()  # The ELBO's optimum, free of the lower limit.
