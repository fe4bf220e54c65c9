"""The one training loop. A run has fixed rows, a fixed α and a fixed schedule."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._internal import processes as _processes
from .._internal.modes import evaluating
from .._internal.random import derive_seed, reseed, take_turns, unseeded
from ..ensembles import BaseEnsemble
from ..models import Method
from ..prediction.calibration import held_out_losses, hold_out
from ..variational.diagnosis import interim
from . import distributed
from .data import Rows
from .history import History
from .monitor import LossMonitor, NonFiniteLossError
from .optimization import Optimization
from .options import Options
from .steps import captured_steps, eager_steps, over_all_members
from .stopping import Average, Watch

State = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """One run's α and length.

    Attributes:
        epochs: The length of the learning rate's schedule.
        averaged: Whether the result is a running `Average` of the weights.
        stop_at: The epoch to stop after, if not the last.
    """

    kl_weight: float
    epochs: int
    averaged: bool = False
    stop_at: int | None = None


@dataclass
class Trainer:
    """What all runs of one call to `fit` share. ``modules`` holds the model and the likelihood."""

    modules: nn.ModuleDict
    method: Method
    likelihood: Likelihood
    options: Options
    callback: Callable[[History], bool | None] | None = None
    progress: bool = False
    validation: Rows | None = None
    has_stepped: bool = False

    def snapshot(self) -> State:
        return {k: v.clone() if isinstance(v, Tensor) else deepcopy(v) for k, v in self.modules.state_dict().items()}

    def restore(self, state: State) -> None:
        self.modules.load_state_dict(state)

    def run(
        self,
        rows: Rows,
        plan: Plan,
        *,
        seed: int,
        label: str,
        watch: Watch | None = None,
        resume: State | None = None,
        save: Callable[[int, Callable[[], State]], None] | None = None,
    ) -> History:
        """Train from the current weights, or from ``resume``. With a ``watch``, keep the best epoch's weights.

        Each epoch is seeded afresh, so a resumed run needs no random state. After each epoch,
        ``save`` gets the count of epochs and a function that builds the state to resume from.
        """
        reseed(seed)
        self.modules.train()
        kl_weight, epochs, last = plan.kl_weight, plan.epochs, plan.stop_at or plan.epochs
        objective = self.method.objective(self.likelihood, rows, kl_weight, over_all_members(self.options.regularizers))
        optimization = Optimization(self.options.optimizer, self.modules["model"], self.likelihood, epochs, rows.steps)
        history, best, stopped = History(kl_weight), None, False
        if resume is not None:
            self.restore(resume["weights"])
            history, best = History(**resume["history"] | {"kl_weight": kl_weight}), resume["best"]
        optimization.average = average = Average(self.modules) if plan.averaged else None
        if resume is not None and "optimization" not in resume:
            optimization.skip(len(history))
        elif resume is not None:
            optimization.load(resume["optimization"])
            stopped = resume["stopped"]
            if average is not None:
                average.load(resume["average"])
            if watch is not None:
                watch.state = resume["watch"]

        def state() -> State:
            parts = dict(weights=self.modules.state_dict(), optimization=optimization.state(), history=vars(history))
            return dict(
                parts, best=best, stopped=stopped, average=average and average.state(), watch=watch and watch.state
            )

        steps = (captured_steps if self.options.capture else eager_steps)(self.modules, objective, optimization)
        patience = self.options.patience
        good = self.snapshot()
        quiet = not self.progress or _processes.rank() != 0
        done = len(history) * rows.steps
        with tqdm(desc=label, total=last * rows.steps, initial=done, unit="step", disable=quiet) as bar:
            while len(history) < last and not stopped:
                reseed(derive_seed(seed, len(history), distributed.rank(), 1))
                monitor, start = LossMonitor(len(history)), self.snapshot()
                try:
                    with self._autocast(), _blame_divergence(monitor):
                        for step in steps(distributed.agreeing(rows.epoch(seed, len(history)))):
                            self.has_stepped = True
                            monitor.add(*step)
                            bar.update()
                            take_turns()
                    self._record(history, monitor)
                except NonFiniteLossError:
                    # An epoch's first weights count as good only once they have given a finite step.
                    self.restore(start if monitor.good_steps else good)
                    raise
                good = start
                optimization.end_epoch((history.validation_loss or history.loss)[-1])
                bar.set_postfix(loss=history.loss[-1], refresh=False)
                if patience is not None:
                    if history.best_epoch == len(history) - 1:
                        best = self.snapshot()
                    stopped = len(history) - 1 - (history.best_epoch or 0) >= patience
                if watch is not None and watch.is_due(len(history), epochs, rows.steps):
                    with interim(), nullcontext() if average is None else average.applied():
                        stopped = watch.should_stop(len(history), rows.steps, self.snapshot)
                if save is not None:
                    save(len(history), state)
                if self.callback is not None:
                    with unseeded():
                        stopped = distributed.agree(bool(self.callback(history))) or stopped
                    self.modules.train()
        if average is not None:
            average.apply()
        if watch is not None:
            best, history.best_epoch = watch.finish(len(history), self.snapshot)
        if best is not None:
            self.restore(best)
        self.modules.zero_grad()
        self.modules.eval()
        reseed(seed)
        self.method.finalize(self.likelihood, rows)
        return history

    def _record(self, history: History, monitor: LossMonitor) -> None:
        terms = monitor.means()
        trained = [p for p in self.modules.parameters() if p.requires_grad]
        if not distributed.total_norm(trained, of_gradients=False).isfinite():
            raise NonFiniteLossError("weights", f"the end of epoch {len(history) + 1}")
        distributed.synchronize(self.modules.buffers())  # Batch norm's statistics differ between ranks.
        if self.validation is not None:
            with interim(), evaluating(self.likelihood):
                losses = held_out_losses(self.likelihood, hold_out(self.method, self.likelihood, self.validation))
            history.validation_loss.append(distributed.agree(losses.mean().item()))
            if self.options.patience is not None:
                history.best_epoch = history.validation_loss.index(min(history.validation_loss))
        history.loss.append(-sum(terms.values()))
        for name, value in terms.items():
            history.terms.setdefault(name, []).append(value)

    @contextmanager
    def _autocast(self) -> Iterator[None]:
        candidates = self.modules.modules() if self.options.mixed_precision else ()
        previous = [(module, module.autocast_dtype) for module in candidates if isinstance(module, BaseEnsemble)]
        for ensemble, _ in previous:
            ensemble.autocast_dtype = torch.bfloat16
        try:
            yield
        finally:
            for ensemble, dtype in previous:
                ensemble.autocast_dtype = dtype


@contextmanager
def _blame_divergence(monitor: LossMonitor) -> Iterator[None]:
    """Steps taken after a NaN can fail in other ways before it is noticed. Report the NaN instead."""
    try:
        yield
    except Exception:
        monitor.check(collective=False)
        raise
