"""What a model remembers of its training, so that it is never calibrated on rows that its weights have seen."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._internal.settings import StoresSettings
from ..data.rows import Inputs, row_keys
from ..formats.state_dict import upgrade_record

_MAX_FIRST_BYTES = 2**28


class _FirstWeights(dict[str, Tensor]):
    """Never changed, so copies of a model share them."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FirstWeights":
        return self


class TrainingRecord(StoresSettings):
    """The part of a model that holds its calibration, and the facts on which that depends.

    Attributes:
        variance_scale: Multiplies the posterior's variance in predictions. `calibrate` sets it.
        trained: Whether the weights have been trained, by `fit`, in a loop of the user's, or before they were saved.
        seen_rows: A hash of each row that they were trained on, or None if that is not known.
        steps: The length of the latest `fit` in this process, by which `distill` sizes its own, or 0.
        familiarity: What `fit` has learned for ``prediction.familiarity``. It lapses with the calibration.
    """

    _adopted_settings: tuple[str, ...] = ("trained", "calibrated")
    variance_scale: Tensor
    trained = False
    calibrated = False
    steps = 0
    seen_rows: Tensor | None = None
    familiarity: dict[str, Tensor] | None = None
    _first_weights: _FirstWeights | None = None

    def _learner(self) -> nn.Module:
        """The module whose weights are meant."""
        return self

    def _learned(self) -> Iterator[tuple[str, Tensor]]:
        root = self._learner()
        yield from ((name, p) for name, p in root.named_parameters() if p.requires_grad)
        for prefix, module in root.named_modules():
            if isinstance(module, nn.modules.batchnorm._NormBase):
                yield from module.named_buffers(prefix, recurse=False)

    def keep_first_weights(self) -> None:
        """Remember the present weights for `restart`, unless they have been trained."""
        if self.trained:
            return
        learned = dict(self._learned())
        usable = not any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in learned.values())
        self._first_weights = None
        if usable and sum(tensor.nbytes for tensor in learned.values()) <= _MAX_FIRST_BYTES:
            self._first_weights = _FirstWeights({k: v.detach().to("cpu", copy=True) for k, v in learned.items()})

    def note_training(self) -> None:
        """The weights are about to change, on rows that are not known here. Their calibration lapses."""
        self.keep_first_weights()
        if self.calibrated:
            self.variance_scale.fill_(1)
        self.trained, self.calibrated, self.seen_rows, self.familiarity = True, False, None, None

    @property
    def has_first_weights(self) -> bool:
        first = self._first_weights
        return first is not None and all(k in first and first[k].shape == v.shape for k, v in self._learned())

    @torch.no_grad()
    def restart(self) -> None:
        """Go back to the weights that the model had before it was trained."""
        assert self._first_weights is not None
        for name, tensor in self._learned():
            tensor.copy_(self._first_weights[name])
        self.trained, self.seen_rows = False, None

    def share_seen(self, x: Inputs) -> float:
        """The share of these rows that the weights are known to have been trained on."""
        return 0.0 if self.seen_rows is None else torch.isin(row_keys(x), self.seen_rows).double().mean().item()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:  # Tracing and export ask for the variables, and expect only parameters and buffers.
            return
        destination.update({f"{prefix}familiarity.{name}": values for name, values in (self.familiarity or {}).items()})
        if self.seen_rows is not None:
            destination[f"{prefix}seen_rows"] = self.seen_rows

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        upgrade_record(state_dict, prefix, metadata)
        if f"{prefix}variance_scale" in state_dict:
            if self._learner() is self:  # Another module has to say so before it loads its own weights.
                self.keep_first_weights()
            start = f"{prefix}familiarity."
            names = [key.removeprefix(start) for key in state_dict if key.startswith(start)]
            self.familiarity = {name: state_dict.pop(start + name).to("cpu", copy=True) for name in names} or None
            seen = state_dict.pop(f"{prefix}seen_rows", None)
            self.seen_rows = None if seen is None or seen.is_floating_point() else seen.cpu()  # A cast spoils hashes.
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
