"""Additive noise as a scale mixture of normals.

Normal, Student-t and Laplace noise are all N(0, s²τ) for a random τ. Added to a normal f, each stays
such a mixture, and one smooth integral over τ gives its density. Quadrature over f, which GPyTorch uses,
fails when the noise is much narrower than the posterior.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def noise_log_prob(squared_error: Tensor, squared_scale: Tensor, deg_free: Tensor | float | None = None) -> Tensor:
    """The log density of an error under normal noise, or with ``deg_free`` under Student-t noise.

    Given E_q (y − f)², it is E_q log p(y | f) for normal noise, and Jensen's lower bound on that for a Student-t.
    """
    if deg_free is None:
        return -0.5 * (squared_error / squared_scale + (2 * math.pi * squared_scale).log())
    lgamma: Any = torch.lgamma if isinstance(deg_free, Tensor) else math.lgamma
    constant = lgamma((deg_free + 1) / 2) - lgamma(deg_free / 2) - math.log(math.pi) / 2
    width = deg_free * squared_scale
    return constant - width.log() / 2 - (deg_free + 1) / 2 * (squared_error / width).log1p()


@dataclass(frozen=True)
class AdditiveNoise:
    """Noise of squared scale s² (broadcastable to S×n×C): Student-t, Laplace, or else normal."""

    squared_scale: Tensor
    deg_free: Tensor | None = None
    laplace: bool = False

    @property
    def variance(self) -> Tensor:
        if self.deg_free is not None:
            return self.squared_scale * self.deg_free / (self.deg_free - 2)
        return 2 * self.squared_scale if self.laplace else self.squared_scale

    def mixing(self) -> tuple[Tensor, Tensor]:
        """Nodes τ and log weights in float64: the trapezoid rule in log τ, which converges geometrically."""
        device = self.squared_scale.device
        if self.deg_free is not None:  # 1/τ is Gamma(ν/2, ν/2).
            half = self.deg_free.double().reshape(()) / 2
            step = 0.7 / (half.detach() + 0.5).sqrt()
            if torch.compiler.is_exporting():  # A graph has a fixed number of nodes: those that a quantile can feel.
                log_tau = (torch.arange(48).to(step) + (3.5 / step - 8).floor().clamp_min(0)) * step - 3.5
            else:
                log_tau = torch.arange(-3.5, 40, step.item(), dtype=torch.float64, device=device)
            log_weights = -half * (log_tau + (-log_tau).exp())
        elif self.laplace:  # τ is exponential with mean 2.
            log_tau = torch.arange(-30, 12, 0.125, dtype=torch.float64, device=device)
            log_weights = log_tau - log_tau.exp() / 2
        else:
            log_tau = log_weights = torch.zeros(1, dtype=torch.float64, device=device)
        return log_tau.exp(), log_weights.log_softmax(0)
