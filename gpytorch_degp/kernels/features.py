"""A kernel on the features of a fixed network, such as a pretrained backbone."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._internal.layout import ChannelsLast
from .base import for_network, unflatten_rows


class FeatureKernel(Kernel):
    """k(h(x), h(x′)) for a base kernel k and a fixed network h.

    It keeps its own frozen copy of h, in evaluation mode. The prior therefore stays where it is
    while the same network is fine-tuned as the members' trunk.

    Args:
        base_kernel: k, on flat feature vectors.
        network: h.
        input_shape: The shape of one input, such as (3, 32, 32). GPyTorch kernels take flat rows,
            which are given this shape again before they enter the network.

    Example:
        >>> backbone = nn.Sequential(nn.Conv2d(3, 8, 5, stride=4), nn.ReLU(), nn.Flatten())
        >>> prior = FeatureKernel(NNGPKernel(depth=1), backbone, input_shape=(3, 32, 32))
    """

    describes_networks = True

    def __init__(self, base_kernel: Kernel, network: nn.Module, *, input_shape: Sequence[int] | None = None) -> None:
        if not isinstance(base_kernel, Kernel) or not isinstance(network, nn.Module):
            raise TypeError(
                f"Expected a GPyTorch kernel and then a torch.nn.Module, got {type(base_kernel).__name__} and "
                f"{type(network).__name__}."
            )
        super().__init__()
        self.base_kernel = base_kernel
        self.network = deepcopy(network).requires_grad_(False).eval()
        self.input_shape = None if input_shape is None else tuple(input_shape)
        self._layout = ChannelsLast()

    def train(self, mode: bool = True) -> "FeatureKernel":
        super().train(mode)
        self.network.eval()
        return self

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return self.base_kernel.num_outputs_per_input(x1, x2)

    def _features(self, x: Tensor) -> Tensor:
        dtype = next((p.dtype for p in self.network.parameters() if p.is_floating_point()), x.dtype)
        rows = for_network(x.flatten(0, -2), self.network, dtype)
        if self.input_shape is not None:
            rows = unflatten_rows(rows, self.input_shape)
        try:
            features = self._layout(self.network, rows, self.network).flatten(1)
        except RuntimeError as error:
            error.add_note(f"The prior's network got inputs of shape {tuple(rows.shape)}. Is input_shape right?")
            raise
        return features.unflatten(0, x.shape[:-1]).to(torch.promote_types(x.dtype, dtype))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Any:
        if params.pop("last_dim_is_batch", False):
            raise ValueError("FeatureKernel does not support last_dim_is_batch.")
        features1 = self._features(x1)
        features2 = features1 if x2 is x1 else self._features(x2)
        return self.base_kernel(features1, features2, diag=diag, **params)
