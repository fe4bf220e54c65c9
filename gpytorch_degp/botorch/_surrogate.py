"""Fitting a surrogate of one outcome: first its prior and its noise, and then its members."""

import math
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.priors import LogNormalPrior
from torch import Tensor

from ..data.sampling import sample_rows
from ..gp.adaptive_kernel import AdaptiveKernel
from ..gp.grid import descend, left_out_loss
from ..gp.prior_fitting import fit_prior
from ..gp.regression import Basis, Regression
from ..training.fitting import fit
from ..training.optimization import default_lr
from ..variational.conditioning import frozen
from . import _correction as correction
from ._output import OutputGP, importance

_PRIOR_ROWS = 300
"""The prior's few hyperparameters are fitted exactly, at a cubic cost, on at most this many rows."""
_NOISE_PRIOR = (-4.0, 1.0)
"""BoTorch's log-normal prior on the noise variance."""
_MIN_TRAINING_NOISE = 1e-2
"""Against less noise than this the KL is so small a part of the gradient that training would not reach it."""
_TRIAL_STEPS = 300
_MANY_ROWS = 1000
"""Above this, members at the usual rate, on evenly drawn rows, do not reach the rare peaks in their few passes."""


class Training(NamedTuple):
    """The options of `fit_degp_model`, and the sampler of the KL's extra points."""

    steps: int | None
    batch_size: int
    kl_weight: float
    lr: float | None
    progress: bool
    sampler: Callable[[Tensor], Tensor]

    def options(self, num_rows: int) -> dict[str, Any]:
        """The arguments of `fit`."""
        assert self.steps is not None
        batches = math.ceil(num_rows / self.batch_size)
        sizes = {"epochs": math.ceil(self.steps / batches), "batch_size": self.batch_size}
        return sizes | {"kl_weight": self.kl_weight / batches, "lr": self.lr, "progress": self.progress}


def fit_surrogate(output: OutputGP, X: Tensor, y: Tensor, noise: Tensor | None, training: Training, warm: bool) -> None:
    """Fit ``output`` in place to inputs in the unit cube, standardised outcomes and any known noise variances."""
    growth = min(max(1.0, len(y) / _MANY_ROWS) ** 0.5, 4.0)
    trial_steps = round(_TRIAL_STEPS * min(growth, 2.0)) if training.steps is None else math.ceil(training.steps / 2)
    training = training._replace(steps=training.steps or round((200 if warm else 600) * growth))
    output.forget_posterior()
    level, roughness = _fit_prior(output, X, y, noise)
    level = level if noise is None else noise.mean().item()
    output.noise.fill_(level)
    if output.wants_remainder and training.kl_weight > 0:
        _fit_with_remainder(
            output, _exact_gp(output, X, y, noise, level, roughness), X, y, noise, training, trial_steps
        )
    else:
        _fit_members(output, X, y, noise, level, training)
        output.correction.set(noise=output.noise.item(), active=False, member_weight=1.0, inflation=1.0)


def _fit_prior(output: OutputGP, X: Tensor, y: Tensor, noise: Tensor | None) -> tuple[float, float]:
    """Fit the kernel and the mean. Returns the noise, and the rows' `ExactGP.roughness`.

    An `AdaptiveKernel` takes the smoothness that has the higher marginal likelihood.
    """
    if is_sample := len(y) > _PRIOR_ROWS:
        rows = sample_rows(len(y), _PRIOR_ROWS, importance(y))
        X, y, noise = X[rows], y[rows], None if noise is None else noise[rows]
    kernel, mean, noise_prior = output.covar_module, output.mean_module, LogNormalPrior(*_NOISE_PRIOR).to(X.device)
    maximize = partial(fit_prior, kernel, X, y, mean_module=mean, noise=noise, noise_prior=noise_prior)
    if not isinstance(kernel, AdaptiveKernel):
        return maximize().noise, math.inf
    kernel.smooth.fill_(False)
    matern, states = maximize(), deepcopy((kernel.state_dict(), mean.state_dict()))
    kernel.smooth.fill_(True)
    best = maximize(initial_noise=matern.noise)
    if (roughness := matern.log_evidence - best.log_evidence) >= 0:
        best = matern
        kernel.load_state_dict(states[0])
        mean.load_state_dict(states[1])
    return best.noise, math.inf if is_sample else roughness


