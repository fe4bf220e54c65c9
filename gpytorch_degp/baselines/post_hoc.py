"""Methods that find the MAP weights by gradient descent, and then the posterior around them."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from ..data.rows import Inputs
from ..distributions import Marginals
from ..mlls import Regularizer
from ..models import Objective, TrainingSet
from .base import NetworkMethod, single
from .prior import WeightPrior, prior_variances


class PostHocMethod(NetworkMethod):
    """`finalize` sets ``_posterior``, a dict of plain values and tensors that is part of the ``state_dict``.

    Until then `marginals` is the MAP estimate, which is what `fit` scores on validation data after each epoch.
    """

    def __init__(self, network: nn.Module, prior: WeightPrior, noise_outputs: bool) -> None:
        super().__init__(single(network), prior, noise_outputs)
        self._variances = prior_variances(prior, self.ensemble)
        self._posterior: dict[str, Any] | None = None
        self._kl_weight = 1.0

    def objective(
        self, likelihood: Likelihood, data: TrainingSet, kl_weight: float, regularizers: Sequence[Regularizer]
    ) -> Objective:
        if kl_weight == 0 or regularizers:
            raise ValueError(
                f"{type(self).__name__} needs the posterior of a proper normal prior. Pass a kl_weight above 0, and "
                "no regularizers."
            )
        self.set_extra_state(None)
        self._kl_weight = kl_weight
        return super().objective(likelihood, data, kl_weight, regularizers)

    def scaled_marginals(self, x: Inputs) -> Marginals:
        self._fitted()
        return super().scaled_marginals(x)

    def get_extra_state(self) -> dict[str, Any] | None:
        return self._posterior

    def set_extra_state(self, state: dict[str, Any] | None) -> None:
        self._posterior = state

    def _fitted(self) -> dict[str, Any]:
        if self._posterior is None:
            raise RuntimeError(f"This {type(self).__name__} has no posterior yet. Let fit run to its end first.")
        return self._posterior

    def _prior_stddevs(self) -> Tensor:
        """Each covered weight's standard deviation under the prior raised to the power α, as one vector."""
        return torch.cat(
            [
                weight.new_full((weight.numel(),), (self._variances[name] / self._kl_weight) ** 0.5)
                for name, weight in self._weights().items()
            ]
        )
