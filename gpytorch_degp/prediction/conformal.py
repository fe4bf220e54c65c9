"""Split-conformal intervals and sets."""

import math

import torch
from torch import Tensor

from .._checks import check_fraction, match_targets
from .classification import ClassificationPrediction
from .predict import Prediction
from .regression import RegressionPrediction


class SplitConformal:
    """Intervals and sets that cover at least ``level`` of the targets, however wrong the model is.

    The guarantee is on average over rows, and needs calibration rows that were not used in `fit` and
    are exchangeable with the new ones. The score is |y − mean| / stddev for each target, so intervals
    keep their varying widths, and −log p(y) for classes.

    Args:
        prediction: `predict` on the calibration rows.
        y: Their targets.

    Example:
        >>> conformal = SplitConformal(predict(model, likelihood, x_held_out), y_held_out)
        >>> lower, upper = conformal.interval(predict(model, likelihood, x_new), 0.9)
    """

    def __init__(self, prediction: Prediction, y: Tensor) -> None:
        self._kind = type(prediction)
        if isinstance(prediction, RegressionPrediction):
            scores = (match_targets(y, prediction.mean) - prediction.mean).abs() / prediction.stddev
        else:
            scores = -prediction.log_prob(y)
        self._scores = scores.sort(0).values

    def interval(self, prediction: RegressionPrediction, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper end for each row and target."""
        half_width = self._threshold(prediction, RegressionPrediction, level) * prediction.stddev
        return prediction.mean - half_width, prediction.mean + half_width

    def sets(self, prediction: ClassificationPrediction, level: float = 0.95) -> Tensor:
        """An n×C mask of the classes in each row's set. A set can be empty."""
        threshold = self._threshold(prediction, ClassificationPrediction, level)
        return torch.le(-prediction.log_probs, threshold)

    def _threshold(self, prediction: Prediction, kind: type, level: float) -> Tensor:
        if not isinstance(prediction, kind) or self._kind is not kind:
            raise TypeError("Use interval() with regression predictions and sets() with classification ones.")
        count = len(self._scores)
        rank = math.ceil((count + 1) * check_fraction("level", level) - 1e-9)
        if rank > count:
            raise ValueError(
                f"A level of {level} needs at least {math.ceil((level - 1e-9) / (1 - level))} calibration rows, "
                f"got {count}."
            )
        return self._scores[rank - 1]
