"""A look at the training data, in any form that `fit` takes."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import torch
from torch import Tensor

from .._internal.random import seeded
from .._internal.scaling import Scaling
from ..data.batches import Rows
from ..data.rows import Batch, Inputs
from ..data.sampling import present
from ..data.sources import as_rows
from ..models.method import TrainingSet
from ..training.search import default_epochs

BATCH_SIZE = 64


def in_random_order(rows: TrainingSet, size: int | None = None) -> Iterator[Batch]:
    """Small batches of the rows that have a weight, or of about ``size`` of them. A stream keeps its own order."""
    if isinstance(rows, Rows) and rows.splittable:
        order = torch.randperm(rows.num_rows, generator=torch.Generator().manual_seed(0), device="cpu")
        rows = rows.subset(order[:size])
    count = 0
    for batch in map(present, rows):
        yield from (batch.take(slice(start, start + BATCH_SIZE)) for start in range(0, len(batch.y), BATCH_SIZE))
        if size is not None and (count := count + len(batch.y)) >= size:
            return


@dataclass(frozen=True)
class Sample:
    """Some random rows, and the size of the whole.

    Attributes:
        labelled: The rows, on the CPU. The batches' shapes may differ, as a loader pads each on its own.
        y: Their targets, with one for each token if the tokens have them.
        all_targets: Those of all rows if they are at hand, and else ``y``.
        epochs: The passes that `fit` gives a fresh network on this much data.
    """

    labelled: list[Batch]
    y: Tensor
    all_targets: Tensor
    num_rows: int
    batch_size: int
    splittable: bool
    epochs: int

    @classmethod
    def of(cls, data: Any, size: int) -> "Sample":
        with seeded(0):
            rows = copy(as_rows(data, BATCH_SIZE, torch.device("cpu")))
            rows.steps, batches = ceil(rows.num_rows / rows.batch_size), list(in_random_order(rows, size))
        if (count := sum(len(batch.y) for batch in batches)) < 2:
            raise ValueError(f"Expected at least 2 rows of data to choose a prior from, got {count}.")
        ragged = len({batch.y.shape[1:] for batch in batches}) > 1
        y = torch.cat([batch.y.flatten() if ragged else batch.y for batch in batches])
        targets, weights = y if rows.targets is None else rows.targets.cpu(), rows.columns.get("sample_weight")
        if rows.targets is not None and weights is not None:
            targets = targets[weights > 0]
        return cls(batches, y, targets, rows.num_rows, rows.batch_size, rows.splittable, default_epochs(rows))

    @property
    def batches(self) -> list[Inputs]:
        return [batch.x for batch in self.labelled]

    def labels_tokens(self, outputs: Tensor) -> bool:
        """Whether there is a class for each position of these outputs (n×T×…) on the first rows."""
        y = self.labelled[0].y
        return outputs.dim() == 3 and y.dim() == 2 and y.shape[1] == outputs.shape[1] and not y.is_floating_point()

    def by_token(self) -> "Sample":
        return replace(self, y=self.y.flatten(), all_targets=self.all_targets.flatten())

    def check_alike(self) -> None:
        if len(self.y) != sum(len(batch.y) for batch in self.labelled):
            raise ValueError("Expected targets of shape n or n×C. For dense outputs, build a DeepEnsembleGP.")

    def moments(self) -> tuple[Tensor, Tensor]:
        """Each target's mean and variance. A constant one counts as varying by its own size, or by 1 if that is 0."""
        scaling = Scaling.of(self.all_targets.reshape(len(self.all_targets), -1), robust=False)
        return torch.from_numpy(scaling.center), torch.from_numpy(scaling.scale).square()
