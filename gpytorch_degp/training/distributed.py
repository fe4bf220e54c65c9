"""The little that `fit` needs from `torch.distributed`. In a single process it all does nothing.

The processes divide either the rows, each with a whole model, or the members, each with all rows.
"""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._internal import processes
from ..data.rows import Batch, digest
from ..ensembles import ShardedEnsemble
from ..mlls import Regularizer, WeightPenalty

_SHARDED: ContextVar[tuple[ShardedEnsemble, ...]] = ContextVar("sharded", default=())


@contextmanager
def dividing_work_for(model: nn.Module) -> Iterator[None]:
    """For a block, divide the members instead of the rows if this model's are divided."""
    found = (module for module in model.modules() if isinstance(module, ShardedEnsemble))
    token = _SHARDED.set(tuple(found) if processes.count() > 1 else ())
    try:
        with processes.each_with_all_rows() if divides_members() else nullcontext():
            yield
    finally:
        _SHARDED.reset(token)


def divides_members() -> bool:
    return bool(_SHARDED.get())


def _own() -> set[int]:
    """The tensors that only this process has."""
    return {id(t) for ensemble in _SHARDED.get() for t in (*ensemble.members.parameters(), *ensemble.members.buffers())}


def agreeing(batches: Iterable[Batch]) -> Iterator[Batch]:
    """With the members divided, each process has to score them on the same targets. The ensemble checks the inputs."""
    for batch in batches:
        parts = (part for part in (batch.y, batch.weight, batch.noise) if part is not None)
        if divides_members() and len(set(processes.gather(digest(*parts)))) > 1:
            raise ValueError(
                "Expected every process of a ShardedEnsemble to get the same rows, but their targets, weights or noise "
                "differ. Give each process the same data in the same order, and use no DistributedSampler."
            )
        yield batch


def over_all_members(regularizers: Sequence[Regularizer]) -> list[Regularizer]:
    """A weight penalty sees only this process's members. Its gradient is whole, but its value is a share."""

    def whole(penalty: Regularizer) -> Regularizer:
        def value(model: Any, batch_size: int) -> Tensor:
            share = penalty(model, batch_size)
            return share + (total(share.detach().clone()) - share.detach())

        return value

    return [whole(r) if divides_members() and isinstance(r, WeightPenalty) else r for r in regularizers]


def share_gradients(module: nn.Module) -> nn.Module:
    """Wrap the module that gives the loss. Buffers are left to `synchronize`."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(module, find_unused_parameters=True, **buffers)


@torch.no_grad()
def average_gradients(parameters: Iterable[nn.Parameter]) -> None:
    """Give each parameter that all processes have its mean gradient, in calls that a CUDA graph can hold."""
    if processes.count() == 1:
        return
    own = _own()
    common = [p for p in parameters if p.requires_grad and id(p) not in own]
    for dtype in dict.fromkeys(p.dtype for p in common):
        group = [p for p in common if p.dtype == dtype]
        flat = average(torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in group]))
        for parameter, part in zip(group, flat.split([p.numel() for p in group]), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(part.view(parameter.shape))


def total_norm(parameters: Iterable[nn.Parameter], *, of_gradients: bool) -> Tensor:
    """The norm over the whole model, also if its members are divided."""
    own, parameters = _own(), list(parameters)

    def norm(chosen: Iterable[nn.Parameter]) -> Tensor:
        values = [value for p in chosen if (value := p.grad if of_gradients else p) is not None]
        dense = [value.coalesce().values() if value.is_sparse else value for value in values]
        return nn.utils.get_total_norm(dense or [p.new_zeros(1) for p in parameters[:1]], foreach=True)

    if not own:
        return norm(parameters)
    held = total(norm(p for p in parameters if id(p) in own).square())
    return (held + norm(p for p in parameters if id(p) not in own).square()).sqrt()


@torch.no_grad()
def synchronize(tensors: Iterable[Tensor]) -> None:
    """Overwrite each tensor that all processes have with rank 0's."""
    if processes.count() > 1:
        own = _own()
        for tensor in (tensor for tensor in tensors if id(tensor) not in own):
            shared = tensor.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(shared, 0)
            tensor.copy_(shared)


def total(tensor: Tensor) -> Tensor:
    """The sum over ranks. It may overwrite ``tensor``."""
    if processes.count() > 1:
        dist.all_reduce(tensor)
    return tensor


def average(tensor: Tensor) -> Tensor:
    """The mean over ranks. It may overwrite ``tensor``."""
    return tensor if processes.count() == 1 else total(tensor) / processes.count()


def anywhere(flag: Tensor) -> bool:
    """Whether it is set on any rank."""
    return bool(total(flag.int()))
