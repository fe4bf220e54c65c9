"""The one training loop. A run has fixed rows, a fixed α and a fixed schedule."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._internal import processes
from .._internal.modes import evaluating, frozen_weights
from .._internal.random import derive_seed, reseed, take_turns, unseeded
from ..data.batches import Rows
from ..ensembles import BaseEnsemble
from ..models import Method, Objective
from ..prediction.calibration import held_out_losses, hold_out
from ..variational.conditioning import frozen
from ..variational.diagnosis import interim
from . import distributed
from .averaging import WeightAverage
from .epochs import captured_epoch, eager_epoch
from .history import History
from .monitor import LossMonitor, NonFiniteLossError
from .optimization import Optimization
from .options import Options
from .stopping import Watch
from .units import Scaled

State = dict[str, Any]
_STEPS_A_SNAPSHOT = 32


@dataclass(frozen=True)
class Plan:
    """One run's α and length.

    Attributes:
        epochs: The length of the learning rate's schedule.
        averaged: Whether the result is a running average of the weights.
        stop_at: The epoch to stop after, if not the last.
    """

    kl_weight: float
    epochs: int
    averaged: bool = False
    stop_at: int | None = None


def snapshot(modules: nn.Module) -> State:
    """A state dict that later steps leave alone. Frozen networks are not copied, as no step changes them."""
    frozen, state = {weight.data_ptr() for weight in frozen_weights(modules)}, modules.state_dict()
    for key, value in state.items():
        if not isinstance(value, Tensor):
            state[key] = deepcopy(value)
        elif value.is_sparse or value.data_ptr() not in frozen:
            state[key] = value.clone()
    return state


@dataclass
class Trainer:
    """What all runs of one call to `fit` share. ``modules`` holds the model and the likelihood."""

    modules: nn.ModuleDict
    method: Method
    likelihood: Likelihood
    options: Options
    callback: Callable[[History], bool | None] | None = None
    progress: bool = False
    scaled: Sequence[Scaled] = ()
    validation: Rows | None = None
    has_stepped: bool = False

    def snapshot(self) -> State:
        return snapshot(self.modules)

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

        Within a `seeded` block each epoch is seeded afresh, so a resumed run needs no random state. After each epoch,
        ``save`` gets the count of epochs and a function that builds the state to resume from.
        """
        reseed(seed)
        self.modules.train()
        self.method.steps_are_replayed = self.options.capture
        regularizers = distributed.over_all_members(self.options.regularizers)
        with frozen(self.likelihood if self.options.optimizer.likelihood_lr == 0 else None):
            objective = self.method.objective(self.likelihood, rows, plan.kl_weight, regularizers)
        if callable(objective):
            run = _Run(self, rows, plan, objective, watch)
            if resume is not None:
                run.resume(resume)
            history = run.train(seed, label, save)
        else:
            history, self.has_stepped = History(plan.kl_weight, best_epoch=None if watch is None else 0), True
            self.record(history, {"log likelihood": -objective})
            self.asks_to_stop(history)
        self.modules.zero_grad()
        self.modules.eval()
        reseed(seed)
        self.method.finalize(self.likelihood, rows)
        return history

    def record(self, history: History, terms: dict[str, float]) -> None:
        """Add an epoch, given the mean of each of the objective's terms."""
        if self.validation is not None:
            with interim(), evaluating(self.likelihood):
                losses = held_out_losses(self.likelihood, hold_out(self.method, self.likelihood, self.validation))
            history.validation_loss.append(processes.agree(losses.mean().item()))
            if self.options.patience is not None:
                history.best_epoch = history.validation_loss.index(min(history.validation_loss))
        history.loss.append(-sum(terms.values()))
        for name, value in terms.items():
            history.terms.setdefault(name, []).append(value)

    def asks_to_stop(self, history: History) -> bool:
        """Call the user's callback, which may evaluate the model."""
        if self.callback is None:
            return False
        with unseeded():
            answer = bool(self.callback(history))
        self.modules.train()
        return processes.agree(answer)


