"""What the methods that train a network's weights share."""

from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from typing import Self

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from ..data.rows import Inputs
from ..distributions import Marginals
from ..ensembles import BaseEnsemble, Ensemble, MultiHeadEnsemble
from ..likelihoods import ObservationModel, as_observation_model
from ..mlls import PosteriorConstraint, Regularizer
from ..models import Batch, Method, Objective, TrainingSet
from .observations import as_marginals, log_likelihood, split_noise
from .prior import WeightPrior, prior_variances


class NetworkMethod(Method):
    """Maximises the members' mean of log p(y | w) + α·log p(w), and predicts with their mixture (Eq. 3)."""

    takes_sample_weight = True
    _checked_settings: tuple[str, ...] = ("noise_outputs",)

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
        data_term, self._values_checked = self._data_term(likelihood, data), False
        prior_term = self._prior_term() if self._variances and kl_weight else None

        def terms(batch: Batch) -> dict[str, Tensor]:
            result = {"log likelihood": data_term(batch).mean()}
            if prior_term is not None:
                result["prior"] = prior_term() * (kl_weight / data.num_rows)
            if regularizers:
                penalties = torch.stack([penalty(self, len(batch.y)) for penalty in regularizers])
                result["penalty"] = -penalties.sum() / len(batch.y)
            return result

        return terms

    def marginals(self, x: Inputs) -> Marginals:
        return as_marginals(*split_noise(self._predictive_outputs(x), self.noise_outputs))

    def _predictive_outputs(self, x: Inputs) -> Tensor:
        """The outputs of the functions that predictions average over, S×n×C."""
        return self._outputs(x)

    def _outputs(self, x: Inputs) -> Tensor:
        """The outputs of the functions that are trained, S×n×C."""
        return self._checked(self.ensemble(x), x)

    def _outputs_with(self, weights: dict[str, Tensor], x: Inputs) -> Tensor:
        """The members' outputs with these weights in place of their own."""
        return self._checked(torch.func.functional_call(self.ensemble, weights, (x,)), x)

    def _twin(self) -> Self:
        """This method with layers of its own, which share their tensors with this one's.

        A prediction that swaps weights or adds hooks does so on a twin, as other threads may be predicting too.
        """
        holders = (
            part for layer in self.ensemble.modules() for part in (layer._parameters, layer._buffers, vars(layer))
        )
        tensors = {id(value): value for holder in holders for value in holder.values() if isinstance(value, Tensor)}
        twin = copy(self)
        twin._modules = self._modules | {"ensemble": deepcopy(self.ensemble, tensors)}
        return twin

    def _checked(self, outputs: Tensor, x: Inputs) -> Tensor:
        if outputs.dim() > 3 and isinstance(x, Tensor) and self.ensemble.row_dim(x):
            shape = tuple(outputs.shape[1:])
            raise ValueError(f"Expected one output vector for each row, got {shape}. Pass n×d inputs.")
        return outputs

    def _data_term(self, likelihood: Likelihood, data: TrainingSet) -> Callable[[Batch], Tensor]:
        """From a batch to each function's log likelihood of each row."""
        observations = as_observation_model(likelihood)

        def term(batch: Batch) -> Tensor:
            return log_likelihood(observations, batch, *self._training_values(observations, batch.x))

        return term

    def _training_values(self, observations: ObservationModel, x: Inputs) -> tuple[Tensor, Tensor | None]:
        """The function values and any noise outputs. The likelihood gets to look at a run's first."""
        values, log_noise = split_noise(self._outputs(x), self.noise_outputs)
        if not self._values_checked:
            self._values_checked, first = True, as_marginals(values[:1].detach(), None)
            layout = first.output_shape and observations.layout(first.output_shape)
            observations.check_values((first.by_position(layout) if layout else first).loc[0])
        return values, log_noise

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
        """The prior's mean for each of them."""
        return {name: weight.new_zeros(()).expand(weight.shape) for name, weight in self._weights().items()}


def single(network: nn.Module) -> Ensemble:
    """One network as an ensemble, which casts its inputs and checks its outputs."""
    if isinstance(network, BaseEnsemble) or not isinstance(network, nn.Module):
        raise TypeError(f"Expected one network, as a torch.nn.Module, got {type(network).__name__}.")
    return Ensemble.from_modules([network])
