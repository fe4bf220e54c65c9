"""The estimators' prior: an NN-GP whose scale and feature relevances are fitted to the data."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..kernels import NNGPKernel

_STEPS, _LEARNING_RATE = 30, 0.2
_HYPERPRIOR_VARIANCE = 4.0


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

    @torch.enable_grad()
    def fit(self, x: Tensor, y: Tensor) -> Tensor:
        """Raise the exact GP's marginal likelihood of a few standardised rows (n×d, n×C). Returns its noise.

        Learning these by the functional ELBO instead would let the prior shrink onto the posterior.
        """
        x, y = x.double(), y.double()
        logs = x.new_zeros(x.shape[1] + 3)  # Each feature's relevance, a factor on all of them, the scale, the noise.
        logs[-1] = -2
        optimizer = torch.optim.Adam([logs.requires_grad_()], _LEARNING_RATE, betas=(0.8, 0.95))
        identity = torch.eye(len(x), dtype=x.dtype, device=x.device)
        for _ in range(_STEPS):
            weighted = x * (logs[:-3] + logs[-3]).exp()
            covariance = logs[-2].exp() * self.base_kernel.forward(weighted, weighted)
            covariance = covariance + (logs[-1].exp() + 1e-4) * identity
            with torch.no_grad():  # The gradient in the covariance has a closed form, cheaper than autograd's.
                inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
                weights = inverse @ y
                slope = (y.shape[1] * inverse - weights @ weights.T) / 2
            optimizer.zero_grad()
            ((slope * covariance).sum() + logs[:-1].square().sum() / (2 * _HYPERPRIOR_VARIANCE)).backward()
            optimizer.step()
        logs = logs.detach()
        self.relevance.copy_((logs[:-3] + logs[-3]).exp())
        self.scale.copy_(logs[-2].exp())
        return logs[-1].exp()
