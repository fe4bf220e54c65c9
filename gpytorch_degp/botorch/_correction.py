"""Choosing how much of a surrogate is its members, and how much the exact GP, by cross-validation."""

import math
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean
from gpytorch.priors import LogNormalPrior
from torch import Tensor

from ..data.sampling import sample_rows
from ..ensembles import BaseEnsemble
from ..gp.adaptive_kernel import AdaptiveKernel
from ..gp.prior_fitting import fit_prior
from ..gp.regression import Basis, Regression
from ._remainder import LEAST_VARIANCE, rarity
from ._trial_members import cross_fitted

NOISE_PRIOR = (-4.0, 1.0)
"""BoTorch's log-normal prior on the noise variance."""
_FOLDS, _CHECKED_ROWS, _LEAST_ROWS = 8, 4000, 12
_AMPLITUDES = (1.0, 0.1, 0.01, 1e-3)
_GOOD_ENOUGH = 1e-4
"""A mean squared error, in standardised units, on which members could not improve."""
_WEIGHTS, _HANDICAP = (0.25, 0.5, 0.75, 1.0), 0.1
"""Members at full weight must save this share of the GP's error, since many settings are tried on the same rows."""
_MOST_COPIES = 16
_LEAST_RARE_ROWS, _RARE_RANGE = 3, (1.0, 400.0)
_INFLATION_RANGE = (1.6, 20.0)
"""Even the exact GP is too sure, as it takes its fitted hyperparameters for known."""


class Prior(NamedTuple):
    """A fitted kernel on the training rows, with the constant mean and each row's noise variance."""

    basis: Basis
    offset: float
    noise: Tensor


class Choice(NamedTuple):
    """A setting of `CorrectingRemainder`, with its errors and its prior's variances at held-out ``rows``."""

    member_weight: float
    amplitude: float
    rows: Tensor
    errors: Tensor
    variances: Tensor


def fit_kernel(given: Kernel, X: Tensor, y: Tensor, noise: Tensor | None, prior_rows: int, max_rows: int) -> Prior:
    """Fit a copy of the kernel. An `AdaptiveKernel` takes the smoothness with the higher evidence."""
    rows = torch.arange(len(y))
    if len(y) > prior_rows:
        rows = torch.multinomial(_importance(y).cpu(), prior_rows, generator=torch.Generator().manual_seed(0))
    options: dict[str, Any] = {"noise": None if noise is None else noise[rows], "max_rows": prior_rows}
    kernel, mean, fits = given, ConstantMean().to(X), []
    for smooth in (False, True) if isinstance(given, AdaptiveKernel) else (None,):
        kernel, mean = deepcopy(kernel).to(X), deepcopy(mean)
        if isinstance(kernel, AdaptiveKernel):
            kernel.smooth.fill_(bool(smooth))
        noise_prior = LogNormalPrior(*NOISE_PRIOR).to(X.device)
        fits.append(
            (fit_prior(kernel, X[rows], y[rows], mean_module=mean, noise_prior=noise_prior, **options), kernel, mean)
        )
    found, kernel, mean = max(fits, key=lambda entry: entry[0].log_evidence)
    basis, offset = basis_of(kernel, X, y, max_rows), mean.constant.item()
    if noise is None:
        level = found.noise if len(y) <= prior_rows else _noise_of_all_rows(basis, y - offset, found.noise)
        noise = y.new_full(y.shape, level)
    return Prior(basis, offset, noise)


def _importance(y: Tensor) -> Tensor:
    """An optimiser looks at the peaks and troughs, of which an even sample of many rows holds next to none."""
    return 1 + ((y - y.mean()) / y.std().clamp_min(1e-12)).square()


