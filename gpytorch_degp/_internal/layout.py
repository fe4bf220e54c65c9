"""Running convolutional networks in the memory layout that is fastest on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_READ_THE_LAYOUT = (Tensor.view, Tensor.view_as, Tensor.as_strided, torch.as_strided)


class ChannelsLast:
    """Calls networks on images in the channels-last layout, unless they depend on the usual one.

    Convolution, pooling and batch norm follow their input's layout, so the weights stay as they are. But ``view``
    fails on such feature maps. So the first call for each size of image and each mode is watched. If the network is
    about to take a view of a tensor that is not contiguous, it gets the images as they came, then and from then on.
    """

    def __init__(self) -> None:
        self._declined = False
        self._watched: set[tuple[bool, torch.Size]] = set()

    def __call__(self, function: Callable[[Any], Tensor], x: Any, networks: nn.Module) -> Tensor:
        """``function(x)``, where ``function`` runs ``networks``."""
        applies = isinstance(x, Tensor) and x.dim() == 4 and x.dtype == torch.float32 and x.is_cpu
        if self._declined or not applies or torch.compiler.is_compiling():
            return function(x)
        images, kind = x.to(memory_format=torch.channels_last), (networks.training, x.shape[1:])
        if kind in self._watched:
            return function(images)
        # TorchScript cannot be watched.
        if not any(isinstance(module, torch.jit.ScriptModule) for module in networks.modules()):
            outputs = _attempt(function, images, networks)
            if outputs is not None:
                self._watched.add(kind)
                return outputs
        self._declined = True
        return function(x)


def _attempt(function: Callable[[Any], Tensor], images: Tensor, networks: nn.Module) -> Tensor | None:
    """If the networks depend on the layout: None, and no trace in dropout's random state or batch norm's statistics."""
    random_state = torch.get_rng_state()
    saved = [(buffer, buffer.clone()) for buffer in networks.buffers() if not nn.parameter.is_lazy(buffer)]
    try:
        with _StopAtViews():
            return function(images)
    except _DependsOnLayoutError:
        torch.set_rng_state(random_state)
        for buffer, value in saved:
            buffer.data.copy_(value)
        return None


class _DependsOnLayoutError(Exception):
    pass


class _StopAtViews(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READ_THE_LAYOUT and not args[0].is_contiguous():
            raise _DependsOnLayoutError
        return function(*args, **kwargs or {})
