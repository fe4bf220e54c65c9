"""Choosing α, the training length and the calibration on held-out training rows."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..prediction.calibration import apply_calibration, hold_out, solve_calibration
from ..training import distributed
from ..training.checkpoint import Checkpoint
from ..training.data import Rows
from ..training.history import History
from ..training.loop import State, Trainer
from .splits import MIN_ROWS, make_folds

__all__ = ["MIN_ROWS", "Runs", "default_epochs", "default_kl_weight", "make_folds", "search"]

_MAX_KL_CUTS = 4
# Runs that differ only in a small α are so alike that a gain too slight to matter can be significant.
_KL_CUT_ERRORS, _KL_CUT_GAIN = 2.0, 0.01


def default_kl_weight(rows: Rows, *, searching: bool) -> float:
    """B/N, the α of an ordinary minibatch ELBO, and at most 1. A search only lowers α, so it starts at ten times."""
    return min(1.0, (10 if searching else 1) * rows.batch_size / rows.num_rows)


def default_epochs(rows: Rows, accumulate: int = 1) -> int:
    """Enough for 40·√N steps, within 400 to 5,000, and for 10 passes."""
    steps = min(5000, max(400, 40 * math.sqrt(rows.num_rows)))
    return max(10, math.ceil(steps / math.ceil(rows.steps / accumulate)))


@dataclass
class Runs:
    """A sequence of runs from the same first weights, with its progress in a checkpoint.

    The code that asks for runs is deterministic, so resuming is replaying it: a run that has
    finished returns its saved result.

    Attributes:
        progress: ``seed``, the ``initial`` weights, the ``finished`` runs' results, the state of the
            ``current`` one, the ``seen_rows`` of the first weights, and any rows alone ``eligible`` to be held out.
    """

    trainer: Trainer
    checkpoint: Checkpoint
    checkpoint_every: int
    progress: dict[str, Any]
    _count: int = 0

    def run(self, rows: Rows, kl_weight: float, epochs: int, label: str, held_out: Rows | None = None) -> State:
        finished, trainer = self.progress["finished"], self.trainer
        self._count += 1
        if self._count <= len(finished):
            return finished[self._count - 1]

        def save(epoch: int, state: Any) -> None:
            if self.checkpoint.path is not None and epoch % self.checkpoint_every == 0:
                self.checkpoint.save({**self.progress, "current": state()})

        resume, self.progress["current"] = self.progress["current"], None
        trainer.restore(self.progress["initial"])
        history = trainer.run(
            rows, kl_weight, epochs, seed=self.progress["seed"], label=label, resume=resume, save=save
        )
        seen = None if held_out is None else hold_out(trainer.method, trainer.likelihood, held_out)
        finished.append({"history": vars(history), "weights": trainer.snapshot(), "held_out": seen})
        self.checkpoint.save(self.progress)
        return finished[-1]


@dataclass(frozen=True)
class _Trial:
    kl_weight: float
    epochs: int
    result: State
    losses: Tensor

    def clearly_beats(self, other: "_Trial") -> bool:
        """By one standard error of the paired difference. Weakening the prior takes more."""
        errors, least = (_KL_CUT_ERRORS, _KL_CUT_GAIN) if self.kl_weight < other.kl_weight else (1.0, 0.0)
        gain = other.losses - self.losses
        margin = max(least, errors * gain.std().item() / math.sqrt(len(gain))) if len(gain) > 1 else math.inf
        return distributed.agree(gain.mean().item() > margin)


def search(
    runs: Runs,
    folds: list[tuple[Rows, Rows]],
    refit_on: Rows | None,
    *,
    kl_weight: float,
    epochs: int,
    tune_kl_weight: bool,
    tune_epochs: bool,
    calibrate: bool,
    spread: bool,
) -> History:
    """Start from the given α and length, and lower either only while that is clearly better.

    Held-out rows lie near the training rows, where a weak prior does as well as a strong one. Taking
    the best score would tune the prior away, so α stays as large as the data allow. It is chosen on runs
    of a quarter of the length.
    """
    trainer, (training, held_out) = runs.trainer, folds[0]
    trials: list[dict[str, float]] = []

    def attempt(kl_weight: float, epochs: int) -> _Trial:
        result = runs.run(training, kl_weight, epochs, f"trying α={kl_weight:.2g}", held_out)
        losses = solve_calibration(trainer.likelihood, [result["held_out"]], spread=spread)[1]
        trials.append({"kl_weight": kl_weight, "epochs": epochs, "loss": losses.mean().item()})
        return _Trial(kl_weight, epochs, result, losses)

    def better(incumbent: _Trial, challenger: _Trial) -> _Trial:
        winner, loser = (challenger, incumbent) if challenger.clearly_beats(incumbent) else (incumbent, challenger)
        loser.result["weights"] = None
        return winner

    short = epochs // 4 if tune_epochs and epochs >= 4 else epochs
    best = attempt(kl_weight, short)
    for _ in range(_MAX_KL_CUTS if tune_kl_weight else 0):
        challenger = attempt(best.kl_weight / 10, short)
        if (best := better(best, challenger)) is not challenger:
            break
    if short < epochs:
        best = better(attempt(best.kl_weight, epochs), best)

    results, chosen = [best.result], (best.kl_weight, best.epochs)
    for training, held_out in folds[1:] if calibrate else ():
        results.append(runs.run(training, *chosen, "cross-fitting", held_out))
    final = best.result if refit_on is None else runs.run(refit_on, *chosen, "training")
    trainer.restore(final["weights"])
    if calibrate:
        calibration = solve_calibration(trainer.likelihood, [result["held_out"] for result in results], spread=spread)[
            0
        ]
        apply_calibration(trainer.method, trainer.likelihood, calibration)
    return History(**{**final["history"], "trials": trials})
