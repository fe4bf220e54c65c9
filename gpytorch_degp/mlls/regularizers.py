"""Posterior regularisation (Section 4.3 of the paper)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._internal.checks import check_count, check_number
from ..ensembles import BaseEnsemble, MultiHeadEnsemble

Regularizer = Callable[[Any, int], Tensor]
"""From the model and the batch size B to a penalty, on the scale of the batch's summed log likelihood."""

_NORMALISATION = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def penalized_parameters(ensemble: BaseEnsemble) -> list[nn.Parameter]:
    """The parameters that a prior on weights covers.

    A normalisation layer's scale belongs near 1, so a prior around 0 leaves those layers out.
    """
    exempt = {id(p) for module in ensemble.modules() if isinstance(module, _NORMALISATION) for p in module.parameters()}
    return [p for p in ensemble.parameters() if p.requires_grad and id(p) not in exempt]


class WeightPenalty:
    """β·Σ‖wᵢ‖² over the members' trainable parameters (Eq. 14).

    Args:
        strength: β.
        num_data: N. If given, the penalty is instead β·B/N times the members' mean negative log
            prior, with variance σw²/fan-in for weights and σb² for the rest, except normalisation layers. Then
            β = 1 matches MAP training of each member, whatever the sizes of the data and the network.
        weight_variance: σw², used with ``num_data``.
        bias_variance: σb², used with ``num_data``.

    Example:
        >>> model = degp.DeepEnsembleGP(degp.MLPEnsemble(1, (8,), 1, num_members=4), degp.NNGPKernel(1))
        >>> mll = FunctionalELBO(gpytorch.likelihoods.GaussianLikelihood(), model, regularizers=[WeightPenalty(1e-3)])
        >>> list(mll.terms(model(torch.randn(8, 1)), torch.randn(8)))
        ['log likelihood', 'KL', 'penalty']
    """

    def __init__(
        self,
        strength: float,
        *,
        num_data: int | None = None,
        weight_variance: float = 2.0,
        bias_variance: float = 1.0,
    ) -> None:
        self.strength = check_number("strength", strength)
        self.num_data = None if num_data is None else check_count("num_data", num_data)
        self.weight_variance = check_number("weight_variance", weight_variance, allow_zero=False)
        self.bias_variance = check_number("bias_variance", bias_variance, allow_zero=False)

    def __call__(self, model: Any, batch_size: int) -> Tensor:
        ensemble = getattr(model, "variational_strategy", model).ensemble
        if self.num_data is None:
            return (
                self.strength * torch.stack([p.square().sum() for p in ensemble.parameters() if p.requires_grad]).sum()
            )
        # A shared trunk belongs to every member, so its term is not divided among them.
        shared = set(ensemble.trunk.parameters()) if isinstance(ensemble, MultiHeadEnsemble) else set()
        terms, fan_ins = [], dict(ensemble.parameters_with_fan_in())
        for p in penalized_parameters(ensemble):
            fan_in = fan_ins[p]
            variance = self.weight_variance / fan_in if fan_in else self.bias_variance
            terms.append(p.square().sum() / (variance * (1 if p in shared else ensemble.num_members)))
        return self.strength * batch_size / (2 * self.num_data) * torch.stack(terms).sum()


class PosteriorConstraint:
    """β·max(E_q Ω(f), 0): a soft constraint that E_q Ω(f) ≤ 0 (Eq. 10).

    Args:
        functional: Ω. It gets sampled functions ``f``, which map any n inputs to S×n×C values, and
            the step's measurement points. The mean of what it returns estimates E_q Ω(f).
        strength: β.
        num_samples: S.

    Example:
        >>> def decrease(f, x):  # Zero only if f is increasing.
        ...     return (f(x) - f(x + 0.05)).relu()
        >>> increasing = PosteriorConstraint(decrease, strength=1000.0)
    """

    def __init__(
        self,
        functional: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor],
        *,
        strength: float = 1.0,
        num_samples: int = 32,
    ) -> None:
        self.functional = functional
        self.strength = check_number("strength", strength)
        self.num_samples = check_count("num_samples", num_samples)

    def __call__(self, model: Any, batch_size: int) -> Tensor:
        strategy = model.variational_strategy
        values = self.functional(strategy.sample_functions(self.num_samples), strategy.measurement_points)
        if not isinstance(values, Tensor) or (torch.is_grad_enabled() and not values.requires_grad):
            raise TypeError("Expected the functional to return a tensor that is differentiable in f's values.")
        return self.strength * values.mean().relu()
