"""What the methods that train a network's weights share."""

from collections.abc import Callable, Sequence

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from ..distributions import Marginals
from ..ensembles import BaseEnsemble, Ensemble, MultiHeadEnsemble
from ..mlls import PosteriorConstraint, Regularizer
from ..models import Batch, Method, Objective, TrainingSet
from .observations import log_likelihood, split_noise
from .prior import WeightPrior, prior_variances


class NetworkMethod(Method):
    """Maximises the members' mean of log p(y | w) + α·log p(w), and predicts with their mixture (Eq. 3)."""

    def __init__(self, ensemble: BaseEnsemble, prior: WeightPrior | None, noise_outputs: bool) -> None:
        super().__init__()
        if not isinstance(ensemble, BaseEnsemble):
            raise TypeError(
                f"Expected an Ensemble, MLPEnsemble or MultiHeadEnsemble, got {type(ensemble).__name__}. For a "
                "list of networks, use Ensemble.from_modules."
            )
        self.ensemble, self.prior, self.noise_outputs = ensemble, prior, noise_outputs
        self._variances = {} if prior is None else prior_variances(prior, ensemble)

    def objective(
        self, likelihood: Likelihood, data: TrainingSet, kl_weight: float, regularizers: Sequence[Regularizer]
    ) -> Objective:
        if any(isinstance(regularizer, PosteriorConstraint) for regularizer in regularizers):
            raise ValueError(f"PosteriorConstraint needs a DE-GP model, got {type(self).__name__}.")
        data_term = self._data_term(likelihood, data)
        prior_term = self._prior_term() if self._variances and kl_weight else None

        def terms(batch: Batch) -> dict[str, Tensor]:
            result = {"log likelihood": data_term(batch).mean()}
            if prior_term is not None:
                result["prior"] = prior_term() * (kl_weight / data.num_rows)
            if regularizers:
                penalties = torch.stack([penalty(self, len(batch.x)) for penalty in regularizers])
                result["penalty"] = -penalties.sum() / len(batch.x)
            return result

        return terms

    def marginals(self, x: Tensor) -> Marginals:
        values, log_noise = split_noise(self._predictive_outputs(x), self.noise_outputs)
        return Marginals(values, log_noise=log_noise)

    def _predictive_outputs(self, x: Tensor) -> Tensor:
        """The outputs of the functions that predictions average over, S×n×C."""
        return self._outputs(x)

    def _outputs(self, x: Tensor) -> Tensor:
        """The outputs of the functions that are trained, S×n×C."""
        return checked_outputs(self.ensemble(x))

    def _data_term(self, likelihood: Likelihood, data: TrainingSet) -> Callable[[Batch], Tensor]:
        """From a batch to each function's log likelihood of each row."""
        return lambda batch: log_likelihood(likelihood, batch, *split_noise(self._outputs(batch.x), self.noise_outputs))

    def _prior_term(self) -> Callable[[], Tensor]:
        """The members' mean log prior, up to a constant."""
        weights, centres = self._weights(), self._centres()
        shared = isinstance(self.ensemble, MultiHeadEnsemble)
        # A shared trunk belongs to every member, so its term is not divided among them.
        factors = [
            -0.5 / variance / (1 if shared and name.startswith("trunk.") else self.ensemble.num_members)
            for name, variance in self._variances.items()
        ]
        coefficients = next(iter(weights.values())).new_tensor(factors)
        return lambda: (
            coefficients
            @ torch.stack(
                [nn.functional.mse_loss(weight, centres[name], reduction="sum") for name, weight in weights.items()]
            )
        )

    def _weights(self) -> dict[str, nn.Parameter]:
        """The parameters that the prior covers."""
        return {name: self.ensemble.get_parameter(name) for name in self._variances}

    def _centres(self) -> dict[str, Tensor]:
        """Where the prior pulls each of them."""
        return {name: weight.new_zeros(()).expand(weight.shape) for name, weight in self._weights().items()}


def checked_outputs(outputs: Tensor) -> Tensor:
    if outputs.dim() != 3:
        raise ValueError(f"Expected one output vector for each row, got {tuple(outputs.shape[1:])}. Pass n×d inputs.")
    return outputs


def single(network: nn.Module) -> Ensemble:
    """One network as an ensemble, which casts its inputs and checks its outputs."""
    if isinstance(network, BaseEnsemble) or not isinstance(network, nn.Module):
        raise TypeError(f"Expected one network, as a torch.nn.Module, got {type(network).__name__}.")
    return Ensemble.from_modules([network])
