"""The estimators' prior: an NN-GP whose scale and feature relevances are fitted to the data."""

from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import NormalPrior
from sklearn.ensemble import ExtraTreesRegressor
from torch import Tensor, nn

from ..gp.prior_fitting import fit_prior
from ..kernels import NNGPKernel

_ROWS, _STEPS = 256, 12
_HYPERPRIOR_SPREAD = 2.0
_FOREST_ROWS = 4000


def forest_relevance(x: Tensor, y: Tensor) -> Tensor:
    """The square root of each feature's importance to a small forest, with a mean square of 1."""
    rows = torch.randperm(len(x))[:_FOREST_ROWS]
    forest = ExtraTreesRegressor(30, min_samples_leaf=10, max_features=0.5, random_state=0)
    forest.fit(x[rows].cpu(), y[rows].squeeze(-1).cpu())
    with np.errstate(invalid="ignore"):  # They are 0 / 0 where no split gains anything.
        importance = x.new_tensor(forest.feature_importances_).nan_to_num(0, 0, 0).clamp_min(0) + 1e-6
    importance = importance / importance.mean() + 0.01
    return (importance / importance.mean()).sqrt()


class RelevanceKernel(Kernel):
    """s·k(r∘x, r∘x′), for a depth-2 ReLU NN-GP k. The scale s and the relevances r are buffers."""

    relevance: Tensor
    scale: Tensor

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.base_kernel = NNGPKernel(depth=2, input_bias_variance=0.5)
        self.register_buffer("relevance", torch.ones(num_features))
        self.register_buffer("scale", torch.tensor(1.0))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        # The estimators' jitter is far above float32's rounding, so the slower float64 would gain nothing.
        first = x1.to(self.relevance.dtype) * self.relevance
        second = first if x2 is x1 else x2.to(first.dtype) * self.relevance
        return self.scale * self.base_kernel.forward(first, second, diag)

    def fit(self, x: Tensor, y: Tensor) -> None:
        """Raise the exact GP's marginal likelihood of a few of these standardised rows (n×d, n×C).

        Learning these by the functional ELBO instead would let the prior shrink onto the posterior.
        """
        free = _FreeRelevanceKernel(self.base_kernel, self.relevance)
        fit_prior(free, x, y, min_noise=1e-4, max_rows=_ROWS, steps=_STEPS)
        with torch.no_grad():
            self.relevance.copy_(free.relevance)
            self.scale.copy_(free.logs[-1].exp())


class _FreeRelevanceKernel(Kernel):
    """Its parameters are the logarithms of a factor on each relevance, of one on all of them, and of the scale."""

    first: Tensor

    def __init__(self, base_kernel: Kernel, first: Tensor) -> None:
        super().__init__()
        self.base_kernel = base_kernel
        self.register_buffer("first", first.clone())
        self.logs = nn.Parameter(first.new_zeros(len(first) + 2))
        self.register_prior("logs_prior", NormalPrior(0.0, _HYPERPRIOR_SPREAD).to(first.device), "logs")

    @property
    def relevance(self) -> Tensor:
        return self.first * (self.logs[:-2] + self.logs[-2]).exp()

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        first = x1 * self.relevance
        return self.logs[-1].exp() * self.base_kernel.forward(first, first if x2 is x1 else x2 * self.relevance, diag)
