"""Regression with calibrated error bars."""

from typing import Any, Self

import numpy as np
from gpytorch.likelihoods import Likelihood
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length
from torch import Tensor

from ..likelihoods import HeteroscedasticLikelihood
from ._base import DEGPEstimator
from ._columns import read_table
from ._scaling import Scaling

_MAX_TARGET = 100.0  # In standard deviations. Past it, one row would set the tails for all the others.
_CONSTANT_SPREAD = 1e-6  # So that a constant target is predicted as that constant.
_MAX_SCALE_GROWTH = 3.0


class DEGPRegressor(RegressorMixin, DEGPEstimator):
    """A DE-GP for one or several real targets, with noise that depends on the input and may be heavy-tailed.

    It scales the inputs and targets itself, and chooses its prior, α, training length and calibration from
    the training rows.

    Args:
        num_members: M.
        hidden_features: The width of each hidden layer.
        kl_weight: α, or ``"auto"``. At 0 the result is a plain ensemble.
        epochs: Passes over the data in each training run. By default it is chosen from the data.
        batch_size: As for `fit`.
        lr: Adam's first learning rate.
        calibrate: Whether to calibrate on held-out training rows. It needs at least 30 rows.
        device: Where to train and predict. An unpickled estimator predicts on the CPU.
        progress: Whether to show progress bars.
        random_state: Makes fitting repeatable. The global random state is left alone either way.

    Attributes:
        kl_weight_: The α that was used.
        history_: The last `History`.
        model_: The trained model, on scaled inputs and targets.
        likelihood_: Its likelihood.
    """

    _regression = True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Train on a numeric table ``X`` (n×d) and targets ``y`` (n, or n×C)."""
        with self._all_or_nothing():
            x = read_table(self, X, reset=True)
            y = self._read_targets(x, y)
            self._target_shape = y.shape[1:]
            columns = y.reshape(len(y), -1)
            self._start(x, columns, columns.shape[1])
        return self

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Learn from more rows, without forgetting: up to 20,000 earlier rows are kept and trained on too."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y)
        with self._all_or_nothing():
            x = read_table(self, X, reset=False)
            self._update(x, self._known_targets(x, y))
        return self

    def predict(self, X: Any, return_std: bool = False) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The predictive mean, shaped as ``y`` was, and optionally the standard deviation with the noise."""
        prediction = self._predict(X)
        mean = self._to_target_units(prediction.mean)
        return (mean, self._to_target_units(prediction.stddev, shift=False)) if return_std else mean

    def predict_std(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The epistemic and the aleatoric standard deviation. Their squares add up to the predictive variance."""
        prediction = self._predict(X)
        return (
            self._to_target_units(prediction.epistemic_variance.sqrt(), shift=False),
            self._to_target_units(prediction.aleatoric_variance.sqrt(), shift=False),
        )

    def predict_interval(self, X: Any, level: float = 0.95) -> np.ndarray:
        """The central interval that holds a target with probability ``level``: n×2, or n×C×2 for several targets."""
        ends = np.stack([self._to_target_units(end) for end in self._predict(X).interval(level)], -1)
        return ends[:, 0] if self._target_shape == (1,) else ends

    def log_predictive_density(self, X: Any, y: Any) -> np.ndarray:
        """The log density of each row's targets, in their own units."""
        prediction, scaling = self._predict(X), Scaling(*self._target_scaling)
        targets = scaling.standardize(self._known_targets(prediction.mean, y))
        return prediction.log_prob(targets).cpu().numpy() - np.log(scaling.scale).sum()

    def _read_targets(self, rows: Any, y: Any) -> np.ndarray:
        if y is None:
            raise ValueError("DEGPRegressor requires y to be passed, but the target y is None.")
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y", estimator=self)
        check_consistent_length(rows, y)
        return y

    def _known_targets(self, rows: Any, y: Any) -> np.ndarray:
        columns = self._read_targets(rows, y).reshape(len(rows), -1)
        if columns.shape[1] != self._architecture[2]:
            raise ValueError(f"Expected {self._architecture[2]} target(s) a row, as in fit, got {columns.shape[1]}.")
        return columns

    def _make_likelihood(self, num_outputs: int) -> Likelihood:
        return HeteroscedasticLikelihood(num_outputs, heavy_tails=True)

    def _encode(self, y: np.ndarray, *, reset: bool) -> Tensor:
        if reset:
            self._target_scaling = tuple(Scaling.of(y, _CONSTANT_SPREAD))
        return Scaling(*self._target_scaling).standardize(y).clamp(-_MAX_TARGET, _MAX_TARGET).float()

    def _outgrew_scaling(self, y: np.ndarray) -> bool:
        growth = Scaling.of(y, _CONSTANT_SPREAD).scale / Scaling(*self._target_scaling).scale
        return bool((growth > _MAX_SCALE_GROWTH).any())

    def _to_target_units(self, values: Tensor, *, shift: bool = True) -> np.ndarray:
        center, scale = self._target_scaling
        scaled = values.cpu().numpy().reshape(len(values), -1) * scale
        return (scaled + center if shift else scaled).reshape(len(values), *self._target_shape)
