"""Scores for what `predict` returns, whatever the method. Scores are floats; curves are pairs of tensors."""

from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor

from ._checks import check_count, check_rows, match_labels, match_targets, require
from .prediction import ClassificationPrediction, RegressionPrediction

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

_CRPS_NODES = 128
_CRPS_REACH = 6.0  # sinh 6 is 200 standard deviations.


def nll(prediction: RegressionPrediction | ClassificationPrediction, y: Tensor) -> float:
    """The mean negative log predictive density of a row, in nats."""
    _check_kind(prediction, RegressionPrediction, ClassificationPrediction)
    return -prediction.log_prob(y).double().mean().item()


def rmse(prediction: RegressionPrediction, y: Tensor) -> float:
    """The root mean squared error of the predictive mean, over all rows and targets."""
    return gpytorch.metrics.mean_squared_error(prediction, _targets(prediction, y)).mean().sqrt().item()


def crps(prediction: RegressionPrediction, y: Tensor) -> float:
    """The mean continuous ranked probability score, ∫ (F(z) − [z ≥ y])² dz, in the targets' units.

    It integrates the predictive distribution itself, not a normal with the same moments.
    """
    y, mean, stddev = _targets(prediction, y), prediction.mean.double(), prediction.stddev.double()
    # With z = mean + stddev·sinh t, a few nodes cover both the centre and heavy tails.
    jump = ((y - mean) / stddev).asinh()
    total = torch.zeros_like(y)
    for step, end in ((0.0, jump.clamp_max(-_CRPS_REACH)), (1.0, jump.clamp_min(_CRPS_REACH))):
        half = (end - jump) / 2
        for node, weight in zip(*np.polynomial.legendre.leggauss(_CRPS_NODES), strict=True):
            t = jump + half * (1 + node)
            total += weight * half.abs() * t.cosh() * (prediction.cdf(mean + stddev * t.sinh()) - step).square()
    return (total * stddev).mean().item()


def coverage(prediction: RegressionPrediction, y: Tensor, level: float = 0.95) -> float:
    """The share of targets inside the central interval of this level."""
    y = _targets(prediction, y)
    lower, upper = prediction.interval(level)
    return ((lower <= y) & (y <= upper)).double().mean().item()


def accuracy(prediction: ClassificationPrediction, y: Tensor) -> float:
    """The share of rows whose most probable class is right."""
    return (_labels(prediction, y) == prediction.log_probs.argmax(-1)).double().mean().item()


def brier_score(prediction: ClassificationPrediction, y: Tensor) -> float:
    """The mean squared distance from the one-hot label, summed over classes: 0 to 2. Needs scikit-learn."""
    labels, probs = _labels(prediction, y).cpu(), prediction.probs.detach().double().cpu()
    one_hot = torch.nn.functional.one_hot(labels, probs.shape[-1])
    return probs.shape[-1] * float(require("sklearn.metrics", "sklearn").mean_squared_error(one_hot, probs))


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
    _check_kind(prediction, RegressionPrediction, ClassificationPrediction)
    if isinstance(prediction, ClassificationPrediction):
        return _confidence_bins(prediction, y, num_bins)[:2]
    smallest_level = (2 * prediction.cdf(y).double().flatten().cpu() - 1).abs()
    levels = torch.linspace(0, 1, check_count("num_bins", num_bins) + 1, dtype=torch.float64)
    return levels, (smallest_level <= levels.unsqueeze(-1)).double().mean(-1)


def auroc(familiar: Tensor, unfamiliar: Tensor) -> float:
    """The chance that an unfamiliar input is more uncertain than a familiar one. Needs scikit-learn.

    Args:
        familiar: Each familiar row's uncertainty, such as ``mutual_information`` or ``epistemic_variance``.
        unfamiliar: The same for rows unlike the training data.
    """
    familiar, unfamiliar = _per_row("familiar", familiar), _per_row("unfamiliar", unfamiliar)
    labels = torch.cat([torch.zeros_like(familiar), torch.ones_like(unfamiliar)])
    return float(require("sklearn.metrics", "sklearn").roc_auc_score(labels, torch.cat([familiar, unfamiliar])))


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
    errors, uncertainty = _per_row("errors", errors), _per_row("uncertainty", uncertainty)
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
    labels = _labels(prediction, y).cpu()
    confidence, guess = prediction.probs.detach().double().cpu().max(-1)
    bins = (confidence * check_count("num_bins", num_bins)).long().clamp_max(num_bins - 1)
    _, bins, counts = bins.unique(return_inverse=True, return_counts=True)
    correct = (guess == labels).double()
    return bins.bincount(confidence) / counts, bins.bincount(correct) / counts, counts.double() / len(labels)


def _check_kind(prediction: Any, *kinds: type) -> None:
    if not isinstance(prediction, kinds):
        names = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"Expected a {names}, as returned by predict, got {type(prediction).__name__}.")


def _targets(prediction: RegressionPrediction, y: Tensor) -> Tensor:
    _check_kind(prediction, RegressionPrediction)
    return match_targets(y, prediction.mean.double())


def _labels(prediction: ClassificationPrediction, y: Tensor) -> Tensor:
    _check_kind(prediction, ClassificationPrediction)
    log_probs = prediction.log_probs
    return match_labels(y, log_probs.shape[:1], log_probs.shape[1]).to(log_probs.device)


def _per_row(name: str, values: Tensor) -> Tensor:
    values = check_rows(name, values)
    if values.numel() != len(values):
        raise ValueError(f"Expected {name} to hold one number for each row, got shape {tuple(values.shape)}.")
    return values.detach().double().flatten().cpu()
