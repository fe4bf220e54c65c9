"""Reading a layer's inputs during a forward pass that is being made anyway."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from torch import Tensor, nn


def _record(thread: int, inputs: list[Tensor], layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    if threading.get_ident() == thread:  # Other threads may be calling the same layer.
        inputs.extend(arguments[:1])


@contextmanager
def recording_inputs(layer: nn.Module | None) -> Iterator[list[Tensor]]:
    """A list that gets the first argument of each call that this thread makes of ``layer`` within the block."""
    inputs: list[Tensor] = []
    hook = partial(_record, threading.get_ident(), inputs)
    with nullcontext() if layer is None else layer.register_forward_pre_hook(hook):
        yield inputs
