"""A trained network up to its last linear layer."""

from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._internal.layout import ChannelsLast
from .._internal.modes import device_of, submodules
from ..data import padding
from ..data import rows as _rows
from ..data.rows import Inputs
from .base import _float_dtype
from .feature_cache import FeatureCache, unpadded_rows
from .modules import _main_output

Reading = Literal["rows", "tokens", "choices", "pooled", "averaged"]
"""What the last layer reads: a vector for each row, token or choice, or tokens' vectors that the network pools after
it, or that are to be averaged."""

_FEATURES: ContextVar[list[Tensor] | None] = ContextVar("features", default=None)


def _note_features(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    if (features := _FEATURES.get()) is not None:
        features.append(arguments[0])


def _pass_features_on(_: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """The network then pools the features as it would have pooled the logits."""
    return output if _FEATURES.get() is None else arguments[0]


class Trunk(nn.Module):
    """Gives what a network's layer ``last_layer`` reads. The network is frozen, and stays in evaluation mode.

    The network computes in its own precision, and the features come in at least float32: n×d, or n×T×d for T tokens
    or choices.

    Args:
        network: It is not copied.
        last_layer: The layer's name, or None for an encoder, whose outputs are its features.
        reads: What that layer reads.
        padding_index: The token that pads a row, for inputs without a mask.

    Attributes:
        ignores_padding: Whether a row is known to have the same features however much it is padded.
    """

    ignores_padding = False

    def __init__(
        self, network: nn.Module, last_layer: str | None, reads: Reading = "rows", padding_index: int | None = None
    ) -> None:
        super().__init__()
        if last_layer is not None:
            layer = network.get_submodule(last_layer)
            layer.register_forward_pre_hook(_note_features)
            if reads == "pooled":
                layer.register_forward_hook(_pass_features_on)
        self.network, self.last_layer = network.requires_grad_(False), last_layer
        self.reads, self._padding_index, self._cache = reads, padding_index, FeatureCache()
        self._layout = ChannelsLast()
        # A network without weights, such as `nn.Identity`, would not show which device the trunk has been moved to.
        self.register_buffer("_marker", torch.empty(0, dtype=torch.bool, device=device_of(network)), persistent=False)
        self.eval()

    def train(self, mode: bool = True) -> "Trunk":
        return super().train(False)

    def real_positions(self, x: Inputs) -> Tensor | None:
        return padding.real_positions(x, self._padding_index)

    def cached(self, x: Inputs, *, for_training: bool = True) -> Tensor:
        """The features, computed once for each distinct row on a CPU. Other rows leave room for the training rows."""
        parts = _rows.tensors(x)
        if self.last_layer == "" or torch.compiler.is_compiling() or not parts[0].is_cpu:
            return self(x)
        if not for_training and len(parts[0]) == 1:  # A served request, which would pay for the cache and not gain.
            return self(x)
        stores = (store for module in submodules(self) for store in (module._parameters, module._buffers))
        weights = tuple(tensor for store in stores for tensor in store.values() if tensor is not None)
        if any(tensor.requires_grad for tensor in (*parts, *weights)):
            return self(x)
        self._cache.forget_if_changed(weights)
        # What autocast has rounded must not reach later calls.
        share = 0.0 if torch.is_autocast_enabled("cpu") else 1.0 if for_training else 0.5
        real = self.real_positions(x) if self.ignores_padding else None
        return self._cache(self, x, real, by_position=self.reads == "tokens", share=share)

    def keys(self, x: Inputs) -> Tensor:
        """A hash of each row, on the CPU, which is the same however much the row is padded."""
        if (real := self.real_positions(x)) is None:
            return _rows.row_keys(x)
        return torch.cat([_rows.row_keys(row) for row in unpadded_rows(_rows.move(x, torch.device("cpu")), real)[0]])

    def forward(self, x: Any) -> Tensor:
        features = self._encoding(_rows.first(x), x) if self.last_layer == "" else self._layout(self._run, x, self)
        if self.reads == "choices":
            features = features.reshape(_rows.count(x), -1, features.shape[-1])
        if self.reads == "tokens" and (real := self.real_positions(x)) is not None and real.shape == features.shape[:2]:
            features = features * real.unsqueeze(-1)
        return features.to(torch.promote_types(features.dtype, torch.float32))

    def _run(self, x: Inputs) -> Tensor:
        dtype, calls = _float_dtype(self.network) or torch.get_default_dtype(), []  # type: ignore[var-annotated]
        x = _rows.apply(lambda part: part.to(dtype) if part.is_floating_point() else part, x)
        token = _FEATURES.set(calls)
        try:
            output = _main_output(_rows.call(self.network, x))
        finally:
            _FEATURES.reset(token)
        if self.last_layer is None:
            return self._encoding(output, x)
        if len(calls) != 1:
            raise RuntimeError(f"Expected the network to call its last layer once, got {len(calls)} calls.")
        return output if self.reads == "pooled" else self._encoding(calls[0], x)

    def _encoding(self, output: Any, x: Inputs) -> Tensor:
        """The vectors as they are, or their mean over a row's real tokens or over an image."""
        states = getattr(output, "last_hidden_state", output)
        if not isinstance(states, Tensor) or states.dim() < 2:
            raise ValueError(
                f"Expected this {type(self.network).__name__} to end in a linear layer, or to give each row's features "
                f"as a tensor or as last_hidden_state, got a {type(output).__name__}. Wrap it in a module that does."
            )
        if states.dim() == 2 or self.reads in ("tokens", "choices"):
            return states
        states = states.to(torch.promote_types(states.dtype, torch.float32))
        if states.dim() > 3:
            return states.flatten(2).mean(-1)
        if (real := self.real_positions(x)) is None or real.shape != states.shape[:2]:
            return states.mean(1)
        return (states * real.unsqueeze(-1)).sum(1) / real.sum(1, keepdim=True).clamp_min(1)
