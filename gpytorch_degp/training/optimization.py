"""The optimisers and learning-rate schedules of one run."""

import inspect
import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from .._internal.checks import check_count, check_number
from .._internal.storage import plain
from ..ensembles import BaseEnsemble
from ..likelihoods import as_observation_model
from . import distributed
from .stopping import Average

_UNIT_SIZED_LR = 0.05

OptimizerOption = Optimizer | Callable[[list[nn.Parameter]], Optimizer] | None
SchedulerOption = LRScheduler | Callable[[Optimizer, int], LRScheduler] | None


@dataclass
class OptimizerSettings:
    """The arguments of `fit` with these names."""

    optimizer: OptimizerOption = None
    scheduler: SchedulerOption = None
    scheduler_interval: str = "step"
    lr: float | None = None
    likelihood_lr: float | None = None
    max_grad_norm: float | None = None
    accumulate: int = 1
    _initial: list[tuple[Any, dict[str, Any]]] = field(init=False)

    def __post_init__(self) -> None:
        self.accumulate = check_count("accumulate", self.accumulate)
        if self.scheduler_interval not in ("step", "epoch"):
            raise ValueError(f"Expected scheduler_interval to be 'step' or 'epoch', got {self.scheduler_interval!r}.")
        if self.optimizer is not None and self.lr is not None:
            raise ValueError("Got both lr and an optimizer. Give the learning rate to the optimizer.")
        if isinstance(self.scheduler, LRScheduler) and self.scheduler.optimizer is not self.optimizer:
            raise ValueError("Expected the scheduler's own optimizer to be passed as optimizer=.")
        for name in ("lr", "likelihood_lr", "max_grad_norm"):
            if getattr(self, name) is not None and (name, getattr(self, name)) != ("max_grad_norm", math.inf):
                check_number(name, getattr(self, name), allow_zero=name == "likelihood_lr")
        instances = [o for o in (self.optimizer, self.scheduler) if isinstance(o, Optimizer | LRScheduler)]
        self._initial = [(instance, deepcopy(instance.state_dict())) for instance in instances]

    def choices(self, model: nn.Module) -> list[Any]:
        """The classes and settings of the user's own optimiser and scheduler, however they were given."""
        self.rewind()
        optimizer, scheduler, weights = self.optimizer, self.scheduler, list(model.parameters())
        if not isinstance(optimizer, Optimizer):
            optimizer = (optimizer or Adam)([p for p in weights if p.requires_grad] or weights)
        if scheduler is not None and not isinstance(scheduler, LRScheduler):
            scheduler = scheduler(optimizer, 1000)
        moved = ("params", "param_names", *(("lr", "momentum", "betas") if scheduler else ()))
        # Releases of torch add flags that are off.
        groups = [{k: v for k, v in g.items() if k not in moved and v is not False} for g in optimizer.param_groups]
        self.rewind()
        return [self.optimizer and [type(optimizer), groups], scheduler and [scheduler, self.scheduler_interval]]

    def rewind(self) -> None:
        """Put the user's own optimiser and scheduler back as `fit` found them."""
        for instance, state in self._initial:
            instance.load_state_dict(deepcopy(state))


