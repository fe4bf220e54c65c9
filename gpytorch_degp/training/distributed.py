"""The little that `fit` needs from `torch.distributed`. In a single process it all does nothing."""

import atexit
import inspect
import os
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


def _active() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if _active() else 1


def rank() -> int:
    return dist.get_rank() if _active() else 0


def join(device: torch.device) -> torch.device:
    """Under ``torchrun``, start the process group if the user has not. Returns this process's device."""
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) < 2:
        return device
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if device.index is None else device.index)
        torch.cuda.set_device(device)
    if not _active():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: dist.destroy_process_group() if _active() else None)
    return device


def agree(value: T) -> T:
    """Rank 0's value, on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def gather(value: T) -> list[T]:
    """Each rank's value, on every rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def share_gradients(module: nn.Module) -> nn.Module:
    """Wrap the module that gives the loss. Buffers are left to `synchronize`."""
    if world_size() == 1:
        return module
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(module, find_unused_parameters=True, **buffers)


@torch.no_grad()
def synchronize(tensors: Iterable[Tensor]) -> None:
    """Overwrite each tensor with rank 0's."""
    if world_size() > 1:
        for tensor in tensors:
            shared = tensor.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(shared, 0)
            tensor.copy_(shared)


def average(tensor: Tensor) -> Tensor:
    """The mean over ranks. It may overwrite ``tensor``."""
    if world_size() == 1:
        return tensor
    dist.all_reduce(tensor)
    return tensor / world_size()
