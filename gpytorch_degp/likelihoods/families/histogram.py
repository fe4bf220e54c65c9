"""What a target's histogram shows: a point mass at a limit, or several modes."""

import math
from itertools import pairwise

import numpy as np
import scipy

MIN_ROWS = 30
"""Fewer say too little about the support."""
_MIN_SHARING = 10  # The fewest rows behind a limit or a mode, which are stored.
_MIN_MISSING = 10
_MAX_MODES, _MIN_MODE_SHARE, _BANDWIDTH = 3, 0.05, 0.15


def is_whole(y: np.ndarray) -> bool:
    return bool((y == y.round()).all())


def guessed_limits(y: np.ndarray) -> tuple[float, float]:
    """The smallest and the largest value if a limit seems to hold targets there, and otherwise −∞ and ∞.

    Zeros are left to the families, which have several ways to explain them.
    """
    values, counts = np.unique(y, return_counts=True)
    if len(y) < MIN_ROWS or len(values) < 3:
        return -math.inf, math.inf
    steps = is_whole(y) and np.ptp(y) == len(values) - 1 and not _is_even(counts)
    return (
        float(values[0]) if values[0] != 0 and _is_limit(counts, steps) else -math.inf,
        float(values[-1]) if _is_limit(counts[::-1], steps) else math.inf,
    )


def _is_even(counts: np.ndarray) -> bool:
    """Whether all values are about equally common, as when the inputs were sampled evenly and simply end there.

    Rounding may leave each end as little as half its share.
    """
    expected = np.full(len(counts), counts[1:-1].mean())
    expected[[0, -1]] = counts[[0, -1]].clip(expected[0] / 2, expected[0])
    return bool(scipy.stats.chi2.sf(np.sum((counts - expected) ** 2 / expected), len(counts) - 1) > 1e-3)


def _is_limit(counts: np.ndarray, steps: bool) -> bool:
    """Whether the first value is far more common than its neighbours, or on a scale without gaps, whether the next
    value would have been seen many times if the counts went on falling as they do."""
    if counts[0] < max(_MIN_SHARING, 0.01 * counts.sum()):
        return False
    usual = counts[1:6].max()
    return bool(counts[0] > 2 * usual + 3 * math.sqrt(usual) or (steps and counts[0] ** 2 > _MIN_MISSING * counts[1]))


def modes_of(z: np.ndarray, cell: float, at_least: int) -> list[list[float]] | None:
    """`Family.modes` for the groups that deep valleys part in standardised values, which are ``cell`` apart."""
    cuts = _valleys(z, cell) if len(z) >= 3 * MIN_ROWS and np.ptp(z) > 0 else []
    if not cuts and at_least < 2:
        return None
    if len(z) < 4:
        return [[0.0, -0.5, 0.0], [0.0, 0.5, 0.0]]
    z, modes, earlier = np.sort(z), [], 0
    for group in np.split(z, np.searchsorted(z, cuts) if cuts else [len(z) // 2]):
        odds = math.log(len(group) / earlier) if earlier else 0.0
        modes.append([odds, float(group.mean()), math.log(group.var() + _BANDWIDTH**2)])
        earlier += len(group)
    return modes


def _valleys(z: np.ndarray, cell: float) -> list[float]:
    heights, edges = np.histogram(z, 128)
    width = max(_BANDWIDTH, cell) / (edges[1] - edges[0])
    density = scipy.ndimage.gaussian_filter1d(heights.astype(float), min(width, 128), mode="constant")
    peaks, found = scipy.signal.find_peaks(np.pad(density, 1), prominence=0)
    clear = found["prominences"] > 0.5 * density[peaks - 1]
    peaks = list(peaks[clear] - 1)
    while len(peaks) > 1:
        cuts = [first + int(density[first:second].argmin()) for first, second in pairwise(peaks)]
        sizes = np.add.reduceat(heights, [0, *cuts])
        if len(peaks) <= _MAX_MODES and sizes.min() >= max(_MIN_SHARING, _MIN_MODE_SHARE * len(z)):
            return edges[cuts].tolist()
        peaks.pop(int(sizes.argmin()))
    return []
