"""The one search: how large α is, how long to train, and on which rows. It serves `fit` and the estimators."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from torch import Tensor

from .loop import Plan
from .stopping import clearly_lower

_KL_HEADROOM, _MAX_KL_CUTS = 10, 4
_PILOT_SHARE, _PILOT_STEPS = 0.2, (100, 1000)


class Counted(Protocol):
    """Rows, with the most in a batch and the batches in an epoch."""

    num_rows: int
    batch_size: int
    steps: int


def default_kl_weight(rows: Counted, *, searching: bool) -> float:
    """B/N, the α of an ordinary minibatch ELBO, and at most 1. A search only lowers α, so it starts at ten times."""
    return min(1.0, (_KL_HEADROOM if searching else 1) * rows.batch_size / rows.num_rows)


def default_epochs(rows: Counted, accumulate: int = 1, steps: int | None = None) -> int:
    """Enough for so many ``steps``. By default that is 40·√N, within 400 to 5,000, and at least 10 passes."""
    steps_per_epoch = math.ceil(rows.steps / accumulate)
    if steps is not None:
        return math.ceil(steps / steps_per_epoch)
    return max(10, math.ceil(min(5000, max(400, 40 * math.sqrt(rows.num_rows))) / steps_per_epoch))


class Runs(Protocol):
    """Trains a model afresh on the folds of its data, one run after another or side by side.

    Attributes:
        steps: The steps in an epoch.
        refits: Whether the final weights come from a run on all rows, and not from the first fold.
    """

    steps: int
    refits: bool

    def pilots(self, plans: Sequence[Plan]) -> Iterator[Tensor]:
        """For each plan in turn, the calibrated losses of the first fold's held-out rows. It may give fewer."""

    def cross_fit(self, plan: Plan, *, stop_early: bool) -> int:
        """Train on each fold, and return the epoch that the weights are from."""

    def refit(self, plan: Plan) -> None:
        """Train on all rows."""


def search(
    runs: Runs, plan: Plan, *, tune_kl_weight: bool, stop_early: bool, calibrate: bool
) -> list[dict[str, float]]:
    """Choose α in short pilot runs, find the length on the folds, and train for as long on all rows.

    ``plan`` has the largest α and length.

    Returns:
        The pilots, for `History.trials`.
    """
    fewest, most = math.ceil(_PILOT_STEPS[0] / runs.steps), max(1, _PILOT_STEPS[1] // runs.steps)
    short = min(max(math.ceil(_PILOT_SHARE * plan.epochs), fewest), most, plan.epochs)
    plans = [Plan(plan.kl_weight / 10**cuts, short) for cuts in range(1 + _MAX_KL_CUTS * tune_kl_weight)]
    kl_weight, trials = _largest_sound_kl_weight(plans, runs.pilots(plans))
    plan = Plan(kl_weight, plan.epochs, averaged=stop_early)
    if stop_early or calibrate or not runs.refits:
        plan = replace(plan, stop_at=runs.cross_fit(plan, stop_early=stop_early))
    if runs.refits:
        runs.refit(plan)
    return trials


def _largest_sound_kl_weight(plans: Sequence[Plan], pilots: Iterator[Tensor]) -> tuple[float, list[dict[str, float]]]:
    """Held-out rows lie near the training rows, where a weak prior does as well as a strong one. Taking the best
    score would tune the prior away, so α falls only while each cut gains clearly.
    """
    chosen, best, trials = plans[0], None, []
    for plan, losses in zip(plans, pilots, strict=False):
        trials.append({"kl_weight": plan.kl_weight, "epochs": plan.epochs, "loss": losses.mean().item()})
        if best is not None and not clearly_lower(losses, best):
            break
        chosen, best = plan, losses
    return chosen.kl_weight, trials
