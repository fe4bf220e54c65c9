"""DE-GP as a ready-made GPyTorch model."""

from typing import Any

from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean, ZeroMean
from gpytorch.models import ApproximateGP
from torch import Tensor

from ..ensembles import BaseEnsemble
from ..variational import EnsembleVariationalStrategy


class DeepEnsembleGP(ApproximateGP):
    """An ensemble as the posterior, and a mean and a kernel as the prior.

    Args:
        ensemble: The members.
        covar_module: The prior's kernel, with one output (shared by all) or as many as the members.
        mean_module: The prior's mean. Zero by default.
        **strategy_options: Passed to `EnsembleVariationalStrategy`.

    Example:
        >>> model = DeepEnsembleGP(MLPEnsemble(1, (64, 64), 1, num_members=10), NNGPKernel(depth=2))
    """

    def __init__(
        self,
        ensemble: BaseEnsemble,
        covar_module: Kernel,
        *,
        mean_module: Mean | None = None,
        **strategy_options: Any,
    ) -> None:
        if not isinstance(covar_module, Kernel):
            raise TypeError(f"Expected covar_module to be a GPyTorch kernel, got {type(covar_module).__name__}.")
        super().__init__(EnsembleVariationalStrategy(self, ensemble, **strategy_options))
        self.mean_module = ZeroMean() if mean_module is None else mean_module
        self.covar_module = covar_module

    @property
    def ensemble(self) -> BaseEnsemble:
        return self.variational_strategy.ensemble

    def __call__(self, inputs: Any = None, prior: Any = False, *more: Tensor, **kwargs: Any) -> MultivariateNormal:
        """q at a tensor of rows, or at several: in a dict or tuple, or as the members' own arguments."""
        if isinstance(prior, Tensor) and prior.dim():
            inputs, prior = (inputs, prior, *more), False
        elif more:
            raise TypeError(f"Expected tensors as the members' inputs, got {prior!r} in second place.")
        return self.variational_strategy(inputs, prior=prior, **kwargs)

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The prior at flat rows ``x``."""
        mean, covariance = self.mean_module(x), self.covar_module(x)
        if covariance.shape[-1] == x.shape[-2]:
            return MultivariateNormal(mean, covariance)
        if mean.dim() < x.dim():  # GPyTorch would broadcast a single row's mean over rows, not outputs.
            mean = mean.unsqueeze(-1).expand(*mean.shape, covariance.shape[-1] // x.shape[-2])
        return MultitaskMultivariateNormal(mean, covariance)
