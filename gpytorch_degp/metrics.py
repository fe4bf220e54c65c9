"""Scores for what `predict` returns, whatever the method. Scores are floats; curves are pairs of tensors.

Missing and ignored targets are left out. For dense outputs each position counts as a row. For several labels, NLL is
that of a whole row, and the other scores count each label on its own. Ordered classes take the scores of both tasks.
"""

from dataclasses import replace

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from ._internal.checks import check_count, check_rows
from .prediction import ClassificationPrediction, OrdinalPrediction, RegressionPrediction
from .prediction.checks import check_kind, per_row

__all__ = [
    "accuracy",
    "auroc",
    "brier_score",
    "coverage",
    "crps",
    "error_vs_uncertainty",
    "expected_calibration_error",
    "mutual_information",
    "nll",
    "reliability_curve",
    "rmse",
]

Numeric = RegressionPrediction | OrdinalPrediction

_GOLDEN = (5**0.5 - 1) / 2
_CRPS_NODES, _CRPS_STEPS = 128, 256
_CRPS_REACH = 6.0  # sinh 6 is 200 standard deviations.


def nll(prediction: RegressionPrediction | ClassificationPrediction, y: Tensor) -> float:
    """The mean negative log predictive density of a row, or of a position of dense outputs, in nats."""
    check_kind(prediction, RegressionPrediction, ClassificationPrediction)
    log_probs = prediction.log_prob(y).double()
    return -log_probs[prediction.has_targets(y)].mean().item()


def rmse(prediction: Numeric, y: Tensor) -> float:
    """The root mean squared error of the predictive mean, over all rows and targets."""
    y, present = _targets(prediction, y)
    return (y - prediction.mean)[present].square().mean().sqrt().item()


def crps(prediction: Numeric, y: Tensor) -> float:
    """The mean continuous ranked probability score, ∫ (F(z) − [z ≥ y])² dz, in the targets' units.

    It integrates the predictive distribution itself, not a normal with the same moments. A prediction that has its
    own ``crps(y)`` supplies the score of each target.
    """
    given, (y, present) = y, _targets(prediction, y)
    if isinstance(prediction, RegressionPrediction) and prediction.crps is not None:
        return torch.as_tensor(prediction.crps(given)).double().expand(y.shape)[present].mean().item()
    support = prediction.support
    mean, stddev = prediction.mean.double().nan_to_num(0), prediction.stddev.double().nan_to_num(1)
    total = torch.zeros_like(y)
    if support.whole:  # F is a staircase, so the first steps are summed exactly.
        start = torch.minimum(prediction.quantile(1e-6).double().nan_to_num(0), y.floor())
        end = torch.maximum(prediction.quantile(1 - 1e-6).double().nan_to_num(0), y.ceil())
        for offset in range(int(min((end - start).max().item(), _CRPS_STEPS))):
            total += (prediction.cdf(start + offset) - (start + offset >= y).double()).square()
        if (end - start).max() <= _CRPS_STEPS:
            return total[present].mean().item()
        support = replace(support, lower=start + _CRPS_STEPS)  # type: ignore[arg-type]
    # With z = mean + stddev·sinh t, a few nodes cover both the centre and heavy tails.
    lower, upper = (((end - mean) / stddev).asinh() for end in (support.lower, support.upper))
    jump = ((y - mean) / stddev).asinh()
    jump = torch.maximum(jump, lower) if support.whole else jump
    ends = torch.maximum(lower, jump.clamp_max(-_CRPS_REACH)), torch.minimum(upper, jump.clamp_min(_CRPS_REACH))
    for step, end in enumerate((torch.minimum(ends[0], jump), torch.maximum(ends[1], jump))):
        half = (end - jump) / 2
        for node, weight in zip(*np.polynomial.legendre.leggauss(_CRPS_NODES), strict=True):
            t = jump + half * (1 + node)
            gap = prediction.cdf(mean + stddev * t.sinh()) - step
            total += weight * half.abs() * stddev * t.cosh() * gap.square()
    return total[present].mean().item()


def coverage(prediction: Numeric, y: Tensor, level: float = 0.95) -> float:
    """The share of targets inside the central interval of this level."""
    y, present = _targets(prediction, y)
    lower, upper = prediction.interval(level)
    return ((lower <= y) & (y <= upper))[present].double().mean().item()


def accuracy(prediction: ClassificationPrediction, y: Tensor) -> float:
    """The share of rows, positions or single labels whose most probable class is right."""
    return _top_class(prediction, y)[1].mean().item()


def brier_score(prediction: ClassificationPrediction, y: Tensor) -> float:
    """The mean squared distance from the one-hot label, summed over classes: 0 to 2.

    For two classes, scikit-learn's default is half of this.
    """
    check_kind(prediction, ClassificationPrediction)
    log_probs, labels = prediction.outcomes(y)
    shares = labels if labels.is_floating_point() else torch.nn.functional.one_hot(labels, log_probs.shape[-1])
    return (log_probs.detach().double().exp() - shares).square().sum(-1).mean().item()


def expected_calibration_error(prediction: ClassificationPrediction, y: Tensor, *, num_bins: int = 15) -> float:
    """The mean gap between the top class's probability and its accuracy, over equal-width bins."""
    confidence, correct, share = _confidence_bins(prediction, y, num_bins)
    return (share * (confidence - correct).abs()).sum().item()


