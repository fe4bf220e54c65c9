"""Predictive distributions over real targets and counts."""

from collections.abc import Callable
from copy import copy, deepcopy
from typing import Any, Self

import numpy as np
import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from .._internal.checks import as_tensor, check_count, check_fraction, match_targets
from ..distributions import AdditiveNoise, Marginals
from ..distributions.outcomes import Support
from ..likelihoods import ObservationModel, as_observation_model
from ..likelihoods.packed import is_packed
from .conditional import ConditionalMixture
from .families import FamilyMixture
from .grid import Grid
from .mixtures import CHUNK_ELEMENTS, Mixture
from .noise import AdditiveMixture
from .readings import HasFamiliarity

Functions = Callable[[int, np.random.Generator], Tensor]
"""Draws that many functions from the posterior, each at all rows: D×n×C."""


def mixture_of(observations: ObservationModel, marginals: Marginals, noise: Tensor | None) -> Mixture:
    """The predictive distribution over real targets, for a likelihood in float64."""
    if observations.has_families:
        return FamilyMixture(observations, marginals)
    additive = observations.additive_noise(marginals.log_noise, noise)
    return ConditionalMixture(observations, marginals) if additive is None else AdditiveMixture(marginals, additive)


class RegressionPrediction(HasFamiliarity):
    """Each row's predictive distribution. Tensors have shape n for one target and n×C for several.

    For dense outputs they have the outputs' shape, and each position counts as a row.

    Attributes:
        mean: The predictive mean.
        epistemic_variance: The variance that comes from not knowing f. More data would reduce it.
        aleatoric_variance: The variance of the noise.
        functions: Where `sample` takes its functions from, if not from the members' covariance.
        crps: A subclass's own score of each target, which `metrics.crps` then uses in place of its integral.

    Example:
        >>> prediction = RegressionPrediction(torch.zeros(1, 2, 1), torch.ones(2, 1), degp.CountLikelihood())
        >>> prediction.quantile(0.5)
        tensor([1., 1.])
    """

    functions: Functions | None = None
    crps: Callable[[Tensor], Tensor] | None = None

    def __init__(self, loc: Tensor, variance: Tensor, noise: AdditiveNoise | Likelihood) -> None:
        """f is an equal mixture of normals with means ``loc`` (S×n×C) and ``variance`` (n×C)."""
        if isinstance(noise, AdditiveNoise):
            self._describe(AdditiveMixture(Marginals(loc, diag=variance), noise), None)
        else:
            observations = as_observation_model(deepcopy(noise).double().requires_grad_(False))
            self._describe(mixture_of(observations, Marginals(loc, diag=variance), None), None)

    @classmethod
    def from_mixture(cls, mixture: Mixture, grid: Grid | None = None, *, functions: Functions | None = None) -> Self:
        prediction = cls.__new__(cls)
        prediction._describe(mixture, grid)
        prediction.functions = functions
        return prediction

    def _describe(self, mixture: Mixture, grid: Grid | None) -> None:
        self._mixture, self._grid, self._moments = mixture, grid, mixture.moments()
        self.mean, self.epistemic_variance, self.aleatoric_variance = map(self._shaped, self._moments)

    @property
    def variance(self) -> Tensor:
        """The sum of the epistemic and the aleatoric variance."""
        return self.epistemic_variance + self.aleatoric_variance

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    @property
    def support(self) -> Support:
        """The ``lower`` and ``upper`` bound of a target, and whether it is a ``whole`` number."""
        return self._mixture.support

    def log_prob(self, y: Tensor) -> Tensor:
        """The log density or probability of each row's targets, of shape n. Missing ones count 0.

        Several targets count as independent, unless the likelihood gives each of them several function values. For a
        `TargetLikelihood`, ``y`` may come from `pack_targets`.
        """
        log_probs = self._mixture.log_probs(self._observations(y)).sum(-1)
        return log_probs if self._grid is None else self._grid.spread(log_probs).nan_to_num(0, torch.inf, -torch.inf)

    def cdf(self, y: Tensor) -> Tensor:
        """The probability of a target of at most ``y``."""
        return self._shaped(self._mixture.cdf(self._columns(y)))

    def quantile(self, probability: float | Tensor) -> Tensor:
        """The least value at which `cdf` reaches this probability: one number, or one for each target."""
        mean, epistemic, aleatoric = (moment.detach() for moment in self._moments)
        if isinstance(probability, Tensor) and probability.dim():
            levels = self._columns(probability)
            for extreme in levels.aminmax():
                check_fraction("probability", extreme.item())
        else:
            probability = probability.item() if isinstance(probability, Tensor) else probability
            levels = mean.new_full(mean.shape, check_fraction("probability", probability), dtype=torch.float64)
        return self._shaped(self._mixture.quantile(levels, mean, (epistemic + aleatoric).sqrt()))

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The ends of the central interval that holds a target with probability ``level``, or for counts at least."""
        tail = (1 - check_fraction("level", level)) / 2
        lower = self.quantile(tail)
        return lower, 2 * self.mean - lower if self._mixture.symmetric else self.quantile(1 - tail)

    def with_exposure(self, exposure: Any) -> Self:
        """The prediction at these exposures: one for all rows, or one for each."""
        prediction = copy(self)
        prediction._describe(self._mixture.with_exposure(exposure), self._grid)
        return prediction

    @torch.no_grad()
    def sample(self, num_samples: int = 1, *, seed: int | None = None) -> Tensor:
        """Draws of all rows' targets, along a new first dimension.

        Each draw takes one function for all rows, and then each row's own noise. What the model does not know is
        therefore shared by the rows, and quantiles of the draws' sums are an interval for a total.
        """
        count, marginals = check_count("num_samples", num_samples), self._mixture.marginals
        if self._grid is not None:
            raise TypeError("A prediction of dense outputs keeps no covariance. Sample likelihood(model(x).sample()).")
        random = np.random.default_rng(int(torch.randint(2**62, ())) if seed is None else seed)
        components = torch.from_numpy(random.integers(len(marginals.loc), size=count))
        functions = None if self.functions is None else self.functions(count, random)
        like = self._moments[0]
        reusable = functions is not None and (functions.shape[1:], functions.dtype) == (like.shape, like.dtype)
        draws = functions if functions is not None and reusable else like.new_empty(count, *like.shape)
        # A few draws at a time, as the noise needs several temporaries in float64.
        for block in torch.arange(count, device="cpu").split(max(1, CHUNK_ELEMENTS // marginals.loc[0].numel())):
            component = components[block]
            values = _normal_draws(marginals, component, random) if functions is None else functions[block]
            log_noise = None if marginals.log_noise is None else marginals.log_noise[component].double()
            draws[block] = self._mixture.draw(values.to(like.device).double(), log_noise, component, random).to(draws)
        return self._shaped(draws.to(like.device))

    def targets(self, y: Tensor) -> Tensor:
        """``y`` checked, in float64 and shaped as the mean, with NaN where it is missing."""
        return self._shaped(self._columns(y))

    def has_targets(self, y: Tensor) -> Tensor:
        """Which entries of `log_prob` have any target."""
        columns = self._observations(y)
        present = ~(columns[..., 0] if is_packed(columns) else columns).isnan().all(-1)
        return present if self._grid is None else self._grid.spread(present)

    def _shaped(self, columns: Tensor) -> Tensor:
        if self._grid is None:
            return columns.squeeze(-1)
        return self._grid.spread(columns.squeeze(-1), channels=columns.shape[-1] > 1)

    def _read(self, y: Any) -> Any:
        return y if self._grid is None else self._grid.gather(as_tensor("targets", y))

    def _observations(self, y: Tensor) -> Tensor:
        return self._mixture.observations(self._read(y), self._moments[0].detach().double())

    def _columns(self, y: Tensor) -> Tensor:
        like = self._moments[0].detach().double()
        return match_targets(self._read(y), like.squeeze(-1)).reshape(like.shape)


def _normal_draws(marginals: Marginals, component: Tensor, random: np.random.Generator) -> Tensor:
    """One function from each of these components, D×n×C. The rows share the weights of the covariance's root."""
    values = marginals.loc[component].double()
    if marginals.root is not None:
        shared = marginals.root.new_tensor(random.normal(size=(marginals.root.shape[-1], len(component))))
        values += (marginals.root @ shared).permute(2, 0, 1)
    if marginals.diag is not None:
        values += marginals.diag.sqrt() * values.new_tensor(random.normal(size=values.shape))
    return values
