"""How unlike the training rows a table's row is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..data.sampling import sample_rows
from ..prediction.familiarity import Familiarity, Novelty
from .features import STAND_INS, Encoder

_INDICATOR_WEIGHT = 0.6  # Another level is then about as far as one standard deviation of a number.
_MAX_ROWS, _MAX_HELD_OUT, _MAX_CENTERS = 4096, 1000, 256
_WAVES = 64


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
    """The `Familiarity` of a table's rows. Its scores are the novelty, the nearest cluster's distance and novel cells.

    Attributes:
        weights: Of the features. Those that were learned from targets have none.
        usual: The novelty above which a row has an `excess`.
    """

    weights: Tensor
    usual: Tensor

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.familiarity = Familiarity()
        self.register_buffer("weights", torch.zeros(num_features, dtype=torch.float64))
        self.register_buffer("usual", self.weights.new_zeros(()))

    @torch.no_grad()
    def fit(
        self, encoder: Encoder, x: Tensor, splits: Sequence[tuple[Encoder, np.ndarray, np.ndarray]], usual_share: float
    ) -> None:
        """Learn the rows ``x``. The last split is the encoder's own, and each is (encoder, training, held out).

        The ordinary rows are the held-out ones, scored against their own split, or if there are none the training rows.
        ``usual_share`` of them get no `excess`.
        """
        self.weights.fill_(_INDICATOR_WEIGHT)[: encoder.num_continuous] = 0
        self.weights[: len(encoder.numbers)] = 1
        if not any(len(held_out) for *_, held_out in splits):
            training = x[splits[-1][1]]
            alone = encoder.slots(training).flatten().bincount(minlength=len(encoder.seen)) == 1
            rows = training[sample_rows(len(training), _MAX_ROWS)]
            novel_if_left_out = alone[encoder.slots(rows)].sum(1, keepdim=True)
            self.familiarity.fit(encoder(rows) * self.weights, novel_if_left_out, None, _MAX_CENTERS, nearest=True)
        else:
            scores = []
            for own, trained, held_out in splits:
                sampled = x[trained[sample_rows(len(trained), _MAX_ROWS).numpy()]]
                self.familiarity.novelty.fit(own(sampled) * self.weights, _MAX_CENTERS)
                ordinary = x[held_out[sample_rows(len(held_out), _MAX_HELD_OUT).numpy()]]
                self.familiarity.undamping = undamping = self.familiarity.novelty.undamping()
                scores += [self._scores(Versions.of(own, chunk)) for chunk in ordinary.split(256) if len(chunk)]
            self.familiarity.fit(None, torch.cat(scores)).undamping = undamping
        self.usual.copy_(self.familiarity.scores[0].quantile(usual_share))

    def forward(self, versions: Versions) -> Tensor:
        return self.familiarity(None, self._scores(versions))

    def excess(self, versions: Versions) -> Tensor:
        """By how many times the usual novelty each row's exceeds it, or 0, n×1."""
        return self._excess(self.familiarity.novelty(versions.features * self.weights)[versions.places].amin(1))

    def excess_in_fold(self, training: Tensor, held_out: Tensor) -> Tensor:
        """The `excess` of a fold's held-out rows beside its own training rows, from the features of both."""
        return self._excess(Novelty().fit(training * self.weights, _MAX_CENTERS)(held_out * self.weights))

    def _excess(self, novelty: Tensor) -> Tensor:
        return (novelty.unsqueeze(1) / self.usual - 1).clamp_min(0)

    def waves(self, features: Tensor) -> Tensor:
        """Features of unit length, n×K. With normal weights they give functions that vary over the rows' own spread."""
        frequencies = torch.randn(len(self.weights), _WAVES, generator=torch.Generator().manual_seed(0), device="cpu")
        phases = self.familiarity.novelty.scaled(features * self.weights) @ frequencies.to(features)
        return torch.cat([phases.cos(), phases.sin()], -1) / math.sqrt(_WAVES)

    def _scores(self, versions: Versions) -> Tensor:
        found = self.familiarity.novelty.scores(versions.features * self.weights, self.familiarity.undamping)
        least = [score[versions.places].amin(1) for score in found]
        return torch.stack([*least, versions.novel.sum(1).to(least[0])], 1)
