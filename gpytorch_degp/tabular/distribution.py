"""What `DEGPRegressor.predict_distribution` returns."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.modes import copy_module
from ..likelihoods import as_observation_model
from ..likelihoods.packed import is_packed
from ..prediction import RegressionPrediction
from ..prediction.families import FamilyMixture
from ..prediction.predict import joined
from .frames import as_array
from .functions import Functions
from .metadata import read_numbers
from .predictor import Predictor


class TargetDistribution(RegressionPrediction):
    """A `RegressionPrediction` in the target's units. `metrics`, `plotting` and `SplitConformal` take it.

    Methods take arrays, series or tensors, and return float64 tensors of shape n for one target and n×C for several.

    Example:
        >>> from gpytorch_degp.sklearn import DEGPRegressor
        >>> X = np.linspace(0, 1, 40)[:, None]
        >>> DEGPRegressor(epochs=1).fit(X, X[:, 0]).predict_distribution(X).sample(100, seed=0).shape
        torch.Size([100, 40])
    """

    _mixture: FamilyMixture

    @classmethod
    @torch.no_grad()
    def of(cls, predictor: Predictor, x: np.ndarray, exposure: np.ndarray | None = None) -> "TargetDistribution":
        observations = as_observation_model(copy_module(predictor.likelihood).requires_grad_(False))
        mixture = FamilyMixture(observations, joined(predictor.in_chunks(x)), exposure)
        return cls.from_mixture(mixture, functions=Functions(predictor, x))

    def cdf(self, y: Any) -> Tensor:
        """The probability of a target of at most ``y``, which may be one number for all rows."""
        return super().cdf(
            torch.full_like(self.mean, _as_numbers([y.item() if isinstance(y, Tensor) else y])[0])
            if np.ndim(y) == 0
            else y
        )

    def crps(self, y: Any) -> Tensor:
        """Each row's continuous ranked probability score, ∫ (F(z) − [z ≥ y])² dz, in the target's units."""
        return self._shaped(self._mixture.crps(self._columns(y)))

    def _read(self, y: Any) -> Any:
        return y if isinstance(y, Tensor) or is_packed(np.asarray(y)) else _as_numbers(y)


def _as_numbers(y: Any) -> np.ndarray:
    """As `fit` reads targets, so that durations are in seconds."""
    values = as_array(y)
    return np.column_stack([read_numbers("y", c) for c in values.reshape(len(values), -1).T]).reshape(values.shape)
