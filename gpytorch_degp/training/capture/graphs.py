"""All that a captured step needs from CUDA, and optimisers in the form that a graph can replay."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from ..._internal.streams import using_streams

T = TypeVar("T")


class CudaGraphs:
    """Records steps on one device. The graphs share their memory, as they never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._member_streams: list[Any] = []

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Run a block on the streams that a recording uses, so that libraries and autograd set themselves up there."""
        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream), using_streams(self._member_streams):
                yield
        finally:
            caller.wait_stream(self._stream)

    def record(self, step: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A function that replays ``step``, and the tensors that it writes. Nothing runs until then."""
        # A pool cannot be used again once its last graph has gone.
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self._graphs), None)
        # A loader's thread may pin memory meanwhile, which the default mode forbids to every thread.
        capture = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        # The outer block gives the caller's stream back even if the capture fails as it ends.
        with self.warming_up(), capture:
            result = step()
        self._graphs.add(graph)
        return graph.replay, result


def graphs_for(device: torch.device) -> CudaGraphs | None:
    return CudaGraphs(device) if device.type == "cuda" else None


def keep_state_on_device(optimizers: Sequence[Optimizer], modules: nn.Module) -> None:
    """Switch each optimiser to the implementation of its rule that reads nothing back, if it has one."""
    if any(getattr(module, "sparse", False) is True for module in modules.modules()):
        return
    for optimizer, group in [(each, group) for each in optimizers for group in each.param_groups]:
        real = all(parameter.is_floating_point() for parameter in group["params"])
        if group.get("fused") or group.get("capturable") or group.get("differentiable") or not real:
            continue
        if type(optimizer) in (Adam, AdamW, SGD):
            group.update(fused=True, foreach=None)
        elif "capturable" in group and all(parameter.is_cuda for parameter in group["params"]):
            group["capturable"] = True
        else:
            continue
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            state.update({name: value.to(parameter.device) for name, value in state.items() if torch.is_tensor(value)})


@contextmanager
def rates_as_tensors(groups: Sequence[dict[str, Any]], rates: Sequence[Tensor]) -> Iterator[None]:
    """Let optimisers read their rates from the device for a block. Schedules and checkpoints still see numbers."""
    saved: list[dict[str, Any]] = [
        {name: group[name] for name in ("lr", "capturable") if name in group} for group in groups
    ]
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
        if group.get("fused") and "capturable" in group:  # It changes nothing else, but PyTorch asks for it.
            group["capturable"] = True
    try:
        yield
    finally:
        for group, values in zip(groups, saved, strict=True):
            group.update(values)
