"""The model of GPyTorch's tutorial. This file does not import the package, so that a new process can time it alone."""

from collections.abc import Callable
from typing import Self

import gpytorch
import torch
from gpytorch.variational import CholeskyVariationalDistribution, VariationalStrategy
from torch import Tensor

from .problems import train


class SVGP(gpytorch.models.ApproximateGP):
    """``strategy`` builds another strategy from the model, in place of GPyTorch's."""

    def __init__(self, points: Tensor, strategy: Callable | None = None) -> None:
        distribution = CholeskyVariationalDistribution(len(points))
        super().__init__(strategy(self) if strategy else VariationalStrategy(self, points, distribution))
        self.mean_module, self.likelihood = gpytorch.means.ConstantMean(), gpytorch.likelihoods.GaussianLikelihood()
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=points.shape[1]))

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def loss(self, num_data: int) -> Callable[[Tensor, Tensor], Tensor]:
        elbo = gpytorch.mlls.VariationalELBO(self.likelihood, self.train(), num_data)
        return lambda x, y: -elbo(self(x), y)

    def fit(self, data: tuple[Tensor, Tensor], epochs: int, batch_size: int) -> Self:
        train(self.parameters(), self.loss(len(data[0])), data, epochs, batch_size, lr=0.03)
        return self.eval()

    @torch.no_grad()
    def predict(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The predictive means and variances."""
        parts = [(q.mean, q.variance) for q in (self.likelihood(self(part)) for part in x.split(1024))]
        return torch.cat([mean for mean, _ in parts]), torch.cat([variance for _, variance in parts])
