"""GPyTorch's own kind of fantasy model: an `ExactGP` on pseudo-observations at the inducing points."""

from typing import Any

import gpytorch
import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from gpytorch.variational import CholeskyVariationalDistribution, VariationalStrategy
from torch import Tensor

from .._internal.modes import copy_module
from . import inducing_values


class _WithMembers(Mean):
    """A prior mean, plus the members' part of a model's."""

    def __init__(self, base: Mean, model: gpytorch.models.ApproximateGP) -> None:
        super().__init__()
        self.base, self.model = base, copy_module(model).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.model.eval().variational_strategy.members_mean(x).squeeze(-1).to(x.dtype)


def exact_fantasy_model(
    strategy: Any,
    lead: torch.Size,
    inputs: Tensor,
    targets: Tensor,
    mean_module: Mean | None = None,
    covar_module: Kernel | None = None,
) -> gpytorch.models.ExactGP:
    """What a ``VariationalStrategy`` with this q(v) gives. If the members count, their mean joins the prior's."""
    model, points = strategy.model, strategy.inducing_points.detach()
    mean, root = strategy.inducing_part.values(lead, points.dtype)
    if mean.shape[-2:] != (1, points.shape[-2]) or root is None or strategy.prior_inputs is not None:
        raise NotImplementedError(
            "An ExactGP needs one output, a Gaussian q(v) and a prior that reads the inputs as they are. Leave out "
            "mean_module and covar_module, for a conditioned copy of the model."
        )
    distribution = CholeskyVariationalDistribution(points.shape[-2], lead).to(points)
    inducing_values.write(distribution, mean, root.flatten(0, -3))
    svgp = VariationalStrategy(model, points, distribution).to(points.device)
    svgp.variational_params_initialized.fill_(1)
    if strategy.inducing_part.member_weight.any():
        mean_module = _WithMembers(model.mean_module if mean_module is None else mean_module, model)
    return svgp.get_fantasy_model(inputs, targets, mean_module=mean_module, covar_module=covar_module)
