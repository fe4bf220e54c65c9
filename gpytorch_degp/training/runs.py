"""The runs of one call to `fit`, one after another, with their progress in a checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from torch import Tensor

from .._internal.modes import copy_module
from .._internal.random import reseed
from ..data.batches import Rows
from ..likelihoods import as_observation_model
from ..prediction.calibration import MAX_SEEN, HeldOut, calibrate_on, held_out_losses, hold_out, solve_calibration
from ..variational.diagnosis import interim
from .checkpoint import Checkpoint
from .forecasts import Timeline
from .history import History
from .loop import Plan, State, Trainer
from .stopping import Watch, clearly_lower

_ROUGH_STEPS = 8


@dataclass
class Result:
    """A finished run. ``held_out`` has its predictions for the rows that it was not trained on."""

    history: History
    weights: State | None
    held_out: HeldOut | None


@dataclass
class Journal:
    """A sequence of runs from the same first weights.

    The code that asks for runs is deterministic, so resuming is replaying it: a run that has finished takes its saved
    weights. It predicts its held-out rows again, so that the file holds nothing of them.

    Attributes:
        progress: What the checkpoint holds: the ``seed``, the ``initial`` weights and their ``seen_rows``, any rows
            alone ``eligible`` to be held out, the ``finished`` runs, the state of the ``current`` one, and any
            ``inherited`` weights that the final run goes on from.
    """

    trainer: Trainer
    checkpoint: Checkpoint
    checkpoint_every: int
    progress: dict[str, Any]
    _count: int = 0

    def run(
        self,
        rows: Rows,
        plan: Plan,
        label: str,
        held_out: Rows | None = None,
        watch: Watch | None = None,
        *,
        final: bool = False,
    ) -> Result:
        """Leave the model with the run's weights."""
        progress, trainer = self.progress, self.trainer
        self._count += 1
        if self._count <= len(progress["finished"]):
            saved = progress["finished"][self._count - 1]
            history, weights = History(**saved["history"]), saved["weights"]
            trainer.restore(weights)
            trainer.modules.eval()
        else:
            resume, progress["current"] = progress["current"] or (progress.get("inherited") if final else None), None
            trainer.restore(progress["initial"])
            save = None if self.checkpoint.path is None else self._save
            history = trainer.run(rows, plan, seed=progress["seed"], label=label, watch=watch, resume=resume, save=save)
            weights = trainer.snapshot()
            if self.checkpoint.path is not None:
                progress["finished"].append({"history": vars(history), "weights": weights})
                self.checkpoint.save(progress)
        reseed(progress["seed"])
        predictions = None if held_out is None else hold_out(trainer.method, trainer.likelihood, held_out)
        return Result(history, weights, predictions)

    def _save(self, epoch: int, state: Callable[[], State]) -> None:
        if epoch % self.checkpoint_every == 0:
            self.checkpoint.save({**self.progress, "current": state()})


@dataclass
class RunsInTurn:
    """The search's `Runs` for any model. The first fold finds the length, and the others only serve calibration.

    Attributes:
        folds: Pairs of training and held-out rows.
        all_rows: Those of the final run, if the first fold's is not final.
        keeps_elbo: Whether the runs aim at the prior's own posterior. It is calibrated only if that clearly gains.
        timeline: If the inputs hold a time, it explains what it can of the errors past a fold's training rows.
        results: Of each fold's run, and then of the final one.
    """

    journal: Journal
    folds: list[tuple[Rows, Rows]]
    all_rows: Rows | None
    calibrates: bool
    keeps_elbo: bool
    timeline: Timeline | None
    results: list[Result] = field(default_factory=list)
    _pilots: dict[Plan, Result] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._trainer = self.journal.trainer
        self.steps, self.refits = self.folds[0][0].steps, self.all_rows is not None

    def pilots(self, plans: Sequence[Plan]) -> Iterator[Tensor]:
        training, held_out = self.folds[0]
        for plan in plans if len(plans) > 1 else ():
            with interim():
                result = self.journal.run(training, plan, f"trying α={plan.kl_weight:.2g}", held_out)
            self._pilots[plan] = result
            if self.refits or plan.epochs != self._trainer.options.epochs:  # It cannot become the final run.
                result.weights = None
            assert result.held_out is not None
            yield self.losses(result.held_out)

    def cross_fit(self, plan: Plan, *, stop_early: bool) -> int:
        (training, held_out), trainer = self.folds[0], self._trainer
        watch = Watch(lambda: self.losses(hold_out(trainer.method, trainer.likelihood, held_out)), prefers_last=True)
        label = "cross-fitting" if self.refits else "training"
        first = self._pilots.get(plan) or self.journal.run(
            training, plan, label, held_out, watch if stop_early else None
        )
        epochs = (first.history.best_epoch or 0) + 1 if stop_early else plan.epochs
        plan = replace(plan, stop_at=epochs)
        assert first.held_out is not None
        if self.keeps_elbo and trainer.options.calibrate is None and not self._gains_from_calibration(first.held_out):
            self.calibrates = False
        others = self.folds[1:] if self.calibrates else []
        self.results = [first, *(self.journal.run(training, plan, label, held_out) for training, held_out in others)]
        for result in self.results if self.refits else self.results[1:]:
            result.weights = None
        return epochs

    def refit(self, plan: Plan) -> None:
        assert self.all_rows is not None
        self.results.append(self.journal.run(self.all_rows, plan, "training", final=True))

    def finish(self) -> History:
        """Put the final weights in place, and calibrate them on all folds' held-out rows."""
        final, trainer = self.results[-1 if self.refits else 0], self._trainer
        assert final.weights is not None
        trainer.restore(final.weights)
        if self.calibrates:
            folds = [result.held_out for result in self.results if result.held_out is not None]
            if self.timeline is not None:
                for fold, (training, held_out) in zip(folds, self.folds, strict=False):
                    self.timeline.explain(fold, held_out, training, self.all_rows or self.folds[0][0])
            later = "times" in self.folds[0][0].columns
            # Noisy targets hardly show the variance of f. Neither they nor one calm period are a reason to narrow it.
            options: dict[str, Any] = {"least_scale": 1.0} if self.keeps_elbo or later else {}
            options |= {"seen": self._seen(), "spread": trainer.options.spread, "later": later}
            calibrate_on(trainer.method, trainer.likelihood, folds, **options)
        return final.history

    def _gains_from_calibration(self, held_out: HeldOut) -> bool:
        """Whether calibrating gains on these rows. A sound posterior is better than a few rows could make it."""
        likelihood = copy_module(self._trainer.likelihood)
        likelihood.load_state_dict(held_out["likelihood"], strict=False)
        refines = as_observation_model(likelihood).residual_fit() is not None
        return refines or clearly_lower(self.losses(held_out), held_out_losses(likelihood, held_out), errors=1.0)

    def _seen(self) -> HeldOut | None:
        """The final model's view of some of its training rows, if the likelihood has a use for it."""
        rows, trainer = self.all_rows or self.folds[0][0], self._trainer
        if as_observation_model(trainer.likelihood).residual_fit() is None:
            return None
        return hold_out(
            trainer.method, trainer.likelihood, islice(rows.sample(MAX_SEEN), 1 + MAX_SEEN // rows.batch_size)
        )

    def losses(self, held_out: HeldOut, steps: int | None = _ROUGH_STEPS) -> Tensor:
        """Each held-out row's loss, after a rough calibration on these rows alone."""
        return solve_calibration(
            self._trainer.likelihood, [held_out], spread=self._trainer.options.spread, steps=steps
        )[1]
