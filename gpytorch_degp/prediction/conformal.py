"""Split-conformal intervals and sets."""

import math
import warnings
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

    _labels: Any = None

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
            self._labels = y
        elif isinstance(prediction, ClassificationPrediction):
            log_probs, labels = prediction.outcomes(y)
            self._labels = _check_hard(labels)
            self._scores["sets"] = -log_probs.gather(-1, self._labels.unsqueeze(-1)).squeeze(-1)
        if not self._scores:
            raise TypeError(f"Expected a prediction, as returned by predict, got {type(prediction).__name__}.")
        if "sets" in self._scores:
            self._labels = self._labels.gather(0, self._scores["sets"].argsort(0))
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

    def sets(self, prediction: ClassificationPrediction, level: float = 0.95, *, by_class: bool = False) -> Tensor:
        """A mask of the classes in each row's set, shaped as ``probs``. A set can be empty.

        For labels it is n×L×2, and says of each whether "absent" and "present" are in its set.

        Args:
            prediction: `predict` on the new rows.
            level: The share of rows whose set holds their class.
            by_class: Whether that must hold among the rows of each class, and not only on average. A class with too
                few calibration rows for the level is then in every set, with a warning.
        """
        threshold = self._threshold(prediction, ClassificationPrediction, "sets", level).unsqueeze(-1)
        if by_class:
            threshold = self._class_thresholds(prediction.outcome_log_probs.shape[-1], level)
        return torch.le(-prediction.outcome_log_probs, threshold).movedim(-1, prediction.class_dim)

    def _class_thresholds(self, classes: int, level: float) -> Tensor:
        if self._labels is None:
            raise ValueError("This object was pickled without its labels, which by_class needs. Calibrate it again.")
        own = (self._scores["sets"].where(self._labels == label, math.nan) for label in range(classes))
        thresholds = torch.stack([_quantile(scores.sort(0).values, level) for scores in own], -1)
        if (scarce := thresholds.isnan()).any():
            warnings.warn(
                f"A level of {level} needs at least {_rows_needed(level)} calibration rows of each class. The classes "
                f"at the positions {scarce.nonzero().squeeze(-1).tolist()} have fewer, and so are in every set.",
                stacklevel=3,
            )
        return thresholds.masked_fill(scarce, math.inf)

    def _threshold(self, prediction: Prediction, kind: Any, name: str, level: float) -> Tensor:
        if not isinstance(prediction, kind) or name not in self._scores:
            raise TypeError("Use interval() with regression predictions and sets() with classification ones.")
        scores = self._scores[name]
        if (threshold := _quantile(scores, check_fraction("level", level))).isnan().any():
            raise ValueError(
                f"A level of {level} needs at least {_rows_needed(level)} calibration rows, "
                f"got {int((scores == scores).sum(0).min())}."
            )
        return threshold


def _quantile(scores: Tensor, level: float) -> Tensor:
    """The ⌈(n + 1)·level⌉th of each column's n sorted scores, which NaNs may follow. It is NaN if they are too few."""
    ranks = (((scores == scores).sum(0, keepdim=True) + 1).double() * level - 1e-9).ceil().long()
    return torch.cat([scores, scores.new_full((1, *scores.shape[1:]), math.nan)]).gather(0, ranks - 1)[0]


def _rows_needed(level: float) -> int:
    return math.ceil((level - 1e-9) / (1 - level))


def _check_hard(labels: Tensor) -> Tensor:
    if not labels.is_floating_point():
        return labels
    if (labels.amax(-1) < 1).any():
        raise ValueError("Expected one true class for each calibration row, got soft labels.")
    return labels.argmax(-1)
