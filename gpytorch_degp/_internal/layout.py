"""Running convolutional networks in the memory layout that is fastest on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class ChannelsLast:
    """Calls networks on images in the channels-last layout, unless they turn out not to accept it.

    Convolution, pooling and batch norm follow their input's layout, so the weights stay as they
    are. A network that calls ``view`` on its feature maps fails in this layout. It is then called
    again on the images as they came, and from then on.
    """

    def __init__(self) -> None:
        self._works: bool | None = None

    def __call__(self, function: Callable[[Any], Tensor], x: Any, networks: nn.Module) -> Tensor:
        """``function(x)``, where ``function`` runs ``networks``."""
        applies = isinstance(x, Tensor) and x.dim() == 4 and x.dtype == torch.float32 and x.is_cpu
        if self._works is False or not applies or torch.compiler.is_compiling():
            return function(x)
        # A failed first attempt should leave no trace in dropout's random state or batch norm's statistics.
        random_state = torch.get_rng_state()
        buffers = () if self._works else networks.buffers()
        saved = [(buffer, buffer.clone()) for buffer in buffers if not nn.parameter.is_lazy(buffer)]
        try:
            outputs = function(x.to(memory_format=torch.channels_last))
        except RuntimeError:
            torch.set_rng_state(random_state)
            for buffer, value in saved:
                buffer.data.copy_(value)
        else:
            self._works = True
            return outputs
        outputs = function(x)
        self._works = False
        return outputs
