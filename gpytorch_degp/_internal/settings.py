"""Plain attributes that change predictions, as entries of the ``state_dict`` that older ones may lack."""

from typing import Any

import torch
from torch import Tensor, nn

from ..formats.state_dict import VERSION

PREFIX = "setting_"
_TEXT_LENGTH = 48


class StoresSettings(nn.Module):
    """Saves each listed attribute that the module has, a number or a short text, under ``setting_<name>``.

    The entries are floating-point tensors of fixed shapes, so code that averages or converts state dicts works.
    """

    _adopted_settings: tuple[str, ...] = ()
    """These take the stored value on loading."""
    _checked_settings: tuple[str, ...] = ()
    """These are part of how the module was built, so a different stored value is an error."""

    def _stored_settings(self) -> list[str]:
        return [name for name in (*self._adopted_settings, *self._checked_settings) if hasattr(self, name)]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:  # Tracing and export ask for the variables, and expect only parameters and buffers.
            destination.update({prefix + PREFIX + n: _encode(getattr(self, n)) for n in self._stored_settings()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in self._stored_settings():
            if (stored := state_dict.pop(prefix + PREFIX + name, None)) is None:
                continue
            own = getattr(self, name)
            value = _decode(stored, own)
            if name in self._adopted_settings:
                setattr(self, name, value)
            elif value != _decode(_encode(own), own):
                raise ValueError(
                    f"Expected the state of a {type(self).__name__} with {name.replace('_', ' ').strip()} {own}, "
                    f"got one saved with {value}. Build the model as it was built then."
                )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """The mark by which `state_from_pickle` knows that today's classes can read a pickle."""
        return {**super().__getstate__(), "_state_version": VERSION}


def _encode(value: float | str) -> Tensor:
    numbers = list(value.encode()[:_TEXT_LENGTH].ljust(_TEXT_LENGTH)) if isinstance(value, str) else float(value)
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


def _decode(stored: Tensor, like: float | str) -> float | str:
    if isinstance(like, str):
        return bytes(stored.round().long().tolist()).decode(errors="replace").rstrip()
    return type(like)(round(stored.item())) if isinstance(like, int) else stored.item()
