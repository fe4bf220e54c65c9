"""A trained model with its encoder, likelihood and families: everything between a read table and a prediction."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..distributions import Marginals
from ..likelihoods import as_observation_model
from ..likelihoods.families.family import Family
from ..models import as_method
from ..models.prior_fitting import fit_prior
from ..prediction.classification import ClassificationPrediction, integrate_classes
from ..prior_part.regression import sample_rows
from ..prior_part.remainder_kernel import AdaptiveKernel
from ..variational import Remainder
from .features import STAND_INS, Encoder
from .model import TabularModel
from .targets import likelihood_for, working_values

_CHUNK, _CLASS_POINTS = 256, 1024
_REMAINDER_ROWS, _KERNEL_ROWS, _KERNEL_STEPS = 4096, 256, 15


class Predictor(nn.Module):
    """It works in float64: in float32 a row's result would vary in the last digits with the rows around it."""

    def __init__(self, encoder: Encoder, model: TabularModel, families: list[Family]) -> None:
        super().__init__()
        self.encoder, self.model = encoder, model
        self.likelihood: Any = likelihood_for(families, model.num_outputs)
        self.double().to(model.covar_module.scale.device).eval()

    @property
    def families(self) -> list[Family]:
        """One for each target, or none for classes."""
        return getattr(self.likelihood, "families", [])

    @torch.no_grad()
    def add_remainder(self, features: Tensor, y: np.ndarray) -> None:
        """Fit it to encoded training rows. For counts and gates, the members' mean stands for the targets."""
        strategy, rows = self.model.variational_strategy, sample_rows(len(y), _REMAINDER_ROWS)
        x = features[rows].double()
        values = torch.cat([strategy.member_moments(chunk).mean for chunk in x.split(_CHUNK)])
        known = x.new_tensor(working_values(self.families, y[rows.numpy()]))
        values[:, : known.shape[1]] = known.where(known == known, values[:, : known.shape[1]])
        # The members' own prior grows without limit away from the data, and is slower to evaluate.
        kernel, few = AdaptiveKernel(x.shape[1]).to(x), sample_rows(len(x), _KERNEL_ROWS)
        spread = values.std(0, correction=0).clamp_min(1e-12)
        fit_prior(kernel, x[few], ((values[few] - values.mean(0)) / spread).clamp(-6, 6), steps=_KERNEL_STEPS)
        strategy.remainder = Remainder(kernel)
        strategy.fit_remainder(x, values)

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
