"""A table's runs, as `training.search` asks for them: side by side, and with candidate families in the pilots."""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.checks import check_count, check_number
from .._internal.random import seeded
from ..data.batches import default_batch_size
from ..data.folds import MIN_ROWS, Fold, Splitter
from ..likelihoods.families.family import Family
from ..likelihoods.packed import is_packed
from ..prediction.calibration import solve_calibration
from ..training import History
from ..training.loop import Plan
from ..training.search import default_epochs, default_kl_weight, search
from .columns import Column
from .features import Encoder
from .finish import add_remainder, finish, held_out_of
from .model import TabularModel
from .predictor import Predictor
from .sample import Sample
from .side_by_side import Pace, Run, step_size, train
from .targets import likelihood_for, num_outputs, signal_of, without_explained_modes

MIN_CALIBRATED_ROWS = 3
"""With fewer, a row that is left out has no spread of others to be predicted from."""
_SMALL_FOLDS = 10  # Below `MIN_ROWS`. Up to this many rows, that leaves one out.
_MIN_LABELS = 40  # With fewer, a level's own indicator lets a classifier learn its labels by heart.
_FAMILY_MARGIN = 1.5  # In nats: about what calibrating on the scored rows themselves can gain a family.
_TRIAL_MEMBERS, _PILOTED_KL_WEIGHTS = 4, 3
_PILOT_STEPS, _PILOT_ROWS = 160, 1000  # At most. On a large table the pilots would cost as much as the rest.
_LONG_ROWS, _LONG_BATCH = 50_000, 256  # Most of a small batch's step is overhead, which a long table need not pay.
_WATCHED_STEPS = 80  # The most between two chances to stop. A long, noisy table is learned within its first pass.
# A label says less than a number does, and so does a censored value or a count at a small exposure.
_HELD_OUT_TARGETS, _HELD_OUT_LABELS = 150, 1500


