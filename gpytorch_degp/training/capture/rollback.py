"""What a training step changes, so that it can be undone, and what a recording of it takes for granted."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def settings_of(module: nn.Module) -> tuple[Any, ...]:
    """A module's own plain attributes, such as its mode, a dropout rate or α."""
    return tuple(item for item in vars(module).items() if isinstance(item[1], int | float | str | torch.dtype))


class StepState:
    """One saved copy of the trained weights, the buffers, the optimisers' state and the device's random state."""

    def __init__(self, modules: nn.Module, optimizers: Sequence[Optimizer], device: torch.device) -> None:
        self._modules, self._optimizers, self._device = modules, optimizers, device
        self._tensors: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._entries: list[dict[Any, dict[str, Any]]] = []
        self._random: Tensor | None = None

    def _optimizer_values(self) -> list[Any]:
        return [v for optimizer in self._optimizers for entry in optimizer.state.values() for v in entry.values()]

    def _changing(self) -> list[Tensor]:
        trained = (parameter for parameter in self._modules.parameters() if parameter.requires_grad)
        values = (*trained, *self._modules.buffers(), *self._optimizer_values())
        return [value for value in values if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)]

    def constants(self) -> list[Any]:
        """Where the tensors are, and the Python values beside them."""
        numbers = [value for value in self._optimizer_values() if isinstance(value, int | float)]
        return [*(t.data_ptr() for t in self._changing()), *map(settings_of, self._modules.modules()), *numbers]

    @torch.no_grad()
    def save(self) -> None:
        tensors = self._changing()
        if list(map(id, tensors)) != list(map(id, self._tensors)):
            self._tensors, self._copies = tensors, [torch.empty_like(tensor) for tensor in tensors]
        for copy, tensor in zip(self._copies, tensors, strict=True):
            copy.copy_(tensor)
        self._entries = [{p: dict(entry) for p, entry in optimizer.state.items()} for optimizer in self._optimizers]
        self._random = self._random_state()

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            tensor.copy_(copy)
        for optimizer, entries in zip(self._optimizers, self._entries, strict=True):
            optimizer.state.clear()
            optimizer.state.update({parameter: dict(entry) for parameter, entry in entries.items()})
        self._set_random_state(self._random)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Restore the copy. After the block the random numbers go on from where they were before it."""
        latest = self._random_state()
        self.restore()
        try:
            yield
        finally:
            self._set_random_state(latest)

    def _random_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else torch.get_rng_state()

    def _set_random_state(self, state: Any) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_rng_state(state, self._device)
        else:
            torch.set_rng_state(state)
