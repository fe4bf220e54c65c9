"""Running independent networks side by side on a GPU, each on a CUDA stream of its own."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

Network = TypeVar("Network")
_MAX_STREAMS = 16
_STREAMS: ContextVar[list[Any] | None] = ContextVar("streams", default=None)


@contextmanager
def using_streams(streams: list[Any] | None) -> Iterator[None]:
    """Let `side_by_side` use these streams, and add to them, for a block."""
    token = _STREAMS.set(streams)
    try:
        yield
    finally:
        _STREAMS.reset(token)


def side_by_side(function: Callable[[Network], Any], networks: Iterable[Network], inputs: list[Tensor]) -> list[Any]:
    """``function`` of each network, which reads ``inputs``. It is a plain loop outside `using_streams`.

    Streams pay only inside a CUDA graph, where the host need not launch their kernels one after another.
    """
    if torch.compiler.is_compiling() or (streams := _STREAMS.get()) is None:
        return [function(network) for network in networks]
    main, results = torch.cuda.current_stream(), []
    networks = list(networks)
    streams.extend(torch.cuda.Stream() for _ in range(len(streams), min(len(networks), _MAX_STREAMS)))
    used = streams[: len(networks)]
    for stream in used:
        stream.wait_stream(main)
        for part in inputs:
            part.record_stream(stream)  # The backward pass reads it there too.
    try:
        with using_streams(None):
            for number, network in enumerate(networks):
                with torch.cuda.stream(used[number % len(used)]):
                    results.append(function(network))
    finally:
        for stream in used:
            main.wait_stream(stream)
    return results
