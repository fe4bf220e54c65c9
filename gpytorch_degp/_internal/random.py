"""Seeded randomness that leaves the caller's random state alone."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

GENERATORS = threading.RLock()
"""The global generators belong to the process, so threads take turns with them."""


def derive_seed(*keys: int) -> int:
    """Mix non-negative integers into one 32-bit seed."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def reseed(seed: int) -> None:
    """Seed every global generator that a network or a data set's transform may draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run a block from ``seed``, then put the global generators back as they were. Other threads' blocks wait."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with GENERATORS, torch.random.fork_rng(devices=devices):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        reseed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
