"""Split-conformal intervals and sets."""

import math
from typing import Any

import torch
from torch import Tensor

from .._internal.checks import check_fraction
from .classification import ClassificationPrediction, MultiLabelPrediction, OrdinalPrediction
from .predict import Prediction
from .regression import RegressionPrediction


class SplitConformal:
    """Intervals and sets that cover at least ``level`` of the targets, however wrong the model is.

    The guarantee is on average over rows, and needs calibration rows that were not used in `fit` and
    are exchangeable with the new ones. The score is |y − mean| / stddev for each target, so intervals
    keep their varying widths, and −log p(y) for classes and for each label. Dense outputs pool their
    positions, which are not exchangeable, so for them the level is an aim and not a guarantee.

    Args:
        prediction: `predict` on the calibration rows.
        y: Their targets. Missing and ignored ones are left out.

    Example:
        >>> held_out = ClassificationPrediction(torch.tensor([[0.8, 0.2]] * 9).log(), torch.zeros(9))
        >>> SplitConformal(held_out, torch.zeros(9)).sets(held_out, 0.9)[0]
        tensor([ True, False])
    """

    def __init__(self, prediction: Prediction, y: Tensor) -> None:
        self._scores: dict[str, Tensor] = {}
        if isinstance(prediction, RegressionPrediction | OrdinalPrediction):
            scores = (prediction.targets(y).to(prediction.mean) - prediction.mean).abs() / prediction.stddev
            self._scores["interval"] = scores if scores.dim() == 2 else scores.flatten()
        if isinstance(prediction, MultiLabelPrediction) and prediction.log_probs.dim() == 2:
            present = prediction.outcome_log_probs
            y = torch.as_tensor(y).to(present).reshape(present.shape[:-1])
            _check_hard(prediction.outcomes(y)[1])
            self._scores["sets"] = -torch.where(y == 1, present[..., 1], present[..., 0]).where(y == y, math.nan)
        elif isinstance(prediction, ClassificationPrediction):
            log_probs, labels = prediction.outcomes(y)
            self._scores["sets"] = -log_probs.gather(-1, _check_hard(labels).unsqueeze(-1)).squeeze(-1)
        if not self._scores:
            raise TypeError(f"Expected a prediction, as returned by predict, got {type(prediction).__name__}.")
        self._scores = {name: scores.sort(0).values for name, scores in self._scores.items()}  # NaN goes last.

    def interval(
        self, prediction: RegressionPrediction | OrdinalPrediction, level: float = 0.95
    ) -> tuple[Tensor, Tensor]:
        """The lower and upper end for each row and target, within the values that a target can take."""
        threshold = self._threshold(prediction, RegressionPrediction | OrdinalPrediction, "interval", level)
        half_width, support = threshold * prediction.stddev, prediction.support
        lower, upper = prediction.mean - half_width, prediction.mean + half_width
        if support.whole:  # A calibration row lies exactly at the threshold, and rounding must not shut its like out.
            lower, upper = (lower - 1e-5 * half_width).ceil(), (upper + 1e-5 * half_width).floor()
            lower, upper = torch.minimum(lower, prediction.mean.round()), torch.maximum(upper, prediction.mean.round())
        return lower.clamp(support.lower, support.upper), upper.clamp(support.lower, support.upper)

    def sets(self, prediction: ClassificationPrediction, level: float = 0.95) -> Tensor:
        """A mask of the classes in each row's set, shaped as ``probs``. A set can be empty.

        For labels it is n×L×2, and says of each whether "absent" and "present" are in its set.
        """
        threshold = self._threshold(prediction, ClassificationPrediction, "sets", level)
        mask = torch.le(-prediction.outcome_log_probs, threshold.unsqueeze(-1))
        return mask.movedim(-1, prediction.class_dim)

    def _threshold(self, prediction: Prediction, kind: Any, name: str, level: float) -> Tensor:
        if not isinstance(prediction, kind) or name not in self._scores:
            raise TypeError("Use interval() with regression predictions and sets() with classification ones.")
        scores = self._scores[name]
        counts = (scores == scores).sum(0, keepdim=True)
        ranks = ((counts + 1).double() * check_fraction("level", level) - 1e-9).ceil().long()
        if (ranks > counts).any():
            raise ValueError(
                f"A level of {level} needs at least {math.ceil((level - 1e-9) / (1 - level))} calibration rows, "
                f"got {int(counts.min())}."
            )
        return scores.gather(0, ranks - 1)[0]


def _check_hard(labels: Tensor) -> Tensor:
    if not labels.is_floating_point():
        return labels
    if (labels.amax(-1) < 1).any():
        raise ValueError("Expected one true class for each calibration row, got soft labels.")
    return labels.argmax(-1)
