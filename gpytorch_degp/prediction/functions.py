"""Joint draws of f at a prediction's rows, for a posterior whose marginals do not hold the covariance between them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.modes import device_of, evaluating
from .._internal.random import seeded
from ..data import rows as _rows
from ..data.rows import Inputs
from ..models import Method


class PriorPartFunctions:
    """The prior's own part is of full rank, so its draws come from the model, which must not have changed since.

    Attributes:
        chunks: The prediction's inputs. Add each with `note`.
    """

    def __init__(self, method: Method) -> None:
        self._method, self.chunks = method, list[Inputs]()
        self._first = torch.empty(0)

    @classmethod
    def of(cls, method: Method) -> "PriorPartFunctions | None":
        return cls(method) if getattr(method.record, "has_prior_part", False) else None

    def note(self, chunk: Inputs) -> None:
        self.chunks.append(_rows.apply(lambda values: values.to("cpu", copy=True), chunk))
        if len(self.chunks) == 1:
            self._first = self._state()

    def _state(self) -> Tensor:
        first = self._method.scaled_marginals(_rows.move(_rows.take(self.chunks[0], slice(2)), device_of(self._method)))
        return torch.stack([first.loc[0], first.component_variance])

    def __call__(self, count: int, random: np.random.Generator) -> Tensor:
        method, parts = self._method, []
        strategy: Any = method.record
        with seeded(int(random.integers(2**31))), evaluating(method):
            if not torch.allclose(self._state(), self._first, rtol=1e-4, atol=0):
                raise RuntimeError("The model has changed since this prediction was made. Call predict again.")
            functions = strategy.sample_functions(count)
            for chunk in self.chunks:
                parts.append(functions(_rows.move(chunk, device_of(method))))
        return torch.cat(parts, 1)
