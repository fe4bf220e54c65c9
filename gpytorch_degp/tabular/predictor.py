"""A trained model with its encoder, likelihood and families: everything between a read table and a prediction."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..distributions import Marginals
from ..likelihoods import as_observation_model
from ..likelihoods.families.family import Family
from ..models import Method, as_method
from ..prediction.classification import ClassificationPrediction, integrate_classes, rows_at_once
from .features import Encoder
from .model import TabularModel
from .prior_part import TablePriorPart
from .targets import likelihood_for
from .unfamiliar import Unfamiliar, Versions

CHUNK = 256
"""Rows that go through the members at once."""
_CLASS_POINTS = 1024


class Terms(NamedTuple):
    """The independent parts of the posterior at n rows. All but the first are n×O.

    Attributes:
        members: Their posterior, averaged over the stand-ins for a row's novel cells.
        novel: The variance that those stand-ins add.
        shift: What the prior part adds to the mean.
        effects: The variance of its linear model and its levels.
        far: That of its far field.
    """

    members: Marginals
    novel: Tensor
    shift: Tensor
    effects: Tensor
    far: Tensor


class Predictor(Method):
    """It works in float64: in float32 a row's result would vary in the last digits with the rows around it."""

    def __init__(self, encoder: Encoder, model: TabularModel, families: list[Family]) -> None:
        super().__init__()
        self.encoder, self.model = encoder, model
        self.likelihood: Any = likelihood_for(families, model.num_outputs)
        self.prior_part: TablePriorPart | None = None
        self.unfamiliar: Unfamiliar | None = None
        self.double().to(model.covar_module.scale.device).eval()

    @property
    def families(self) -> list[Family]:
        """One for each target, or none for classes."""
        return self.likelihood.families if self.model.regression else []

    def marginals(self, x: Tensor) -> Marginals:
        """The calibrated posterior at rows of a read table."""
        members, novel, shift, effects, far = self.terms(x, Versions.of(self.encoder, x))
        assert members.diag is not None
        return replace(members, loc=members.loc + shift, diag=members.diag + novel + effects + far)

    def terms(self, x: Tensor, versions: Versions) -> Terms:
        members, novel = self._members(versions)
        shift = effects = far = torch.zeros_like(novel)
        if self.prior_part is not None:
            shift, effects = self.prior_part(x, versions.mean(versions.features))
            if self.unfamiliar is not None:
                far = self.prior_part.far_field(self.unfamiliar.excess(versions))
        return Terms(members, novel, shift, effects, far)

    def _members(self, versions: Versions) -> tuple[Marginals, Tensor]:
        """The mean of each row's versions, and the variance that their spread about it stands for."""
        each = as_method(self.model).scaled_marginals(versions.features)
        assert each.root is not None
        novel, index = versions.novel, versions.places
        if not torch.compiler.is_exporting() and not novel.any():
            return each, torch.zeros_like(each.loc[0])
        merged = each.map_rows(lambda values, dim: versions.mean(values.movedim(dim, 0)).movedim(0, dim))
        novel = novel.index_fill(1, self.columns_with_effects, False)  # Those have the variance of a new level.
        spread = self.encoder.widening(novel) * each.loc[0][index].var(1, correction=0)
        return merged, spread + each.root[index].var(1, correction=0).sum(-1)

    @property
    def columns_with_effects(self) -> Tensor:
        """The positions of the columns whose levels have random effects."""
        columns = self.encoder.categories[self.encoder.averaged]
        return columns[:0] if self.prior_part is None else columns

    def count_unreadable(self, x: np.ndarray) -> int:
        """How many rows have a cell that only a fresh fit can learn from. A level with a random effect is none."""
        known = self.as_tensor(x)
        known[:, self.columns_with_effects] = self.encoder.stand_ins[0, self.columns_with_effects]
        return int(self.encoder.changed_rows(known.cpu().numpy()).sum())

    def features(self, x: Tensor) -> Tensor:
        """With the average of the stand-ins for a novel cell."""
        parts = (Versions.of(self.encoder, chunk) for chunk in x.split(CHUNK))
        return torch.cat([part.mean(part.features) for part in parts])

    def familiarity_of(self, x: Tensor) -> Tensor:
        if self.unfamiliar is None:
            raise ValueError(
                "familiarity compares a row with the training rows, and the release that pickled this estimator kept "
                "no summary of them. Call fit again."
            )
        return self.unfamiliar(Versions.of(self.encoder, x))

    @torch.no_grad()
    def familiarities(self, x: np.ndarray) -> np.ndarray:
        return torch.cat([self.familiarity_of(chunk) for chunk in self.as_tensor(x).split(CHUNK)]).cpu().numpy()

    def classes(self, marginals: Marginals) -> ClassificationPrediction:
        integrate = partial(integrate_classes, as_observation_model(self.likelihood), num_samples=_CLASS_POINTS)
        size = rows_at_once(marginals, _CLASS_POINTS)
        log_probs, entropy = torch.empty_like(marginals.loc[0]), torch.empty_like(marginals.loc[0, :, 0])
        for start in range(0, len(entropy), size):
            rows = slice(start, start + size)
            log_probs[rows], entropy[rows] = integrate(marginals[rows])
        return ClassificationPrediction(log_probs, entropy)

    def as_tensor(self, x: np.ndarray) -> Tensor:
        return torch.tensor(x, device=self.encoder.center.device)

    @torch.no_grad()
    def in_chunks(self, x: np.ndarray) -> Iterator[Marginals]:
        for start in range(0, len(x), CHUNK):
            yield self.marginals(self.as_tensor(x[start : start + CHUNK]))
