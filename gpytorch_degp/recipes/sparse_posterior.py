"""A GP's posterior through some points, and how it moves to other points. The kernel's variance is 1 throughout."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..gp.regression import Basis, cross_covariance
from ..gp.solver import DenseSolver, solve_lower
from .left_out import JITTER, Problem, Solution, Statistics, rbf_kernel

_MOST_SLOPE = 1.2


class SparsePosterior(NamedTuple):
    """q(v) = N(mean, root·rootᵀ) for each output, where f(points) = Lv and LLᵀ is the kernel's matrix there.

    Attributes:
        points: m×d.
        mean: m×C.
        root: Lower triangular, m×m. The outputs share it.
    """

    points: Tensor
    lengthscale: float
    mean: Tensor
    root: Tensor

    def statistics(self, basis: Basis, shift: Tensor) -> Statistics:
        """What the rows behind this posterior say on another basis, as in Bui, Nguyen and Turner (arXiv:1705.07131).

        ``shift`` (m×C) is a function to add to those rows' targets, given at the points.
        """
        kernel = rbf_kernel(self.lengthscale).to(self.points.device)
        prior = DenseSolver(cross_covariance(kernel, self.points, self.points), shift, JITTER)
        values, vectors = torch.linalg.eigh(torch.cholesky_inverse(self.root))
        gram = vectors * (values - 1).clamp_min(0) @ vectors.T  # The posterior's precision less the prior's.
        projection = self.mean + gram @ (self.mean + prior.whiten(shift))
        transfer = prior.whiten(basis.at(self.points)[0])
        return Statistics((transfer.T @ gram @ transfer).unsqueeze(0), transfer.T @ projection)


class Projection:
    """A solution's marginal at other points, through which the model will predict.

    Args:
        basis: The one that the solution is on.
        solution: The posterior.
        candidates: Points to choose from, m×d.
        max_points: The most to keep.
    """

    def __init__(self, basis: Basis, solution: Solution, candidates: Tensor, max_points: int) -> None:
        self._basis, self._solution = basis, solution
        self._chosen = Basis(basis.kernel, basis.rows, max_points, points=candidates, jitter=JITTER)
        # The prior's covariance between the whitened values at the basis's rows and those at the chosen points.
        self._cross = solve_lower(basis.upper.T, self._chosen.features)

    def posterior(self) -> SparsePosterior:
        cross, solvers = self._cross, self._solution.solvers
        covariance = torch.eye(cross.shape[1]).to(cross) - cross.T @ cross
        for solver in solvers:
            whitened = solver.whiten(cross)
            covariance.addmm_(whitened.T, whitened, alpha=1 / len(solvers))
        mean, lengthscale = cross.T @ self._solution.mean, self._basis.kernel.lengthscale.item()
        return SparsePosterior(self._chosen.rows, lengthscale, mean, torch.linalg.cholesky(covariance))

    def shortfall(self, problem: Problem, rows: Tensor, noise: float) -> tuple[float, float]:
        """What the projection loses at a new row: the factor that restores its mean, and the variance that it adds.

        Both come from leaving out each of these ``rows``, which must have had no part in the candidates.
        """
        solver, weights = self._solution.solvers[0], self._solution.mean
        exact, projected = self._basis.features[rows], self._chosen.at(problem.points[rows])[0] @ self._cross.T
        own, row_noise = solver.whiten(exact.T), noise / problem.weight[rows] + self._basis.left_out[rows]
        # By Sherman and Morrison, leaving a row out changes the posterior along that row's own features.
        rest = (row_noise - own.square().sum(0)).clamp_min(1e-12 * row_noise)
        errors = (problem.residuals()[rows] - exact @ weights).nan_to_num()

        def left_out(features: Tensor) -> tuple[Tensor, Tensor]:
            whitened = solver.whiten(features.T)
            overlap = (whitened * own).sum(0)
            variance = 1 - features.square().sum(1) + whitened.square().sum(0) + overlap.square() / rest
            return features @ weights - (overlap / rest).unsqueeze(-1) * errors, variance

        (mean, variance), (projected_mean, projected_variance) = left_out(exact), left_out(projected)
        slope = (mean * projected_mean).sum() / projected_mean.square().sum().clamp_min(1e-300)
        return slope.clamp(1, _MOST_SLOPE).item(), (projected_variance - variance).mean().clamp_min(0).item()
