"""What the regressor and the classifier share: scikit-learn's conventions around a `TableLearner`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import fields
from typing import Any, Literal, Self

import numpy as np
import torch
from gpytorch.likelihoods import Likelihood
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..models import as_method
from ..prediction.export import export_method
from ..prediction.program import Outputs
from ..prediction.seen import SeenRowsError, check_errors
from ..tabular.frames import shape_of
from ..tabular.learner import TableLearner
from ..tabular.metadata import read_validation_mask
from ..tabular.model import TabularModel
from ..tabular.predictor import Predictor
from ..tabular.sample import Sample
from ..tabular.search import Settings
from ._pickles import from_stored, to_stored
from ._tables import check_table, positions_of
from .conformal import ConformalEstimator

_MAX_SEEN_SHARE = 0.5  # Some new rows repeat a training row's cells in many real tables.


class DEGPEstimator(TableLearner, BaseEstimator):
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
        keep_rows: bool = False,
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
        """Each categorical column's levels, in the order of `encode`'s codes.

        They are in lower case, unless case tells them apart. In a pickle without rows, a rare level is a digest.
        """
        check_is_fitted(self)
        names = self._column_names or range(len(self._columns))
        return {name: list(c["levels"]) for name, c in zip(names, self._columns, strict=False) if "levels" in c}

    def encode(self, X: Any) -> np.ndarray:
        """The table as the float64 matrix that `export`'s program takes.

        Numbers stay as they are, a date becomes seconds since 1970 on its own clock, a category its position in
        `categories_` or -1 if it is not there, and a missing value NaN. A column of free text becomes several columns.
        """
        return self._encode(X, number_new=False)

    def _encode(self, X: Any, *, number_new: bool = True) -> np.ndarray:
        check_is_fitted(self)
        return self._matrix(check_table(self, X), number_new=number_new)

    def familiarity(self, X: Any) -> np.ndarray:
        """How ordinary each row is beside the training rows, in (0, 1]. Small means unfamiliar.

        It is a conformal p-value: of rows like the training rows, about 5% get less than 0.05, given over 20 of those.
        A row is unusual if it lies far from them, if its cells do not go together as theirs did, or if it has a
        category or a gap that they lack. With ``groups`` or ``times``, rows of new groups or of a later period are the
        ordinary ones. A changed relation to the target goes unseen, and one wrong cell among hundreds is easily missed.
        """
        x = self.encode(X)
        return self._predictor.familiarities(x)

    def export(
        self, X: Any, *, outputs: Sequence[str] | None = None, level: float = 0.95
    ) -> torch.export.ExportedProgram:
        """Prediction as a graph that needs only PyTorch, with all scaling included. ``X`` is a few example rows.

        The program holds neither those nor any training row.

        The program takes `encode`'s matrix as a tensor. For a table of numbers that is the table itself, in float64.
        It gives (mean, variance) in the target's units, or (probabilities, mutual information). ``outputs`` and
        ``level`` choose other results, as in `gpytorch_degp.export`. After a fit with ``exposure``, each row's is the
        second argument.
        """
        x, predictor = torch.tensor(self.encode(X)), deepcopy(self._predictor).cpu()
        return export_method(predictor, predictor.likelihood, x, Outputs(outputs, level), Predictor.familiarity_of)

    def conformalize(self, X: Any, y: Any, *, seen: bool | None = None, **about: Any) -> ConformalEstimator:
        """Intervals or sets with guaranteed coverage, from rows that were not used in `fit`.

        Training rows are refused. After unpickling they are known only by errors that are too small, and
        ``seen=False`` skips the check. A regressor that was fitted with ``exposure`` takes that of these rows too.
        """
        check_is_fitted(self)
        return ConformalEstimator(self, X, y, seen=seen, **about)

    def _check_unseen(self, X: Any, prediction: Any, y: torch.Tensor) -> None:
        if not self._has_all_rows():
            if as_method(self.model_).record.calibrated:
                check_errors(prediction, y)
        elif (share := self._share_kept(check_table(self, X))) > _MAX_SEEN_SHARE:
            raise SeenRowsError(f"fit has trained it on {share:.0%} of these")

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """A failed or interrupted fit leaves the estimator as it was."""
        before = dict(vars(self))
        try:
            with torch.inference_mode(False), torch.enable_grad():
                yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise

    def _read(self, X: Any, *rest: Any, reset: bool = False, **about: Any) -> Sample:
        table = check_table(self, X, reset=reset)
        categorical = positions_of(self.categorical_features, table.labels) if reset else None
        return self._sample(table, *rest, categorical=categorical, **about)

    def _start(self, sample: Sample, validation: Any) -> None:
        training, held_out = (sample, None) if validation is None else self._split_off(sample, validation)
        self._learn(training, held_out, _seed_from(self.random_state))

    def _split_off(self, sample: Sample, validation: Any) -> tuple[Sample, Sample]:
        if sample.groups is not None or sample.times is not None:
            raise ValueError("validation, groups and times all say which rows to hold out. Pass validation alone.")
        if isinstance(validation, tuple | list) and len(validation) in (2, 3) and len(shape_of(validation[0])) == 2:
            named = len(validation) == 3 and isinstance(validation[2], Mapping)
            held_out = self._read(*validation[:2], **validation[2]) if named else self._read(*validation)
            return sample, held_out.present()
        mask, present = read_validation_mask(validation, len(sample.x)), sample.weight > 0
        if mask[present].all() or not mask[present].any():
            marked = f"{mask[present].sum()} of {present.sum()}"
            raise ValueError(f"Expected validation to mark some rows but not all, got {marked} that have weight.")
        return sample.take(np.flatnonzero(~mask)), sample.take(np.flatnonzero(mask & present))

    def _continue(self, X: Any, *rest: Any, **about: Any) -> None:
        self._learn_more(check_table(self, X), *rest, **about)

    def _settings(self) -> Settings:
        return Settings(**{f.name: getattr(self, f.name) for f in fields(Settings) if f.name != "remainder"})

    def __getstate__(self) -> dict[str, Any]:
        return to_stored(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(from_stored(state, regression=isinstance(self, RegressorMixin)))

    def __copy__(self) -> Self:
        """Unlike a pickle, a copy has the rows and stays on its device."""
        copy = object.__new__(type(self))
        copy.__dict__.update(vars(self))
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = memo[id(self)] = self.__copy__()
        copy.__dict__.update(deepcopy(vars(self), memo))
        return copy


def _seed_from(state: Any) -> int:
    """None must not draw from, and so change, NumPy's global generator."""
    if isinstance(state, np.random.Generator):
        return int(state.integers(2**31))
    return int((state if isinstance(state, np.random.RandomState) else np.random.RandomState(state)).randint(2**31))
