"""The checked record of the rounds that an agent has played."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.checks import as_tensor, check_rows

_MAX_MAGNITUDE = 1e100
"""Larger values would overflow a variance in float64."""


def _numbers(name: str, value: Any) -> Tensor:
    values = check_rows(name, torch.atleast_1d(as_tensor(name, value))).detach().to("cpu", torch.float64)
    if (largest := values.abs().max()) > _MAX_MAGNITUDE:
        raise ValueError(f"Expected {name} below {_MAX_MAGNITUDE:g} in size, got {largest:g}. Rescale them.")
    return values


class Rounds:
    """Contexts, actions and rewards as the columns of one float64 table, which doubles in size when full."""

    def __init__(self, num_features: int, num_actions: int) -> None:
        self._num_features, self._num_actions = num_features, num_actions
        self._table = np.empty((64, num_features + 2))
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def columns(self) -> tuple[Tensor, Tensor, Tensor]:
        """Copies of the contexts (n×d), the actions (n) and the rewards (n)."""
        table = torch.from_numpy(self._table[: self._count])
        return table[:, :-2].clone(), table[:, -2].long(), table[:, -1].clone()

    def check_contexts(self, context: Any) -> Tensor:
        """Return one context (d) or a batch (n×d) in float64."""
        contexts = _numbers("contexts", context)
        if contexts.dim() > 2 or contexts.shape[-1] != self._num_features:
            raise ValueError(
                f"Expected a context of {self._num_features} features, or a batch of shape n×{self._num_features}, "
                f"got shape {tuple(contexts.shape)}."
            )
        return contexts

    def add(self, context: Any, action: Any, reward: Any) -> None:
        """Append one round or a batch. If any of it is refused, none of it is kept."""
        contexts = torch.atleast_2d(self.check_contexts(context))
        actions, rewards = _numbers("actions", action), _numbers("rewards", reward)
        for name, values in (("action", actions), ("reward", rewards)):
            if values.shape not in ((len(contexts),), (len(contexts), 1)):
                raise ValueError(
                    f"Expected one {name} for each of {len(contexts)} context(s), got shape {tuple(values.shape)}."
                )
        unknown = (actions != actions.round()) | (actions < 0) | (actions >= self._num_actions)
        if unknown.any():
            raise ValueError(
                f"Expected an action from 0 to {self._num_actions - 1}, as select returns, got {actions[unknown][0]:g}."
            )
        end = self._count + len(contexts)
        if end > len(self._table):
            self._table = np.concatenate([self._table[: self._count], np.empty((end, self._table.shape[1]))])
        self._table[self._count : end] = torch.column_stack([contexts, actions, rewards]).numpy()
        self._count = end
