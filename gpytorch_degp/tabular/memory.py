"""What `partial_fit` remembers between calls, and when that calls for a fresh fit."""

from typing import NamedTuple

import numpy as np
import scipy.stats

from .sample import Sample

_MAX_GROWTH = 1.25  # All fresh fits of a stream then cost at most five times the last one.
_FALSE_ALARMS = 0.005


def reservoir(sample: Sample, new: int, seen: int, size: int, seed: int) -> Sample:
    """At most ``size`` rows that stay a uniform sample of the ``seen`` ones, of which the last ``new`` are new."""
    if len(sample.x) <= size:
        return sample
    old, generator = len(sample.x) - new, np.random.default_rng([seed, seen])
    fresh = min(max(generator.binomial(size, min(1.0, new / seen)), size - old), new)
    earlier = generator.choice(old, size - fresh, replace=False)
    return sample.take(np.append(earlier, old + generator.choice(new, fresh, replace=False)))


class Evidence(NamedTuple):
    """How the targets that came after a fresh fit fell in the predictions that were made before they were learned.

    Under a calibrated model a target's rank in its prediction is uniform, so its normal score z is standard normal.

    Attributes:
        fitted: The rows that had been seen at that fit.
        targets: How many came since.
        shift: The sum of their z.
        spread: The sum of their z² − 1.
    """

    fitted: int
    targets: int = 0
    shift: float = 0.0
    spread: float = 0.0

    def after(self, below: np.ndarray, up_to: np.ndarray) -> "Evidence":
        """With more targets, given the chance of a value below each and of one up to it. Ties are broken at random."""
        order = np.lexsort([below.ravel(), up_to.ravel()])
        ranks = np.random.default_rng(self.targets).random(len(order)) * (up_to - below).ravel()[order]
        z = scipy.stats.norm.ppf((below.ravel()[order] + ranks).clip(1e-5, 1 - 1e-5))
        return Evidence(
            self.fitted, self.targets + len(z), self.shift + z.sum().item(), self.spread + (z @ z).item() - len(z)
        )

    def is_stale(self, seen: int) -> bool:
        """Whether the fit's calibration cannot be trusted any longer."""
        surprise = (self.shift**2 + self.spread**2 / 2) / max(self.targets, 1)
        return seen >= _MAX_GROWTH * self.fitted or bool(surprise > scipy.stats.chi2.isf(_FALSE_ALARMS, 2))
