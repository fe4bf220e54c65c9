"""Ensembles that perturb both the prior and the data."""

from collections.abc import Callable

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from .._internal.modes import batch_norm_layers, evaluating
from ..data.rows import Inputs
from ..distributions.surrogates import with_gradient_of
from ..ensembles import BaseEnsemble
from ..likelihoods import as_observation_model
from ..models import Batch, TrainingSet
from .anchored import AnchoredEnsemble, PriorDraw
from .observations import known_noise, log_likelihood
from .prior import DEFAULT_PRIOR, WeightPrior


class BootstrapEnsemble(AnchoredEnsemble):
    """An `AnchoredEnsemble`, with the same arguments, whose members also see their own version of the data.

    With Gaussian noise σ², each member fits targets y + σε, for fixed standard normal ε. For a linear model
    the members are then exact posterior samples. With any other likelihood, or dense outputs, each member gives
    each row a fixed Exp(1) weight: the weighted likelihood bootstrap (Newton and Raftery, 1994).
    """

    perturbation_seed: Tensor

    def _draw(self, prior: WeightPrior) -> None:
        super()._draw(prior)
        self.register_buffer("perturbation_seed", torch.randint(2**31, ()))

    def _positions(self, batch: Batch) -> Tensor:
        if batch.index is None:
            raise ValueError(
                f"{type(self).__name__} keeps one perturbation for each row, so it needs the rows' positions. "
                "Pass (x, y) or a Dataset that has a length, not a stream."
            )
        return batch.index

    def _data_term(self, likelihood: Likelihood, data: TrainingSet) -> Callable[[Batch], Tensor]:
        num_positions = num_targets = 0
        for batch in data:
            num_positions, num_targets = max(num_positions, int(self._positions(batch).max()) + 1), batch.y[0].numel()
        observations = as_observation_model(likelihood)
        plain = not observations.reads_log_noise and observations.num_outputs == num_targets
        gaussian = plain and observations.gaussian_noise(None) is not None
        generator = torch.Generator().manual_seed(int(self.perturbation_seed))
        draws = torch.empty(self.ensemble.num_members, num_positions, num_targets if gaussian else 1, device="cpu")
        draws = draws.normal_(generator=generator) if gaussian else draws.exponential_(generator=generator)

        def term(batch: Batch) -> Tensor:
            values, log_noise = self._training_values(observations, batch.x)
            log_probs = log_likelihood(observations, batch, values, log_noise)
            own = draws[:, self._positions(batch).cpu()].to(values)
            if not gaussian:
                return log_probs * own.squeeze(-1)
            with torch.no_grad():
                stddev = observations.conditional(values[0], **known_noise(batch)).stddev.reshape(values.shape[1:])
                shift = own / stddev * (batch.y == batch.y).reshape(stddev.shape)
                if batch.weight is not None:  # A weight of w is a noise of σ/√w.
                    shift = shift * batch.weight.to(shift).sqrt().unsqueeze(-1)
            # Moving y by σε adds ε/σ to the gradient in f. Adding only that keeps the perturbation out of the
            # noise's own gradient, where it would make σ grow without end.
            return with_gradient_of(log_probs, log_probs + (shift * values).sum(-1))

        return term


class NTKGPEnsemble(BootstrapEnsemble):
    """A bootstrap ensemble that samples the GP posterior under the NTK when it is wide (He et al., 2020).

    Each member predicts g(x, w) − g(x, w₀) + J(x)·v, where w₀ is its anchor, J its Jacobian there, and v a
    second draw from the prior. It thus starts as a sample from the GP whose kernel is its own tangent
    kernel, the one that it moves in. A step costs about twice a plain ensemble's.

    Args:
        ensemble: Members without batch norm. Their trainable weights are overwritten with their anchors.
        prior: Its variances are those of the limiting `NeuralTangentKernel`.
    """

    def __init__(self, ensemble: BaseEnsemble, *, prior: WeightPrior = DEFAULT_PRIOR) -> None:
        if isinstance(ensemble, BaseEnsemble) and batch_norm_layers(ensemble):
            raise ValueError(
                "NTKGPEnsemble adds a fixed function to each member, and batch norm's statistics would change it. "
                "Remove batch norm, or use BootstrapEnsemble."
            )
        super().__init__(ensemble, prior=prior)
        self.tangents = PriorDraw(prior, ensemble)
        # Normalisation layers are trained but have no anchors, so the fixed function needs their first values.
        others = [(name, p) for name, p in ensemble.named_parameters() if p.requires_grad]
        self._unanchored = [name for name, _ in others if name not in self._variances]
        for position, name in enumerate(self._unanchored):
            self.register_buffer(f"initial_{position}", ensemble.get_parameter(name).detach().clone())

    def _predictive_outputs(self, x: Inputs) -> Tensor:
        return self._twin()._outputs(x)

    def _outputs(self, x: Inputs) -> Tensor:
        initial = {name: self.get_buffer(f"initial_{position}") for position, name in enumerate(self._unanchored)}

        def members(weights: dict[str, Tensor]) -> Tensor:
            return self._outputs_with({**weights, **initial}, x)

        with evaluating(self.ensemble):
            try:
                start, sample = torch.func.jvp(members, (self.anchors.by_name(),), (self.tangents.by_name(),))[:2]
            except NotImplementedError as error:
                raise ValueError(
                    "NTKGPEnsemble needs forward-mode derivatives, which a layer of this network lacks. Use "
                    "BootstrapEnsemble."
                ) from error
        return super()._outputs(x) - start + sample
