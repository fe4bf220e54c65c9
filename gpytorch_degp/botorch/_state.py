"""Loading a state dict never replaces a model's data, as in BoTorch's own models.

A state dict names the rows that it was fitted to by their hashes. In a model that has other rows it is only a start:
the posterior is rebuilt from the model's own when it is next needed.
"""

import math
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._legacy.botorch_v2 import warn_of_other_rows
from ..data.rows import row_hashes
from ._surrogate import Training
from ._training import train, transformed_data


class Loaded(NamedTuple):
    """A state that was fitted to other ``rows``. If the model lacks some, ``members`` have not seen those."""

    rows: Tensor
    members: list[dict[str, Tensor]] | None


class KeepsItsData(nn.Module):
    """The part of `DEGPModel` that writes and reads state dicts."""

    models: Any
    train_X: Tensor
    train_Y: Tensor
    train_Yvar: Tensor | None
    _loaded: Loaded | None = None
    _training: tuple[Any, ...] | None = None
    """The last fit's `Training`, and then its seed."""

    def _row_keys(self) -> Tensor:
        parts = [part for part in (self.train_X, self.train_Y, self.train_Yvar) if part is not None]
        hashes = row_hashes(torch.cat(parts, -1).double().cpu() + 0.0)  # The sum has no negative zeros.
        return torch.from_numpy(np.sort(np.frombuffer(b"".join(hashes), np.int64)[::4]))

    def _adopt_own_rows(self) -> None:
        if self._loaded is not None and self._training is not None:
            train(self, Training(*self._training[:-1]), self._training[-1], keep_exact_gps=True)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._training is not None and self.train_Y.dim() == 2 and not keep_vars:
            destination[f"{prefix}_rows"] = self._row_keys() if self._loaded is None else self._loaded.rows
            numbers = [math.inf if value is None else value for value in self._training]
            destination[f"{prefix}_training"] = torch.tensor(numbers, dtype=torch.float64)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        _restore_names(state_dict, prefix, self.models)
        rows, numbers = state_dict.pop(f"{prefix}_rows", None), state_dict.pop(f"{prefix}_training", None)
        members = (self._loaded and self._loaded.members) or [output.ensemble.state_dict() for output in self.models]
        self.models = deepcopy(self.models)  # A posterior that was made earlier is computed from them on demand.
        self._loaded = self._training = None
        if rows is not None and numbers is not None:
            stored: list[Any] = [None if number == math.inf else number for number in numbers.tolist()]
            steps, size, kl_weight, lr, _, prior_rows, seed = stored
            self._training = steps and int(steps), int(size), kl_weight, lr, False, int(prior_rows), int(seed)
            if not torch.equal(rows := rows.cpu(), own := self._row_keys()):
                self._loaded = Loaded(rows, None if torch.isin(rows, own).all() else members)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """Take another model's fit. The training data stay this model's, and its posterior follows them."""
        result = super().load_state_dict(state_dict, strict, assign)
        if "_rows" not in state_dict:
            warn_of_other_rows(self.models, lambda: transformed_data(self, learn=False)[0])
        return result


def _restore_names(state_dict: dict[str, Any], prefix: str, outputs: nn.ModuleList) -> None:
    """BoTorch's `ModelList` deletes ``models.i.`` from the keys of its model i wherever it occurs, also within them."""
    for index, output in enumerate(outputs):
        if not any(key.startswith(f"{prefix}models.{index}.") for key in state_dict):
            starts = tuple({prefix + key.partition(".")[0] for key in output.state_dict()})
            for key in [key for key in state_dict if key.startswith(starts)]:
                state_dict[f"{prefix}models.{index}.{key.removeprefix(prefix)}"] = state_dict.pop(key)
