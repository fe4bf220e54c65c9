"""Finding where a trained network divides into a trunk and its last linear layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._internal.modes import evaluating
from ..data import rows as _rows
from ..data.rows import Inputs
from ..ensembles.last_layer import Reading
from ..ensembles.modules import _main_output
from ..ensembles.shared import LastLayer
from .probes import unless_refused

_ENDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda values: values,
    "log softmax": lambda values: values.log_softmax(-1),
    "softmax": lambda values: values.softmax(-1),
    "sigmoid": torch.sigmoid,
}


class Split(NamedTuple):
    """The last layer's name, what it reads, and the activation that follows it."""

    name: str | None
    reads: Reading
    ending: str = "none"


class NoLastLayerError(ValueError):
    """The network's outputs are not those of a linear layer."""


@torch.no_grad()
def find_last_layer(network: nn.Module, x: Inputs) -> Split:
    """The linear layer whose outputs on ``x`` are the network's, or become them by pooling or a final activation."""
    # By their sizes rather than their class, as a layer that PEFT has wrapped is linear too.
    names = {module: name for name, module in network.named_modules() if hasattr(module, "out_features")}
    calls: list[tuple[nn.Module, Tensor]] = []

    def note(layer: nn.Module, _: Any, values: Any) -> None:
        # Only the last few can matter, and a large network's others would fill the memory.
        calls[:] = [*calls[-7:], (layer, values.clone())] if isinstance(values, Tensor) else calls
        counts[layer] += 1

    counts = dict.fromkeys(names, 0)
    outputs = _hooked(network, x, dict.fromkeys(names, note))
    for layer, values in reversed(calls) if isinstance(outputs, Tensor) else ():
        if counts[layer] == 1 and (found := _explains(network, x, layer, values, outputs)):
            return Split(names[layer], *found)
    cause = f"the outputs of the last one, {names[calls[-1][0]]!r}, are not its own" if calls else "it calls none"
    raise NoLastLayerError(
        f"Cannot find the last layer of this {type(network).__name__}. Expected it to end in a torch.nn.Linear "
        f"that it calls once, but {cause}. If its outputs are features, pass num_outputs to add a last layer."
    )


def _hooked(network: nn.Module, x: Inputs, hooks: dict[nn.Module, Any]) -> Any:
    handles = [layer.register_forward_hook(hook) for layer, hook in hooks.items()]
    try:
        with evaluating(network):
            return _main_output(_rows.call(network, x))
    finally:
        for handle in handles:
            handle.remove()


def _agree(found: Tensor, wanted: Tensor) -> bool:
    tolerance = 16 * torch.finfo(found.dtype).eps * found.abs().max().item()
    return torch.allclose(found.double(), wanted.reshape(found.shape).double(), rtol=0, atol=tolerance)


def _explains(
    network: nn.Module, x: Inputs, layer: nn.Module, values: Tensor, outputs: Tensor
) -> tuple[Reading, str] | None:
    count = _rows.count(x)
    if values.numel() == outputs.numel():
        ending = next((name for name, end in _ENDINGS.items() if _agree(end(values), outputs)), None)
        if ending and values.dim() == 2 and len(values) == count:
            return "rows", ending
        if ending and values.shape[-1] == 1 and outputs.dim() == 2 and _rows.first(x).dim() > 2:
            return "choices", ending
        return ("tokens", ending) if ending and values.dim() == 3 and values.shape == outputs.shape else None
    if outputs.shape != (count, values.shape[-1]):
        return None
    # A decoder scores every token and keeps the last. Given the features in their place, it keeps the last of those.
    scores = unless_refused(lambda: layer(_hooked(network, x, {layer: lambda _, arguments, __: arguments[0]})))
    return (
        ("pooled", "none") if scores is not None and scores.shape == outputs.shape and _agree(scores, outputs) else None
    )


@torch.no_grad()
def as_linear(layer: Any, like: Tensor, outputs: int) -> LastLayer:
    """A plain copy of the first ``outputs`` of a linear layer of any class, in the dtype of ``like``."""
    if type(layer) is nn.Linear:
        weight, bias = layer.weight, layer.weight.new_zeros(outputs) if layer.bias is None else layer.bias
    else:
        own = next(parameter for parameter in layer.parameters() if parameter.is_floating_point())
        with evaluating(layer):
            values = layer(torch.eye(layer.in_features + 1, layer.in_features).to(own)).to(like)
        weight, bias = (values[:-1] - values[-1]).T, values[-1]
    return LastLayer(weight[:outputs].to(like), bias[:outputs].to(like))
