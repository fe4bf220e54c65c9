"""The paper's training objective."""

from collections.abc import Iterable
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import ApproximateGP
from torch import Tensor

from .._internal.checks import check_number
from ..data.rows import check_columns
from ..distributions import DenseEnsembleNormal
from ..likelihoods import as_observation_model
from ..variational import EnsembleVariationalStrategy
from .regularizers import Regularizer


def elbo_terms(log_probs: Tensor, kl: Tensor | None, kl_weight: float, size: int) -> dict[str, Tensor]:
    """Σ E_q log p(y | f) / B and −α·KL / B, from the rows' weighted terms, …×n."""
    terms = {"log likelihood": log_probs.sum(-1) / size}
    return terms if kl is None else terms | {"KL": kl * (-kl_weight / size)}


class FunctionalELBO(MarginalLogLikelihood):
    """[Σ E_q log p(y | f) − α·KL(q ‖ p) − penalties] / B on a batch of B rows (Eq. 14). Maximise it.

    ``VariationalELBO(num_data=N, beta=b)`` is the same objective with α = b·B/N. This one also
    checks the targets, and allows α = 0. Priors on hyperparameters are weighted as the KL is, and added loss terms
    count as they do in GPyTorch. For dense outputs, B counts every pixel or token.

    Args:
        likelihood: p(y | f).
        model: A model with an `EnsembleVariationalStrategy`.
        kl_weight: α. At 0 the prior is never evaluated.
        regularizers: Callables from the model and B to a penalty, such as `WeightPenalty`.

    Example:
        >>> model = degp.DeepEnsembleGP(degp.MLPEnsemble(1, (8,), 1, num_members=4), degp.NNGPKernel(1))
        >>> mll = FunctionalELBO(gpytorch.likelihoods.GaussianLikelihood(), model, kl_weight=0.1)
        >>> x, y = torch.randn(2, 8)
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
        self._loss_owners = [module for module in model.modules() if isinstance(module, gpytorch.Module)]
        self._checked_values = False

    def terms(
        self, q: MultivariateNormal, target: Tensor, *, sample_weight: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Tensor]:
        """The objective's terms by name, each signed, weighted and divided by B.

        ``sample_weight`` multiplies each row's log likelihood. Other keywords go to the likelihood.
        """
        observations, strategy = as_observation_model(self.likelihood), self.model.variational_strategy
        num_rows = size = q.event_shape[0]
        log_probs = observations.expected_log_prob(target, q, **kwargs)
        layout = observations.layout(tuple(q.mean.shape[1:])) if isinstance(q, DenseEnsembleNormal) else None
        if layout is not None:
            size = q.mean.numel() // layout.channels
        if not self._checked_values and not q.mean.is_meta:
            self._checked_values, values = True, q.mean.detach()
            values = (
                values.reshape(-1, q.event_shape[1:].numel()) if layout is None else layout.to_rows(values.flatten(1))
            )
            observations.check_values(values)
        if isinstance(strategy, EnsembleVariationalStrategy) and strategy.training and strategy.record.calibrated:
            strategy.when_trained(observations.forget_calibration)
        if sample_weight is not None:
            log_probs = log_probs * check_columns({"sample_weight": sample_weight}, num_rows)["sample_weight"].to(
                log_probs
            )

        terms = elbo_terms(log_probs, strategy.kl_divergence() if self.kl_weight else None, self.kl_weight, size)
        if self.kl_weight and self._hyperpriors:
            log_priors = [prior.log_prob(value(module)).sum() for module, prior, value in self._hyperpriors]
            terms["hyperprior"] = self.kl_weight * torch.stack(log_priors).sum() / size
        if self.regularizers:
            first, *others = (penalty(self.model, num_rows) for penalty in self.regularizers)
            terms["penalty"] = -sum(others, first) / size
        if any(module._added_loss_terms for module in self._loss_owners):
            first, *others = (term.loss() for term in self.model.added_loss_terms())
            terms["added loss"] = -sum(others, first).to(log_probs)
        return terms

    def forward(self, q: MultivariateNormal, target: Tensor, **kwargs: Any) -> Tensor:
        first, *others = self.terms(q, target, **kwargs).values()
        return sum(others, first)
