"""Ensembles that perturb both the prior and the data."""

from collections.abc import Callable

import torch
from gpytorch import likelihoods
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from .._modes import batch_norm_layers, evaluating
from ..ensembles import BaseEnsemble
from ..models.method import Batch, TrainingSet, batch_noise
from .anchored import AnchoredEnsemble, PriorDraw
from .base import checked_outputs
from .observations import log_likelihood, split_noise
from .prior import DEFAULT_PRIOR, WeightPrior


class BootstrapEnsemble(AnchoredEnsemble):
    """An `AnchoredEnsemble`, with the same arguments, whose members also see their own version of the data.

    With Gaussian noise σ², each member fits targets y + σε, for fixed standard normal ε. For a linear model
    the members are then exact posterior samples. With any other likelihood, each member gives each row a
    fixed Exp(1) weight: the weighted likelihood bootstrap (Newton and Raftery, 1994).
    """

    perturbation_seed: Tensor

    def _draw(self, prior: WeightPrior) -> None:
        super()._draw(prior)
        self.register_buffer("perturbation_seed", torch.randint(2**31, ()))

    def _data_term(self, likelihood: Likelihood, data: TrainingSet) -> Callable[[Batch], Tensor]:
        num_positions = num_targets = 0
        for batch in data:
            if batch.index is None:
                raise ValueError(
                    f"{type(self).__name__} keeps one perturbation for each row, so it needs the rows' positions. "
                    "Pass (x, y) or a Dataset, not a DataLoader."
                )
            num_positions, num_targets = max(num_positions, int(batch.index.max()) + 1), batch.y[0].numel()
        gaussian = isinstance(likelihood, likelihoods._GaussianLikelihoodBase)
        generator = torch.Generator().manual_seed(int(self.perturbation_seed))
        draws = torch.empty(self.ensemble.num_members, num_positions, num_targets if gaussian else 1)
        draws = draws.normal_(generator=generator) if gaussian else draws.exponential_(generator=generator)

        def term(batch: Batch) -> Tensor:
            values, log_noise = split_noise(self._outputs(batch.x), self.noise_outputs)
            log_probs, own = log_likelihood(likelihood, batch, values, log_noise), draws[:, batch.index].to(values)
            if not gaussian:
                return log_probs * own.squeeze(-1)
            with torch.no_grad():
                stddev = likelihood.forward(values[0].squeeze(-1), **batch_noise(likelihood, batch)).stddev
            # Moving y by σε adds ε/σ to the slope in f. Adding only that slope keeps the perturbation out of
            # the noise's own gradient, where it would make σ grow without end.
            return log_probs + (own / stddev.reshape(values.shape[1:]) * (values - values.detach())).sum(-1)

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

    def _outputs(self, x: Tensor) -> Tensor:
        initial = {name: self.get_buffer(f"initial_{position}") for position, name in enumerate(self._unanchored)}

        def members(weights: dict[str, Tensor]) -> Tensor:
            return torch.func.functional_call(self.ensemble, (weights, initial), (x,))

        with evaluating(self.ensemble):
            try:
                start, sample = torch.func.jvp(members, (self.anchors.by_name(),), (self.tangents.by_name(),))[:2]
            except NotImplementedError as error:
                raise ValueError(
                    "NTKGPEnsemble needs forward-mode derivatives, which a layer of this network lacks. Use "
                    "BootstrapEnsemble."
                ) from error
        return checked_outputs(self.ensemble(x) - start + sample)
