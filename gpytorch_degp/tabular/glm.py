"""The linear model of a regressor's outputs, under the targets' own likelihood."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.linear_model import RidgeCV

from ..likelihoods import TargetLikelihood
from ..likelihoods.families.family import BINARY_NOISE, Family
from ..likelihoods.packed import is_packed
from .effects import MAX_STEP
from .targets import sites_of, working_values

_PENALTIES = np.logspace(-2, 4, 13)
_ROUNDS = 8
_LOG_NOISE_STEPS = torch.logspace(-1, 1, 9, dtype=torch.float64).log().view(-1, 1, 1)


def fit_glm(families: Sequence[Family], x: np.ndarray, y: np.ndarray, weight: np.ndarray, outputs: int) -> np.ndarray:
    """The weights, (d + 1)×O with the intercepts last. A target with several modes gets none."""
    weights, count = np.zeros((x.shape[1] + 1, outputs)), len(families)
    values = working_values(families, y)
    if plain := np.flatnonzero(~np.isnan(values).any(0)).tolist():
        ridge = RidgeCV(_PENALTIES, alpha_per_target=True).fit(x, values[:, plain], weight)
        weights[:, plain] = np.column_stack([ridge.coef_.reshape(len(plain), -1), np.atleast_1d(ridge.intercept_)]).T
    for c, family in enumerate(families):
        if c not in plain and not family.modes:
            own = y[:, c : c + 1] if is_packed(y) else y[:, c]
            weights[:, c : c + count * family.num_outputs : count] = _reweighted(family, x, own, weight)
    return weights


@torch.no_grad()
def _reweighted(family: Family, x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Iteratively reweighted ridge regression, with one level of noise that is fitted along the way."""
    likelihood, design = TargetLikelihood.of([family]).double().eval(), np.column_stack([x, np.ones(len(x))])
    weights, loc = (
        np.zeros((design.shape[1], family.num_outputs)),
        torch.zeros(len(x), family.num_outputs, dtype=torch.float64),
    )
    log_noise = torch.full_like(loc, math.log(BINARY_NOISE))
    for _ in range(_ROUNDS):
        if family.base != "binary":
            tried = log_noise + _LOG_NOISE_STEPS
            log_probs = likelihood.expected_log_probs(torch.tensor(y), loc, torch.zeros_like(loc), tried)
            log_noise = tried[(log_probs[..., 0] @ torch.tensor(weight)).argmax()]
        sites = sites_of(likelihood, y, weight, log_noise)(loc).bounded()
        for slot, (observed, precision) in enumerate(zip(sites.observed.T, sites.precision.T.numpy(), strict=True)):
            ridge = RidgeCV(_PENALTIES * precision.mean()).fit(x, observed.numpy(), precision)
            weights[:, slot] = np.append(ridge.coef_, ridge.intercept_)
        step = torch.tensor(design @ weights) - loc
        loc = loc + step / max(1.0, float(step.abs().max()) / MAX_STEP)
        if float((sites.precision * step.square()).mean()) < 1e-4:
            break
    return weights
