"""Whether the rows that `partial_fit` gets still suit the last calibration."""

from typing import NamedTuple

import numpy as np
import scipy.stats
import torch

from ..likelihoods.packed import Observed, is_exposed
from .distribution import TargetDistribution
from .predictor import Predictor
from .sample import Sample

MAX_GROWTH = 1.25  # All fresh fits of a stream then cost at most five times the last one.
_FALSE_ALARMS = 0.005


class Surprise(NamedTuple):
    """How the targets that came after a calibration fell in the predictions that were made before they were learned.

    Under a calibrated model a target's rank in its prediction is uniform, so its normal score z is standard normal.

    Attributes:
        fitted: The rows that had been seen at that calibration.
        targets: How many came since.
        shift: The sum of their z.
        spread: The sum of their z² − 1.
    """

    fitted: int
    targets: int = 0
    shift: float = 0.0
    spread: float = 0.0

    def after(self, below: np.ndarray, up_to: np.ndarray) -> "Surprise":
        """With more targets, given the chance of a value below each and of one up to it. Ties are broken at random."""
        order = np.lexsort([below.ravel(), up_to.ravel()])
        ranks = np.random.default_rng(self.targets).random(len(order)) * (up_to - below).ravel()[order]
        z = scipy.stats.norm.ppf((below.ravel()[order] + ranks).clip(1e-5, 1 - 1e-5))
        return Surprise(
            self.fitted, self.targets + len(z), self.shift + z.sum().item(), self.spread + (z @ z).item() - len(z)
        )

    def is_stale(self, seen: int) -> bool:
        """Whether the calibration cannot be trusted any longer."""
        statistic = (self.shift**2 + self.spread**2 / 2) / max(self.targets, 1)
        return seen >= MAX_GROWTH * self.fitted or bool(statistic > scipy.stats.chi2.isf(_FALSE_ALARMS, 2))

    def variance_ratio(self, seen: int) -> float:
        """The mean z² of all rows, if that of the calibrated ones is 1."""
        return 1 + self.spread / max(self.targets, 1) * (seen - self.fitted) / seen


@torch.no_grad()
def ranks_of(predictor: Predictor, rows: Sample) -> tuple[np.ndarray, np.ndarray]:
    """The predicted chance of a target below each of these, and of one up to it. Classes rank by their probability."""
    if not predictor.families:
        probs = torch.cat([predictor.classes(part).probs for part in predictor.in_chunks(rows.x)]).cpu().numpy()
        own = probs[np.arange(len(probs)), rows.y, None]
        return (probs * (probs < own)).sum(1), (probs * (probs <= own)).sum(1)
    low, high, exposure = (part.numpy() for part in Observed.of(rows.y))
    distribution = TargetDistribution.of(predictor, rows.x, exposure if is_exposed(rows.y) else None)
    below, up_to = (distribution.cdf(y).cpu().numpy() for y in (np.nextafter(low, -np.inf), low))
    return below, np.where(high.reshape(below.shape) == np.inf, 1, up_to)