@dataclass(frozen=True)
class Settings:
    """The estimator's arguments of these names."""

    num_members: int
    hidden_features: Sequence[int]
    kl_weight: Any
    epochs: int | None
    batch_size: int | None
    lr: float
    calibrate: bool
    device: str
    progress: bool
    remainder: bool = False

    def __post_init__(self) -> None:
        check_count("num_members", self.num_members)
        check_number("lr", self.lr, allow_zero=False)
        if not isinstance(self.remainder, bool | np.bool_):
            raise TypeError(f"Expected remainder to be True or False, got {self.remainder!r}.")
        if self.kl_weight != "auto":
            check_number("kl_weight, unless it is 'auto',", self.kl_weight)
        for name in ("epochs", "batch_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))


class Search:
    """One fit.

    Args:
        sample: The rows. Those of ``validation`` are among them.
        layout: The description of their columns.
        choices: Each target's candidate families, or for classes their number.
        settings: The estimator's.
        validation: The split to use, if the user gave one.
    """

    def __init__(
        self,
        sample: Sample,
        layout: list[Column],
        choices: list[list[Family]] | int,
        settings: Settings,
        validation: Fold | None,
    ) -> None:
        self._sample, self._settings, self._validation = sample, settings, validation
        self._choices, self._classes = ([], choices) if isinstance(choices, int) else (choices, 0)
        self._rows = np.arange(len(sample.x)) if validation is None else validation.training
        self._replicates = all(column["kind"] == "category" for column in layout)
        min_count = _MIN_LABELS if self._classes and not self._replicates else 0
        self._encoder = Encoder.of(sample.x[self._rows], layout, min_count)
        self._units = sample.units(self._replicates)
        self._families = [options[0] for options in self._choices]
        self.num_rows, self.refits = len(self._rows), validation is None
        self._has_pilots = self.num_rows >= MIN_ROWS or validation is not None
        self.batch_size = settings.batch_size or (
            _LONG_BATCH if self.num_rows >= _LONG_ROWS else default_batch_size(self.num_rows)
        )
        self.steps = math.ceil(self.num_rows / self.batch_size)

    def run(self, seed: int) -> tuple[Predictor, History]:
        settings, sample, folds = self._settings, self._sample, self._make_folds(seed)
        tunes = settings.kl_weight == "auto" and bool(folds) and self._has_pilots and not self._classes
        kl_weight = default_kl_weight(self, searching=tunes) if settings.kl_weight == "auto" else settings.kl_weight
        plan, calibrate = Plan(kl_weight, settings.epochs or default_epochs(self)), settings.calibrate and bool(folds)
        if stop_early := bool(folds) and settings.epochs is None:
            parts = math.ceil(self.steps * step_size(self.batch_size) / _WATCHED_STEPS)
            plan, self.steps = replace(plan, epochs=plan.epochs * parts), math.ceil(self.steps / parts)
        with seeded(seed, torch.device(settings.device)):
            self._runs = runs = [self._prepare(fold) for fold in folds]
            trials = search(self, plan, tune_kl_weight=tunes, stop_early=stop_early, calibrate=calibrate)
            predictor = finish(runs, sample, calibrate)
            if settings.remainder:
                add_remainder(predictor, runs[-1], sample)
        return predictor, replace(runs[-1].history, trials=trials)

    def _make_folds(self, seed: int) -> list[Fold]:
        settings, sample = self._settings, self._sample
        if self._validation is not None:
            return [self._validation]
        undecided = settings.kl_weight == "auto" or settings.epochs is None or any(len(c) > 1 for c in self._choices)
        splitter = Splitter(self._units, sample.groups is not None, sample.times, sample.y if self._classes else None)
        if self.num_rows < MIN_ROWS:  # A fifth of so few would say nothing, so each row is held out in turn.
            usable = settings.calibrate and self.num_rows >= MIN_CALIBRATED_ROWS
            return splitter.partition(seed, min(self.num_rows, _SMALL_FOLDS)) if usable else []
        if not (settings.calibrate or undecided):
            return []
        faint = self._classes or is_packed(sample.y) or any(c[0].base == "binary" for c in self._choices)
        folds, self.refits = splitter.folds(seed, _HELD_OUT_LABELS if faint else _HELD_OUT_TARGETS)
        self.steps = self.steps if self.refits else math.ceil(len(folds[0].training) / self.batch_size)
        return folds

    def pilots(self, plans: Sequence[Plan]) -> Iterator[Tensor]:
        """The first few values of α, and beside them each target's other families, of which it keeps the best."""
        if not (self._runs and self._has_pilots):
            return
        if any(options[-1].modes for options in self._choices):
            rows = self._runs[0].training_rows(_PILOT_ROWS)
            self._choices = without_explained_modes(self._choices, self._runs[0].matrix(rows), self._sample.y[rows])
        width = max(map(len, self._choices), default=1)
        lineups = [[options[min(k, len(options) - 1)] for options in self._choices] for k in range(width)]
        trials = [(each, plans[0]) for each in lineups] + [(lineups[0], plan) for plan in plans[1:_PILOTED_KL_WEIGHTS]]
        if len(trials) == 1:
            return
        base = replace(self._runs[0], fold=Fold(self._runs[0].fold.training, self._runs[0].held_out_rows(_PILOT_ROWS)))
        model = self._variant(base, lineups, min(_TRIAL_MEMBERS, self._settings.num_members))
        runs = [
            replace(base, model=deepcopy(model), families=f, kl_weight=p.kl_weight, prior_of=base) for f, p in trials
        ]
        steps = math.ceil(_PILOT_STEPS / step_size(self.batch_size) / plans[0].epochs)
        pace = self._pace("choosing")._replace(steps=min(self.steps, steps))
        train(runs, self._sample.y, self._sample.weight, plans[0], pace)

        def losses_of(run: Run) -> Tensor:
            likelihood = likelihood_for(run.families, model.num_outputs)
            return solve_calibration(
                likelihood, held_out_of([run], self._sample, _PILOT_ROWS), steps=8, by_target=True
            )[1]

        losses = torch.stack([losses_of(run) for run in runs[:width]])
        excess = losses - losses[0]  # The first family is the likeliest, and wins a near tie.
        margin = excess.std(1, correction=0) * math.sqrt(excess.shape[1]) / 2 + _FAMILY_MARGIN * excess.any(1)
        self._families = [lineups[k][column] for column, k in enumerate((excess.sum(1) + margin).argmin(0).tolist())]
        yield losses[0].sum(1)
        yield from (losses_of(run).sum(1) for run in runs[width:])

    def cross_fit(self, plan: Plan, *, stop_early: bool) -> int:
        members = min(_TRIAL_MEMBERS, self._settings.num_members) if self.refits else self._settings.num_members
        return self._train(self._runs, plan, members, "cross-fitting")

    def refit(self, plan: Plan) -> None:
        """It keeps the last fold's prior: other rows can give one that the calibration would not suit."""
        self._runs.append(self._prepare(Fold(self._rows, self._rows[:0]), *self._runs[-1:]))
        self._train(self._runs[-1:], plan, self._settings.num_members, "training")

    def _train(self, runs: list[Run], plan: Plan, members: int, label: str) -> int:
        for run in runs:
            run.model = self._variant(run, [self._families], members)
            run.families, run.kl_weight = self._families, plan.kl_weight
        return train(runs, self._sample.y, self._sample.weight, plan, self._pace(label))

    def _pace(self, label: str) -> Pace:
        return Pace(self.batch_size, self.steps, self._settings.lr, label if self._settings.progress else None)

    def _prepare(self, fold: Fold, prior_of: Run | None = None) -> Run:
        """Everything that is learned from targets sees only the fold's training rows."""
        (x, y, weight, *_), rows, device = self._sample, fold.training, self._settings.device
        signal = signal_of(y[rows], self._classes)
        encoder, own = self._encoder.learn(x[rows], signal, weight[rows], self._units[rows])
        features = own.new_zeros(len(x), own.shape[1])
        features[rows], features[fold.held_out] = own, encoder.in_chunks(x[fold.held_out])
        run = Run(prior_of.model if prior_of else None, encoder, features.to(device), fold, self._families, 0.0)  # type: ignore[arg-type]
        if prior_of is None:
            run.model = self._build(run, [self._families], self._settings.num_members)
            run.model.adapt(run.features[rows], run.features.new_tensor(signal))
        return run

    def _build(self, run: Run, lineups: Sequence[Sequence[Family]], num_members: int) -> TabularModel:
        outputs = self._classes or num_outputs(lineups)
        shape = run.features.shape[1], self._settings.hidden_features, outputs, num_members
        return TabularModel(*shape, not self._classes, run.encoder.num_continuous).to(
            self._settings.device, torch.float32
        )

    @torch.no_grad()
    def _variant(self, run: Run, lineups: Sequence[Sequence[Family]], num_members: int) -> TabularModel:
        """New members, with room for these families' gates, under the run's prior."""
        model = self._build(run, lineups, num_members)
        model.covar_module.load_state_dict(run.model.covar_module.state_dict())
        model.ensemble.gain.copy_(run.model.ensemble.gain[0])
        model.span(run.features[self._rows])
        if self._classes:
            counts = np.bincount(
                self._sample.y[run.fold.training], self._sample.weight[run.fold.training], self._classes
            )
            log_shares = run.features.new_tensor(counts / counts.sum() + 1 / len(run.fold.training)).log()
            model.ensemble.columns()[-1].squeeze(-1).add_(log_shares - log_shares.mean())
        return model
