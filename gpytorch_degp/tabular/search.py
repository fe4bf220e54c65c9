"""From rows to a calibrated predictor, in two rounds of training.

For regression, a short first round tries families and values of α side by side on one fold. The second trains the
winner on every fold at once, until the held-out rows stop improving, and then for as long on all rows. The held-out
rows calibrate it.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._internal.checks import check_count, check_number
from .._internal.random import seeded
from ..likelihoods.families.family import Family
from ..prediction.calibration import solve_calibration
from ..training import History
from .columns import Column
from .features import Encoder
from .finish import finish, held_out_of
from .model import TabularModel
from .predictor import Predictor
from .sample import Fold, Sample, make_folds
from .side_by_side import Run, Schedule, train
from .targets import likelihood_for, num_outputs, signal_of

MIN_ROWS = 30
"""With fewer rows than this, too few can be held out to learn anything from."""
_MIN_LABELS = 40  # With fewer, a level's own indicator lets a classifier learn its labels by heart.
_FAMILY_MARGIN = 1.5  # In nats: about what calibrating on the scored rows themselves can gain a family.
_TRIAL_MEMBERS, _PILOT_SHARE = 4, 0.2
_HELD_OUT_TARGETS, _HELD_OUT_LABELS = 150, 1500  # A label says less than a number does.
# Runs that differ only in a small α are so alike that a gain too slight to matter can be significant.
_KL_CUT_ERRORS, _KL_CUT_GAIN = 2.0, 0.01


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
    remainder: bool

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


class Outcome(NamedTuple):
    predictor: Predictor
    history: History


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
        self._units, self._trials = sample.units(self._replicates), list[dict[str, float]]()
        count = len(self._rows)
        self._batch_size = settings.batch_size or (64 if count < 4000 else 128 if count < 100_000 else 256)

    def run(self, seed: int) -> Outcome:
        settings, sample = self._settings, self._sample
        undecided = settings.kl_weight == "auto" or settings.epochs is None or any(len(c) > 1 for c in self._choices)
        folds, refit = [], True
        if self._validation is not None:
            folds, refit = [self._validation], False
        elif len(self._rows) >= MIN_ROWS and (settings.calibrate or undecided):
            wanted = _HELD_OUT_LABELS if self._classes else _HELD_OUT_TARGETS
            folds, refit = make_folds(sample, self._units, seed, wanted, sample.y if self._classes else None)
        kl_weight = settings.kl_weight
        if kl_weight == "auto":  # B/N is an ordinary minibatch ELBO's. A search only lowers α, so it starts higher.
            kl_weight = min(1.0, (10 if folds and not self._classes else 1) * self._batch_size / len(self._rows))
        families = [options[0] for options in self._choices]
        with seeded(seed):
            runs = [self._prepare(fold, families, kl_weight) for fold in folds]
            if folds and not self._classes:
                families, kl_weight = self._choose(runs[0])
            stop_early, steps = bool(folds) and settings.epochs is None, None
            members = min(_TRIAL_MEMBERS, settings.num_members) if refit else settings.num_members
            if not refit or (folds and (stop_early or settings.calibrate)):
                steps = self._train(runs, families, kl_weight, members, self._schedule(1, "cross-fitting", stop_early))
            if refit:  # It keeps the last fold's prior: other rows can give one that the calibration would not suit.
                runs.append(self._prepare(Fold(self._rows, self._rows[:0]), families, kl_weight, *runs[-1:]))
                schedule = self._schedule(1, "training", stop_early)
                schedule = schedule._replace(stop_at=steps)
                self._train(runs[-1:], families, kl_weight, settings.num_members, schedule)
            predictor = finish(runs, sample, settings.calibrate and bool(folds))
        if settings.remainder and kl_weight > 0:
            rows = runs[-1].fold.training
            predictor.add_remainder(runs[-1].features[rows], sample.y[rows])
        return Outcome(predictor, replace(runs[-1].history, trials=self._trials))

    def _train(
        self, runs: list[Run], families: list[Family], kl_weight: float, members: int, schedule: Schedule
    ) -> int:
        for run in runs:
            run.model, run.families, run.kl_weight = self._variant(run, [families], members), families, kl_weight
        return train(runs, self._sample.y, self._sample.weight, schedule)

    def _schedule(self, share: float, label: str, stop_early: bool) -> Schedule:
        """By default 40·√N steps, within 400 to 5,000, and at least 10 passes."""
        settings, count = self._settings, len(self._rows)
        per_epoch = math.ceil(count / self._batch_size)
        steps = min(5000, max(400, 40 * math.sqrt(count)))
        steps = settings.epochs * per_epoch if settings.epochs else max(steps, 10 * per_epoch)
        steps = steps if share == 1 else min(max(share * steps, min(steps, 100)), 1000)
        return Schedule(
            math.ceil(steps), self._batch_size, settings.lr, label if settings.progress else None, stop_early
        )

    def _prepare(self, fold: Fold, families: list[Family], kl_weight: float, prior_of: Run | None = None) -> Run:
        """Everything that is learned from targets sees only the fold's training rows."""
        (x, y, weight, *_), rows, device = self._sample, fold.training, self._settings.device
        signal = signal_of(y[rows], self._classes)
        encoder, own = self._encoder.learn(x[rows], signal, weight[rows], self._units[rows])
        features = own.new_zeros(len(x), own.shape[1])
        features[rows], features[fold.held_out] = own, encoder.in_chunks(x[fold.held_out])
        run = Run(prior_of.model if prior_of else None, encoder, features.to(device), fold, families, kl_weight)  # type: ignore[arg-type]
        if prior_of is None:
            run.model = self._build(run, [families], self._settings.num_members)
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

    def _choose(self, base: Run) -> tuple[list[Family], float]:
        """Each target's best family, and α. Held-out rows lie near the training rows, where a weak prior does as
        well as a strong one. Taking the best score would tune the prior away, so α stays as large as the data allow.
        """
        width = max(map(len, self._choices))
        lineups = [[options[min(k, len(options) - 1)] for options in self._choices] for k in range(width)]
        kl_weights = [base.kl_weight / 10**cuts for cuts in range(3 if self._settings.kl_weight == "auto" else 1)]
        trials = [(lineup, kl_weights[0]) for lineup in lineups] + [(lineups[0], value) for value in kl_weights[1:]]
        if len(trials) == 1:
            return lineups[0], base.kl_weight
        members = min(_TRIAL_MEMBERS, self._settings.num_members)
        model = self._variant(base, lineups, members)
        runs = [replace(base, model=deepcopy(model), families=f, kl_weight=a, prior_of=base) for f, a in trials]
        schedule = self._schedule(_PILOT_SHARE, "choosing", False)
        train(runs, self._sample.y, self._sample.weight, schedule)
        losses = [
            solve_calibration(
                likelihood_for(run.families, model.num_outputs),
                held_out_of([run], self._sample),
                steps=8,
                by_target=True,
            )[1]
            for run in runs
        ]
        for run, rows in zip(runs, losses, strict=True):
            self._trials.append(
                {"kl_weight": run.kl_weight, "epochs": len(run.history), "loss": rows.sum(1).mean().item()}
            )
        excess = torch.stack(losses[:width]) - losses[0]  # The first family is the likeliest, and wins a near tie.
        margin = excess.std(1, correction=0) * math.sqrt(excess.shape[1]) / 2 + _FAMILY_MARGIN * excess.any(1)
        best = (excess.sum(1) + margin).argmin(0).tolist()
        families = [lineups[k][column] for column, k in enumerate(best)]
        chosen = 0
        for position in range(width, len(trials)):
            chosen = position if _clearly_lower(losses[position].sum(1), losses[chosen].sum(1)) else chosen
        return families, trials[chosen][1]


def _clearly_lower(losses: Tensor, others: Tensor) -> bool:
    gain = others - losses
    return len(gain) > 1 and gain.mean().item() > max(
        _KL_CUT_GAIN, _KL_CUT_ERRORS * gain.std().item() / math.sqrt(len(gain))
    )
