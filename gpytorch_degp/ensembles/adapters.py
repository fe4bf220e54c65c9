"""Low-rank adapters (Hu et al., 2021): each member's own small change to the layers of one frozen network."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CONVOLUTIONS: dict[int, Any] = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}


def takes_adapter(layer: nn.Module) -> bool:
    """Attention's output projection does not, as `MultiheadAttention` reads its weight without calling it."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return layer.groups == 1 and layer.padding_mode == "zeros"
    return isinstance(layer, nn.Linear) and not isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)


class LowRankAdapter(nn.Module):
    """Turns a layer's weight W into W + BᵢAᵢ for member i. Each Bᵢ starts at zero."""

    def __init__(self, layer: Any, num_members: int, rank: int) -> None:
        super().__init__()
        outputs, *inputs = layer.weight.shape
        bound = layer.weight[0].numel() ** -0.5
        like = layer.weight.new_empty(0, dtype=torch.promote_types(layer.weight.dtype, torch.float32))
        self.down = nn.Parameter(like.new_empty(num_members, rank, *inputs).uniform_(-bound, bound))
        self.up = nn.Parameter(like.new_zeros(num_members, outputs, rank, *[1] * (len(inputs) - 1)))

    def forward(self, member: int, layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """A forward hook for the layer, once ``member`` is bound."""
        if not arguments:
            return output
        down, up = self.down[member].to(output.dtype), self.up[member].to(output.dtype)
        if down.dim() == 2:
            return output + F.linear(F.linear(arguments[0], down), up)
        convolve = _CONVOLUTIONS[down.dim()]
        return torch.add(
            output, convolve(convolve(arguments[0], down, None, layer.stride, layer.padding, layer.dilation), up)
        )


def adapted(network: nn.Module, adapters: dict[str, LowRankAdapter], member: int) -> nn.Module:
    """The network as one member runs it: with modules of its own, on the same weights.

    The member is fixed in its modules, so it holds when activation checkpoints run them again in the backward pass.
    """
    # With the very dicts of parameters and buffers, the copy follows the network to any device and dtype.
    shared = {id(tensors): tensors for module in network.modules() for tensors in (module._parameters, module._buffers)}
    copy = deepcopy(network, shared)
    for name, adapter in adapters.items():
        copy.get_submodule(name).register_forward_hook(partial(adapter, member))
    return copy
