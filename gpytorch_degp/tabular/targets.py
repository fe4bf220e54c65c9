"""What a table's model has to know of its targets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.stats
import torch
from gpytorch.likelihoods import Likelihood
from sklearn.ensemble import ExtraTreesClassifier
from torch import Tensor
from torch.nn.functional import pad

from ..gp.sites import Sites
from ..likelihoods import TargetLikelihood, TemperedSoftmaxLikelihood
from ..likelihoods.families.family import Family
from ..likelihoods.families.terms import Encoded
from ..likelihoods.packed import Observed, values_of
from .effects import SitesAt

_POINT_VARIANCE = 1e-10  # Sites under so narrow a q are those of the Laplace approximation.
_MAX_SIGNALS = 8
_EXPLAINED = 0.15  # Of the errors that guessing the commonest group makes.


def num_outputs(lineups: Sequence[Sequence[Family]]) -> int:
    """The outputs, without those for the noise, that suit each of these lists of one family a target."""
    return len(lineups[0]) * max(family.num_outputs for lineup in lineups for family in lineup)


def likelihood_for(families: Sequence[Family], outputs: int) -> Likelihood:
    """Without families, the outputs are classes."""
    if families:
        return TargetLikelihood.of(families, outputs)
    return TemperedSoftmaxLikelihood(outputs, num_samples=32)


def sites_of(likelihood: Any, y: np.ndarray, weight: np.ndarray, log_noise: Tensor | None = None) -> SitesAt:
    """Of n rows with these targets and weights. ``log_noise`` is the members' there. Classes have none."""

    def sites_at(loc: Tensor) -> Sites:
        targets, weights = torch.as_tensor(y, device=loc.device), loc.new_tensor(weight).unsqueeze(1)
        if log_noise is None:
            return Sites.of_softmax(loc, targets.long(), likelihood.temperature.detach(), weights)
        return Sites.of(
            lambda mean, variance: weights * likelihood.expected_log_probs(targets, mean, variance, log_noise),
            loc,
            loc.new_tensor(_POINT_VARIANCE),
        )

    return sites_at


def light_tailed_sites_of(
    likelihood: Any, y: np.ndarray, weight: np.ndarray, log_noise: Tensor | None = None
) -> SitesAt:
    """With normal noise for targets that are `working_values`. Heavy tails would take a rare level for an outlier."""
    sites_at = sites_of(likelihood, y, weight, log_noise)
    if log_noise is None:
        return sites_at
    values = log_noise.new_tensor(working_values(likelihood.families, y))
    values = pad(values, (0, log_noise.shape[1] - values.shape[1]), value=torch.nan)
    precision, direct = (
        log_noise.new_tensor(weight).unsqueeze(1) / likelihood.noise(log_noise).detach(),
        ~values.isnan(),
    )

    def light_tailed(loc: Tensor) -> Sites:
        sites = sites_at(loc)
        gradient = torch.where(direct, precision * (values - loc), sites.gradient)
        return replace(sites, gradient=gradient, precision=precision.where(direct, sites.precision))

    return light_tailed


def working_values(families: Sequence[Family], y: np.ndarray) -> np.ndarray:
    """What the members' first outputs should be, n×C, with NaN where the target does not say so directly."""
    observed, columns = Observed.of(y), []
    for c, family in enumerate(families):
        encoded = Encoded.of(family, observed.column(c))
        direct = (encoded.present > encoded.inexact) & (family.base != "count" and family.num_outputs == 1)
        columns.append(encoded.value.where(direct, torch.nan))
    return torch.stack(columns, 1).numpy()


def without_explained_modes(choices: list[list[Family]], x: np.ndarray, y: np.ndarray) -> list[list[Family]]:
    """Without the families that have a mode for each of several groups, where the features tell the groups apart.

    A brief run would favour such a family, as it learns the groups first.
    """
    observed = Observed.of(y)

    def is_explained(family: Family, column: int) -> bool:
        z = Encoded.of(family, observed.column(column)).value.numpy()
        groups = np.abs(z[:, None] - np.array(family.modes)[:, 1]).argmin(1)
        held_out = np.arange(len(z)) % 4 == 0
        forest = ExtraTreesClassifier(10, max_features=0.5, random_state=0).fit(x[~held_out], groups[~held_out])
        return 1 - forest.score(x[held_out], groups[held_out]) <= _EXPLAINED * (1 - np.bincount(groups).max() / len(z))

    return [
        [first, *(family for family in others if not (family.modes and is_explained(family, column)))]
        for column, (first, *others) in enumerate(choices)
    ]


def signal_of(y: np.ndarray, classes: int, most: int = _MAX_SIGNALS) -> np.ndarray:
    """At most this many standardised columns that stand for the targets or labels, whatever their family."""
    if classes:
        values = (y[:, None] == np.arange(classes == 2, classes)).astype(float)
    else:
        values = scipy.stats.norm.ppf(scipy.stats.rankdata(values_of(y), axis=0) / (len(y) + 1))
    values = values - values.mean(0)
    if values.shape[1] > most:  # A fixed projection, so that a column means the same in every fold.
        values = values @ np.linalg.qr(np.random.default_rng(0).normal(size=(values.shape[1], most)))[0]
    return values / max(values.std(), 1e-3)
