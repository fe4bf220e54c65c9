"""Predictive distributions over real targets and counts."""

from copy import deepcopy

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from .._internal.checks import as_tensor, check_fraction, match_targets
from ..distributions import AdditiveNoise, Marginals
from ..distributions.outcomes import Support
from ..likelihoods import as_observation_model
from .conditional import ConditionalMixture
from .familiar import HasFamiliarity
from .grid import Grid
from .mixtures import Mixture
from .noise import AdditiveMixture


class RegressionPrediction(HasFamiliarity):
    """Each row's predictive distribution. Tensors have shape n for one target and n×C for several.

    For dense outputs they have the outputs' shape, and each position counts as a row.

    Attributes:
        mean: The predictive mean.
        epistemic_variance: The variance that comes from not knowing f. More data would reduce it.
        aleatoric_variance: The variance of the noise.

    Example:
        >>> prediction = RegressionPrediction(torch.zeros(1, 2, 1), torch.ones(2, 1), degp.CountLikelihood())
        >>> prediction.quantile(0.5)
        tensor([1., 1.])
    """

    def __init__(self, loc: Tensor, variance: Tensor, noise: AdditiveNoise | Likelihood) -> None:
        """f is an equal mixture of normals with means ``loc`` (S×n×C) and ``variance`` (n×C)."""
        if isinstance(noise, AdditiveNoise):
            self._describe(AdditiveMixture(loc, variance, noise), None)
        else:
            observations = as_observation_model(deepcopy(noise).double().requires_grad_(False))
            self._describe(ConditionalMixture(observations, Marginals(loc, diag=variance)), None)

    @classmethod
    def from_mixture(cls, mixture: Mixture, grid: Grid | None = None) -> "RegressionPrediction":
        prediction = cls.__new__(cls)
        prediction._describe(mixture, grid)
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

        Several targets count as independent, unless the likelihood gives each of them several function values.
        """
        log_probs = self._mixture.log_prob(self._columns(y))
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

    def targets(self, y: Tensor) -> Tensor:
        """``y`` checked, in float64 and shaped as the mean, with NaN where it is missing."""
        return self._shaped(self._columns(y))

    def has_targets(self, y: Tensor) -> Tensor:
        """Which entries of `log_prob` have any target."""
        present = ~self._columns(y).isnan().all(-1)
        return present if self._grid is None else self._grid.spread(present)

    def _shaped(self, columns: Tensor) -> Tensor:
        if self._grid is None:
            return columns.squeeze(-1)
        return self._grid.spread(columns.squeeze(-1), channels=columns.shape[-1] > 1)

    def _columns(self, y: Tensor) -> Tensor:
        like = self._moments[0].detach().double()
        y = y if self._grid is None else self._grid.gather(as_tensor("targets", y))
        return match_targets(y, like.squeeze(-1)).reshape(like.shape)
