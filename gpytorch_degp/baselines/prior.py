"""The normal prior over a network's weights."""

from dataclasses import dataclass

from torch import nn

from .._internal.checks import check_number
from ..ensembles import BaseEnsemble
from ..mlls import penalized_parameters


@dataclass(frozen=True, kw_only=True)
class WeightPrior:
    """Independent N(0, σw²/fan-in) weights and N(0, σb²) biases.

    It is the prior whose wide limit is the `NNGPKernel` with the same variances. It leaves out frozen
    parameters and those of normalisation layers. The ``kl_weight`` of `fit` multiplies its log density.

    Attributes:
        weight_variance: σw².
        bias_variance: σb², for every parameter that is not a weight matrix.
    """

    weight_variance: float = 2.0
    bias_variance: float = 0.01

    def __post_init__(self) -> None:
        for name in ("weight_variance", "bias_variance"):
            object.__setattr__(self, name, check_number(name, getattr(self, name), allow_zero=False))


DEFAULT_PRIOR = WeightPrior()


def prior_variances(prior: WeightPrior, ensemble: BaseEnsemble) -> dict[str, float]:
    """The variance of each parameter that the prior covers, by its name in the ensemble."""
    if not isinstance(prior, WeightPrior):
        raise TypeError(f"Expected prior to be a WeightPrior, got {prior!r}. Pass prior=WeightPrior(...).")
    if any(nn.parameter.is_lazy(parameter) for parameter in ensemble.parameters()):
        raise ValueError("A weight prior needs every layer's size. Call the lazy network on one batch first.")
    covered = {id(parameter) for parameter in penalized_parameters(ensemble)}
    names = {id(parameter): name for name, parameter in ensemble.named_parameters()}
    variances = {
        names[id(parameter)]: prior.weight_variance / fan_in if fan_in else prior.bias_variance
        for parameter, fan_in in ensemble.parameters_with_fan_in()
        if id(parameter) in covered
    }
    if not variances:
        raise ValueError("Expected a network with trainable weights for the prior to cover, got none.")
    return variances
