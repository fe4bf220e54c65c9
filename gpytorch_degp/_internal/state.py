"""Modules whose tensors get their shapes from the data."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn


class Float64State(nn.Module):
    """Buffers that are None until they are set, take the shapes of a state dict's, and ignore changes of dtype."""

    def __init__(self, *names: str) -> None:
        super().__init__()
        for name in names:
            self.register_buffer(name, None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(move, recurse)

    def make_room(self, state_dict: dict[str, Any], prefix: str, device: torch.device) -> None:
        """Get ready to load ``state_dict``. A buffer that it lacks is then reported as missing."""
        for name in self._buffers:
            shape = state_dict[prefix + name].shape if prefix + name in state_dict else ()
            self._buffers[name] = torch.zeros(shape, dtype=torch.float64, device=device)

    def __getstate__(self) -> dict[str, Any]:
        # A graph back to the observations can be neither copied nor pickled.
        buffers = {name: value if value is None else value.detach() for name, value in self._buffers.items()}
        return {**super().__getstate__(), "_buffers": buffers}


def assign(module: object, **values: Tensor) -> None:
    """Give a module's tensors these values and shapes. They stay the objects that an optimiser already holds."""
    for name, value in values.items():
        own = getattr(module, name)
        if own.shape == value.shape:
            own.data.copy_(value)
        else:
            with torch.inference_mode(False):
                own.data, own.grad = value.detach().to(own).contiguous().clone(), None


def adopt_shapes(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Before ``state_dict`` is loaded, give the module's own tensors the shapes that they have there."""
    stored = {name: state_dict.get(prefix + name) for name in (*module._parameters, *module._buffers)}
    assign(module, **{name: value for name, value in stored.items() if value is not None})


class Resizable(nn.Module):
    """Its tensors take the shapes of a state dict's."""

    assign = assign

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        adopt_shapes(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
