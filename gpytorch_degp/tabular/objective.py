"""The functional ELBO of several runs at once. Tensors start with R runs, and members' outputs are R×M×n×O.

On a CPU most of a small model's step is overhead, which the runs share here. The terms are those of `FunctionalELBO`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..distributions.moments import MIN_DIAGONAL
from .model import TabularModel


class Precision(NamedTuple):
    """The inverse of a prior's covariance on measurement sets, …×n×n, and the covariance's log determinant."""

    matrix: Tensor
    logdet: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, model: TabularModel, points: Tensor) -> "Precision":
        covariance = model.covar_module.forward(points, points)
        diagonal = covariance.diagonal(dim1=-2, dim2=-1)
        diagonal.add_(model.variational_strategy.prior_jitter * diagonal.mean(-1, keepdim=True))
        factor = torch.linalg.cholesky(covariance)
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        return cls(inverse.mT @ inverse, 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1))


@torch.no_grad()
def kl_divergence(values: Tensor, prior: Precision, diagonal_factor: float) -> tuple[Tensor, Tensor]:
    """Each run's KL from q to a zero-mean prior that its outputs share, and the KL's gradient in ``values``."""
    runs, members, rows, outputs = values.shape
    flat = values.transpose(2, 3).reshape(runs, members, -1).contiguous()
    pulled = (flat.view(runs, -1, rows) @ prior.matrix).view(flat.shape) / members
    deviations = (flat - flat.mean(1, keepdim=True)).double()
    gram = deviations @ deviations.mT / members
    diagonal = gram.diagonal(dim1=1, dim2=2)
    white = (diagonal_factor * diagonal.sum(1) / (rows * outputs)).clamp_min(MIN_DIAGONAL)
    diagonal.add_(white.unsqueeze(1))
    factor = torch.linalg.cholesky_ex(gram).L
    q_logdet = 2 * factor.diagonal(dim1=1, dim2=2).log().sum(1) + (rows * outputs - members) * white.log()
    prior_terms = outputs * (white * prior.matrix.diagonal(dim1=1, dim2=2).sum(1) - rows + prior.logdet)
    slope = pulled - (torch.cholesky_inverse(factor) / members @ deviations).to(values.dtype)
    value = ((pulled * flat).sum((1, 2)) + prior_terms - q_logdet) / 2
    return value.to(values.dtype), slope.view(runs, members, outputs, rows).transpose(2, 3)
