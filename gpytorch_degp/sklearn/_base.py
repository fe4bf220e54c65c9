"""What the regressor and the classifier share: fitting, updating, deployment and pickling."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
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
from ..data.folds import MIN_ROWS, Fold
from ..likelihoods.families.family import Family
from ..tabular.columns import Column, describe, grown, matrix_layout, read, width_of
from ..tabular.derived import derive, in_canonical_order, learn_derived, sorted_rows, texts_in
from ..tabular.export import export_predictor
from ..tabular.frames import Table, shape_of, take_rows
from ..tabular.memory import Evidence, reservoir
from ..tabular.metadata import read_each, read_groups, read_validation_mask, standing_in, weights_of_rows
from ..tabular.model import TabularModel
from ..tabular.sample import Sample
from ..tabular.search import Outcome, Search, Settings
from ..tabular.targets import signal_of
from ..tabular.update import update
from ._pickles import from_stored, to_stored
from ._tables import check_table, positions_of
from .conformal import ConformalEstimator

_MAX_KEPT_ROWS = 20_000
_MAX_NOVEL_SHARE = 0.02  # Of the kept rows. With more, a new category or gap deserves features of its own.


class DEGPEstimator(BaseEstimator):
    _columns: list[Column]
    _texts: dict[float, str]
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

    def _with_targets(self, sample: Sample, **about: Any) -> Sample:
        """The rows with what else is known of their targets."""
        return sample

    def _ranks_of(self, X: Any, y: Any, *, censored: Any = None, **about: Any) -> tuple[np.ndarray, np.ndarray]:
        """The predicted chance of a target below each of these, and of one up to it."""
        distribution = self.predict_distribution(X, **about)
        targets = self._read_targets(y, len(distribution.mean))
        below, up_to = (distribution.cdf(v).cpu().numpy() for v in (np.nextafter(targets, -np.inf), targets))
        if censored is not None:
            up_to[np.asarray(censored, bool)] = 1
        return below, up_to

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

    def encode(self, X: Any) -> np.ndarray:
        """The table as the float64 matrix that `export`'s program takes.

        Numbers stay as they are, a date becomes seconds since 1970 on its own clock, a category its position in
        `categories_` or -1 if it is not there, and a missing value NaN. A column of free text becomes several columns.
        """
        return self._encode(X, number_new=False)

    def _encode(self, X: Any, *, number_new: bool = True) -> np.ndarray:
        """With ``number_new``, levels that `fit` never saw count on from the known ones, so that they stay apart."""
        check_is_fitted(self)
        texts: dict[float, str] = {}
        return derive(self._columns, read(self._columns, check_table(self, X), texts, number_new=number_new), texts)

    def familiarity(self, X: Any) -> np.ndarray:
        """How ordinary each row is beside the training rows, in (0, 1]. Small means unfamiliar.

        It is a conformal p-value: of rows like the training rows, about 5% get less than 0.05.
        """
        x = self.encode(X)
        return self._predictor.familiarity(x)

    def export(
        self, X: Any, *, outputs: Sequence[str] | None = None, level: float = 0.95
    ) -> torch.export.ExportedProgram:
        """Prediction as a graph that needs only PyTorch, with all scaling included. ``X`` is a few example rows.

        The program takes `encode`'s matrix as a tensor. For a table of numbers that is the table itself, in float64.
        It gives (mean, variance) in the target's units, or (probabilities, mutual information). ``outputs`` and
        ``level`` choose other results, as in `gpytorch_degp.export`.
        """
        x = self.encode(X)
        return export_predictor(self._predictor, x, outputs=outputs, level=level)

    def conformalize(self, X: Any, y: Any, **about: Any) -> ConformalEstimator:
        """Intervals or sets with guaranteed coverage, from rows that were not used in `fit`.

        A regressor that was fitted with ``exposure`` takes that of these rows too.
        """
        check_is_fitted(self)
        return ConformalEstimator(self, X, y, **about)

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

    def _read(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        times: Any = None,
        *,
        reset: bool = False,
        grow: bool = False,
        **about: Any,
    ) -> Sample:
        """Blank rows and those of weight 0 are not looked at, but keep their places, so that positions stay true."""
        table = check_table(self, X, reset=reset)
        weight, count = weights_of_rows(table, y, sample_weight), table.shape[0]
        if not (present := weight > 0).any():
            raise ValueError("Expected some sample_weight above zero, but all weights are zero or all rows are blank.")
        rows = self._read_cells(table.take(np.flatnonzero(present)), reset, grow)
        x = rows if present.all() else rows[(present.cumsum() - 1).clip(0)]
        sample = Sample(
            x,
            self._read_targets(standing_in(y, present), count, reset=reset),
            weight,
            None if groups is None else read_groups(standing_in(groups, present), count),
            None if times is None else read_each("times", standing_in(times, present), count, dates=True),
        )
        return self._with_targets(sample, **{name: standing_in(values, present) for name, values in about.items()})

    def _read_cells(self, table: Table, reset: bool, grow: bool) -> np.ndarray:
        if reset or grow:
            categorical = positions_of(self.categorical_features, self._column_names or table.labels) if reset else ()
            self._categorical: set[int] = set(categorical) if reset else self._categorical
            self._columns = describe(table, categorical) if reset else grown(self._columns, table, self._categorical)
        self._texts = {} if reset else dict(self._texts)
        return read(self._columns, table, self._texts)

    def _start(self, sample: Sample, validation: Any) -> None:
        """Forget everything and train on these rows."""
        self._seed, self.n_samples_seen_, held_out = _seed_from(self.random_state), 0, None
        if validation is not None:
            sample, held_out = self._split_off(sample, validation)
        self._kept: Sample | None = sample.take(np.arange(0))
        self._train_afresh(self._remember(sample), held_out)
        self._forget_texts()

    def _split_off(self, sample: Sample, validation: Any) -> tuple[Sample, Sample]:
        if sample.groups is not None or sample.times is not None:
            raise ValueError("validation, groups and times all say which rows to hold out. Pass validation alone.")
        if isinstance(validation, tuple | list) and len(validation) in (2, 3) and len(shape_of(validation[0])) == 2:
            named = len(validation) == 3 and isinstance(validation[2], Mapping)
            held_out = self._read(*validation[:2], **validation[2]) if named else self._read(*validation)
            return sample, held_out.take(np.flatnonzero(held_out.weight))
        mask, present = read_validation_mask(validation, len(sample.x)), sample.weight > 0
        if mask[present].all() or not mask[present].any():
            marked = f"{mask[present].sum()} of {present.sum()}"
            raise ValueError(f"Expected validation to mark some rows but not all, got {marked} that have weight.")
        return sample.take(np.flatnonzero(~mask)), sample.take(np.flatnonzero(mask & present))

    def _continue(self, X: Any, y: Any, sample_weight: Any = None, *metadata: Any, **about: Any) -> None:
        """Train on the new rows and the kept ones: briefly while the last fresh fit still suits them, else afresh."""
        if self._kept is None:
            raise ValueError(
                "partial_fit trains on earlier rows too, and with keep_rows=False none were kept. Call fit on all rows."
            )
        if not weights_of_rows(table := check_table(self, X), y, sample_weight).any():
            return
        before, new = self._columns, self._read(X, y, sample_weight, *metadata, grow=True, **about)
        for name in ("groups", "times"):
            if (given := getattr(new, name) is not None) != (getattr(self._kept, name) is not None):
                raise ValueError(f"Expected {'no ' * given}{name}, as in the first call. Pass them always or never.")
        kinds = [old["kind"] != column["kind"] for old, column in zip(before, self._columns, strict=True)]
        filled = np.repeat(kinds, [width_of(column) for column in before])  # Columns that were empty until now.
        self._kept = self._kept._replace(x=np.where(filled, np.nan, self._kept.x))
        sample, rows = self._remember(new), np.flatnonzero(new.weight)
        afresh = filled.any() or any("text" in column for column in before) or self._outgrew(sample)
        if not afresh:
            own = {
                name: take_rows(part, rows) if shape_of(part) else part
                for name, part in about.items()
                if part is not None
            }
            self._evidence = self._evidence.after(*self._ranks_of(table.take(rows).native, take_rows(y, rows), **own))
        if afresh or self._evidence.is_stale(self.n_samples_seen_):
            self._train_afresh(sample, None)
        else:
            sample = sorted_rows(self._columns, sample)
            sample = sample._replace(x=derive(self._columns, sample.x, self._texts))
            seed = derive_seed(self._seed, self.n_samples_seen_)
            share = len(rows) / len(sample.x)
            self._adopt(update(self._predictor, sample, self._settings(), self.history_, share, seed))
        self._forget_texts()

    def _outgrew(self, sample: Sample) -> bool:
        """Whether the model has no room for these rows' cells or targets."""
        novel = self._predictor.encoder.changed_rows(derive(self._columns, sample.x, self._texts))
        return novel.mean() > _MAX_NOVEL_SHARE or self._outgrew_targets(sample.y)

    def _remember(self, new: Sample) -> Sample:
        """Those of the kept and the new rows that are trained on, with the weights that they are trained with."""
        assert self._kept is not None
        new = new.take(np.flatnonzero(new.weight))
        rows = self._kept.take(np.flatnonzero(self._kept.weight)).join(new)
        sample = self._trainable(rows)
        if not sample.weight.any():
            raise ValueError("Expected some rows with a weight above zero, but all weights are zero.")
        self.n_samples_seen_ += int(np.count_nonzero(sample.weight[len(rows.x) - len(new.x) :]))
        kept = reservoir(rows, len(new.x), self.n_samples_seen_, _MAX_KEPT_ROWS, self._seed)
        self._kept = kept if self.keep_rows else None
        return sample.take(np.flatnonzero(sample.weight))

    def _forget_texts(self) -> None:
        self._texts = {} if self._kept is None else texts_in(self._columns, self._kept.x, self._texts)

    def _train_afresh(self, sample: Sample, held_out: Sample | None) -> None:
        settings, fold = self._settings(), None
        columns, sample = in_canonical_order(self._columns, sample)
        signal = signal_of(sample.y, len(getattr(self, "classes_", ())))
        self._columns, x = learn_derived(columns, sample, self._texts, signal)
        sample, self._evidence = sample._replace(x=x), Evidence(self.n_samples_seen_)
        if held_out is not None:
            held_out = sorted_rows(columns, self._trainable(held_out))
            sample = sample.join(held_out._replace(x=derive(self._columns, held_out.x, self._texts)))
            fold = Fold(np.arange(len(x)), np.arange(len(x), len(sample.x)))
        search = Search(sample, matrix_layout(self._columns), self._choices(sample.y), settings, fold)
        if fold is None and len(x) < MIN_ROWS and self.calibrate:
            warnings.warn(
                f"Nothing was calibrated: {len(x)} distinct rows are too few to hold some out, which takes {MIN_ROWS}. "
                "The uncertainty may be far too small. Add rows, or pass validation=.",
                stacklevel=4,
            )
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


def _seed_from(state: Any) -> int:
    """None must not draw from, and so change, NumPy's global generator."""
    if isinstance(state, np.random.Generator):
        return int(state.integers(2**31))
    return int((state if isinstance(state, np.random.RandomState) else np.random.RandomState(state)).randint(2**31))
