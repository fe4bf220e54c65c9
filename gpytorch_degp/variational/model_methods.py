"""The methods of the user's model that a strategy has to supply, because GPyTorch gives it no other way to.

GPyTorch finds variational parameters only inside its own distributions, and its Pyro methods sample inducing values.
The replacements are attributes of the one model. No class is changed.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor, nn


def attach(model: Any, strategy: Any) -> None:
    """A Pyro method that the model's class defines itself stays as it is."""
    for name, variational in (("named_variational_parameters", True), ("named_hyperparameters", False)):
        object.__setattr__(model, name, partial(_named_parameters, model, strategy, variational))
    for name, function in (("pyro_guide", _guide), ("pyro_model", _model)):
        if (method := getattr(type(model), name, None)) is not None and method.__module__.startswith("gpytorch."):
            object.__setattr__(model, name, partial(function, model))


def _named_parameters(model: Any, strategy: Any, variational: bool) -> Iterator[tuple[str, nn.Parameter]]:
    own = set(strategy.variational_parameters())
    return ((name, parameter) for name, parameter in model.named_parameters() if (parameter in own) == variational)


def _guide(model: Any, input: Tensor, beta: float = 1.0, name_prefix: str = "") -> Any:
    """q(f). The KL on the measurement set enters as one exact factor."""
    import pyro

    q = model(input)
    if model.training:
        kl = model.variational_strategy.kl_divergence().sum()
        pyro.factor(f"{name_prefix}.kl", beta * kl, has_rsample=True)
    return _marginals(q)


def _model(model: Any, input: Tensor, beta: float = 1.0, name_prefix: str = "") -> Any:
    """p(f), with factors for the hyperparameters' priors and the added loss terms, as in GPyTorch."""
    import pyro

    prior = model(input, prior=True)
    zero = prior.mean.new_zeros(())
    log_priors = (density.log_prob(value(module)).sum() for _, module, density, value, _ in model.named_priors())
    pyro.factor(f"{name_prefix}.log_prior", sum(log_priors, zero))
    pyro.factor(f"{name_prefix}.added_loss", sum((term.loss() for term in model.added_loss_terms()), zero))
    return _marginals(prior)


def _marginals(f: MultivariateNormal) -> torch.distributions.Distribution:
    """Masked, as the factor already holds all that f's two densities would add."""
    import pyro

    return pyro.distributions.Normal(f.mean, f.stddev).to_event(len(f.event_shape) - 1).mask(False)
