"""The processes of a ``torchrun`` job. In a single process it all does nothing."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
_ALONE = ContextVar("alone", default=False)
_WITH_ALL_ROWS = ContextVar("with all rows", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """For a block, act as the only process, whatever the others are doing."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


@contextmanager
def each_with_all_rows() -> Iterator[None]:
    """For a block, do not divide the rows among the processes."""
    token = _WITH_ALL_ROWS.set(True)
    try:
        yield
    finally:
        _WITH_ALL_ROWS.reset(token)


def _active() -> bool:
    return dist.is_available() and dist.is_initialized() and not _ALONE.get()


def count() -> int:
    return dist.get_world_size() if _active() else 1


def rank() -> int:
    return dist.get_rank() if _active() else 0


def row_shares() -> int:
    """The number of processes that divide the rows."""
    return 1 if _WITH_ALL_ROWS.get() else count()


def row_share() -> int:
    """Which share of the rows this process has."""
    return 0 if _WITH_ALL_ROWS.get() else rank()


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


def gather(value: T) -> list[T]:
    """Each rank's value, on every rank."""
    values = [value] * count()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def agree(value: T) -> T:
    """Rank 0's value, on every rank."""
    box = [value]
    if count() > 1:
        dist.broadcast_object_list(box)
    return box[0]
