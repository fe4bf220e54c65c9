"""A trained model with its encoder, likelihood and families: everything between a read table and a prediction."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..distributions import Marginals
from ..likelihoods import HeteroscedasticLikelihood, TemperedSoftmaxLikelihood, as_observation_model
from ..models import as_method
from ..prediction.classification import ClassificationPrediction, integrate_classes
from ._families import Family
from ._features import STAND_INS, Encoder
from ._model import TabularModel

_CHUNK, _CLASS_POINTS = 256, 1024


class Predictor(nn.Module):
    """It works in float64: in float32 a row's result would vary in the last digits with the rows around it."""

    def __init__(self, encoder: Encoder, model: TabularModel, families: list[Family]) -> None:
        super().__init__()
        self.encoder, self.model, self.families = encoder, model, families
        self.likelihood: Any = (
            HeteroscedasticLikelihood(model.num_outputs, heavy_tails=True)
            if model.regression
            else TemperedSoftmaxLikelihood(model.num_outputs, num_samples=32)
        )
        self.double().to(model.covar_module.scale.device).eval()

    def marginals(self, x: Tensor) -> Marginals:
        """The posterior at rows of a read table. A novel cell could be any value that its column had in training."""
        method, novel = as_method(self.model), self.encoder.novel(x)
        if not torch.compiler.is_exporting() and not novel.any():
            return method.scaled_marginals(self.encoder(x))
        return _merge(method.scaled_marginals(self._versions(x, novel).flatten(0, 1)), self.encoder.widening(novel))

    def classes(self, marginals: Marginals) -> ClassificationPrediction:
        return ClassificationPrediction(
            *integrate_classes(as_observation_model(self.likelihood), marginals, _CLASS_POINTS)
        )

    def linear_outputs(self, x: Tensor) -> Tensor:
        return self.model.ensemble.linear_outputs(self._versions(x, self.encoder.novel(x)).mean(1))

    def _versions(self, x: Tensor, novel: Tensor) -> Tensor:
        """The features of each row with each set of stand-ins in its novel cells, n×V×d."""
        rows = torch.where(novel.unsqueeze(1), self.encoder.stand_ins, x.unsqueeze(1))
        return self.encoder(rows.flatten(0, 1)).unflatten(0, (-1, STAND_INS))

    @torch.no_grad()
    def in_chunks(self, x: np.ndarray) -> Iterator[Marginals]:
        for start in range(0, len(x), _CHUNK):
            yield self.marginals(torch.tensor(x[start : start + _CHUNK], device=self.encoder.center.device))


def _merge(versions: Marginals, widening: Tensor) -> Marginals:
    """For each row, one posterior with the mean of its versions, and their spread about it added to its variance."""
    assert versions.root is not None and versions.diag is not None
    loc, root, diag = (part.unflatten(0, (-1, STAND_INS)) for part in (versions.loc[0], versions.root, versions.diag))
    spread = widening * loc.var(1, correction=0) + root.var(1, correction=0).sum(-1)
    log_noise = None if versions.log_noise is None else versions.log_noise.unflatten(1, (-1, STAND_INS)).mean(2)
    return Marginals(loc.mean(1).unsqueeze(0), root.mean(1), diag.mean(1) + spread, log_noise)
