"""What `DEGPRegressor.predict_distribution` returns."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.checks import check_count
from ..distributions import AdditiveNoise, Marginals
from ..distributions.outcomes import Support
from ..likelihoods import HeteroscedasticLikelihood
from ..likelihoods.families.family import Family
from ..likelihoods.families.laws import Law, Normals, law
from ..prediction import RegressionPrediction
from ..prediction.mixtures import Mixture, Rows

_CHUNK = 512
_CRPS_NODES = 128


def posterior_parts(marginals: Marginals) -> Normals:
    """Each output's mixture of normals, with fields S×n×O."""
    loc = marginals.loc
    return Normals(torch.zeros_like(loc).log_softmax(0), loc, marginals.component_variance.expand(loc.shape))


def mixing_of(deg_free: Tensor) -> tuple[Tensor, Tensor]:
    return AdditiveNoise(deg_free, deg_free).mixing()


def target_laws(families: Sequence[Family], f: Normals, noise: Tensor, mixing: tuple[Tensor, Tensor]) -> Iterator[Law]:
    """Each target's law, from the posterior over all outputs and their noise, S×n×O."""
    for position, family in enumerate(families):
        own = Normals(*(part[..., position] for part in f))
        gate = None if family.gate is None else Normals(*(part[..., len(families) + position] for part in f))
        yield law(family, own, noise[..., position].expand(own.loc.shape), mixing, gate)


class _Laws(Mixture):
    """Each target under its own family. The support is the smallest that holds them all."""

    def __init__(self, families: Sequence[Family], f: Normals, noise: Tensor, deg_free: Tensor) -> None:
        self._families, self._f, self._noise, self._mixing = list(families), f, noise, mixing_of(deg_free)
        self.like = f.loc[0, :, : len(families)]
        self.support = Support(min(family.floor for family in families), whole=all(family.whole for family in families))

    def _chunks(self) -> Iterator[tuple[Rows, Iterator[Law]]]:
        for start in range(0, len(self.like), _CHUNK):
            rows = slice(start, start + _CHUNK)
            f = Normals(*(part[:, rows] for part in self._f))
            yield rows, target_laws(self._families, f, self._noise[:, rows], self._mixing)

    def moments(self) -> tuple[Tensor, ...]:
        return self._map(lambda laws: torch.stack([torch.stack(law.moments(), -1) for law in laws], 1)).unbind(-1)

    def _log_prob(self, parts: Iterator[Law], y: Tensor) -> Tensor:
        return _each(parts, y.nan_to_num(), lambda law, own: law.log_prob(own)).where(y == y, 0).sum(-1)

    def _cdf(self, parts: Iterator[Law], y: Tensor) -> Tensor:
        return _each(parts, y, lambda law, own: law.cdf(own)).clamp(0, 1)

    def _quantile(self, parts: Iterator[Law], probability: Tensor, mean: Tensor, stddev: Tensor) -> Tensor:
        return _each(parts, probability, lambda law, own: law.quantile(own))

    def crps(self, y: Tensor) -> Tensor:
        return self._map(lambda laws, rows: _each(laws, rows, _crps), y)

    def sample(self, count: int, generator: np.random.Generator) -> Tensor:
        return self._map(lambda laws: torch.stack([law.sample(count, generator).T for law in laws], -1)).transpose(0, 1)


def _each(laws: Iterator[Law], columns: Tensor, function: Callable[[Law, Tensor], Tensor]) -> Tensor:
    return torch.stack([function(law, column) for law, column in zip(laws, columns.T, strict=True)], 1)


def _crps(law: Law, y: Tensor) -> Tensor:
    """Twice the mean pinball loss over all levels. These levels crowd towards the tails."""
    angles = (np.arange(_CRPS_NODES) + 0.5) * np.pi / _CRPS_NODES
    total = torch.zeros_like(y)
    for level, weight in zip((1 - np.cos(angles)) / 2, np.sin(angles) / np.sin(angles).sum(), strict=True):
        error = y - law.quantile(torch.full_like(y, level))
        total += 2 * weight * torch.maximum(level * error, (level - 1) * error)
    return total


class TargetDistribution(RegressionPrediction):
    """A `RegressionPrediction` in the target's units, with samples. `metrics`, `plotting` and `SplitConformal` take it.

    Methods take arrays, series or tensors, and return float64 tensors of shape n for one target and n×C for several.

    Example:
        >>> from gpytorch_degp.sklearn import DEGPRegressor
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> DEGPRegressor(epochs=1).fit(X, X[:, 0]).predict_distribution(X).sample(100, seed=0).shape
        torch.Size([100, 20])
    """

    _mixture: _Laws

    def __init__(self, families: Sequence[Family], f: Normals, noise: Tensor, deg_free: Tensor) -> None:
        self._describe(_Laws(families, f, noise, deg_free), None)

    def cdf(self, y: Any) -> Tensor:
        """The probability of a target of at most ``y``, which may be one number for all rows."""
        return super().cdf(torch.full_like(self.mean, float(y)) if np.ndim(y) == 0 else y)

    def sample(self, num_samples: int = 1, *, seed: int | None = None) -> Tensor:
        """``num_samples`` independent draws of every row's targets, along a new first dimension."""
        generator = np.random.default_rng(int(torch.randint(2**62, ())) if seed is None else seed)
        return self._shaped(self._mixture.sample(check_count("num_samples", num_samples), generator))

    def crps(self, y: Any) -> Tensor:
        """Each row's continuous ranked probability score, ∫ (F(z) − [z ≥ y])² dz, in the target's units."""
        return self._shaped(self._mixture.crps(self._columns(y)))

    @classmethod
    @torch.no_grad()
    def of(
        cls, families: Sequence[Family], likelihood: HeteroscedasticLikelihood, chunks: Iterator[Marginals], count: int
    ) -> "TargetDistribution":
        fields, start = None, 0
        for marginals in chunks:
            values = torch.stack(
                [*posterior_parts(marginals), likelihood.noise(marginals.log_noise).expand_as(marginals.loc)]
            )
            fields = values.new_empty(*values.shape[:2], count, values.shape[-1]) if fields is None else fields
            fields[:, :, start : start + values.shape[2]] = values
            start += values.shape[2]
        assert fields is not None and likelihood.deg_free is not None
        return cls(families, Normals(*fields[:3]), fields[3], likelihood.deg_free)
