"""A stationary kernel whose smoothness is chosen from the data."""

import math
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import NormalPrior
from torch import Tensor, nn


class AdaptiveKernel(Kernel):
    """A scaled Matérn-5/2 kernel, or an RBF kernel where ``smooth`` is set, with a lengthscale for each input.

    The lengthscales' log-normal prior is centred on 0.7·√d times ``input_spread``, so it suits any d. That of
    the variance is wide, as a function that is close to a polynomial needs long lengthscales and a large variance.

    Args:
        num_features: d.
        input_spread: The inputs' standard deviation.
    """

    smooth: Tensor

    def __init__(self, num_features: int, input_spread: float = 1.0) -> None:
        super().__init__()
        typical = math.log(0.7 * math.sqrt(num_features) * input_spread)
        self.log_lengthscale = nn.Parameter(torch.full((num_features,), typical))
        self.log_scale = nn.Parameter(torch.tensor(0.0))
        self.register_prior("lengthscale_prior", NormalPrior(typical, math.sqrt(3)), _log_lengthscale)
        self.register_prior("scale_prior", NormalPrior(0.0, 2.0), _log_scale)
        self.register_buffer("smooth", torch.tensor(False))

    @property
    def lengthscale(self) -> Tensor:
        """1×d, as in GPyTorch's kernels."""
        return self.log_lengthscale.exp().unsqueeze(0)

    @lengthscale.setter
    def lengthscale(self, value: Tensor | float) -> None:
        self.log_lengthscale.data.copy_(torch.as_tensor(value).log().flatten())

    @property
    def outputscale(self) -> Tensor:
        """The kernel's variance."""
        return self.log_scale.exp()

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        weights, log_scale = (-self.log_lengthscale.to(x1.dtype)).exp(), self.log_scale.to(x1.dtype)
        first, second = x1 * weights, x2 * weights
        if diag:
            squared = (first - second).square().sum(-1)
        else:  # ‖a‖² + ‖b‖² − 2a·b as one product.
            first = torch.cat([-2 * first, _squared_norm(first), torch.ones_like(first[..., :1])], -1)
            second = torch.cat([second, torch.ones_like(second[..., :1]), _squared_norm(second)], -1)
            squared = first @ second.mT
        if not torch.compiler.is_exporting():
            return _rbf(squared, log_scale) if self.smooth else _matern(squared, log_scale)
        return torch.where(self.smooth, _rbf(squared, log_scale), _matern(squared, log_scale))


def _rbf(squared: Tensor, log_scale: Tensor) -> Tensor:
    return torch.add(log_scale, squared.clamp(0, 400), alpha=-0.5).exp()  # Subnormal results would be slow.


def _matern(squared: Tensor, log_scale: Tensor) -> Tensor:
    squared = squared.clamp(1e-30, 8000)
    distance = (5 * squared).sqrt()
    return torch.add(distance + 1, squared, alpha=5 / 3) * (log_scale - distance).exp()


def _squared_norm(x: Tensor) -> Tensor:
    return x.square().sum(-1, keepdim=True)


def _log_lengthscale(kernel: AdaptiveKernel) -> Tensor:
    return kernel.log_lengthscale


def _log_scale(kernel: AdaptiveKernel) -> Tensor:
    return kernel.log_scale
