"""Variational inference with an independent normal for each weight."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._internal.checks import check_count, check_number
from ..data.rows import Inputs
from .base import NetworkMethod, single
from .prior import DEFAULT_PRIOR, WeightPrior, prior_variances


class MeanFieldVI(NetworkMethod):
    """Maximises E_q log p(y | w) − α·KL(q ‖ prior) for a factorised normal q over the weights.

    The network's own weights are q's means. Predictions use fixed draws, shared by all rows.

    Args:
        network: Maps n inputs to n×C outputs. It is trained in place.
        prior: p(w).
        num_samples: Draws to predict with.
        num_training_samples: Draws in each step.
        initial_scale: q's first standard deviations, relative to the prior's.
        noise_outputs: As for `DeepEnsemble`.
    """

    _adopted_settings = (*NetworkMethod._adopted_settings, "num_samples")
    export_advice = "its predictions come from seeded random draws of the weights. Save its state_dict instead."

    def __init__(
        self,
        network: nn.Module,
        *,
        prior: WeightPrior = DEFAULT_PRIOR,
        num_samples: int = 64,
        num_training_samples: int = 1,
        initial_scale: float = 0.05,
        noise_outputs: bool = False,
    ) -> None:
        super().__init__(single(network), prior, noise_outputs)
        self.num_samples = check_count("num_samples", num_samples)
        self.num_training_samples = check_count("num_training_samples", num_training_samples)
        log_scale = math.log(check_number("initial_scale", initial_scale, allow_zero=False))
        variances = prior_variances(prior, self.ensemble)
        self.log_stddevs = nn.ParameterList(
            torch.full_like(weight, log_scale + math.log(variances[name]) / 2)
            for name, weight in self._weights().items()
        )

    def _outputs(self, x: Inputs) -> Tensor:
        return self._sampled_outputs(x, self.num_training_samples, torch.randn_like)

    def _predictive_outputs(self, x: Inputs) -> Tensor:
        generator = torch.Generator().manual_seed(0)

        def normal_like(weight: Tensor) -> Tensor:
            return torch.randn(weight.shape, generator=generator, device="cpu").to(weight)

        return self._twin()._sampled_outputs(x, self.num_samples, normal_like)

    def _sampled_outputs(self, x: Inputs, count: int, normal_like: Callable[[Tensor], Tensor]) -> Tensor:
        """Draws come in opposite pairs, which cancels the first-order noise in their mean."""
        means, stddevs, outputs = self._weights(), [log_stddev.exp() for log_stddev in self.log_stddevs], []
        steps: list[Tensor] = []
        for number in range(count):
            steps = [-step for step in steps] if number % 2 else [stddev * normal_like(stddev) for stddev in stddevs]
            weights = {name: mean + step for (name, mean), step in zip(means.items(), steps, strict=True)}
            outputs.append(self._outputs_with(weights, x))
        return torch.cat(outputs)

    def _prior_term(self) -> Callable[[], Tensor]:
        """−KL(q ‖ prior)."""
        of_means, variances = super()._prior_term(), list(self._variances.values())

        def negative_kl() -> Tensor:
            pairs = zip(self.log_stddevs, variances, strict=True)
            log_ratios = torch.cat([2 * log_stddev.flatten() - math.log(variance) for log_stddev, variance in pairs])
            return of_means() - (log_ratios.expm1() - log_ratios).sum() / 2

        return negative_kl
