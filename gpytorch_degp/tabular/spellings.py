"""Whether spellings that look alike, such as ``Ayr`` and ``AYR`` or ``Aa`` and ``AA``, stand for different things.

Nothing in the text says so: "no", "No" and "NO" have the form of the genotypes "aa", "Aa" and "AA". The rows do. If
the spellings were typed at random, they say nothing of the target, and merging them loses nothing.
"""

import string
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import scipy.stats

from .cells import pandas
from .frames import Values

SIGNIFICANCE = 1e-3


class Outcomes:
    """What the training rows can show of a column's spellings.

    Args:
        signal: Their centred targets, n×T.
        columns: The table's columns.
    """

    def __init__(self, signal: np.ndarray, columns: Sequence[Values]) -> None:
        self.signal, self._columns = signal, columns

    def p_value(self, groups: np.ndarray, spellings: np.ndarray) -> float:
        """Of the hypothesis that a row's spelling changes neither the targets' mean, their spread nor a slope."""
        rows = _contested(groups, spellings)
        if not rows.any():
            return 1.0
        signal = self.signal[rows]
        tested = signal, np.abs(signal), signal[:, :1] * self._sides[rows]
        return min(p_value(groups[rows], spellings[rows], values) for values in tested)

    @cached_property
    def _sides(self) -> np.ndarray:
        """On which side of its median each row lies, in each column of numbers."""
        numbers = pandas.DataFrame(numbers_in(self._columns, len(self.signal)))
        return np.sign(numbers.rank(pct=True) - 0.5).fillna(0).to_numpy()


def numbers_in(columns: Iterable[Values], count: int) -> np.ndarray:
    """The columns whose type is numeric, ``count``×d."""
    return np.column_stack([np.empty((count, 0)), *(c.array for c in columns if c.array.dtype.kind in "biuf")])


def p_value(groups: np.ndarray, spellings: np.ndarray, values: np.ndarray) -> float:
    """A Kruskal-Wallis test that within each group of rows, the n×d values are alike under all spellings.

    The groups' statistics are summed, and the smallest of the d p-values gets Bonferroni's correction.
    """
    if not (freedom := len(pandas.unique(spellings)) - len(pandas.unique(groups))) or not values.shape[1]:
        return 1.0
    ranks = pandas.DataFrame(values).groupby(groups).rank()
    scores = (ranks - ranks.groupby(groups).transform("mean")) / ranks.groupby(groups).transform("std")
    by_spelling = scores.groupby(spellings)
    statistic = (by_spelling.sum() ** 2 / by_spelling.count()).sum().max()
    return values.shape[1] * float(scipy.stats.chi2.sf(statistic, freedom))


def has_mixed_case(text: str) -> bool:
    """Whether its capitals follow none of the ways in which people type a word, as in ``mW`` or ``aaBb``."""
    return text not in (text.lower(), text.upper(), text.capitalize(), string.capwords(text))


def _contested(groups: np.ndarray, spellings: np.ndarray) -> np.ndarray:
    """The rows of the groups that have several spellings. The group -1 is left out."""
    several = pandas.Series(spellings).groupby(groups).transform("nunique").to_numpy() > 1
    return several & (groups >= 0)