def _noise_of_all_rows(basis: Basis, y: Tensor, guess: float) -> float:
    """A few of many rows lie too far apart to tell noise from signal."""
    rows = sample_rows(len(y), correction.CHECKED_ROWS)

    def best_multiple(level: float, factor: float, reach: int) -> float:
        def loss(step: int) -> float:
            noise = level * factor**step
            errors, variances = Regression(basis, y.unsqueeze(-1), noise, rows).leave_one_out()
            return left_out_loss(errors, variances + noise)

        return level * factor ** descend(loss, limits=(-reach, reach))

    return best_multiple(best_multiple(guess, 3.0, 4), 1.2, 3)


def _exact_gp(
    output: OutputGP, X: Tensor, y: Tensor, known: Tensor | None, level: float, roughness: float
) -> correction.ExactGP:
    basis, offset, y = output.basis(X, y), output.mean_module.constant.item(), y.double()
    if known is None and len(y) > _PRIOR_ROWS:
        level = _noise_of_all_rows(basis, y - offset, level)
    return correction.ExactGP(basis, offset, torch.full_like(y, level) if known is None else known.double(), roughness)


def _fit_with_remainder(
    output: OutputGP,
    gp: correction.ExactGP,
    X: Tensor,
    y: Tensor,
    known: Tensor | None,
    training: Training,
    trial_steps: int,
) -> None:
    """Train the members only if they would improve on the exact GP, and find the settings that join the two."""
    y64, noise = y.double(), gp.noise
    choice = correction.choose(gp, output.untrained.members, X, y64, trial_steps, training.batch_size)
    root = None
    if choice.member_weight:
        rows: Any = slice(None)
        if len(y) > _MANY_ROWS:
            rows = correction.with_extremes_repeated(gp, y64)
            training = training._replace(lr=3 * default_lr(output) if training.lr is None else training.lr)
        # These members have been seen to follow what the GP takes for noise, so they are told of none.
        _fit_members(output, X[rows], y[rows], None if known is None else known[rows], 0.0, training)
        noise = noise.clamp_max(choice.errors.square().mean()) if known is None else noise
        with torch.no_grad():
            root = output.variational_strategy.member_moments(X).root[:, 0]
    output.noise.fill_(noise.mean())
    output.correction.set(
        noise=gp.noise.mean().item(),
        member_weight=choice.member_weight,
        amplitude=choice.amplitude,
        inflation=correction.inflation(choice, gp, root, noise),
        rare_amplitude=correction.rare_amplitude(choice, gp, y64, noise),
    )


def _fit_members(
    output: OutputGP, X: Tensor, y: Tensor, known: Tensor | None, level: float, training: Training
) -> None:
    """Maximise the functional ELBO under the fitted prior. ``level`` is the noise of a few rows, if it is not known."""
    learn_noise = known is None and len(y) > _PRIOR_ROWS  # The estimate from a few of many rows can be far too low.
    if learn_noise:
        likelihood = GaussianLikelihood(noise_constraint=GreaterThan(_MIN_TRAINING_NOISE)).to(X.device)
        likelihood.noise = output.noise.item() + 2 * _MIN_TRAINING_NOISE
    else:
        noise = torch.full_like(y, level) if known is None else known
        likelihood = FixedNoiseGaussianLikelihood(noise.float().clamp_min(_MIN_TRAINING_NOISE))
    strategy = output.variational_strategy
    remainder, strategy.remainder, strategy.measurement_sampler = strategy.remainder, None, training.sampler
    output.ensemble.float()  # Faster, and the KL is in float64 regardless.
    with frozen(output.covar_module, output.mean_module):
        fit(output, likelihood, (X.float(), y.float()), familiarity=False, **training.options(len(y)))
    strategy.remainder, strategy.measurement_sampler = remainder, None
    output.to(X).eval().zero_grad()
    if learn_noise:
        with torch.no_grad():
            q = output(X)
        output.noise.fill_(((y - q.mean).square() + q.variance).mean())  # The ELBO's optimum, free of the lower limit.