def basis_of(kernel: Kernel, X: Tensor, y: Tensor, max_rows: int) -> Basis:
    """Of more rows than can be stored, those that the others explain least, with a preference for extreme outcomes."""
    if len(y) <= max_rows:
        return Basis(kernel, X, max_rows)
    extremes = [y.topk(max_rows // 4, largest=largest).indices.cpu() for largest in (True, False)]
    return Basis(
        kernel, X, max_rows, torch.cat([sample_rows(len(y), 2 * max_rows), *extremes]).unique(), _importance(y)
    )


def _noise_of_all_rows(basis: Basis, y: Tensor, guess: float) -> float:
    """A few of many rows lie too far apart to tell noise from signal."""
    rows, level = sample_rows(len(y), _CHECKED_ROWS), guess

    def loss(noise: float) -> float:
        errors, variances = Regression(basis, y.unsqueeze(-1), noise, rows).leave_one_out()
        return (errors[:, 0].square() / (variances + noise) + (variances + noise).log()).mean().item()

    for factor in (10.0, 3.0, 1.7, 1.3, 1.1):
        level = min((level, level * factor, level / factor), key=loss)
    return level


def choose(prior: Prior, untrained: BaseEnsemble, X: Tensor, y: Tensor, steps: int, batch_size: int) -> Choice:
    """The exact GP, unless copies of the members that have not seen some rows predict those clearly better."""
    rows, centred = sample_rows(len(y), _CHECKED_ROWS).to(y.device), y - prior.offset
    errors, variances = Regression(prior.basis, centred.unsqueeze(-1), prior.noise, rows).leave_one_out()
    exact = Choice(0.0, 1.0, rows, errors[:, 0], variances)
    if len(y) < _LEAST_ROWS or errors.square().mean() < _GOOD_ENOUGH:
        return exact
    count = min(_FOLDS, untrained.num_members)
    folds = (torch.randperm(len(rows)) % count).to(y.device)
    columns = centred.new_zeros(count, len(y), 2)
    columns[..., 0] = centred
    columns[:, rows, 1] = cross_fitted(untrained, X[rows], y[rows], folds, steps, batch_size).to(y) - prior.offset
    choices = []
    for amplitude in _AMPLITUDES:
        left = centred.new_empty(len(rows), 2)  # What the GP of the other folds leaves of y, and of the members' mean.
        for fold in range(count):
            regression = Regression(prior.basis, columns[fold], prior.noise / amplitude, rows[folds != fold])
            left[folds == fold] = columns[fold, rows[folds == fold]] - regression.mean_at(rows[folds == fold])
        if amplitude == 1:
            baseline = left[:, 0]
        for weight in _WEIGHTS:
            choices.append(Choice(weight, amplitude, rows, left[:, 0] - weight * left[:, 1], variances))
    handicap = _HANDICAP * min(1.0, math.sqrt(100 / len(rows)))  # Luck counts for less among many rows.
    scores = [_score(choice.errors) * (1 + handicap * choice.member_weight) for choice in choices]
    best = min(range(len(scores)), key=scores.__getitem__)
    return choices[best] if scores[best] < _score(baseline) * (1 - handicap / 4) else exact


def _score(errors: Tensor) -> float:
    """Between the mean and the root mean square, so that one row on a jump does not decide alone."""
    return (errors.abs().mean() * errors.square().mean().sqrt()).sqrt().item()


def with_extremes_repeated(prior: Prior, y: Tensor) -> Tensor:
    """The positions of all rows, with copies of those in the peaks and troughs, where an optimiser will look.

    Those are found from the other rows' outcomes. A row's own would favour large noise, and so bias the members.
    """
    expected = y - Regression(prior.basis, (y - prior.offset).unsqueeze(-1), prior.noise).leave_one_out()[0][:, 0]
    squares = ((expected - y.mean()) / y.std().clamp_min(1e-12)).square()
    return torch.repeat_interleave((1 + squares / 2).clamp_max(_MOST_COPIES).long())


def inflation(choice: Choice, prior: Prior, root: Tensor, noise: Tensor) -> float:
    """The factor on q's covariance at which its bands hold held-out rows. ``root`` is the members' at all rows, n×K."""
    variances = max(choice.amplitude, LEAST_VARIANCE) * choice.variances
    if choice.member_weight:
        spread = Regression(prior.basis, root, prior.noise / choice.amplitude, choice.rows).leave_one_out()[0]
        variances = variances + choice.member_weight**2 * spread.square().sum(-1)
    least, most = _INFLATION_RANGE
    if choice.member_weight and prior.basis.left_out.mean() > choice.variances.mean() / 2:
        least /= 20  # What the stored rows leave out of the prior is no uncertainty, as the members saw the others.
    squares = choice.errors.square()
    # A jump's few large errors are not noise, so the median error bounds that.
    noise = noise[choice.rows] * (squares.median() / 0.6745**2 / noise.mean().clamp_min(1e-30)).clamp_max(1)
    needed = (squares / 1.96**2 - noise) / variances.clamp_min(1e-30)
    return needed.quantile(0.94).clamp(least, most).item() if len(root) >= _LEAST_ROWS else least


def rare_amplitude(choice: Choice, prior: Prior, y: Tensor, noise: Tensor) -> float:
    """The factor on the prior's conditional variance at which it holds the held-out rows in peaks and troughs.

    They are too few to move `inflation`, but their errors are the largest, and an optimiser looks at little else.
    """
    rare = rarity(y[choice.rows] - choice.errors - prior.offset, prior.basis.variance) > 0.5
    if rare.sum() < _LEAST_RARE_ROWS:
        return _RARE_RANGE[0]
    needed = (choice.errors.square() - noise[choice.rows])[rare].mean() / choice.variances[rare].mean().clamp_min(1e-30)
    return needed.clamp(*_RARE_RANGE).item()
