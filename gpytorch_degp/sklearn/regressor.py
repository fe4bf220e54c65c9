"""Regression with a calibrated distribution for each row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..likelihoods.families.checks import Bounds, check_support, described
from ..likelihoods.families.choice import candidates, suits
from ..likelihoods.families.family import Family
from ..likelihoods.packed import Observed, check_exposure_given, is_exposed, pack_targets
from ..tabular.distribution import TargetDistribution
from ..tabular.frames import Table, as_array, shape_of
from ..tabular.metadata import check_target_rows, read_each, read_flags, read_targets
from ..tabular.sample import Sample
from ..tabular.search import Settings
from ._base import DEGPEstimator


class DEGPRegressor(RegressorMixin, DEGPEstimator):
    """A DE-GP for one or several numeric targets, from a raw table.

    It encodes the columns itself, and chooses the target's family, its prior, α, training length and calibration
    from the training rows.

    Args:
        distribution: ``"auto"``, ``"symmetric"``, ``"skewed"``, ``"positive"``, ``"count"``, ``"zero_inflated"``,
            ``"binary"`` or ``"multimodal"``, or a list with one for each target. From 30 rows on, ``"auto"`` gives
            no negative bounds to a target that is never negative, and whole quantiles to whole numbers with a
            standard deviation of up to 1,000.
        bounds: (low, high), of which either may be None, or a list with a pair for each target. A target at a limit
            stands for one at or beyond it, and predictions are of the limited value. By default ``"auto"`` takes a
            pile of targets at either end for a limit, and (None, None) turns that off.
        num_members: M.
        hidden_features: The width of each hidden layer.
        kl_weight: α, or ``"auto"``. At 0 the result is a plain ensemble.
        epochs: Passes over the data in each training run. By default it is chosen from the data.
        batch_size: Rows in a step. By default it is 64 to 256, by the table's length.
        lr: Adam's first learning rate.
        calibrate: Whether to calibrate on held-out training rows. Below 30 rows, each is held out once, in up to ten
            folds.
        categorical_features: The names or positions of columns that are categories although their type does not
            say so, such as integer codes.
        keep_rows: Whether pickles hold the training rows, so that `partial_fit` can fit afresh after unpickling.
        remainder: Whether to add a `Remainder`, which moves the mean towards an exact GP's. The default already
            widens the intervals of rows unlike the training rows.
        device: Where to train and predict. An unpickled estimator predicts on the CPU.
        progress: Whether to show progress bars.
        random_state: Makes fitting repeatable. The global random state is left alone either way.

    Attributes:
        kl_weight_: The α that was used.
        history_: The last `History`. On a long table without ``epochs``, each entry is a part of a pass.

    Example:
        >>> import pandas as pd
        >>> from gpytorch_degp.sklearn import DEGPRegressor
        >>> table = pd.DataFrame({"town": ["Leeds", "York", None] * 8, "age": range(24)})
        >>> regressor = DEGPRegressor(distribution="count", epochs=2).fit(table, [0, 3, 1] * 8)
        >>> regressor.predict_quantiles(table, [0.1, 0.5, 0.9]).shape
        (24, 3)
    """

    _target_units: Sequence[str]

    def __init__(
        self,
        *,
        distribution: str | Sequence[str] = "auto",
        bounds: Any = None,
        num_members: int = 8,
        hidden_features: Sequence[int] = (64, 64),
        kl_weight: float | Literal["auto"] = "auto",
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float = 0.01,
        calibrate: bool = True,
        categorical_features: Sequence[str | int] | None = None,
        keep_rows: bool = False,
        remainder: bool = False,
        device: str = "cpu",
        progress: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.distribution = distribution
        self.bounds = bounds
        self.remainder = remainder
        super().__init__(
            num_members=num_members,
            hidden_features=hidden_features,
            kl_weight=kl_weight,
            epochs=epochs,
            batch_size=batch_size,
            lr=lr,
            calibrate=calibrate,
            categorical_features=categorical_features,
            keep_rows=keep_rows,
            device=device,
            progress=progress,
            random_state=random_state,
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @property
    def distribution_(self) -> str | list[str]:
        """The name of the family that was chosen, or a list of them for targets of shape n×C."""
        check_is_fitted(self)
        names = [family.name for family in self._predictor.families]
        return names if self._target_shape else names[0]

    @property
    def bounds_(self) -> Any:
        """The limits that were given or noticed, with None for none, or a list of them for targets of shape n×C."""
        pairs = self.likelihood_.bounds
        return pairs if self._target_shape else pairs[0]

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        times: Any = None,
        validation: Any = None,
        *,
        exposure: Any = None,
        censored: Any = None,
    ) -> Self:
        """Train on a table and its targets.

        Args:
            X: A pandas or polars frame, an array or a sparse matrix, n×d.
            y: Targets, n or n×C.
            sample_weight: How many rows each row counts for. Only the ratios matter, and a row of weight 0 is not read.
            groups: A label for each row. Groups are held out whole, so that intervals suit new groups.
            times: A number or date for each row. The latest are held out, so that intervals suit later rows. They
                also widen by how far the target's level moved in earlier periods, and cannot foresee a larger change.
            validation: The rows to choose and calibrate on, which are then never trained on: (X, y),
                (X, y, sample_weight), (X, y, a dict of ``sample_weight``, ``exposure`` and ``censored``), or n
                booleans that mark some of these rows, as a `Pipeline` needs.
            exposure: The time, area or head count over which each row's count or amount arose. The mean is then
                proportional to it, and every prediction needs it too.
            censored: True where the real value is at least ``y``. Predictions are of the real value. If most
                are censored, rely on low quantiles rather than on the mean.
        """
        with self._all_or_nothing():
            about = {"exposure": exposure, "censored": censored}
            self._start(self._read(X, y, sample_weight, groups, times, reset=True, **about), validation)
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        times: Any = None,
        *,
        exposure: Any = None,
        censored: Any = None,
    ) -> Self:
        """Add more rows to what is known. The arguments are those of `fit`.

        The mean and the effects of categories are updated in closed form, in a time that does not depend on the
        earlier rows. All rows stay in memory, and are fitted afresh, with a new search and calibration, when:

        - they have grown by a quarter, or the new targets contradict the calibration;
        - the targets have left their family's support, or their spread has tripled;
        - over 2% of them have a new gap, a new level in a column of at most 8, or a new value in a constant column;
        - a column that was empty has values;
        - the table has free text, or is a wide sparse matrix.

        A pickle holds no rows unless ``keep_rows`` is set. After one, the first case rescales the variance instead,
        the next three are errors, and new words go unread. A failed call leaves the estimator as it was.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight, groups, times, exposure=exposure, censored=censored)
        check_exposure_given(self.likelihood_, exposure)
        with self._all_or_nothing():
            self._continue(X, y, sample_weight, groups, times, exposure=exposure, censored=censored)
        return self

    def predict(
        self, X: Any, return_std: bool = False, *, exposure: Any = None
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The predictive mean, shaped as ``y`` was, and optionally the standard deviation with the noise.

        After a fit with ``exposure``, this and the methods below need each row's, or one for all: 1 gives rates.
        """
        distribution = self.predict_distribution(X, exposure=exposure)
        mean = self._shaped(distribution.mean)
        return (mean, self._shaped(distribution.stddev)) if return_std else mean

    def predict_std(self, X: Any, *, exposure: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The epistemic and the aleatoric standard deviation. Their squares add up to the predictive variance."""
        distribution = self.predict_distribution(X, exposure=exposure)
        epistemic, aleatoric = distribution.epistemic_variance, distribution.aleatoric_variance
        return self._shaped(epistemic) ** 0.5, self._shaped(aleatoric) ** 0.5

    def predict_interval(self, X: Any, level: float = 0.95, *, exposure: Any = None) -> np.ndarray:
        """The central interval that holds a target with probability ``level``: n×2, or n×C×2 for several targets."""
        return torch.stack(self.predict_distribution(X, exposure=exposure).interval(level), -1).cpu().numpy()

    def predict_quantiles(self, X: Any, levels: Sequence[float], *, exposure: Any = None) -> np.ndarray:
        """The quantiles at these probabilities: n×len(levels), or n×C×len(levels) for several targets."""
        if np.ndim(levels) != 1 or not len(levels):
            raise ValueError(f"Expected levels to be a list of probabilities, such as [0.1, 0.5, 0.9], got {levels!r}.")
        distribution = self.predict_distribution(X, exposure=exposure)
        return torch.stack([distribution.quantile(level) for level in np.asarray(levels).tolist()], -1).cpu().numpy()

    def predict_distribution(self, X: Any, *, exposure: Any = None) -> TargetDistribution:
        """Each row's whole distribution, in the target's units."""
        x = self._encode(X)
        check_exposure_given(self.likelihood_, exposure)
        return TargetDistribution.of(self._predictor, x, _for_each(read_each, "exposure", exposure, len(x)))

    def log_predictive_density(self, X: Any, y: Any, *, exposure: Any = None, censored: Any = None) -> np.ndarray:
        """The log density of each row's targets, or the log probability of a value that has one.

        Those are whole numbers, inflated zeros and limits. For a censored target it is that of at least ``y``. A named
        ``"symmetric"``, ``"skewed"`` or ``"positive"`` always gives densities, so compare named families by their CRPS.
        """
        distribution = self.predict_distribution(X, exposure=exposure)
        y = self._read_targets(y, count := len(distribution.mean))
        flags = _for_each(read_flags, "censored", censored, count)
        return distribution.log_prob(pack_targets(y, censored=flags)).cpu().numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, exposure: Any = None) -> float:
        """R² of the predictive mean."""
        mean = np.asarray(self.predict(X, exposure=exposure))
        return r2_score(self._read_targets(y, len(mean)), mean, sample_weight=sample_weight)

    def _read_targets(self, y: Any, count: int, *, new_table: Table | None = None) -> np.ndarray:
        if y is None:
            raise ValueError("DEGPRegressor requires y to be passed, but the target y is None.")
        shape, reset = shape_of(y), new_table is not None
        if len(shape) not in (1, 2) or 0 in shape or getattr(getattr(y, "dtype", None), "kind", "") == "c":
            check_array(y, ensure_2d=False, input_name="y", estimator=self)  # It says what is wrong.
        columns, units = read_targets(y, () if reset else self._target_units)
        check_target_rows(np.isnan(columns).any(1), count)
        check_array(columns, input_name="y", estimator=self)
        if reset:
            self._target_shape, self._target_units = shape[1:], units
        elif columns.shape[1] != (expected := int(np.prod(self._target_shape))):
            raise ValueError(f"Expected {expected} target(s) a row, as in fit, got {columns.shape[1]}.")
        return columns

    def _with_targets(self, sample: Sample, *, exposure: Any = None, censored: Any = None) -> Sample:  # type: ignore[override]
        if exposure is not None or censored is not None:
            exposure = _for_each(read_each, "exposure", exposure, len(sample.y))
            y = pack_targets(
                sample.y, exposure=exposure, censored=_for_each(read_flags, "censored", censored, len(sample.y))
            )
            if not (weight := sample.weight * Observed.of(y).informative.any(1).numpy()).any():
                raise ValueError("Expected some rows with an exposure above 0, got none.")
            sample = sample._replace(y=y.numpy(), weight=weight)
        observed = Observed.of(sample.y)
        for c, (name, label, bounds) in enumerate(self._described(sample.y)):
            check_support(observed.column(c), name, label, bounds)
        return sample

    def _split_off(self, sample: Sample, validation: Any) -> tuple[Sample, Sample]:
        sample, held_out = super()._split_off(sample, validation)
        if is_exposed(sample.y) != is_exposed(held_out.y):
            raise ValueError(
                "Expected an exposure for both the training and the validation rows, or for neither. Pass "
                "validation=(X, y, {'exposure': ...})."
            )
        return sample, held_out

    def _settings(self) -> Settings:
        return replace(super()._settings(), remainder=self.remainder)

    def _described(self, y: np.ndarray) -> list[tuple[str, str, Bounds | None]]:
        return described(y.shape[1], self.distribution, self.bounds)

    def _choices(self, y: np.ndarray) -> list[list[Family]]:
        return [
            candidates(Observed.of(y).column(c), *about, exposed=is_exposed(y))
            for c, about in enumerate(self._described(y))
        ]

    def _outgrew_targets(self, y: np.ndarray) -> bool:
        return not all(suits(family, Observed.of(y).column(c)) for c, family in enumerate(self._predictor.families))

    def _shaped(self, values: Tensor) -> np.ndarray:
        return values.cpu().numpy().reshape(len(values), *self._target_shape)


def _for_each(read: Callable[[str, Any, int], np.ndarray], name: str, values: Any, count: int) -> np.ndarray | None:
    """One value for all rows, for each row or for each target, as n×1 or n×C."""
    if values is None:
        return None
    return np.column_stack(
        [read(name, part, count) for part in (as_array(values).T if np.ndim(values) == 2 else [values])]
    )
