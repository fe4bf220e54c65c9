"""Fitting a surrogate of one outcome: first its prior and its noise, and then its members."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.priors import LogNormalPrior
from torch import Tensor

from ..data.order import order_by_value
from ..gp.prior_fitting import fit_prior
from ..training.fitting import fit
from ..training.optimization import default_lr
from . import _correction as correction
from ._remainder import CorrectingRemainder

_MIN_TRAINING_NOISE = 1e-2
"""Against less noise than this the KL is so small a part of the gradient that training would not reach it."""
_TRIAL_STEPS = 300
_MANY_ROWS = 1000
"""Above this, members at the usual rate, on evenly drawn rows, do not reach the rare peaks in their few passes."""


class Training(NamedTuple):
    """The options of `fit_degp_model`, and the most rows on which the prior's hyperparameters are fitted."""

    steps: int | None
    batch_size: int
    kl_weight: float
    lr: float | None
    progress: bool
    prior_rows: int

    def options(self, num_rows: int) -> dict[str, Any]:
        """The arguments of `fit`."""
        assert self.steps is not None
        batches = math.ceil(num_rows / self.batch_size)
        sizes = {"epochs": math.ceil(self.steps / batches), "batch_size": self.batch_size}
        return sizes | {"kl_weight": self.kl_weight / batches, "lr": self.lr, "progress": self.progress}


Sampler = Callable[[Tensor], Tensor]


def fit_surrogate(
    output: Any, X: Tensor, y: Tensor, noise: Tensor | None, training: Training, sampler: Sampler, warm: bool
) -> None:
    """Fit ``output`` in place to inputs in the unit cube, standardised outcomes and any known noise variances."""
    X, y, noise = _in_one_order(X, y, noise)
    strategy, growth = output.variational_strategy, min(max(1.0, len(y) / _MANY_ROWS) ** 0.5, 4.0)
    trial_steps = round(_TRIAL_STEPS * min(growth, 2.0)) if training.steps is None else math.ceil(training.steps / 2)
    training = training._replace(steps=training.steps or round((200 if warm else 600) * growth))
    strategy.conditioning = None  # Those observations are among the rows.
    if strategy.remainder is not None:
        strategy.remainder.clear()
    if strategy.remainder is None or training.kl_weight == 0:
        _fit_members(output, X, y, noise, training, sampler)
    else:
        _fit_with_remainder(output, X, y, noise, training, sampler, trial_steps)


@torch.no_grad()
def recondition(output: Any, X: Tensor, y: Tensor, noise: Tensor | None) -> None:
    """Give a surrogate that does not use its members other rows, and keep its hyperparameters."""
    X, y, noise = _in_one_order(X, y, noise)
    strategy, remainder = output.variational_strategy, output.variational_strategy.remainder
    strategy.conditioning = None
    basis = correction.basis_of(remainder.kernel, X, y, remainder.max_rows)
    kept = {
        name: getattr(remainder, name).item() for name in ("offset", "member_weight", "inflation", "rare_amplitude")
    }
    output.noise = output.noise if noise is None else noise.mean()
    noise = output.noise if noise is None else noise
    remainder.correct(basis, strategy.member_moments(X), y.double().unsqueeze(-1), noise.double(), **kept)


def _in_one_order(X: Tensor, y: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    order = order_by_value(X, y) if noise is None else order_by_value(X, y, noise)
    return X[order], y[order], None if noise is None else noise[order]


def _fit_with_remainder(
    output: Any,
    X: Tensor,
    y: Tensor,
    known_noise: Tensor | None,
    training: Training,
    sampler: Sampler,
    trial_steps: int,
) -> None:
    """Fit the exact GP, train the members only if they would improve on it, and join the two."""
    strategy, inputs, y64 = output.variational_strategy, X.double(), y.double()
    remainder: CorrectingRemainder = strategy.remainder
    known = None if known_noise is None else known_noise.double()
    kernel = remainder.kernel_for(output)
    prior = correction.fit_kernel(kernel, inputs, y64, known, training.prior_rows, remainder.max_rows)
    choice = correction.choose(prior, output.untrained[0], inputs, y64, trial_steps, training.batch_size)
    noise = prior.noise
    if choice.member_weight:
        rows: Any = slice(None)
        if len(y) > _MANY_ROWS:
            rows = correction.with_extremes_repeated(prior, y64)
            training = training._replace(lr=3 * default_lr(output) if training.lr is None else training.lr)
        _fit_members(output, X[rows], y[rows], None if known_noise is None else known_noise[rows], training, sampler)
        if known is None:  # The GP takes for noise whatever it cannot follow.
            noise = noise.clamp_max(choice.errors.square().mean())
    with torch.no_grad():
        q = strategy.eval().member_moments(X)
    settings = {"offset": prior.offset, "member_weight": choice.member_weight, "amplitude": choice.amplitude}
    settings["inflation"] = correction.inflation(choice, prior, q.root[:, 0], noise)
    settings["rare_amplitude"] = correction.rare_amplitude(choice, prior, y64, noise)
    remainder.correct(prior.basis, q, y64.unsqueeze(-1), prior.noise, **settings)
    output.noise = noise.mean().to(X)


def _fit_prior(output: Any, X: Tensor, y: Tensor, known_noise: Tensor | None, max_rows: int) -> None:
    output.unfreeze("covar_module", "mean_module")
    noise_prior = LogNormalPrior(*correction.NOISE_PRIOR)
    options: dict[str, Any] = {"noise": known_noise, "noise_prior": noise_prior, "max_rows": max_rows}
    found = fit_prior(output.covar_module, X, y, mean_module=output.mean_module, **options)
    output.noise = X.new_tensor(found.noise) if known_noise is None else known_noise.mean()
    output.requires_grad_(False)


def _fit_members(
    output: Any, X: Tensor, y: Tensor, known_noise: Tensor | None, training: Training, sampler: Sampler
) -> None:
    _fit_prior(output, X, y, known_noise, training.prior_rows)
    # A few of many rows lie too far apart to tell noise from signal, and their estimate of it can be far too low.
    learn_noise = known_noise is None and len(y) > training.prior_rows
    if learn_noise:
        likelihood = GaussianLikelihood(noise_constraint=GreaterThan(_MIN_TRAINING_NOISE)).to(X.device)
        likelihood.noise = output.noise.item() + 2 * _MIN_TRAINING_NOISE
    else:
        noise = output.noise.expand(len(y)) if known_noise is None else known_noise
        if known_noise is None and output.variational_strategy.remainder is not None:
            noise = torch.zeros_like(y)  # These members have been seen to follow what the prior takes for noise.
        likelihood = FixedNoiseGaussianLikelihood(noise.float().clamp_min(_MIN_TRAINING_NOISE))
    strategy = output.variational_strategy
    remainder, strategy.remainder, strategy.measurement_sampler = strategy.remainder, None, sampler
    output.unfreeze("variational_strategy")
    output.ensemble.float()  # Faster, and the KL is in float64 regardless.
    fit(output, likelihood, (X.float(), y.float()), familiarity=False, **training.options(len(y)))
    strategy.remainder, strategy.measurement_sampler = remainder, None
    output.requires_grad_(False).to(X)
    if learn_noise:
        q = output.eval()(X)
        output.noise = ((y - q.mean).square() + q.variance).mean()  # The ELBO's optimum, free of the lower limit.
