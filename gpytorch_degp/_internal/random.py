"""Seeded randomness that leaves the caller's random state alone.

Networks and transforms draw from the global generators, which belong to the process. Threads therefore take turns
with them while they are `seeded`. A long block, such as a training run, calls `take_turns` between its steps.
"""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_TURN = threading.Lock()
_QUEUE = threading.Lock()  # Held by the thread that is next, so that one which gives up its turn cannot overtake it.


class _State(NamedTuple):
    python: Any
    numpy: Any
    cpu: Tensor
    cuda: list[Tensor]

    @classmethod
    def current(cls) -> "_State":
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        cuda = [torch.cuda.get_rng_state(device) for device in devices]
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        for device, state in enumerate(self.cuda):
            torch.cuda.set_rng_state(state, device)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.outer_states: list[_State] = []  # What each open `seeded` block will put back, outermost first.


_THREAD = _Thread()


def derive_seed(*keys: int) -> int:
    """Mix non-negative integers into one 32-bit seed."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Run a block from ``seed``, then put the global generators back as they were.

    Name the ``device`` if the block may be the first to use it, as its generator does not exist until then.
    """
    if device is not None and device.type == "cuda" and torch.cuda.device_count():
        torch.cuda.init()
    states = _THREAD.outer_states
    outermost = not states
    if outermost:
        _wait_for_turn()
    try:
        states.append(_State.current())
        try:
            reseed(seed)
            yield
        finally:
            states.pop().restore()
    finally:
        if outermost:
            _TURN.release()


def reseed(seed: int) -> None:
    """Within a `seeded` block, go on from this seed. Outside of one, the generators are the caller's and stay so."""
    if states := _THREAD.outer_states:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if states[-1].cuda:
            torch.cuda.manual_seed_all(seed)


@contextmanager
def unseeded() -> Iterator[None]:
    """Leave the `seeded` blocks for a while. Other threads have their turn, and no draw affects those blocks."""
    if not (states := _THREAD.outer_states):
        yield
        return
    own = _State.current()
    states[0].restore()
    _THREAD.outer_states = []
    _TURN.release()
    try:
        yield
    finally:
        _wait_for_turn()
        _THREAD.outer_states, states[0] = states, _State.current()
        own.restore()


def take_turns() -> None:
    """Let a thread that waits for the generators go first."""
    if _QUEUE.locked():
        with unseeded():
            pass


def _wait_for_turn() -> None:
    with _QUEUE:
        _TURN.acquire()
