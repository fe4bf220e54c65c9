"""The optimisers and learning-rate schedules of one run."""

import inspect
import math
import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from gpytorch.likelihoods import Likelihood
from torch import nn
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from .._internal.checks import check_count, check_number
from .._internal.storage import plain
from ..data.batches import Rows
from ..ensembles import BaseEnsemble
from ..likelihoods import as_observation_model
from ..models.method import Method, ParameterGroup
from .averaging import WeightAverage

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

    def given_optimizer(self, weights: list[nn.Parameter], trained: list[nn.Parameter]) -> Optimizer | None:
        """The user's own. A function gets the model's ``weights``; an instance may have any that are ``trained``."""
        if self.optimizer is None:
            return None
        optimizer = self.optimizer if isinstance(self.optimizer, Optimizer) else self.optimizer(weights)
        _check_needs_no_closure(optimizer)
        if set(trained).isdisjoint(parameters_of(optimizer)):
            raise ValueError("Expected an optimizer over this model's parameters; it has none of them.")
        return optimizer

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
    """The optimisers of one run: the user's or the method's own, and Adam for whatever those leave out.

    Attributes:
        parameters: All that are trained.
        clipped: Those whose gradients are clipped to ``max_norm``.
        steps: The steps in an epoch.
        progress: The share of the schedule that is done.
        average: Follows the weights after each step, if it is set.
    """

    average: WeightAverage | None = None

    def __init__(
        self,
        settings: OptimizerSettings,
        modules: nn.Module,
        method: Method,
        likelihood: Likelihood,
        rows: Rows,
        epochs: int,
    ) -> None:
        settings.rewind()
        self._method, self.accumulate = method, settings.accumulate
        self.steps = math.ceil(rows.steps / self.accumulate)
        self.progress, self._pace = 0.0, 1 / (epochs * self.steps)
        self.parameters = [p for p in modules.parameters() if p.requires_grad]
        self.max_norm = settings.max_grad_norm or (method.max_grad_norm if settings.optimizer is None else math.inf)
        if settings.optimizer is None or self.max_norm < math.inf:
            _check_dense_gradients(modules)

        own = set(likelihood.parameters())
        weights = [p for p in self.parameters if p not in own]
        given = settings.given_optimizer(weights, self.parameters)
        groups: list[ParameterGroup] = []
        if given is None:
            rate = settings.lr or default_lr(modules)
            groups = [*method.parameter_groups(rate, rows), ParameterGroup(params=weights, lr=rate)]
        rate = (
            as_observation_model(likelihood).learning_rate if settings.likelihood_lr is None else settings.likelihood_lr
        )
        schedule = method.likelihood_schedule or cosine
        groups.append(ParameterGroup(params=[p for p in self.parameters if p in own], lr=rate, schedule=schedule))
        groups = _disjoint(groups, set(self.parameters) - set(parameters_of(given)))
        unclipped = {p for group in groups if "optimizer" in group for p in group["params"]}
        self.clipped = [p for p in self.parameters if p not in unclipped]
        built, self._scheduled = _build(groups)
        self.optimizers = built if given is None else [given, *built]

        self._schedulers: list[LRScheduler] = []
        self._interval = settings.scheduler_interval
        if isinstance(settings.scheduler, LRScheduler):
            self._schedulers = [settings.scheduler]
        elif settings.scheduler is not None:
            count = epochs * self.steps if self._interval == "step" else epochs
            self._schedulers = [settings.scheduler(each, count) for each in (built if given is None else [given])]
            self._scheduled = [] if given is None else self._scheduled

    def start_step(self) -> None:
        for optimizer, number, group in self._scheduled:
            optimizer.param_groups[number]["lr"] = group["lr"] * group.get("schedule", cosine)(self.progress)
        self._method.on_progress(self.progress)

    def end_step(self) -> None:
        self.progress = min(1.0, self.progress + self._pace)
        if self.average is not None:
            self.average.update()
        for scheduler in self._schedulers if self._interval == "step" else ():
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()

    def end_epoch(self, loss: float | None) -> None:
        for scheduler in self._schedulers:
            if not isinstance(scheduler, ReduceLROnPlateau):
                if self._interval == "epoch":
                    scheduler.step()
            elif loss is not None:
                scheduler.step(loss)

    def skip(self, epochs: int) -> None:
        """Move the schedules on, for weights that another optimiser has trained for this long."""
        with warnings.catch_warnings(action="ignore"):  # Schedulers expect the optimiser to have stepped.
            for _ in range(epochs):
                for _ in range(self.steps):
                    self.end_step()
                self.end_epoch(None)

    def state(self) -> dict[str, Any]:
        return {
            "optimizers": [plain(optimizer.state_dict()) for optimizer in self.optimizers],
            # A scheduler's state can hold functions, which building it again supplies.
            "schedulers": [plain(scheduler.state_dict(), lenient=True) for scheduler in self._schedulers],
            "average": self.average and self.average.state(),
            "progress": (self.progress, self._pace),
        }

    def load(self, state: dict[str, Any]) -> None:
        parts: list[Any] = [*self.optimizers, *self._schedulers]
        for part, saved in zip(parts, [*state["optimizers"], *state["schedulers"]], strict=True):
            part.load_state_dict(saved)
        if self.average is not None:
            self.average.load(state["average"])
        self.progress, self._pace = state["progress"]


def parameters_of(optimizer: Optimizer | None) -> list[nn.Parameter]:
    return [] if optimizer is None else [p for group in optimizer.param_groups for p in group["params"]]


def _disjoint(groups: list[ParameterGroup], free: set[nn.Parameter]) -> list[ParameterGroup]:
    """Give each free parameter to the first group that names it, and drop the groups that get none."""
    kept: list[ParameterGroup] = []
    for group in groups:
        if parameters := [p for p in group["params"] if p in free]:
            kept.append({**group, "params": parameters})
            free = free - set(parameters)
    return kept


def _build(groups: list[ParameterGroup]) -> tuple[list[Optimizer], list[tuple[Optimizer, int, ParameterGroup]]]:
    """The optimisers, and for each group its optimiser and its position there. One Adam serves all that name none."""
    optimizers: list[Optimizer] = []
    places: list[tuple[Optimizer, int, ParameterGroup]] = []
    if usual := [group for group in groups if "optimizer" not in group]:
        fused = all(p.is_floating_point() and (p.is_cpu or p.is_cuda) for group in usual for p in group["params"])
        optimizers.append(Adam([{"params": group["params"], "lr": group["lr"]} for group in usual], fused=fused))
        places += [(optimizers[-1], number, group) for number, group in enumerate(usual)]
    for group in groups:
        if "optimizer" in group:
            optimizers.append(group["optimizer"](group["params"], lr=group["lr"]))
            places.append((optimizers[-1], 0, group))
    return optimizers, places


def cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def cosine_decay(optimizer: Optimizer, steps: int) -> LRScheduler:
    return LambdaLR(optimizer, lambda step: cosine(min(step, steps) / steps))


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
