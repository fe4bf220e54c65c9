"""The variance that `fit` adds past the ends of a series, as a term of q."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..gp.drift import growth, growth_features
from ..gp.process import Process


class Drift(NamedTuple):
    """Stored as one vector, of these four in turn.

    Attributes:
        column: Which of the prior's inputs is the time.
        low: Its least value in training.
        high: Its greatest.
        rate: Each output's r.
    """

    column: Tensor
    low: Tensor
    high: Tensor
    rate: Tensor

    @classmethod
    def of(cls, stored: Tensor) -> "Drift":
        return cls(*stored.double().split([1, 1, 1, len(stored) - 3]))

    def distances(self, rows: Tensor) -> Tensor:
        """How far …×n×d rows lie before the data and after them, as shares of their span, …×n×2."""
        time = rows.index_select(-1, self.column.long()).double()
        return (torch.cat([self.low - time, time - self.high], -1) / (self.high - self.low)).clamp(0, 1e6)

    def variance(self, rows: Tensor) -> Tensor:
        """…×n×C."""
        return self.rate * growth(self.distances(rows)).sum(-1, keepdim=True)

    def added_to(self, q: Process) -> Process:
        """All rows on one side of the data share the drift, so it does not average out in their sum."""
        features = growth_features(self.distances(q.rows)).flatten(-2)
        if q.explained.shape[-2] == q.rows.shape[-2]:
            features = features.unsqueeze(-3) * self.rate.sqrt()[:, None, None]
        else:  # A multitask kernel interleaves the outputs.
            features = features[..., None, :, None, None, :] * self.rate.sqrt().diag().unsqueeze(-1)
            features = features.flatten(-2).flatten(-3, -2)
        if q.carried is not None:
            features = torch.cat([q.carried.expand(*features.shape[:-1], -1), features], -1)
        return replace(q, own_variance=q.own_variance + self.variance(q.rows), carried=features)
