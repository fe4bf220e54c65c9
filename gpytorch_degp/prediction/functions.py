"""Joint draws of f at a prediction's rows, for a posterior whose marginals do not hold the covariance between them."""

import numpy as np
import torch
from torch import Tensor

from .._internal.modes import device_of, evaluating, without_autocast
from .._internal.random import seeded
from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions import Marginals
from ..models import Method


class PriorPartFunctions:
    """A posterior of full rank is drawn from by its model, which must not have changed since the prediction."""

    def __init__(self, method: Method) -> None:
        self._method, self._chunks = method, list[Inputs]()

    def add(self, chunk: Inputs, marginals: Marginals) -> None:
        """Keep the prediction's next rows."""
        if not self._chunks:
            self._first = marginals
        self._chunks.append(_rows.apply(lambda values: values.to("cpu", copy=True), chunk))

    def __call__(self, count: int, random: np.random.Generator) -> Tensor:
        method, device = self._method, device_of(self._method)
        draws = self._first.loc.new_empty(count, sum(map(_rows.count, self._chunks)), self._first.loc.shape[-1])
        with seeded(int(random.integers(2**31))), without_autocast(device), evaluating(method):
            self._check_unchanged(method.scaled_marginals(_rows.move(self._chunks[0], device)))
            functions = method.sample_functions(count)
            for part, chunk in zip(draws.split(list(map(_rows.count, self._chunks)), 1), self._chunks, strict=True):
                part.copy_(functions(_rows.move(chunk, device)))
        return draws

    def _check_unchanged(self, now: Marginals) -> None:
        """The tolerance leaves room for the rounding of another device."""
        before, after = (torch.stack([m.loc[0], m.component_variance.sqrt()]).cpu() for m in (self._first, now))
        if not ((after - before).abs() <= 1e-5 * before.abs() + 1e-3 * before[1]).all():
            raise RuntimeError("The model has changed since this prediction was made. Call predict again.")
