"""A look at the training data, in any form that `fit` takes."""

from copy import copy
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from torch import Tensor

from .._internal.random import seeded
from ..data.rows import Inputs
from ..training.data import as_rows
from ..tuning.search import default_epochs

BATCH_SIZE = 64


@dataclass(frozen=True)
class Sample:
    """Some random rows, and the size of the whole.

    Attributes:
        batches: The rows' inputs, on the CPU. Their shapes may differ, as a loader pads each batch on its own.
        y: The rows' targets.
        all_targets: Those of all rows if they are at hand, and else ``y``.
        epochs: The passes that `fit` gives a fresh network on this much data.
    """

    batches: list[Inputs]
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
            rows.steps, batches, count = ceil(rows.num_rows / rows.batch_size), [], 0
            for batch in rows.subset(torch.randperm(rows.num_rows)[:size]) if rows.splittable else rows:
                batches += [batch.take(slice(i, i + BATCH_SIZE)) for i in range(0, len(batch.y), BATCH_SIZE)]
                if (count := count + len(batch.y)) >= size:
                    break
        if count < 2:
            raise ValueError(f"Expected at least 2 rows of data to choose a prior from, got {count}.")
        if len({batch.y.shape[1:] for batch in batches}) > 1:
            raise ValueError("Expected targets of shape n or n×C. For dense outputs, build a DeepEnsembleGP.")
        y = torch.cat([batch.y for batch in batches])
        targets = y if rows.targets is None else rows.targets.cpu()
        sizes = rows.num_rows, rows.batch_size, rows.splittable, default_epochs(rows)
        return cls([batch.x for batch in batches], y, targets, *sizes)

    def moments(self) -> tuple[Tensor, Tensor]:
        """Each target's mean and variance. A constant one counts as having variance 1."""
        y = self.all_targets.reshape(len(self.all_targets), -1).double()
        mean = y.nanmean(0)
        variance = (y - mean).square().nanmean(0)
        return mean, variance.where(variance > 0, 1.0)
