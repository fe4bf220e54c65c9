"""What the regressor and the classifier share: fitting, updating, deployment and pickling."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, Literal

import numpy as np
import torch
from gpytorch.likelihoods import Likelihood
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._internal.random import derive_seed
from ..likelihoods.families.family import Family
from ..tabular.columns import empty_rows, matrix_layout, read_table
from ..tabular.export import export_predictor
from ..tabular.metadata import read_metadata, read_validation_mask
from ..tabular.model import TabularModel
from ..tabular.sample import Fold, Sample
from ..tabular.search import Outcome, Search, Settings
from ..tabular.update import update
from ._pickles import from_stored, to_stored
from .conformal import ConformalEstimator

_MAX_KEPT_ROWS = 20_000
_MAX_NOVEL_SHARE = 0.02  # Of the kept rows. With more, a new category or gap deserves features of its own.


class DEGPEstimator(BaseEstimator):
    _columns: list[Any]
    _column_names: list[Any] | None

    def __init__(
        self,
        *,
        num_members: int = 8,
        hidden_features: Sequence[int] = (64, 64),
        kl_weight: float | Literal["auto"] = "auto",
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float = 0.01,
        calibrate: bool = True,
        categorical_features: Sequence[str | int] | None = None,
        keep_rows: bool = True,
        device: str = "cpu",
        progress: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.num_members = num_members
        self.hidden_features = hidden_features
        self.kl_weight = kl_weight
        self.epochs = epochs
        self.batch_size = batch_size
        self.lr = lr
        self.calibrate = calibrate
        self.categorical_features = categorical_features
        self.keep_rows = keep_rows
        self.device = device
        self.progress = progress
        self.random_state = random_state

    def _read_targets(self, y: Any, count: int, *, reset: bool = False) -> np.ndarray:
        """Checked targets for ``count`` rows, as `Sample` holds them."""
        raise NotImplementedError

    def _trainable(self, sample: Sample) -> Sample:
        """The rows with the weights that they are trained with."""
        raise NotImplementedError

    def _choices(self, y: np.ndarray) -> list[list[Family]] | int:
        """Each target's candidate families, or the number of classes."""
        raise NotImplementedError

    def _outgrew_targets(self, y: np.ndarray) -> bool:
        """Whether these targets no longer suit the families that the model was trained with."""
        return False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    @property
    def model_(self) -> TabularModel:
        """The trained model, on encoded rows and scaled targets."""
        check_is_fitted(self)
        return self._predictor.model

    @property
    def likelihood_(self) -> Likelihood:
        """Its likelihood, which holds the calibrated noise or temperature."""
        check_is_fitted(self)
        return self._predictor.likelihood

    @property
    def categories_(self) -> dict[Any, list[str]]:
        """Each categorical column's levels, in lower case and in the order of `encode`'s codes."""
        check_is_fitted(self)
        names = self._column_names or range(len(self._columns))
        return {name: list(c["levels"]) for name, c in zip(names, self._columns, strict=False) if "levels" in c}

    @property
    def _input_scaling(self) -> tuple[np.ndarray, np.ndarray]:
        arrays = self._predictor.encoder.arrays()
        return arrays["center"], arrays["scale"]

    def encode(self, X: Any) -> np.ndarray:
        """The table as the float64 matrix that `export`'s program takes.

        Numbers stay as they are, a date becomes seconds since 1970, a category its position in `categories_` or -1
        if it is not there, and a missing value NaN. A column of free text becomes several columns.
        """
        check_is_fitted(self)
        return read_table(self, X)

    def export(self, X: Any) -> torch.export.ExportedProgram:
        """Prediction as a graph that needs only PyTorch, with all scaling included. ``X`` is a few example rows.

        The program takes `encode`'s matrix as a tensor. For a table of numbers that is the table itself, in float64.
        It gives (mean, variance) in the target's units, or (probabilities, mutual information).
        """
        x = self.encode(X)
        return export_predictor(self._predictor, x)

    def conformalize(self, X: Any, y: Any) -> ConformalEstimator:
        """Intervals or sets with guaranteed coverage, from rows that were not used in `fit`."""
        check_is_fitted(self)
        return ConformalEstimator(self, X, y)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """A failed or interrupted fit leaves the estimator as it was. Attributes are replaced, never changed."""
        before = dict(vars(self))
        try:
            with torch.inference_mode(False), torch.enable_grad():
                yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise

    def _read(self, table: Any, y: Any, *metadata: Any, reset: bool = False, grow: bool = False) -> Sample:
        x = read_table(self, table, reset=reset, grow=grow)
        empty = empty_rows(self._columns, x, y)
        if empty.any():  # They keep their places, so that positions stay true, as weightless copies of another row.
            rows = np.where(empty, empty.argmin(), np.arange(len(x)))
            y = np.asarray(y)[rows].tolist()
            metadata = tuple(np.asarray(part)[rows] if np.shape(part) == rows.shape else part for part in metadata)
        targets, (weight, groups, times) = self._read_targets(y, len(x), reset=reset), read_metadata(len(x), *metadata)
        return Sample(x, targets, weight * ~empty, groups, times)

    def _start(self, sample: Sample, validation: Any) -> None:
        """Forget everything and train on these rows."""
        state = self.random_state  # None must not draw from, and so change, NumPy's global generator.
        generator = state if isinstance(state, np.random.RandomState) else np.random.RandomState(state)
        self._seed, self.n_samples_seen_, held_out = int(generator.randint(2**31)), 0, None
        if validation is not None:
            sample, held_out = self._split_off(sample, validation)
        self._kept: Sample | None = sample.take(np.arange(0))
        self._train_afresh(self._remember(sample), held_out)

    def _split_off(self, sample: Sample, validation: Any) -> tuple[Sample, Sample]:
        if sample.groups is not None or sample.times is not None:
            raise ValueError("validation, groups and times all say which rows to hold out. Pass validation alone.")
        if isinstance(validation, tuple | list) and len(validation) in (2, 3) and np.ndim(validation[0]) == 2:
            return sample, self._read(*validation)
        mask = read_validation_mask(validation, len(sample.x))
        return sample.take(np.flatnonzero(~mask)), sample.take(np.flatnonzero(mask))

    def _continue(self, table: Any, y: Any, *metadata: Any) -> None:
        """Train on the new rows and the kept ones: afresh if they have doubled or changed in kind, else briefly."""
        if self._kept is None:
            raise ValueError(
                "partial_fit trains on earlier rows too, and with keep_rows=False none were kept. Call fit on all rows."
            )
        new = self._read(table, y, *metadata, grow=True)
        for name in ("groups", "times"):
            if (given := getattr(new, name) is not None) != (getattr(self._kept, name) is not None):
                raise ValueError(f"Expected {'no ' * given}{name}, as in the first call. Pass them always or never.")
        sample = self._remember(new)
        novel = self._predictor.encoder.novel_rows(sample.x).mean() > _MAX_NOVEL_SHARE
        if novel or self.n_samples_seen_ >= 2 * self._rows_at_last_fit or self._outgrew_targets(sample.y):
            self._train_afresh(sample, None)
        else:
            seed = derive_seed(self._seed, self.n_samples_seen_)
            self._adopt(update(self._predictor, self._prepared(sample), self._settings(), self.kl_weight_, seed))

    def _remember(self, new: Sample) -> Sample:
        """The kept rows followed by the new ones. What is kept stays a uniform sample of all rows seen."""
        assert self._kept is not None
        counts = [len(self._kept.x), len(new.x)]
        self.n_samples_seen_ += counts[1]
        kept = sample = self._kept.join(new)
        if len(sample.x) > _MAX_KEPT_ROWS:
            generator = np.random.default_rng([self._seed, self.n_samples_seen_])
            fresh = generator.binomial(_MAX_KEPT_ROWS, counts[1] / self.n_samples_seen_)
            fresh = min(max(fresh, _MAX_KEPT_ROWS - counts[0]), counts[1])
            old_rows = generator.choice(counts[0], _MAX_KEPT_ROWS - fresh, replace=False)
            kept = sample.take(np.append(old_rows, counts[0] + generator.choice(counts[1], fresh, replace=False)))
        self._kept = kept if self.keep_rows else None
        return sample

    def _prepared(self, sample: Sample) -> Sample:
        sample = self._trainable(sample)
        if not sample.weight.any():
            raise ValueError("Expected some rows with a weight above zero, but all weights are zero.")
        return sample.canonical()

    def _train_afresh(self, sample: Sample, held_out: Sample | None) -> None:
        settings, sample, fold = self._settings(), self._prepared(sample), None
        if held_out is not None:
            count, sample = len(sample.x), sample.join(self._prepared(held_out))
            fold = Fold(np.arange(count), np.arange(count, len(sample.x)))
        self._rows_at_last_fit = self.n_samples_seen_
        search = Search(sample, matrix_layout(self._columns), self._choices(sample.y), settings, fold)
        self._adopt(search.run(derive_seed(self._seed, len(sample.x))))

    def _settings(self) -> Settings:
        given = {field.name: getattr(self, field.name) for field in fields(Settings) if field.name != "remainder"}
        # The remainder stores training rows, and only the regressor has one.
        return Settings(**given, remainder=getattr(self, "remainder", False) if self.keep_rows else False)

    def _adopt(self, outcome: Outcome) -> None:
        self._predictor, self.history_ = outcome
        self.kl_weight_ = self.history_.kl_weight

    def __getstate__(self) -> dict[str, Any]:
        return to_stored(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(type(self)().get_params() | from_stored(state, regression=hasattr(self, "predict_std")))
