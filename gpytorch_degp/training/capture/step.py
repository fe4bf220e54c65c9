"""A whole training step as one CUDA graph."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ..._internal import processes
from ..._internal.checks import check_count, check_number
from ..._internal.modes import device_of
from .. import distributed
from ..monitor import GRADIENT, NonFiniteLossError
from ..step import GradientStep
from . import graphs
from .rehearsal import Guards, NotCapturable, Rehearsal
from .rollback import StepState, settings_of

_MAX_GRAPHS, _MAX_KINDS, _MAX_REPEATS = 8, 64, 3


class CaptureWarning(UserWarning):
    """Steps run eagerly, though a captured step was asked for. They give the same result, more slowly."""


@dataclass
class _Graph:
    replay: Callable[[], None]
    inputs: list[Tensor]
    values: Tensor
    names: list[str]


@dataclass
class _Taken:
    """A step that has not been checked yet, with all that it takes to run it again."""

    arguments: tuple[Any, ...]
    options: list[dict[str, Any]]
    values: Tensor


class CapturedStep:
    """One gradient step, from the forward pass to the optimiser, recorded as a CUDA graph and then replayed.

    The first two steps on each shape of batch run eagerly. Later ones read nothing back: their checks set a flag on
    the device, which is read every ``check_every`` steps. If it is set, the weights, the optimisers and the random
    state go back to the last reading, and the steps since then run again eagerly. So a bad batch raises its usual
    error, a little later, and leaves the weights of the step before it.

    It has not been run on a GPU yet.

    A step that cannot be captured, and any step on a CPU, runs eagerly with one `CaptureWarning`. That happens if it
    reads a number back, has shapes that depend on the data, counts in Python, accumulates gradients, or has a schedule
    that changes the momentum, as `OneCycleLR` does. It also happens if it draws random numbers on the CPU, as
    `DatasetSampler`, `PosteriorConstraint`, dense outputs and `ShardedEnsemble` do. An ``if`` on a tensor is a check.

    A new value of a plain attribute, such as ``mll.kl_weight``, leads to a new recording: at once for ``modules``, and
    after the next reading for their submodules. One more copy of the weights and the optimisers' state is kept. Under
    ``torchrun`` the graph averages the gradients, so do not wrap the model in `DistributedDataParallel`.

    Args:
        loss: From a batch to a scalar to minimise, or to a dict of named scalars whose sum is minimised. Its Python
            code does not run in a replay, so pass anything that changes between steps as a tensor.
        modules: Everything that the step changes, such as a `FunctionalELBO` or the model and the likelihood.
        optimizers: One or several. Schedules may change their learning rates between steps. `Adam`, `AdamW` and
            `SGD` are switched to their fused form, and others to their capturable one.
        max_grad_norm: Where to clip the gradient. By default nowhere.
        clipped: The parameters whose gradients are clipped. By default all.
        check_every: Steps between two readings. Their batches stay on the device until then.

    Attributes:
        replays: How many steps came from a graph.
        checked: How many steps are known to be good.

    Example:
        >>> model = degp.DeepEnsembleGP(degp.MLPEnsemble(1, (16,), 1, num_members=4), degp.NNGPKernel(1))
        >>> mll = degp.FunctionalELBO(gpytorch.likelihoods.GaussianLikelihood(), model)
        >>> x = torch.randn(32, 1)
        >>> with degp.CapturedStep(lambda x, y: -mll(model(x), y), mll, torch.optim.Adam(mll.parameters())) as step:
        ...     losses = [step(x, x.sin()) for _ in range(3)]
    """

    def __init__(
        self,
        loss: Callable[..., Tensor | Mapping[str, Tensor]],
        modules: nn.Module | Iterable[nn.Module],
        optimizers: Optimizer | Iterable[Optimizer],
        *,
        max_grad_norm: float | None = None,
        clipped: Iterable[nn.Parameter] | None = None,
        check_every: int = 32,
    ) -> None:
        self._modules = nn.ModuleList([modules] if isinstance(modules, nn.Module) else modules)
        self._optimizers = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
        if not callable(loss) or not self._optimizers or not all(isinstance(o, Optimizer) for o in self._optimizers):
            raise TypeError("Expected a function from a batch to its loss, then the modules, then their optimizers.")
        parameters = list(self._modules.parameters())
        if {id(p) for group in self._groups for p in group["params"]} - set(map(id, parameters)):
            raise ValueError("Expected modules to hold every parameter of the optimizers. Is the likelihood missing?")
        clips = max_grad_norm not in (None, math.inf)
        max_norm = check_number("max_grad_norm", max_grad_norm, allow_zero=False) if clips else math.inf
        clipped = parameters if clipped is None else list(clipped)
        self.gradient_step = GradientStep(loss, self._optimizers, parameters, clipped, max_norm)
        self.check_every, self.replays = check_count("check_every", check_every), 0
        self._device = device_of(self._modules)
        self._modules.to()  # A strategy then drops its last call, whose graph would tie autograd to another stream.
        self._recorder = graphs.graphs_for(self._device)
        self._graphs: dict[Hashable, _Graph] = {}
        self._sightings: Counter[Hashable] = Counter()
        self._unchecked: list[_Taken] = []
        self._state = StepState(self._modules, self._optimizers, self._device)
        self._failed = torch.zeros((), dtype=torch.bool, device=self._device)
        self._rates: list[Tensor] = []
        self._names: list[str] = []
        self._constants: list[Any] = []
        self.checked, self._repeats, self._recording, self._noticed = 0, 0, self._recorder is not None, False

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def __call__(self, *batch: Any) -> Tensor:
        """Take a step. Returns its loss, on the device; `check` corrects it in place if the step has to run again."""
        with distributed.dividing_work_for(self._modules) if processes.count() > 1 else nullcontext():
            return self._take(batch)[0]

    def over(self, batches: Iterable[Any]) -> Iterator[tuple[Any, dict[str, Tensor]]]:
        """Take a step on each batch, and give the batch with its terms once the step has been checked."""
        waiting: list[tuple[Any, Tensor]] = []

        def settled() -> Iterator[tuple[Any, dict[str, Tensor]]]:
            yield from ((batch, dict(zip(self._names, values[1:], strict=True))) for batch, values in waiting)
            waiting.clear()

        for batch in batches:
            waiting.append((batch, self._take(batch)))
            if not self._unchecked:
                yield from settled()
        self.check()
        yield from settled()

    def __enter__(self) -> "CapturedStep":
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        if error is None:
            self.check()

    def check(self) -> None:
        """Wait for the device, and settle every step so far. Call it before evaluating or saving the model.

        Raises:
            NonFiniteLossError: A term or the gradient was not finite. Any other check raises its own error.
        """
        taken, self._unchecked = self._unchecked, []
        if taken and distributed.anywhere(self._failed):
            self._failed.zero_()
            with distributed.dividing_work_for(self._modules):
                self._repeat(taken)
        else:
            self.checked += len(taken)

    def _take(self, batch: tuple[Any, ...]) -> Tensor:
        """The loss, each term and the gradient's norm."""
        if self._recorder is None:
            self._stop(f"the model is on {self._device}, and a graph needs a CUDA device")
        if not self._unchecked:
            if self._recording:
                graphs.keep_state_on_device(self._optimizers, self._modules)
            self._forget_stale_graphs()
            self._state.save()
        # Copies, as the caller may refill its tensors before the step is checked.
        batch = tree_map_only(Tensor, lambda t: t.detach().to(self._device, non_blocking=True, copy=True), batch)
        options = self._options()
        leaves, structure = tree_flatten(batch)
        kind = self._kind(leaves, structure, options) if self._recording or self._graphs else None
        if (graph := self._graphs.get(kind)) is not None:
            self._send_rates()
            for static, tensor in zip(graph.inputs, (t for t in leaves if isinstance(t, Tensor)), strict=True):
                static.copy_(tensor)
            graph.replay()
            values, self._names, self.replays = graph.values.clone(), graph.names, self.replays + 1
        else:
            try:
                values = self._take_eagerly(kind, leaves, structure)
            except Exception:
                if processes.count() == 1:
                    self.check()  # An earlier step may be the cause.
                raise
        self._unchecked.append(_Taken(batch, options, values))
        if len(self._unchecked) >= self.check_every:
            self.check()
        return values

    def _kind(self, leaves: list[Any], structure: Any, options: list[dict[str, Any]]) -> Hashable:
        """All that a graph takes for granted."""
        if odd := [leaf for leaf in leaves if not isinstance(leaf, Tensor | int | float | str | None)]:
            self._stop(f"its batch holds a {type(odd[0]).__name__}, where a graph takes tensors and constants")
            return None
        shapes = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        constants = repr([{k: v for k, v in group.items() if k != "lr"} for group in options])
        modes = tuple(map(settings_of, self._modules)), torch.is_autocast_enabled()
        return shapes, repr(structure), constants, modes, tuple(id(optimizer.state) for optimizer in self._optimizers)

    def _take_eagerly(self, kind: Hashable, leaves: list[Any], structure: Any) -> Tensor:
        batch = tree_unflatten(leaves, structure)
        if self._recording:
            self._sightings[kind] += 1
            if len(self._sightings) > _MAX_KINDS or (self._sightings[kind] > 1 and len(self._graphs) == _MAX_GRAPHS):
                self._stop("its settings or the shapes of its batches keep changing. Pad to a few fixed lengths")
        if not self._recording or self._sightings[kind] == 1:
            with self._streams():
                return self._step(batch)
        self._send_rates()
        rehearsal, before = Rehearsal(self._device), self._state.constants()
        with self._streams(), graphs.rates_as_tensors(self._groups, self._rates), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*capturable=True")
            values = rehearsal.watch(lambda: self._step(batch))
        if rehearsal.obstacle is not None:
            self._stop(rehearsal.obstacle)
        elif self._state.constants() != before:
            self._stop("a module or an optimizer changes a Python number or replaces a tensor in each step")
        else:
            self._record(kind, leaves, structure, rehearsal.answers)
        return values

    def _streams(self) -> AbstractContextManager[None]:
        return self._recorder.warming_up() if self._recorder and self._recording else nullcontext()

    def _record(self, kind: Hashable, leaves: list[Any], structure: Any, answers: list[bool]) -> None:
        assert self._recorder is not None
        static = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]

        def step() -> Tensor:
            with Guards(self._device, answers) as guards:
                values = self._step(tree_unflatten(static, structure))
            self._failed.logical_or_(guards.surprised())
            return values

        self._forget_stale_graphs()
        try:
            with graphs.rates_as_tensors(self._groups, self._rates):
                replay, values = self._recorder.record(step)
        except RuntimeError as error:
            self._stop(str(error) if isinstance(error, NotCapturable) else f"recording it failed with {error!r:.200}")
        else:
            self._graphs[kind] = _Graph(replay, [t for t in static if isinstance(t, Tensor)], values, self._names)

    def _forget_stale_graphs(self) -> None:
        """Loading a checkpoint, freezing a layer or changing its setting leaves a graph with the old one."""
        if (constants := self._state.constants()) != self._constants and self._graphs:
            self._graphs.clear()
            self._sightings.clear()
        self._constants = constants

    def _send_rates(self) -> None:
        rates = [group["lr"] for group in self._groups]
        for _ in range(len(self._rates), len(rates)):
            self._rates.append(torch.zeros((), dtype=torch.float32, device=self._device))
        for tensor, rate in zip(self._rates, rates, strict=True):
            tensor.fill_(rate)

    def _step(self, batch: tuple[Any, ...], *, careful: bool = False) -> Tensor:
        """If ``careful``, it raises before a value that is not finite can reach the weights."""
        step = self.gradient_step
        step.zero_grad()
        terms = step.backward(batch)
        norm = step.gradient_norm()
        self._names = [*terms, GRADIENT]
        values = torch.stack([value.detach() for value in (*terms.values(), norm)])
        values = torch.cat([values[:-1].sum(0, keepdim=True), values])
        if careful:
            for name, value in zip(self._names, distributed.average(values[1:].clone()).tolist(), strict=True):
                if not math.isfinite(value):
                    raise NonFiniteLossError(name, f"step {self.checked + 1}")
        else:
            self._failed.logical_or_(~values.isfinite().all())
        step.update(norm)
        return values

    def _repeat(self, taken: list[_Taken]) -> None:
        """Go back to the last reading, and take these steps with every check live."""
        current = self._options()
        try:
            with self._state.rewound(), self._streams():
                for step in taken:
                    self._set_options(step.options)
                    self._state.save()
                    try:
                        step.values.copy_(self._step(step.arguments, careful=True))
                    except Exception:
                        self._state.restore()
                        raise
                    self.checked += 1
        finally:
            self._set_options(current)
        self._repeats += 1
        if self._repeats >= _MAX_REPEATS and self._repeats * self.check_every > self.checked / 4:
            self._graphs.clear()
            self._stop("it takes different paths for different batches")

    def _options(self) -> list[dict[str, Any]]:
        options = [{name: value for name, value in group.items() if name != "params"} for group in self._groups]
        return [{k: v.clone() if isinstance(v, Tensor) else v for k, v in group.items()} for group in options]

    def _set_options(self, options: list[dict[str, Any]]) -> None:
        for group, values in zip(self._groups, options, strict=False):
            group.update(values)

    def _stop(self, reason: str) -> None:
        """Record nothing more. The graphs that exist stay in use."""
        if not self._noticed:
            warnings.warn(f"The step runs eagerly, because {reason}.", CaptureWarning, stacklevel=4)
        self._recording, self._noticed = False, True
