"""What a table's model has to know of its targets."""

from collections.abc import Sequence

import numpy as np
import scipy.stats
from gpytorch.likelihoods import Likelihood

from ..likelihoods import HeteroscedasticLikelihood, TemperedSoftmaxLikelihood
from ..likelihoods.families.family import Family

_MAX_SIGNALS = 8


def num_outputs(lineups: Sequence[Sequence[Family]]) -> int:
    """The outputs, without those for the noise, that suit each of these lists of one family a target."""
    return len(lineups[0]) * (1 + any(family.gate is not None for lineup in lineups for family in lineup))


def likelihood_for(families: Sequence[Family], outputs: int) -> Likelihood:
    """Without families, the outputs are classes."""
    if families:
        return HeteroscedasticLikelihood(outputs, heavy_tails=True)
    return TemperedSoftmaxLikelihood(outputs, num_samples=32)


def signal_of(y: np.ndarray, classes: int) -> np.ndarray:
    """A few standardised columns that stand for the targets or labels, whatever their family."""
    if classes:
        values = (y[:, None] == np.arange(classes == 2, classes)).astype(float)
    else:
        values = scipy.stats.norm.ppf(scipy.stats.rankdata(y, axis=0) / (len(y) + 1))
    values = values - values.mean(0)
    if values.shape[1] > _MAX_SIGNALS:  # A fixed projection, so that a column means the same in every fold and update.
        values = values @ np.linalg.qr(np.random.default_rng(0).normal(size=(values.shape[1], _MAX_SIGNALS)))[0]
    return values / max(values.std(), 1e-3)
