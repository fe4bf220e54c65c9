"""The rows of `fit`, checked against the likelihood, and a sample of them."""

import warnings
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from .._internal import processes
from .._internal.random import seeded
from ..data import rows as _rows
from ..data.batches import Rows
from ..data.rows import Batch, Inputs
from ..data.sampling import present
from ..likelihoods import ObservationModel

_PROBED_ROWS, _SAMPLED_ROWS, _SAMPLED_VALUES = 32, 1000, 2**20


def check_against(observations: ObservationModel, rows: Rows, held_out: Rows | None) -> None:
    """Find bad targets before any weight has changed, where they are all at hand, and give rows their known noise."""
    for part in (rows, held_out):
        if part is not None and part.targets is not None:
            observations.check_targets(part.targets)
        if part is not None and "noise" in part.columns and not observations.takes_known_noise:
            raise ValueError(f"Known noise is for a FixedNoiseGaussianLikelihood, got a {observations.name}.")
    if (noise := observations.training_noise()) is None or observations.surrogate_targets() is not None:
        return
    if "noise" not in rows.columns:
        if rows.size is not None and noise.shape[-1] != rows.size:
            raise ValueError(f"Expected a fixed noise for each of {rows.size} rows, got {noise.shape[-1]}.")
        rows.attach({"noise": noise})
    if held_out is not None and "noise" not in held_out.columns:
        warnings.warn(
            "The validation rows have no noise of their own; using the mean training noise. Pass them as "
            "(x, y, {'noise': variances}).",
            stacklevel=2,
        )


class Sample:
    """What `fit` reads of its rows before it trains. Nothing is read until it is asked for."""

    def __init__(self, rows: Iterable[Batch]) -> None:
        self._rows = rows

    @cached_property
    def x(self) -> Inputs:
        """The inputs of a few rows, which are the same in every process."""
        with seeded(0):
            x = next(iter(self._some(_PROBED_ROWS))).take(slice(_PROBED_ROWS)).x
        return _rows.move(processes.agree(_rows.move(x, torch.device("cpu"))), _rows.first(x).device)

    @cached_property
    def y(self) -> Tensor:
        """The targets of the rows that have a weight: all if they are at hand, and otherwise those of a sample."""
        if isinstance(self._rows, Rows) and self._rows.targets is not None:
            return torch.cat(list(self._rows.each_target()))
        parts: list[Tensor] = []
        with seeded(0):
            for batch in self._some(_SAMPLED_ROWS):
                parts.append(present(batch).y.cpu())
                if sum(map(len, parts)) >= _SAMPLED_ROWS or sum(map(torch.numel, parts)) >= _SAMPLED_VALUES:
                    break
        parts = parts if len({part.shape[1:] for part in parts}) == 1 else [part.flatten() for part in parts]
        return processes.agree(torch.cat(parts))

    def _some(self, count: int) -> Iterable[Batch]:
        return self._rows.sample(count) if isinstance(self._rows, Rows) else self._rows
