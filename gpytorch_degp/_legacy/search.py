"""The search of checkpoints of versions 1 and 2. Such a checkpoint resumes by asking for the same runs again."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from ..ensembles import FourierEnsemble
from ..training.data import Rows, as_rows
from ..training.job import Job
from ..training.loop import Plan, State
from ..training.runs import RunsInTurn
from ..training.stopping import clearly_lower
from .splits import make_folds, split

_MAX_KL_CUTS = 4
_PLAIN_ELBO_ROWS, _PLAIN_ELBO_STEPS = 512, 300
_MAX_BATCH_SIZE = 128

Trial = tuple[Plan, State, Tensor]


def search(
    runs: RunsInTurn, plan: Plan, *, tune_kl_weight: bool, stop_early: bool, calibrate: bool
) -> list[dict[str, float]]:
    """α is cut on runs of a quarter of the length, and the best of those then meets a run of the whole length."""
    (training, held_out), journal = runs.folds[0], runs.journal
    trials: list[dict[str, float]] = []

    def attempt(kl_weight: float, epochs: int) -> Trial:
        result = journal.run(training, Plan(kl_weight, epochs), f"trying α={kl_weight:.2g}", held_out)
        losses = runs.losses(result["held_out"], None)
        trials.append({"kl_weight": kl_weight, "epochs": epochs, "loss": losses.mean().item()})
        return Plan(kl_weight, epochs), result, losses

    short = plan.epochs // 4 if stop_early and plan.epochs >= 4 else plan.epochs
    best = attempt(plan.kl_weight, short)
    for _ in range(_MAX_KL_CUTS if tune_kl_weight else 0):
        challenger = attempt(best[0].kl_weight / 10, short)
        if not clearly_lower(challenger[2], best[2]):
            break
        best = challenger
    if short < plan.epochs:
        whole = attempt(best[0].kl_weight, plan.epochs)
        best = best if clearly_lower(best[2], whole[2], 1.0, 0.0) else whole
    others = runs.folds[1:] if calibrate else []
    runs.results = [best[1], *(journal.run(rows, best[0], "cross-fitting", scored) for rows, scored in others)]
    if runs.refits:
        runs.refit(best[0])
    return trials


class ReleasedJob(Job):
    """It keeps the rows in their given order, and trains Fourier members on few rows in one batch."""

    _split, _make_folds, _search = staticmethod(split), staticmethod(make_folds), staticmethod(search)  # type: ignore[assignment]

    def _rows(self, data: Any, columns: dict[str, Any], *, validated: bool) -> Rows:
        options, loader = self.options, isinstance(data, DataLoader)
        rows = as_rows(data, options.batch_size, self.device, columns)
        if options.batch_size is not None or loader:
            return rows
        unset = options.kl_weight == "auto" and not options.calibrate and not validated
        few = rows.splittable and rows.num_rows <= _PLAIN_ELBO_ROWS and not rows.columns.keys() & {"groups", "times"}
        fourier = self.method.tunes_kl_weight and any(isinstance(m, FourierEnsemble) for m in self.model.modules())
        if unset and few and fourier:
            self.options = replace(options, kl_weight=1.0, epochs=options.epochs or _PLAIN_ELBO_STEPS)
            return as_rows(data, rows.num_rows, self.device, columns)
        return rows if rows.batch_size <= _MAX_BATCH_SIZE else as_rows(data, _MAX_BATCH_SIZE, self.device, columns)

    def _aims_at_the_posterior(self) -> bool:
        return False
