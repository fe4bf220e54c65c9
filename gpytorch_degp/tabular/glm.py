"""The linear model of a regressor's outputs, under the targets' own likelihood."""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.linear_model import RidgeCV

from ..likelihoods.families.family import BINARY_NOISE, Family
from ..likelihoods.families.linearized import Linearized
from ..likelihoods.packed import is_packed
from .targets import working_values

_PENALTIES = np.logspace(-2, 4, 13)
_ROUNDS, _MAX_STEP = 8, 2.0
_NOISE_FACTORS = torch.logspace(-1, 1, 9, dtype=torch.float64).view(-1, 1, 1)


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
            weights[:, c : c + count * family.slots : count] = _reweighted(family, x, own, weight)
    return weights


def _reweighted(family: Family, x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Iteratively reweighted ridge regression, with one level of noise that is fitted along the way."""
    model, design = Linearized([family], torch.tensor(y)), np.column_stack([x, np.ones(len(x))])
    weights, shares = np.zeros((design.shape[1], family.slots)), torch.tensor(weight)
    loc, noise = torch.zeros(len(x), family.slots).double(), torch.full((1, family.slots), BINARY_NOISE).double()
    for _ in range(_ROUNDS):
        if family.base != "binary":
            noise = noise * _NOISE_FACTORS[(model.log_probs(loc, noise * _NOISE_FACTORS)[..., 0] @ shares).argmax()]
        score, information = model(loc, noise)
        responses = (loc + score / information.clamp_min(1e-6)).numpy()
        for slot, own in enumerate((information.clamp_min(1e-6) * shares.unsqueeze(1)).numpy().T):
            ridge = RidgeCV(_PENALTIES * own.mean()).fit(x, responses[:, slot], own)
            weights[:, slot] = np.append(ridge.coef_, ridge.intercept_)
        step = torch.tensor(design @ weights) - loc
        loc = loc + step / max(1.0, float(step.abs().max()) / _MAX_STEP)
        if float((information * step.square()).mean()) < 1e-4:
            break
    return weights
