"""Learning from a table, at once or call by call."""

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np

from .._internal.random import derive_seed
from ..data.folds import MIN_ROWS, Fold
from ..likelihoods.families.family import Family
from .columns import Column, describe, grown, matrix_layout, read, width_of
from .derived import derive, in_canonical_order, learn_derived, sorted_rows, texts_in
from .frames import Table
from .memory import Evidence, reservoir
from .metadata import read_each, read_groups, standing_in, weights_of_rows
from .predictor import Predictor
from .sample import Sample
from .search import Outcome, Search, Settings
from .targets import signal_of
from .totals import refuse_totals
from .update import ranks_of, update

_MAX_NOVEL_SHARE = 0.02  # Of the kept rows. With more, a new category or gap deserves features of its own.


class TableLearner:
    """A table's columns, its predictor and the rows that are kept. A subclass says what its targets are.

    Attributes are replaced and never changed in place, so a shallow copy can undo a failed call.
    """

    _columns: list[Column]
    _categorical: set[int]
    _texts: dict[float, str]
    _kept: Sample | None
    _evidence: Evidence
    _predictor: Predictor

    def _settings(self) -> Settings:
        raise NotImplementedError

    def _rows_to_keep(self) -> int:
        raise NotImplementedError

    def _num_classes(self) -> int:
        return 0

    def _read_targets(self, y: Any, count: int, *, new_table: Table | None = None) -> np.ndarray:
        """Checked targets for ``count`` rows, as `Sample` holds them. With their ``new_table``, a fit starts."""
        raise NotImplementedError

    def _with_targets(self, sample: Sample, **about: Any) -> Sample:
        """The rows with what else is known of their targets."""
        return sample

    def _trainable(self, sample: Sample) -> Sample:
        """The rows with the weights that they are trained with."""
        raise NotImplementedError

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
        self._seed, self.n_samples_seen_, self._kept = seed, 0, sample.take(np.arange(0))
        self._train_afresh(self._remember(sample), held_out)
        self._forget_texts()

    def _learn_more(self, table: Table, y: Any, sample_weight: Any = None, *metadata: Any, **about: Any) -> None:
        """Update the predictor while the last fresh fit still suits the new rows, and else fit all rows afresh."""
        if self._kept is None:
            raise ValueError(
                "partial_fit trains on earlier rows too, and with keep_rows=False none were kept. Call fit on all rows."
            )
        if not weights_of_rows(table, y, sample_weight).any():
            return
        before, new = self._columns, self._sample(table, y, sample_weight, *metadata, grow=True, **about)
        for name in ("groups", "times"):
            if (given := getattr(new, name) is not None) != (getattr(self._kept, name) is not None):
                raise ValueError(f"Expected {'no ' * given}{name}, as in the first call. Pass them always or never.")
        kinds = [old["kind"] != column["kind"] for old, column in zip(before, self._columns, strict=True)]
        filled = np.repeat(kinds, [width_of(column) for column in before])  # Columns that were empty until now.
        self._kept = self._kept._replace(x=np.where(filled, np.nan, self._kept.x))
        seen, sample = self.n_samples_seen_, self._remember(new)
        new = sample.take(np.arange(len(sample.x) - self.n_samples_seen_ + seen, len(sample.x)))
        # Text's scores for the kept rows would have to be cross-fitted anew, under members that know the old ones.
        afresh = filled.any() or any("text" in column for column in before) or self._outgrew(sample)
        if len(new.x) and not afresh:
            self._evidence = self._evidence.after(*ranks_of(self._predictor, self._derived(new)))
        if afresh or self._evidence.is_stale(self.n_samples_seen_):
            self._train_afresh(sample, None)
        elif len(new.x):
            self._update(sample, new)
        self._forget_texts()

    def _update(self, sample: Sample, new: Sample) -> None:
        rows = self._derived(sorted_rows(self._columns, sample))
        new = self._derived(new)._replace(weight=new.weight / sample.weight.mean() * len(rows.x) / len(sample.x))
        remainder, seed = (
            self._settings().remainder and self.kl_weight_ > 0,
            derive_seed(self._seed, self.n_samples_seen_),
        )
        self._predictor = update(self._predictor, rows, new, remainder, seed)

    def _derived(self, sample: Sample) -> Sample:
        return sample._replace(x=derive(self._columns, sample.x, self._texts))

    def _outgrew(self, sample: Sample) -> bool:
        """Whether the model has no room for these rows' cells or targets."""
        novel = self._predictor.encoder.changed_rows(self._derived(sample).x)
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
        size = self._rows_to_keep()
        self._kept = reservoir(rows, len(new.x), self.n_samples_seen_, size, self._seed) if size else None
        return sample.take(np.flatnonzero(sample.weight))

    def _forget_texts(self) -> None:
        self._texts = {} if self._kept is None else texts_in(self._columns, self._kept.x, self._texts)

    def _train_afresh(self, sample: Sample, held_out: Sample | None) -> None:
        settings, fold = self._settings(), None
        columns, sample = in_canonical_order(self._columns, sample)
        signal = signal_of(sample.y, self._num_classes())
        self._columns, x = learn_derived(columns, sample, self._texts, signal)
        sample, self._evidence = sample._replace(x=x), Evidence(self.n_samples_seen_)
        if held_out is not None:
            sample = sample.join(self._derived(sorted_rows(columns, self._trainable(held_out))))
            fold = Fold(np.arange(len(x)), np.arange(len(x), len(sample.x)))
        search = Search(sample, matrix_layout(self._columns), self._choices(sample.y), settings, fold)
        if fold is None and len(x) < MIN_ROWS and settings.calibrate:
            warnings.warn(
                f"Nothing was calibrated: {len(x)} distinct rows are too few to hold some out, which takes {MIN_ROWS}. "
                "The uncertainty may be far too small. Add rows, or pass validation=.",
                stacklevel=5,
            )
        self._adopt(search.run(derive_seed(self._seed, len(sample.x))))

    def _adopt(self, outcome: Outcome) -> None:
        self._predictor, self.history_ = outcome
        self.kl_weight_ = self.history_.kl_weight
