"""Splitting a trained network into its last linear layer and everything before it."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from .._internal.modes import evaluating
from ..data import rows as _rows
from ..data.rows import Inputs
from .modules import _main_output

_CACHE_BYTES = 2**28
_FEATURES: ContextVar[list[Tensor]] = ContextVar("features")


@torch.no_grad()
def find_last_layer(network: nn.Module, x: Inputs) -> str:
    """The name of the `Linear` layer whose outputs on ``x`` are the network's, or become them by a log softmax."""
    calls: list[tuple[nn.Module, Tensor]] = []
    layers: dict[nn.Module, str] = {
        module: name for name, module in network.named_modules() if isinstance(module, nn.Linear)
    }
    hooks = [layer.register_forward_hook(lambda m, _, out: calls.append((m, out.clone()))) for layer in layers]
    try:
        with evaluating(network):
            outputs = _main_output(_rows.call(network, x))
    finally:
        for hook in hooks:
            hook.remove()
    for layer, values in reversed(calls):
        comparable = isinstance(outputs, Tensor) and values.dim() == 2 and values.numel() == outputs.numel()
        if comparable and len(values) == _rows.count(x) and sum(other is layer for other, _ in calls) == 1:
            forms = (values, values.log_softmax(-1))
            if any(torch.allclose(outputs.reshape(values.shape).to(values), form) for form in forms):
                return layers[layer]
    cause = f"the outputs of the last one, {layers[calls[-1][0]]!r}, are not its own" if calls else "it calls none"
    raise ValueError(
        f"Cannot find the last layer of this {type(network).__name__}. Expected it to end in a torch.nn.Linear "
        f"that it calls once, but {cause}. Take off any final activation, or add a Linear layer after its features."
    )


def _note_features(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    _FEATURES.get([]).append(arguments[0])


class Trunk(nn.Module):
    """Gives what a network's layer ``last_layer`` reads. The network is frozen, and stays in evaluation mode."""

    def __init__(self, network: nn.Module, last_layer: str) -> None:
        super().__init__()
        network.get_submodule(last_layer).register_forward_pre_hook(_note_features)
        self.network, self.last_layer = network.requires_grad_(False), last_layer
        self._cache: dict[int, Tensor] = {}
        self._cached_for: Any = None
        self.eval()

    def train(self, mode: bool = True) -> "Trunk":
        return super().train(False)

    def cached(self, x: Inputs) -> Tensor:
        """The features, computed once for each distinct row on a CPU, where that costs far more than hashing it."""
        parts = [part for _, part in _rows.items(x)]
        varies = any(tensor.requires_grad for tensor in (*parts, *self.parameters()))
        if varies or not parts[0].is_cpu or isinstance(self.network, nn.Linear) or torch.compiler.is_compiling():
            return self(x)
        self._forget_if_changed()
        keys = _rows.row_keys(x).tolist()
        missing = [row for row, key in enumerate(keys) if key not in self._cache]
        if not missing:
            return torch.stack([self._cache[key] for key in keys])
        features = self(x if len(missing) == len(keys) else _rows.take(x, torch.tensor(missing)))
        new = dict(zip((keys[row] for row in missing), features.clone(), strict=True))
        if len(self._cache) * features[0].nbytes < _CACHE_BYTES:
            self._cache.update(new)
        return torch.stack([new[key] if key in new else self._cache[key] for key in keys])

    def _forget_if_changed(self) -> None:
        """`fit` loads the same weights again, so a write alone is no reason to forget."""
        tensors = [*self.parameters(), *self.buffers()]
        writes = [(tensor.data_ptr(), tensor._version) for tensor in tensors]
        if self._cached_for is None or self._cached_for[0] != writes:
            content = [(tensor.dtype, _rows.digest(tensor)) for tensor in tensors]
            if self._cached_for is None or self._cached_for[1] != content:
                self._cache.clear()
            self._cached_for = writes, content

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": {}, "_cached_for": None}

    def forward(self, x: Any) -> Tensor:
        features: list[Tensor] = []
        token = _FEATURES.set(features)
        try:
            _rows.call(self.network, x)
        finally:
            _FEATURES.reset(token)
        if len(features) != 1:
            raise RuntimeError(f"Expected the network to call its last layer once, got {len(features)} calls.")
        return features[0]
