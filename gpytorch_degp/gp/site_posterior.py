"""A prior conditioned on a batch's sites: the best Gaussian q on that batch, with no limit on its rank.

Its marginal likelihood is a guide to the prior's hyperparameters, and its variance shows how much the members miss.
"""

import torch
from torch import Tensor

from ..distributions import FactoredPrior
from .sites import Sites
from .solver import DenseSolver

_MAX_WORK = 512**3
"""Rows are left out until the factorisations of a step cost no more than one of 512 rows."""
_MIN_ROWS = 16
_USUAL_SHARE = 0.95


class SitePosterior:
    """A prior conditioned on sites, as G independent blocks of r values. Use `of` to build one.

    With s the square root of the precisions, the scaled observations z have covariance sKs + φI. The dispersion φ
    is 1 for an ELBO on all rows. A minibatch's likelihood is weighted by N/B, and its noise is no smaller for
    that, so φ is estimated. That also keeps the kernel from following members that overfit.
    """

    def __init__(self, prior: FactoredPrior, sites: Sites, rows: Tensor, joint: bool) -> None:
        n, outputs = sites.mean.shape[-2:]
        self._joint, self._outputs, self._thinning = joint, outputs, n / len(rows)

        def blocks(values: Tensor) -> Tensor:
            chosen = values[..., rows, :]
            return chosen.flatten(-2).unsqueeze(-2) if joint else chosen.mT

        self._prior_mean = blocks(prior.mean.expand(*prior.mean.shape[:-2], -1, outputs))
        self._covariance = _covariance_at(prior, rows, outputs if joint else 1).unsqueeze(-3)
        self._variance, self._precision = blocks(sites.variance), blocks(sites.precision)
        self._scale = self._precision.sqrt()
        self._residual = blocks(sites.gradient) / self._scale
        self._observed = self._scale * (blocks(sites.mean) - self._prior_mean.detach()) + self._residual
        self._scales = self._scale.unsqueeze(-1) * self._scale.unsqueeze(-2)
        self._signal = self._covariance.detach() * self._scales

        # From the members' own residuals, one step of MacKay's iteration lands near the maximum in φ.
        start = (self._residual.square() + self._precision * self._variance).mean(-1, keepdim=True).clamp_min(1.0)
        inverse, weights = self._solve(start)
        ratio = weights.square().sum(-1, keepdim=True) / _diagonal(inverse).sum(-1, keepdim=True)
        self._dispersion = (start * ratio).clamp_min(1.0)
        self._inverse, self._weights = self._solve(self._dispersion)

    @classmethod
    def of(cls, prior: FactoredPrior, num_points: int, sites: Sites) -> "SitePosterior | None":
        """For a prior on ``num_points`` points, the batch first. None if there are too many outputs to afford it."""
        *batch_shape, n, outputs = sites.mean.shape
        joint = prior.output_covariance is not None or prior.covariance.shape[-1] != num_points
        work = torch.Size(batch_shape).numel() * (outputs**3 if joint else outputs)
        count = min(n, round((_MAX_WORK / work) ** (1 / 3)))
        if count < min(n, _MIN_ROWS):
            return None
        return cls(prior, sites, torch.arange(count, device=sites.mean.device) * n // count, joint)

    def _solve(self, dispersion: Tensor) -> tuple[Tensor, Tensor]:
        # Non-finite gradients have to pass through, as a loss scaler relies on seeing them.
        solver = DenseSolver(self._signal, self._observed.unsqueeze(-1), dispersion, check_errors=False)
        return solver.inverse, solver.weights.squeeze(-1)

    def loss(self) -> Tensor:
        """For each batch entry, a value whose gradient in the prior is that of minus the log marginal likelihood."""
        by_covariance = (self._inverse - self._weights.unsqueeze(-1) * self._weights.unsqueeze(-2)) * self._scales / 2
        by_mean = self._scale * self._weights * self._prior_mean
        return self._thinning * ((by_covariance * self._covariance).sum((-3, -2, -1)) - by_mean.sum((-2, -1)))

    def missing_variance(self) -> Tensor:
        """…×1×C: by how much q's variance falls short of this posterior's, at a new row like the batch's."""
        noise = 1 / self._thinning  # The rows that were kept stand in for the others.
        inverse, _ = self._solve(self._dispersion.new_tensor(noise))
        share = noise * (1 - noise * _diagonal(inverse))  # The variance, over that of a site.
        left_out = share / (1 - share / self._dispersion).clamp_min(1e-3)
        shortfall = left_out / self._precision - self._variance
        by_output = shortfall.squeeze(-2).unflatten(-1, (-1, self._outputs)) if self._joint else shortfall.mT
        usual = by_output.quantile(_USUAL_SHARE, -2, keepdim=True)  # An isolated row has the prior's whole variance.
        return by_output.minimum(usual).mean(-2, keepdim=True).clamp_min(0)

    def misfit(self) -> Tensor:
        """As `Sites.misfit`, for this posterior's mean, with each site left out in turn."""
        return (self._weights / _diagonal(self._inverse)).square().sum() / self._precision.sum()

    def correlation(self) -> Tensor:
        """The median, over values, of the largest prior correlation with another value."""
        covariance = self._covariance.detach()
        scale = _diagonal(covariance).sqrt()
        correlation = covariance / (scale.unsqueeze(-1) * scale.unsqueeze(-2))
        _diagonal(correlation).zero_()
        return correlation.abs().amax(-1).median()


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def _covariance_at(prior: FactoredPrior, rows: Tensor, outputs: int) -> Tensor:
    """The prior's covariance of ``outputs`` interleaved values at each of ``rows``."""
    if prior.output_covariance is None:
        rows = (rows.unsqueeze(-1) * outputs + torch.arange(outputs, device=rows.device)).flatten()
    covariance = prior.covariance.index_select(-2, rows).index_select(-1, rows)
    if prior.output_covariance is None:
        return covariance
    product = covariance[..., :, None, :, None] * prior.output_covariance[..., None, :, None, :]
    return product.flatten(-4, -3).flatten(-2)
