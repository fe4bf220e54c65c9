"""How unlike the training rows a table's row is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..data.sampling import sample_rows
from ..prediction.novelty import Familiarity, Novelty
from .features import STAND_INS, Encoder

_INDICATOR_WEIGHT = 0.6  # Another level is then about as far as one standard deviation of a number.
_USUAL = 0.95  # The share of ordinary rows that have no excess.
_MAX_ROWS = 4096


class Versions(NamedTuple):
    """Rows' features, where a novel cell could be any value that its column had in training.

    Attributes:
        features: Of the distinct versions.
        places: The position among them of each row with each set of stand-ins, n×V.
        novel: The novel cells.
    """

    features: Tensor
    places: Tensor
    novel: Tensor

    @classmethod
    def of(cls, encoder: Encoder, x: Tensor) -> "Versions":
        novel = encoder.novel(x)
        if torch.compiler.is_exporting():
            rows = torch.where(novel.unsqueeze(1), encoder.stand_ins, x.unsqueeze(1)).flatten(0, 1)
            return cls(encoder(rows), torch.arange(rows.shape[0]).view(-1, STAND_INS), novel)
        needed = novel.any(1, keepdim=True) | (torch.arange(STAND_INS, device=x.device) == 0)
        row, version = needed.nonzero().T
        rows = torch.where(novel[row], encoder.stand_ins[version], x[row])
        return cls(encoder(rows), needed.flatten().cumsum(0).view(needed.shape) - 1, novel)

    def mean(self, values: Tensor) -> Tensor:
        return values[self.places].mean(1)


class Unfamiliar(nn.Module):
    """A row has two scores: the prior's variance given the training rows, and its number of novel cells.

    Attributes:
        weights: Of the features. Those that were learned from targets have none.
        usual: The variance that few ordinary rows exceed.
    """

    weights: Tensor
    usual: Tensor

    def __init__(self, num_features: int, keep_rows: bool = True) -> None:
        super().__init__()
        self.novelty, self.ranks = Novelty(keep_rows=keep_rows), Familiarity()
        self.register_buffer("weights", torch.zeros(num_features, dtype=torch.float64))
        self.register_buffer("usual", self.weights.new_zeros(()))

    def fit(self, encoder: Encoder, x: Tensor, splits: Sequence[tuple[Encoder, np.ndarray, np.ndarray]]) -> None:
        """Learn the rows ``x``. The last split is the encoder's own, and each is (encoder, training, held out).

        The ordinary rows are the held-out ones, scored against their own split. If there are none, each training row is
        scored against all others.
        """
        self.weights.fill_(_INDICATOR_WEIGHT)[: encoder.num_continuous] = 0
        self.weights[: len(encoder.numbers)] = 1
        ordinary = []
        for own, training, held_out in splits:
            rows = x[training[sample_rows(len(training), _MAX_ROWS).numpy()]]
            left_out = self.novelty.fit(own(rows) * self.weights)
            chunks = x[held_out[sample_rows(len(held_out), _MAX_ROWS // 2).numpy()]].split(256) if len(held_out) else ()
            ordinary += [self._scores(Versions.of(own, chunk)) for chunk in chunks]
        if not ordinary:
            alone = encoder.slots(x[training]).flatten().bincount(minlength=len(encoder.seen)) == 1
            rows = rows[self.novelty.scored(len(rows))]
            ordinary = [torch.stack([left_out, (alone | ~encoder.seen)[encoder.slots(rows)].sum(1)], 1)]
        self.ranks.fit(scores := torch.cat(ordinary))
        self.usual.copy_(scores[:, 0].quantile(_USUAL))

    def familiarity(self, versions: Versions) -> Tensor:
        return self.ranks(self._scores(versions))

    def excess(self, versions: Versions) -> Tensor:
        """By how many times the usual variance each row's exceeds it, or 0."""
        return (self._scores(versions)[:, 0] / self.usual - 1).clamp_min(0)

    def waves(self, features: Tensor) -> Tensor:
        return self.novelty.waves(features * self.weights)

    def _scores(self, versions: Versions) -> Tensor:
        variance = self.novelty(versions.features * self.weights)[versions.places].amin(1)
        return torch.stack([variance, versions.novel.sum(1).to(variance)], 1)