class _Run:
    """The epochs of one run, and all that a checkpoint needs to go on with them."""

    def __init__(self, trainer: Trainer, rows: Rows, plan: Plan, objective: Objective, watch: Watch | None) -> None:
        self.trainer, self.rows, self.plan, self.watch = trainer, rows, plan, watch
        self.modules, options = trainer.modules, trainer.options
        self.optimization = Optimization(
            options.optimizer, self.modules, trainer.method, trainer.likelihood, rows, plan.epochs
        )
        self.optimization.average = WeightAverage(self.modules) if plan.averaged else None
        build_epoch = captured_epoch if options.capture else eager_epoch
        self._epoch = build_epoch(self.modules, objective, self.optimization, trainer.scaled)
        self.history, self.last_epoch = History(plan.kl_weight), plan.stop_at or plan.epochs
        self._best: State | None = None
        self._last_good: State | None = None

    def state(self) -> State:
        return {
            "weights": self.modules.state_dict(),
            "history": vars(self.history),
            "best": self._best,
            "optimization": self.optimization.state(),
            "last_epoch": self.last_epoch,
            "watch": self.watch and self.watch.state,
        }

    def resume(self, state: State) -> None:
        """From a `state`, or from only the ``weights``, ``history`` and ``best`` weights of another run."""
        self.trainer.restore(state["weights"])
        self.history, self._best = History(**state["history"] | {"kl_weight": self.plan.kl_weight}), state["best"]
        if "optimization" not in state:
            self.optimization.average = WeightAverage(self.modules) if self.plan.averaged else None
            self.optimization.skip(len(self.history))
            return
        self.optimization.load(state["optimization"])
        self.last_epoch = state["last_epoch"]
        if self.watch is not None:
            self.watch.state = state["watch"]

    def train(self, seed: int, label: str, save: Callable[[int, Callable[[], State]], None] | None) -> History:
        trainer, history, steps = self.trainer, self.history, self.rows.steps
        # With None, tqdm draws only on a terminal or in a notebook.
        quiet = None if trainer.progress and processes.rank() == 0 else True
        with tqdm(
            desc=label, total=self.last_epoch * steps, initial=len(history) * steps, unit="step", disable=quiet
        ) as bar:
            while len(history) < self.last_epoch:
                trainer.record(history, self._take_steps(seed, bar.update))
                self.optimization.end_epoch((history.validation_loss or history.loss)[-1])
                bar.set_postfix(loss=history.loss[-1], refresh=False)
                if self._has_stopped_improving():
                    self.last_epoch = len(history)
                if save is not None:
                    save(len(history), self.state)
                if trainer.asks_to_stop(history):
                    break
        if self.optimization.average is not None:
            self.optimization.average.apply()
        if self.watch is not None:
            self._best, history.best_epoch = self.watch.finish(len(history), trainer.snapshot)
        if self._best is not None:
            trainer.restore(self._best)
        return history

    def _take_steps(self, seed: int, on_step: Callable[[], Any]) -> dict[str, float]:
        """One epoch. Returns the mean of each term."""
        number = len(self.history)
        reseed(derive_seed(seed, number, processes.row_share(), 1))
        # A copy of the weights costs about as much as a step, so short epochs soon share one.
        interval = min(1 + number // 4, math.ceil(_STEPS_A_SNAPSHOT / self.rows.steps))
        fresh = self._last_good is None or number % interval == 0
        monitor, start = LossMonitor(number), self.trainer.snapshot() if fresh else self._last_good
        assert start is not None
        try:
            with self._autocast(), _blame_divergence(monitor):
                for values, size in self._epoch(distributed.agreeing(self.rows.epoch(seed, number))):
                    self.trainer.has_stepped = True
                    monitor.add(values, size)
                    on_step()
                    take_turns()
            terms = monitor.means()
            if not distributed.total_norm(self.optimization.parameters, of_gradients=False).isfinite():
                raise NonFiniteLossError("weights", f"the end of epoch {number + 1}")
        except NonFiniteLossError:
            # An epoch's first weights count as good only once they have given a finite step.
            self.trainer.restore(start if monitor.good_steps else self._last_good or start)
            raise
        self._last_good = start
        distributed.synchronize(self.modules.buffers())  # Batch norm's statistics differ between ranks.
        return terms

    def _has_stopped_improving(self) -> bool:
        history, watch, average = self.history, self.watch, self.optimization.average
        if self.trainer.options.epochs is None and processes.agree(self.trainer.method.has_converged()):
            return True
        if (patience := self.trainer.options.patience) is not None:
            if history.best_epoch == len(history) - 1:
                self._best = self.trainer.snapshot()
            return len(history) - 1 - (history.best_epoch or 0) >= patience
        if watch is None or not watch.is_due(len(history), self.plan.epochs, self.rows.steps):
            return False
        with interim(), nullcontext() if average is None else average.applied():
            return watch.should_stop(len(history), self.rows.steps, self.trainer.snapshot)

    @contextmanager
    def _autocast(self) -> Iterator[None]:
        candidates = self.modules.modules() if self.trainer.options.mixed_precision else ()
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
