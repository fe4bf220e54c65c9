"""Learning from a table, at once or call by call."""

import math
import warnings
from collections.abc import Collection
from copy import deepcopy
from typing import Any

import numpy as np

from .._internal.random import derive_seed
from ..data.folds import Fold, ranks
from ..likelihoods.families.family import Family
from .columns import Column, describe, grown, matrix_layout, read, width_of
from .derived import derive, learn_derived, texts_in
from .frames import Table
from .metadata import read_each, read_groups, standing_in, weights_of_rows
from .predictor import Predictor
from .sample import Sample
from .search import MIN_CALIBRATED_ROWS, Search, Settings
from .surprise import MAX_GROWTH, Surprise, ranks_of
from .targets import signal_of
from .totals import refuse_totals
from .update import MAX_ROWS, Information, learn, scale_variance

_MAX_TEXT_SCORES = 64  # Text and sparse rows reach the members only through their scores, so each class needs one.
_MAX_NOVEL_SHARE = 0.02  # Of all rows. With more, a new category or gap deserves features of its own.
_MAX_RECURRING_SHARE = 0.3  # Of the training rows. About as many new rows will then equal one of them.


class TableLearner:
    """A table's columns, its predictor and its rows. A subclass says what its targets are.

    Attributes are replaced and never changed in place, so a shallow copy can undo a failed call.

    Attributes:
        _kept: The rows so far, or after unpickling those that the pickle held. ``_texts`` has their hashed cells.
        _information: What `learn` needs to know of all rows, or None if it has to come from the kept ones.
        _factors: From a row's given weight to the one that it is trained with: a factor for each class, or just one.
        _novel_rows: How many rows since the last fresh fit had a cell that the members cannot read.
    """

    _columns: list[Column]
    _categorical: set[int]
    _texts: dict[float, Any]
    _kept: Sample
    _information: Information | None
    _factors: np.ndarray
    _novel_rows: int
    _surprise: Surprise
    _predictor: Predictor

    def _settings(self) -> Settings:
        raise NotImplementedError

    def _num_classes(self) -> int:
        return 0

    def _read_targets(self, y: Any, count: int, *, new_table: Table | None = None) -> np.ndarray:
        """Checked targets for ``count`` rows, as `Sample` holds them. With their ``new_table``, a fit starts."""
        raise NotImplementedError

    def _with_targets(self, sample: Sample, **about: Any) -> Sample:
        """The rows with what else is known of their targets."""
        return sample

    def _class_factors(self, sample: Sample) -> np.ndarray:
        """A factor on the weight of each class's rows."""
        return np.ones(1)

    def _choices(self, y: np.ndarray) -> list[list[Family]] | int:
        """Each target's candidate families, or the number of classes."""
        raise NotImplementedError

    def _outgrew_targets(self, y: np.ndarray) -> bool:
        """Whether these targets no longer suit the families that the model was trained with."""
        return False

    def _matrix(self, table: Table, *, number_new: bool = False) -> np.ndarray:
        """The predictor's input. With ``number_new``, unseen levels count on from the known ones, and so stay apart."""
        texts: dict[float, str] = {}
        return derive(self._columns, read(self._columns, table, texts, number_new=number_new), texts)

    def _sample(
        self,
        table: Table,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        times: Any = None,
        *,
        categorical: Collection[int] | None = None,
        grow: bool = False,
        **about: Any,
    ) -> Sample:
        """Read rows to learn from. With the ``categorical`` positions they define the columns and the targets anew,
        and with ``grow`` they add their levels.

        Blank rows and those of weight 0 are not looked at, but keep their places, so that positions stay true.
        """
        weight, count = weights_of_rows(table, y, sample_weight), table.shape[0]
        if not (present := weight > 0).any():
            raise ValueError("Expected some sample_weight above zero, but all weights are zero or all rows are blank.")
        y = self._read_targets(standing_in(y, present), count, new_table=None if categorical is None else table)
        table, signal = table.take(np.flatnonzero(present)), signal_of(y[present], self._num_classes())
        if categorical is not None:
            self._columns, self._categorical, self._texts = describe(table, categorical, signal), set(categorical), {}
        elif grow:
            self._columns = grown(self._columns, table, self._categorical, signal)
        self._texts = dict(self._texts)
        x = read(self._columns, table, self._texts)
        refuse_totals(table, self._columns, x, None if self._num_classes() else y[present])
        sample = Sample(
            x if present.all() else x[(present.cumsum() - 1).clip(0)],
            y,
            weight,
            None if groups is None else read_groups(standing_in(groups, present), count),
            None if times is None else read_each("times", standing_in(times, present), count, dates=True),
        )
        return self._with_targets(sample, **{name: standing_in(values, present) for name, values in about.items()})

    def _learn(self, sample: Sample, held_out: Sample | None, seed: int) -> None:
        """Forget all earlier rows and train on these."""
        self._seed, self._kept = seed, sample.present()
        self.n_samples_seen_ = len(self._kept.x)
        self._train_afresh(held_out)
        self._texts = texts_in(self._columns, self._kept.x, self._texts)

    def _learn_more(self, table: Table, y: Any, sample_weight: Any = None, *metadata: Any, **about: Any) -> None:
        """Add rows in closed form. Where that cannot do them justice and all rows are at hand, fit those afresh."""
        if not weights_of_rows(table, y, sample_weight).any():
            return
        if self._information is None:
            self._summarise_kept_rows()
        before, new = self._columns, self._sample(table, y, sample_weight, *metadata, grow=True, **about).present()
        for name in ("groups", "times"):
            if (given := getattr(new, name) is not None) != (getattr(self._kept, name) is not None):
                raise ValueError(f"Expected {'no ' * given}{name}, as in the first call. Pass them always or never.")
        changed = [old["kind"] != column["kind"] for old, column in zip(before, self._columns, strict=True)]
        filled = np.repeat(changed, [width_of(column) for column in before])  # Columns that were empty until now.
        can_refit, seen = self._has_all_rows(), self.n_samples_seen_
        self.n_samples_seen_ = seen + len(new.x)

        if can_refit:
            self._kept = self._kept._replace(x=np.where(filled, np.nan, self._kept.x)).join(new)
            # Only a fresh fit learns new words.
            if filled.any() or any("text" in column for column in before) or not self._updated(new, seen):
                self._train_afresh(None)
        elif filled.any() or not self._updated(new, seen):
            raise ValueError(
                "These rows need a fresh fit: they have values in a column that was empty or constant, many new gaps "
                "or categories, or targets of another range. But this estimator was pickled without its earlier rows. "
                "Call fit on all rows, and set keep_rows=True if pickles are to hold them."
            )
        self._texts = texts_in(self._columns, self._kept.x, self._texts)

    def _updated(self, new: Sample, seen: int) -> bool:
        """Add these rows to the ``seen`` ones in closed form. False if they call for a fresh fit, and may have one."""
        can_refit = self._has_all_rows()
        new = self._derived(self._weighted(new))
        self._novel_rows += self._predictor.count_unreadable(new.x)
        if self._novel_rows > _MAX_NOVEL_SHARE * self.n_samples_seen_:
            return False
        if self._outgrew_targets(self._kept.y if can_refit else new.y):
            return False
        assert self._information is not None
        predictor, start = deepcopy(self._predictor), 0
        while start < len(new.x):  # In parts, so that the calibration is checked on the way as the rows multiply.
            size = len(new.x) if can_refit else math.ceil((MAX_GROWTH - 1) * (seen + start))
            part = new.take(np.arange(start, start := min(start + size, start + MAX_ROWS, len(new.x))))
            self._surprise = self._surprise.after(*ranks_of(predictor, part))
            if (stale := self._surprise.is_stale(seen + start)) and can_refit:
                return False
            self._information = learn(predictor, self._information, part)
            if stale and predictor.families:  # For classes, the update itself scales the logits.
                scale_variance(predictor, self._surprise.variance_ratio(seen + start))
                self._surprise = Surprise(seen + start)
        self._predictor = predictor
        return True

    def _has_all_rows(self) -> bool:
        return len(self._kept.x) >= self.n_samples_seen_

    def _share_kept(self, table: Table) -> float:
        """The share of these rows that are among the kept ones. It is 0 where rows often recur anyway."""
        places = ranks(np.vstack([self._kept.x, read(self._columns, table, {})]).T)
        kept, given = np.split(places, [len(self._kept.x)])
        recurring = np.mean(np.bincount(kept)[kept] > 1)
        return float(np.isin(given, kept).mean()) if recurring < _MAX_RECURRING_SHARE else 0.0

    def _summarise_kept_rows(self) -> None:
        if not len(self._kept.x):
            raise ValueError(
                "partial_fit needs the earlier rows or a summary of them, and the release that pickled this estimator "
                "with keep_rows=False stored neither. Call fit on all rows."
            )
        gram, total = Information.of(self._predictor, self._derived(self._training_rows()))
        self._information = Information(gram, total * self.n_samples_seen_ / len(self._kept.x))

    def _derived(self, sample: Sample) -> Sample:
        return sample._replace(x=derive(self._columns, sample.x, self._texts))

    def _weighted(self, sample: Sample) -> Sample:
        return sample._replace(weight=sample.weight * self._factors[sample.y if self._num_classes() else 0]).present()

    def _training_rows(self) -> Sample:
        """The kept rows as `Sample.canonical` gives them. It sets the ``_factors`` that lead to their weights."""
        self._factors = self._class_factors(self._kept)
        if not len((weighted := self._weighted(self._kept)).x):
            raise ValueError("Expected some rows with a weight above zero, but all weights are zero.")
        sample = weighted.canonical()
        self._factors = self._factors * len(sample.x) / weighted.weight.sum()
        return sample

    def _train_afresh(self, held_out: Sample | None) -> None:
        settings, fold = self._settings(), None
        sample = self._training_rows()
        signal = signal_of(sample.y, self._num_classes(), _MAX_TEXT_SCORES)
        self._columns, x = learn_derived(self._columns, sample, self._texts, signal)
        sample = training = sample._replace(x=x)
        if held_out is not None:
            sample = sample.join(self._derived(self._weighted(held_out).canonical()))
            fold = Fold(np.arange(len(x)), np.arange(len(x), len(sample.x)))
        search = Search(sample, matrix_layout(self._columns), self._choices(sample.y), settings, fold)
        if fold is None and len(x) < MIN_CALIBRATED_ROWS and settings.calibrate:
            warnings.warn(
                f"Nothing was calibrated: {len(x)} distinct row(s) are too few to leave one out and learn from the "
                "others. The uncertainty means nothing until partial_fit brings more rows.",
                stacklevel=5,
            )
        self._predictor, self.history_ = search.run(derive_seed(self._seed, len(sample.x)))
        self.kl_weight_, self._information = self.history_.kl_weight, Information.of(self._predictor, training)
        self._surprise, self._novel_rows = Surprise(self.n_samples_seen_), 0
