"""A GP's posterior at inducing points, and how further rows change it. The kernel's variance is 1 throughout."""

from typing import NamedTuple

import torch
from gpytorch.kernels import RBFKernel
from torch import Tensor

from ..gp.regression import Basis, cross_covariance
from ..gp.solver import DenseSolver, WeightSolver

JITTER = 1e-6
"""On the kernel's diagonal at the points. It is the strategy's, so that both whiten alike."""


def rbf_kernel(lengthscale: float) -> RBFKernel:
    return RBFKernel().double().initialize(lengthscale=lengthscale).requires_grad_(False)


def rbf_covariance(x1: Tensor, x2: Tensor, lengthscale: float) -> Tensor:
    return cross_covariance(rbf_kernel(lengthscale).to(x1.device), x1, x2)


class Statistics(NamedTuple):
    """All that some rows say about the m whitened values at a basis's points.

    Attributes:
        gram: ΦᵀΣ⁻¹Φ, 1×m×m, or C×m×m if the outputs have different rows.
        projection: ΦᵀΣ⁻¹ times the residuals, m×C.
    """

    gram: Tensor
    projection: Tensor

    @classmethod
    def of(cls, basis: Basis, rows: Tensor, residuals: Tensor, noise: Tensor) -> "Statistics":
        """``residuals`` (n×C) are NaN where they are missing. What the points leave out of a row joins its noise."""
        (features, unexplained), known = basis.at(rows), ~residuals.isnan()
        precision = (known[:, :1] if known.all() else known) / (noise + unexplained).unsqueeze(-1)
        gram = torch.stack([features.T * column @ features for column in precision.T])
        return cls(gram, features.T @ (precision * residuals.nan_to_num()))

    def plus(self, other: "Statistics | None") -> "Statistics":
        return self if other is None else Statistics(self.gram + other.gram, self.projection + other.projection)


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

    def statistics(self, basis: Basis, shift: Tensor, weight: float) -> Statistics:
        """What the rows behind this posterior say on another basis, as in Bui, Nguyen and Turner (arXiv:1705.07131).

        Args:
            basis: It may have another lengthscale.
            shift: A function to add to those rows' targets, at the points, m×C.
            weight: Divides their noise variance.
        """
        prior = DenseSolver(rbf_covariance(self.points, self.points, self.lengthscale), shift, JITTER)
        values, vectors = torch.linalg.eigh(torch.cholesky_inverse(self.root))
        gram = vectors * (values - 1).clamp_min(0) @ vectors.T  # The posterior's precision less the prior's.
        projection = self.mean + gram @ (self.mean + prior.whiten(shift))
        transfer = prior.whiten(basis.at(self.points)[0])
        return Statistics((weight * transfer.T @ gram @ transfer).unsqueeze(0), weight * transfer.T @ projection)


class Update:
    """Collects q(v) at a basis's points, given the rows that the basis was built on exactly, and any ``others``."""

    def __init__(self, basis: Basis, others: Statistics | None) -> None:
        self.basis, self.others = basis, others
        self._means: list[Tensor] = []
        self._covariance = torch.zeros_like(basis.upper)

    @property
    def outputs_differ(self) -> bool:
        """Whether the other rows leave each output a covariance of its own."""
        return self.others is not None and len(self.others.gram) > 1

    def observe(self, covariance: Tensor, targets: Tensor, noise: Tensor, outputs: slice, count: int) -> DenseSolver:
        """The rows' GP given the others. The first ``count`` columns of ``targets`` are the next ``outputs``."""
        features = self.basis.features
        mean, prior = features.new_zeros(features.shape[1], count), torch.eye(features.shape[1]).to(features)
        cross = features  # The covariance of f at the rows with v.
        if self.others is not None:
            gram = self.others.gram[outputs.start if self.outputs_differ else 0]
            given = WeightSolver(gram, self.others.projection[:, outputs])
            mean, prior = given.mean, torch.cholesky_inverse(given.cholesky)
            cross = features @ prior
            covariance, targets = covariance - (features - cross) @ features.T, targets - features @ mean
        solver = DenseSolver(covariance, targets, noise)
        whitened = solver.whiten(cross)
        self._means.append(mean + cross.T @ solver.weights[:, :count])
        self._covariance += prior.addmm_(whitened.T, whitened, alpha=-1)
        return solver

    def posterior(self) -> SparsePosterior:
        """With the mean of the outputs' covariances."""
        root = torch.linalg.cholesky(self._covariance / len(self._means))
        return SparsePosterior(self.basis.rows, self.basis.kernel.lengthscale.item(), torch.cat(self._means, 1), root)
