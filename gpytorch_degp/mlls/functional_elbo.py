"""The paper's training objective."""

from collections.abc import Iterable
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import ApproximateGP
from torch import Tensor

from .._checks import check_number
from ..likelihoods.compatibility import expected_log_prob
from .regularizers import Regularizer


class FunctionalELBO(MarginalLogLikelihood):
    """[Σ E_q log p(y | f) − α·KL(q ‖ p) − penalties] / B on a batch of B rows (Eq. 14). Maximise it.

    ``VariationalELBO(num_data=N, beta=b)`` is the same objective with α = b·B/N. This one also
    checks the targets, and allows α = 0. Priors on hyperparameters are weighted as the KL is.

    Args:
        likelihood: p(y | f).
        model: A model with an `EnsembleVariationalStrategy`.
        kl_weight: α. At 0 the prior is never evaluated.
        regularizers: Callables from the model and B to a penalty, such as `WeightPenalty`.

    Example:
        >>> mll = FunctionalELBO(likelihood, model, kl_weight=0.1)
        >>> loss = -mll(model(x), y)
    """

    def __init__(
        self,
        likelihood: Likelihood,
        model: ApproximateGP,
        *,
        kl_weight: float = 1.0,
        regularizers: Iterable[Regularizer] = (),
    ) -> None:
        if not isinstance(model, ApproximateGP) or not isinstance(likelihood, Likelihood):
            raise TypeError(
                f"Expected a likelihood and then an ApproximateGP, got {type(likelihood).__name__} and "
                f"{type(model).__name__}."
            )
        super().__init__(likelihood, model)
        self.kl_weight = check_number("kl_weight", kl_weight)
        self.regularizers = tuple(regularizers)
        # Found once: searching a large ensemble's modules at every step would be slow.
        self._hyperpriors = [entry[1:4] for entry in self.named_priors()]

    def terms(self, q: MultivariateNormal, target: Tensor, **kwargs: Any) -> dict[str, Tensor]:
        """The objective's terms by name, each signed, weighted and divided by B."""
        batch_size = q.event_shape[0]
        terms = {"log likelihood": expected_log_prob(self.likelihood, target, q, **kwargs)}
        if self.kl_weight:
            terms["KL"] = -self.kl_weight * self.model.variational_strategy.kl_divergence()
            if self._hyperpriors:
                log_priors = [prior.log_prob(value(module)).sum() for module, prior, value in self._hyperpriors]
                terms["hyperprior"] = self.kl_weight * torch.stack(log_priors).sum()
        if self.regularizers:
            first, *others = (penalty(self.model, batch_size) for penalty in self.regularizers)
            terms["penalty"] = -sum(others, first)
        return {name: term / batch_size for name, term in terms.items()}

    def forward(self, q: MultivariateNormal, target: Tensor, **kwargs: Any) -> Tensor:
        first, *others = self.terms(q, target, **kwargs).values()
        return sum(others, first)
