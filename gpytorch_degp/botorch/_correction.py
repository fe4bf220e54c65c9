"""Choosing how much of a surrogate is its members, and how much the exact GP, by cross-validation."""

import math
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor

from ..data.folds import Splitter
from ..data.sampling import sample_rows
from ..distributions import Marginals
from ..ensembles import BaseEnsemble
from ..gp.regression import Basis, Regression
from ..prediction.calibration import held_out_from, solve_calibration
from ._remainder import LEAST_INFLATION, LEAST_VARIANCE, rarity
from ._trial_members import cross_fitted

CHECKED_ROWS = 4000
"""The most rows that are held out in turn."""
_FOLDS, _LEAST_ROWS = 8, 12
_FEW_ROWS, _ROUGH, _SMOOTH = 50, 2.0, -5.0
"""Members do not improve on the exact GP of clearly smooth rows, nor on that of few rows unless those are rough."""
_AMPLITUDES = (1.0, 0.1, 0.01, 1e-3)
_GOOD_ENOUGH = 1e-4
"""A mean squared error, in standardised units, on which members could not improve."""
_WEIGHTS, _HANDICAP = (0.25, 0.5, 0.75, 1.0), 0.1
"""Members at full weight must save this share of the GP's error, since many settings are tried on the same rows."""
_MOST_COPIES = 16
_LEAST_RARE_ROWS = 3


class ExactGP(NamedTuple):
    """A fitted kernel on the training rows, with the constant mean and each row's noise variance.

    Attributes:
        roughness: The nats by which the rows favour the Matérn kernel over the RBF. It is infinite if that is unknown.
    """

    basis: Basis
    offset: float
    noise: Tensor
    roughness: float


class Choice(NamedTuple):
    """A setting of `CorrectingRemainder`, with its errors and its prior's variances at held-out ``rows``."""

    member_weight: float
    amplitude: float
    rows: Tensor
    errors: Tensor
    variances: Tensor


def choose(gp: ExactGP, untrained: BaseEnsemble, X: Tensor, y: Tensor, steps: int, batch_size: int) -> Choice:
    """The exact GP, unless copies of the members that have not seen some rows predict those clearly better."""
    rows, centred = sample_rows(len(y), CHECKED_ROWS).to(y.device), y - gp.offset
    errors, variances = Regression(gp.basis, centred.unsqueeze(-1), gp.noise, rows).leave_one_out()
    exact = Choice(0.0, 1.0, rows, errors[:, 0], variances)
    too_smooth = gp.roughness < (_ROUGH if len(y) < _FEW_ROWS else _SMOOTH)
    if too_smooth or len(y) < _LEAST_ROWS or errors.square().mean() < _GOOD_ENOUGH:
        return exact
    splits = Splitter(np.arange(len(rows))).partition(int(torch.randint(2**31, ())), min(_FOLDS, untrained.num_members))
    count, folds = len(splits), torch.empty_like(rows)
    for fold, split in enumerate(splits):
        folds[split.held_out.tolist()] = fold
    columns = centred.new_zeros(count, len(y), 2)
    columns[..., 0] = centred
    columns[:, rows, 1] = cross_fitted(untrained, X[rows], y[rows], folds, steps, batch_size).to(y) - gp.offset
    choices = []
    for amplitude in _AMPLITUDES:
        left = centred.new_empty(len(rows), 2)  # What the GP of the other folds leaves of y, and of the members' mean.
        for fold in range(count):
            regression = Regression(gp.basis, columns[fold], gp.noise / amplitude, rows[folds != fold])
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


def with_extremes_repeated(gp: ExactGP, y: Tensor) -> Tensor:
    """The positions of all rows, with copies of those in the peaks and troughs, where an optimiser will look.

    Those are found from the other rows' outcomes. A row's own would favour large noise, and so bias the members.
    """
    expected = y - Regression(gp.basis, (y - gp.offset).unsqueeze(-1), gp.noise).leave_one_out()[0][:, 0]
    squares = ((expected - y.mean()) / y.std().clamp_min(1e-12)).square()
    return torch.repeat_interleave((1 + squares / 2).clamp_max(_MOST_COPIES).long())


def inflation(choice: Choice, gp: ExactGP, root: Tensor | None, noise: Tensor) -> float:
    """The factor on q's covariance that suits the held-out rows. ``root`` is any members' at all rows, n×K."""
    variances = max(choice.amplitude, LEAST_VARIANCE) * choice.variances
    if root is not None:
        spread = Regression(gp.basis, root, gp.noise / choice.amplitude, choice.rows).leave_one_out()[0]
        variances = variances + choice.member_weight**2 * spread.square().sum(-1)
    least = LEAST_INFLATION
    if choice.member_weight and gp.basis.left_out.mean() > choice.variances.mean() / 2:
        least /= 20  # What the stored rows leave out of the prior is no uncertainty, as the members saw the others.
    return _calibrated(choice.errors, variances, noise[choice.rows], least) if len(noise) >= _LEAST_ROWS else least


def rare_amplitude(choice: Choice, gp: ExactGP, y: Tensor, noise: Tensor) -> float:
    """The factor on the prior's conditional variance at which it holds the held-out rows in peaks and troughs.

    They are too few to move `inflation`, but their errors are the largest, and an optimiser looks at little else.
    """
    rare = rarity(y[choice.rows] - choice.errors - gp.offset, gp.basis.variance) > 0.5
    if rare.sum() < _LEAST_RARE_ROWS:
        return 1.0
    variances = choice.variances[rare]  # The least explained rows count most: a peak's top is where few lie.
    return _calibrated(choice.errors[rare], variances, noise[choice.rows][rare], 1.0, weight=variances)


def _calibrated(errors: Tensor, variances: Tensor, noise: Tensor, least: float, weight: Tensor | None = None) -> float:
    """The factor on ``variances`` that the package's calibration finds for these errors."""
    likelihood = FixedNoiseGaussianLikelihood(torch.ones_like(noise))  # The rows' own noise takes the place of this.
    marginals = Marginals(torch.zeros_like(errors).view(1, -1, 1), diag=variances.unsqueeze(-1))
    held_out = held_out_from(likelihood, marginals, errors, weight, noise=noise)
    return solve_calibration(likelihood, [held_out], least_scale=least)[0]["variance_scale"]