def reliability_curve(
    prediction: RegressionPrediction | ClassificationPrediction, y: Tensor, *, num_bins: int = 15
) -> tuple[Tensor, Tensor]:
    """Claimed and observed frequencies, which are equal for a calibrated model.

    For regression: ``num_bins`` + 1 levels from 0 to 1, and the coverage of each central interval.
    For classification: the mean confidence and the accuracy in each bin that is not empty.
    """
    check_kind(prediction, RegressionPrediction, ClassificationPrediction)
    if isinstance(prediction, ClassificationPrediction):
        return _confidence_bins(prediction, y, num_bins)[:2]
    y, present = _targets(prediction, y)
    below = prediction.cdf(y).double()
    if prediction.support.whole or not prediction.support.is_real_line:
        # A value with a probability of its own covers a range of levels. Spread the rows evenly over it.
        before = prediction.cdf(y - 0.5 if prediction.support.whole else y.nextafter(y - 1)).double()
        below = torch.lerp(before, below, (torch.arange(y.numel()).to(y).view(y.shape) + 0.5) * _GOLDEN % 1)
    smallest_level = (2 * below[present].cpu() - 1).abs()
    levels = torch.linspace(0, 1, check_count("num_bins", num_bins) + 1, dtype=torch.float64)
    return levels, (smallest_level <= levels.unsqueeze(-1)).double().mean(-1)


def auroc(familiar: Tensor, unfamiliar: Tensor) -> float:
    """The chance that an unfamiliar input is more uncertain than a familiar one.

    Args:
        familiar: Each familiar row's uncertainty, such as ``mutual_information`` or ``epistemic_variance``.
        unfamiliar: The same for rows unlike the training data.
    """
    familiar, unfamiliar = per_row("familiar", familiar), per_row("unfamiliar", unfamiliar)
    labels = torch.cat([torch.zeros_like(familiar), torch.ones_like(unfamiliar)])
    return float(roc_auc_score(labels, torch.cat([familiar, unfamiliar])))


def mutual_information(probs: Tensor) -> Tensor:
    """Each row's epistemic uncertainty (Eq. 17), from the class probabilities of S functions, S×n×C.

    A `ClassificationPrediction` has this as an attribute. The function is for samples from elsewhere.
    """
    probs = check_rows("probs", probs).double()
    if probs.dim() != 3 or (probs < 0).any() or ((probs.sum(-1) - 1).abs() > 1e-3).any():
        raise ValueError(
            f"Expected probabilities of shape S×n×C that sum to 1 over the classes, got shape {tuple(probs.shape)} "
            f"with values from {probs.min():.3g} to {probs.max():.3g}. For logits, pass logits.softmax(-1)."
        )
    return (torch.special.entr(probs.mean(0)) - torch.special.entr(probs).mean(0)).sum(-1).clamp_min(0)


def error_vs_uncertainty(errors: Tensor, uncertainty: Tensor, *, num_thresholds: int = 101) -> tuple[Tensor, Tensor]:
    """The paper's curve: thresholds τ from 0 to 1, and the mean error of the rows with uncertainty ≤ τ.

    Args:
        errors: Each row's error, such as ``probs.argmax(-1) != y``. The paper counts unfamiliar rows as wrong.
        uncertainty: Each row's uncertainty. It is rescaled to span 0 to 1.
        num_thresholds: Points on the curve.
    """
    errors, uncertainty = per_row("errors", errors), per_row("uncertainty", uncertainty)
    if len(errors) != len(uncertainty):
        raise ValueError(f"Expected an uncertainty for each of {len(errors)} errors, got {len(uncertainty)}.")
    uncertainty, order = (uncertainty - uncertainty.min()).sort()
    if uncertainty[-1] > 0:
        uncertainty = uncertainty / uncertainty[-1]
    thresholds = torch.linspace(0, 1, check_count("num_thresholds", num_thresholds, minimum=2), dtype=torch.float64)
    kept = torch.searchsorted(uncertainty, thresholds, right=True)
    return thresholds, errors[order].cumsum(0)[kept - 1] / kept


def _confidence_bins(prediction: ClassificationPrediction, y: Tensor, num_bins: int) -> tuple[Tensor, Tensor, Tensor]:
    """The mean confidence, the accuracy and the share of rows in each bin that is not empty."""
    confidence, correct = _top_class(prediction, y)
    bins = (confidence * check_count("num_bins", num_bins)).long().clamp_max(num_bins - 1)
    _, bins, counts = bins.unique(return_inverse=True, return_counts=True)
    return bins.bincount(confidence) / counts, bins.bincount(correct) / counts, counts.double() / len(correct)


def _top_class(prediction: ClassificationPrediction, y: Tensor) -> tuple[Tensor, Tensor]:
    """For each target, the probability of the most probable class and how far that class is right."""
    check_kind(prediction, ClassificationPrediction)
    log_probs, labels = (part.detach().cpu() for part in prediction.outcomes(y))
    confidence, guess = log_probs.exp().double().max(-1)
    correct = labels.gather(-1, guess.unsqueeze(-1)).squeeze(-1) if labels.is_floating_point() else labels == guess
    return confidence, correct.double()


def _targets(prediction: Numeric, y: Tensor) -> tuple[Tensor, Tensor]:
    """The targets with 0 for the missing ones, and a mask of the others."""
    check_kind(prediction, RegressionPrediction, OrdinalPrediction)
    y = prediction.targets(y)
    return y.nan_to_num(0), ~y.isnan()