class Optimization:
    """The user's optimiser, if there is one, and an Adam with cosine decay for whatever it leaves out.

    Attributes:
        average: Follows the weights after each step, if it is set.
    """

    average: Average | None = None

    def __init__(
        self, settings: OptimizerSettings, model: nn.Module, likelihood: Likelihood, epochs: int, steps: int
    ) -> None:
        settings.rewind()
        self._accumulate, self._batches, self._rows = settings.accumulate, 0, 0
        self.accumulates, steps = self._accumulate > 1, math.ceil(steps / self._accumulate)
        self._steps = steps
        own = [p for p in likelihood.parameters() if p.requires_grad]
        own_ids = set(map(id, own))
        weights = [p for p in model.parameters() if p.requires_grad and id(p) not in own_ids]
        self._parameters = weights + own
        self.optimizers: list[Optimizer] = []
        self._schedulers: list[tuple[LRScheduler, str]] = []
        self.max_norm = settings.max_grad_norm or (1.0 if settings.optimizer is None else math.inf)

        if settings.optimizer is None or self.max_norm < math.inf:
            _check_dense_gradients(model)

        groups: list[dict[str, Any]] = []
        if settings.optimizer is None:
            rate, quick = settings.lr or default_lr(model), set() if settings.lr else _unit_sized(model)
            groups.append({"params": [p for p in weights if p not in quick], "lr": rate})
            groups.append({"params": [p for p in weights if p in quick], "lr": max(rate, _UNIT_SIZED_LR)})
        else:
            given = settings.optimizer if isinstance(settings.optimizer, Optimizer) else settings.optimizer(weights)
            _check_needs_no_closure(given)
            covered = {id(p) for group in given.param_groups for p in group["params"]}
            if covered.isdisjoint(map(id, self._parameters)):
                raise ValueError("Expected an optimizer over this model's parameters; it has none of them.")
            self.optimizers.append(given)
            own = [p for p in own if id(p) not in covered]
        rate = as_observation_model(likelihood).learning_rate
        groups.append({"params": own, "lr": rate if settings.likelihood_lr is None else settings.likelihood_lr})
        if groups := [group for group in groups if group["params"]]:
            trained = [parameter for group in groups for parameter in group["params"]]
            adam = Adam(groups, fused=all(p.is_floating_point() and (p.is_cpu or p.is_cuda) for p in trained))
            self.optimizers.append(adam)
            if settings.scheduler is None or settings.optimizer is not None:
                self._schedulers.append((cosine_decay(adam, epochs * steps), "step"))
        if (scheduler := settings.scheduler) is not None:
            if not isinstance(scheduler, LRScheduler):
                count = epochs * steps if settings.scheduler_interval == "step" else epochs
                scheduler = scheduler(self.optimizers[0], count)
            plateau = isinstance(scheduler, ReduceLROnPlateau)
            self._schedulers.append((scheduler, "epoch" if plateau else settings.scheduler_interval))

    def step(self, loss: Tensor, num_rows: int) -> Tensor | None:
        """Add a batch's gradient, and step once enough have come. Returns its norm if there is clipping."""
        if not self._batches:
            for parameter in self._parameters:
                parameter.grad = None
        (loss if self._accumulate == 1 else loss * num_rows).backward()
        self._batches, self._rows = self._batches + 1, self._rows + num_rows
        if self._batches == self._accumulate:
            return self.flush()
        return loss.new_zeros(()) if self.max_norm < math.inf else None

    def flush(self) -> Tensor | None:
        """Step on the mean gradient per row of the batches so far, if there are any."""
        if not self._batches:
            return None
        for parameter in self._parameters if self._accumulate > 1 else ():
            if parameter.grad is not None:
                parameter.grad.div_(self._rows)
        self._batches = self._rows = 0
        norm = None
        if distributed.divides_members():  # They are equal but for rounding, which must not add up.
            distributed.average_gradients(self._parameters)
        if self.max_norm < math.inf:
            norm = distributed.total_norm(self._parameters, of_gradients=True)
            torch.nn.utils.clip_grads_with_norm_(self._parameters, self.max_norm, norm, foreach=True)
        for optimizer in self.optimizers:
            optimizer.step()
        self.end_step()
        return norm

    def end_step(self) -> None:
        if self.average is not None:
            self.average.update()
        for scheduler, interval in self._schedulers:
            if interval == "step":
                scheduler.step()

    def end_epoch(self, loss: float) -> None:
        for scheduler, interval in self._schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(loss)
            elif interval == "epoch":
                scheduler.step()

    def skip(self, epochs: int) -> None:
        """Move the schedules on, for weights that have been trained for this long by another optimiser."""
        for optimizer in self.optimizers:  # Schedulers expect a step first. Without gradients it changes nothing.
            optimizer.zero_grad()
            optimizer.step()
        for scheduler, interval in self._schedulers:
            if not isinstance(scheduler, ReduceLROnPlateau):
                for _ in range(epochs * (self._steps if interval == "step" else 1)):
                    scheduler.step()

    def _stateful(self) -> list[Any]:
        return [*self.optimizers, *(scheduler for scheduler, _ in self._schedulers)]

    def state(self) -> list[dict[str, Any]]:
        # A scheduler's state can hold functions, which building it again supplies.
        return [plain(part.state_dict(), lenient=not isinstance(part, Optimizer)) for part in self._stateful()]

    def load(self, state: list[dict[str, Any]]) -> None:
        for part, saved in zip(self._stateful(), state, strict=True):
            part.load_state_dict(saved)


def _unit_sized(model: nn.Module) -> set[nn.Parameter]:
    """The parameters that their owners declare to have a long way to travel, whatever the members' rate is."""
    owners = (module for module in model.modules() if hasattr(module, "unit_sized_parameters"))
    return {parameter for owner in owners for parameter in owner.unit_sized_parameters()}  # type: ignore[operator]


def cosine_decay(optimizer: Optimizer, steps: int) -> LRScheduler:
    return LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * min(step, steps) / steps)) / 2)


def _check_needs_no_closure(optimizer: Optimizer) -> None:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise TypeError(
            f"Expected an optimizer that steps without a closure, got {type(optimizer).__name__}. Its line search "
            "needs a loss that repeats, and batches and measurement points are random. Use Adam, or a loop of your own."
        )


def _check_dense_gradients(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad:
            raise TypeError(
                f"The embedding {name} has sparse gradients, which the default optimizer and clipping cannot take. "
                "Build it with sparse=False, or pass an optimizer such as SGD and no max_grad_norm."
            )


def default_lr(model: nn.Module) -> float:
    """0.01, and less for wide layers, whose weights start smaller: 0.08/√fan-in, down to 0.001."""
    ensembles = [module for module in model.modules() if isinstance(module, BaseEnsemble)]
    if ensembles and ensembles[0].learning_rate is not None:
        return ensembles[0].learning_rate
    widest = max(
        (fan_in or 1 for e in ensembles for p, fan_in in e.parameters_with_fan_in() if p.requires_grad),
        default=1,
    )
    return min(1e-2, max(1e-3, 0.08 / math.sqrt(widest)))
