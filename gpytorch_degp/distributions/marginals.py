"""Each row's own distribution over function values: all that a prediction needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor
from torch.quasirandom import SobolEngine

from .dense import DenseEnsembleNormal, Layout
from .normal import variance_of
from .operators import EnsembleCovariance

_ROW_DIMS = {"loc": 1, "root": 0, "diag": 0, "log_noise": 1, "epistemic_share": 0}


@dataclass(frozen=True)
class Marginals:
    """For each of n rows, an equal mixture of S normals over C outputs.

    A Gaussian posterior has S = 1. A set of sampled functions has only ``loc``.

    Attributes:
        loc: The components' means, S×n×C.
        root: A factor of the covariance between a row's outputs, n×C×K.
        diag: Variance that is independent between outputs, n×C.
        log_noise: Each component's noise output, S×n×C, for `HeteroscedasticLikelihood`.
        output_shape: For dense outputs, such as an image's, the shape that a row's C values have.
        epistemic_share: If ``loc`` holds the logits of probabilities that are already averaged over a posterior, as a
            student's does: the share of each class's term of the entropy, −p log p, that is mutual information, n×C.

    Example:
        >>> samples = torch.randn(20, 8, 3)  # Twenty functions with three outputs, at eight rows.
        >>> Marginals(samples)[:5].loc.shape
        torch.Size([20, 5, 3])
    """

    loc: Tensor
    root: Tensor | None = None
    diag: Tensor | None = None
    log_noise: Tensor | None = None
    output_shape: tuple[int, ...] | None = None
    epistemic_share: Tensor | None = None

    @classmethod
    def from_normal(cls, normal: MultivariateNormal) -> "Marginals":
        """Take the rows of any unbatched GPyTorch normal. Only ours keep covariance between outputs."""
        loc = normal.mean.reshape(1, len(normal.mean), -1)
        shape = tuple(normal.mean.shape[1:]) if isinstance(normal, DenseEnsembleNormal) else None
        log_noise = getattr(normal, "log_noise", None)
        log_noise = None if log_noise is None else log_noise.reshape(loc.shape)
        if isinstance(covariance := getattr(normal, "marginal_covariance", None), EnsembleCovariance):
            root, diag = covariance.factors
            return cls(loc, root.unflatten(0, loc.shape[1:]), diag.reshape(loc.shape[1:]), log_noise, shape)
        return cls(loc, None, variance_of(normal).reshape(loc.shape[1:]), log_noise)

    @classmethod
    def concatenate(cls, parts: Sequence["Marginals"]) -> "Marginals":
        """Join along the rows."""
        present = (name for name in _ROW_DIMS if getattr(parts[0], name) is not None)
        joined = {name: torch.cat([getattr(p, name) for p in parts], _ROW_DIMS[name]) for name in present}
        return cls(**joined, output_shape=parts[0].output_shape)

    @property
    def component_variance(self) -> Tensor:
        """The variance within a component, n×C."""
        variance = torch.zeros_like(self.loc[0]) if self.diag is None else self.diag
        return variance if self.root is None else variance + self.root.square().sum(-1)

    @property
    def variance(self) -> Tensor:
        """That of the whole mixture, n×C."""
        if len(self.loc) == 1:
            return self.component_variance
        return self.component_variance + (self.loc - self.loc.mean(0)).square().mean(0)

    def scale_variance(self, factor: Tensor) -> "Marginals":
        """Multiply the mixture's covariance by the scalar ``factor``, keeping its mean."""
        return replace(
            self,
            loc=self.loc if len(self.loc) == 1 else (mean := self.loc.mean(0)) + (self.loc - mean) * factor.sqrt(),
            root=None if self.root is None else self.root * factor.sqrt(),
            diag=None if self.diag is None else self.diag * factor,
        )

    def __getitem__(self, rows: slice | Tensor) -> "Marginals":
        return self.map_rows(lambda values, dim: values[(slice(None),) * dim + (rows,)])

    def by_position(self, layout: Layout) -> "Marginals":
        """Dense outputs with each position of each row as a row."""
        return replace(self.map_rows(layout.to_rows), output_shape=None)

    def map_rows(self, function: Callable[[Tensor, int], Tensor]) -> "Marginals":
        """Apply ``function`` to each tensor and the dimension that counts its rows."""
        present = {name: dim for name, dim in _ROW_DIMS.items() if getattr(self, name) is not None}
        changed: dict[str, Any] = {name: function(getattr(self, name), dim) for name, dim in present.items()}
        return replace(self, **changed)

    def points(self, num_points: int) -> Tensor:
        """About ``num_points`` equally weighted points for integrating over each row, n×C×P.

        All rows share the same quasi-random draws, so a row's result is repeatable and does not
        depend on the other rows. Sampled functions are returned as they are.
        """
        points = self.loc.permute(1, 2, 0)
        if self.root is None and self.diag is None:
            return points
        num_components, _, num_outputs = self.loc.shape
        per_component = -(-num_points // num_components)
        rank = 0 if self.root is None else self.root.shape[-1]
        draws = normal_draws(rank + num_outputs, per_component * num_components).to(self.loc)
        if num_components > 1:
            points = points.repeat_interleave(per_component, -1)
        if self.root is not None:
            points = points + self.root @ draws[:rank]
        if self.diag is not None:
            points = torch.addcmul(points, self.diag.sqrt().unsqueeze(-1), draws[rank:])
        return points


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def normal_draws(dimension: int, count: int) -> Tensor:
    """Fixed standard normal draws, dimension×count."""
    if dimension > SobolEngine.MAXDIM:
        return torch.randn(dimension, count, generator=torch.Generator().manual_seed(0), device="cpu")
    with torch.device("cpu"):  # The engine works only there, whatever the default device is.
        uniform = SobolEngine(dimension, scramble=True, seed=0).draw(count, dtype=torch.float64)
    return torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9)).T.contiguous()
