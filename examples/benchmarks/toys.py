"""The paper's two one-dimensional problems, and the exact NN-GP posterior on them."""

from dataclasses import dataclass

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from torch import Tensor


@dataclass(frozen=True)
class Toy:
    """Training rows (n×1 and n), the noise's standard deviation, and the plotted range [−limit, limit]."""

    name: str
    x: Tensor
    y: Tensor
    noise_std: float
    limit: float

    def grid(self, num_points: int = 201) -> Tensor:
        return torch.linspace(-self.limit, self.limit, num_points).unsqueeze(-1)

    def likelihood(self) -> GaussianLikelihood:
        """The true noise, frozen."""
        likelihood = GaussianLikelihood()
        likelihood.noise = self.noise_std**2
        return likelihood.requires_grad_(False)

    @torch.no_grad()
    def exact_posterior(self, kernel: Kernel, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of f at ``x``, by a dense solve in float64."""
        n = len(self.x)
        joint = kernel(torch.cat([self.x, x]).double()).to_dense()
        weights = torch.linalg.solve(joint[:n, :n] + self.noise_std**2 * torch.eye(n), joint[:n, n:])
        variance = joint.diagonal()[n:] - (weights * joint[:n, n:]).sum(0)
        return (self.y.double() @ weights).float(), variance.sqrt().float()


def cubic(seed: int = 0) -> Toy:
    """y = x³/4 + noise at 20 points in [−1.5, −0.6] and [0.6, 1.5]."""
    generator = torch.Generator().manual_seed(seed)
    x = (0.6 + 0.9 * torch.rand(20, generator=generator)) * torch.tensor([-1.0, 1.0]).repeat(10)
    return Toy("x³/4", x.unsqueeze(-1), x**3 / 4 + 0.1 * torch.randn(20, generator=generator), 0.1, 2.0)


def sinusoid(seed: int = 0) -> Toy:
    """y = x·sin 5x + noise at six fixed points."""
    x = torch.tensor([-0.8, -0.1, 0.02, 0.2, 0.6, 0.8])
    noise = 0.2 * torch.randn(6, generator=torch.Generator().manual_seed(seed))
    return Toy("x·sin 5x", x.unsqueeze(-1), x * torch.sin(5 * x) + noise, 0.2, 2.0)
