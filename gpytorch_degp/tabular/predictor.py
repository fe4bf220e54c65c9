"""A trained model with its encoder, likelihood and families: everything between a read table and a prediction."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.sampling import sample_rows
from ..distributions import Marginals
from ..gp.adaptive_kernel import AdaptiveKernel
from ..gp.prior_fitting import fit_prior
from ..likelihoods import as_observation_model
from ..likelihoods.families.family import Family
from ..models import as_method
from ..prediction.classification import ClassificationPrediction, integrate_classes, rows_at_once
from ..variational import Remainder
from .features import Encoder
from .model import TabularModel
from .own_part import OwnPart
from .targets import likelihood_for, working_values
from .unfamiliar import Unfamiliar, Versions

_CHUNK, _CLASS_POINTS = 256, 1024
_REMAINDER_ROWS, _KERNEL_ROWS, _KERNEL_STEPS = 4096, 256, 15


class Predictor(nn.Module):
    """It works in float64: in float32 a row's result would vary in the last digits with the rows around it."""

    def __init__(self, encoder: Encoder, model: TabularModel, families: list[Family]) -> None:
        super().__init__()
        self.encoder, self.model = encoder, model
        self.likelihood: Any = likelihood_for(families, model.num_outputs)
        self.own_part: OwnPart | None = None
        self.unfamiliar: Unfamiliar | None = None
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
        """The posterior at rows of a read table."""
        members, shift, variance = self.terms(x)
        assert members.diag is not None
        return replace(members, loc=members.loc + shift, diag=members.diag + variance)

    def terms(self, x: Tensor) -> tuple[Marginals, Tensor, Tensor]:
        """The members' posterior, and what the prior's own part adds to its mean and to its variance."""
        versions = Versions.of(self.encoder, x)
        members, spread = self._members(versions)
        assert members.diag is not None
        shift = variance = torch.zeros_like(spread)
        if self.own_part is not None:
            shift, variance = self.own_part(self.encoder, x, versions.mean(versions.features))
        if self.own_part is not None and self.unfamiliar is not None:
            variance = variance + self._far_spread(versions).square()
        return replace(members, diag=members.diag + spread), shift, variance

    def _members(self, versions: Versions) -> tuple[Marginals, Tensor]:
        """The mean of each row's versions, and the variance that their spread about it stands for."""
        each = as_method(self.model).scaled_marginals(versions.features)
        assert each.root is not None
        novel, index = versions.novel, versions.places
        if not torch.compiler.is_exporting() and not novel.any():
            return each, torch.zeros_like(each.loc[0])
        merged = each.map_rows(lambda values, dim: versions.mean(values.movedim(dim, 0)).movedim(0, dim))
        if self.own_part is not None:  # It has the variance of a new level, in the columns with many.
            novel = novel.index_fill(1, self.encoder.categories[self.encoder.averaged], False)
        spread = self.encoder.widening(novel) * each.loc[0][index].var(1, correction=0)
        return merged, spread + each.root[index].var(1, correction=0).sum(-1)

    def _far_spread(self, versions: Versions) -> Tensor:
        assert self.own_part is not None and self.unfamiliar is not None
        return self.own_part.far_spread(self.unfamiliar.excess(versions))

    @torch.no_grad()
    def draw(self, x: np.ndarray, count: int, generator: np.random.Generator) -> Tensor:
        """``count`` functions at all these rows, count×n×O. Each row's draws follow its `marginals`."""

        def normal(*shape: int) -> Tensor:
            return rows.new_tensor(generator.standard_normal((*shape, count)))

        rows = self.as_tensor(x)
        versions = [Versions.of(self.encoder, chunk) for chunk in rows.split(_CHUNK)]
        parts = [self._members(part) for part in versions]
        members, spread = Marginals.concatenate([part[0] for part in parts]), torch.cat([part[1] for part in parts])
        assert members.root is not None and members.diag is not None
        draws = members.root @ normal(members.root.shape[-1]) + members.loc[0].unsqueeze(-1)
        draws += members.diag.sqrt().unsqueeze(-1) * normal(*spread.shape)
        if spread.any():
            sources = self._sources(rows)
            draws += spread.sqrt().unsqueeze(-1) * normal(int(sources.max()) + 1, spread.shape[1])[sources]
        if self.own_part is not None:
            assert self.unfamiliar is not None
            features = torch.cat([part.mean(part.features) for part in versions])
            waves, far = self.unfamiliar.waves(features), torch.cat([self._far_spread(part) for part in versions])
            draws += self.own_part.draw(self.encoder, rows, features, normal)
            draws += far.unsqueeze(-1) * (waves @ normal(far.shape[1], waves.shape[1])).transpose(0, 1)
        return draws.permute(2, 0, 1)

    def _sources(self, x: Tensor) -> Tensor:
        """A number that rows with the same new levels share. What a gap in a number hides differs from row to row."""
        novel = self.encoder.novel(x)[:, self.encoder.categories]
        codes = torch.where(novel, x[:, self.encoder.categories].nan_to_num(-2), -3)
        own = torch.arange(len(x), device=x.device) * ~novel.any(1)
        return torch.column_stack([codes, own]).unique(dim=0, return_inverse=True)[1]

    def features(self, x: Tensor) -> Tensor:
        """With the average of the stand-ins for a novel cell."""
        parts = (Versions.of(self.encoder, chunk) for chunk in x.split(_CHUNK))
        return torch.cat([part.mean(part.features) for part in parts])

    def familiarity_of(self, x: Tensor) -> Tensor:
        if self.unfamiliar is None:
            raise ValueError(
                "familiarity compares a row with the training rows, and the release that pickled this estimator kept "
                "no summary of them. Call fit again."
            )
        return self.unfamiliar.familiarity(Versions.of(self.encoder, x))

    @torch.no_grad()
    def familiarity(self, x: np.ndarray) -> np.ndarray:
        return torch.cat([self.familiarity_of(chunk) for chunk in self.as_tensor(x).split(_CHUNK)]).cpu().numpy()

    def classes(self, marginals: Marginals) -> ClassificationPrediction:
        integrate = partial(integrate_classes, as_observation_model(self.likelihood), num_samples=_CLASS_POINTS)
        if torch.compiler.is_exporting():
            return ClassificationPrediction(*integrate(marginals))
        size = rows_at_once(marginals, _CLASS_POINTS)
        log_probs, entropy = torch.empty_like(marginals.loc[0]), torch.empty_like(marginals.loc[0, :, 0])
        for start in range(0, len(entropy), size):
            rows = slice(start, start + size)
            log_probs[rows], entropy[rows] = integrate(marginals[rows])
        return ClassificationPrediction(log_probs, entropy)

    def linear_outputs(self, x: Tensor) -> Tensor:
        return self.model.ensemble.linear_outputs(self.features(x))

    def as_tensor(self, x: np.ndarray) -> Tensor:
        return torch.tensor(x, device=self.encoder.center.device)

    @torch.no_grad()
    def in_chunks(self, x: np.ndarray) -> Iterator[Marginals]:
        for start in range(0, len(x), _CHUNK):
            yield self.marginals(self.as_tensor(x[start : start + _CHUNK]))
