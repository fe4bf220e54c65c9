"""The parts of GPyTorch's variational package that cannot apply to an ensemble, each with what to use instead."""

from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from gpytorch import variational
from gpytorch.optim import NGD
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

_ensembles: WeakSet[nn.Module] = WeakSet()


def check_arguments(ensemble: Any, others: tuple[Any, ...], learn_inducing_locations: bool | None) -> None:
    """Refuse what is left over from a call to ``VariationalStrategy``."""
    kinds = Tensor | variational._VariationalDistribution
    if learn_inducing_locations is not None or any(isinstance(argument, kinds) for argument in (ensemble, *others)):
        raise TypeError(
            "EnsembleVariationalStrategy has no inducing points and no variational distribution: an ensemble takes "
            "the place of both. Use EnsembleVariationalStrategy(self, FourierEnsemble(train_x))."
        )
    if others:
        raise TypeError(f"Expected the options after the ensemble as keywords, got {len(others)} by position.")


def wrapped_shape(outer: Any) -> torch.Size | None:
    """The batch of GPs that the model's own strategy, which holds ours, expects of it."""
    if isinstance(outer, variational.OrthogonallyDecoupledVariationalStrategy):
        raise TypeError(
            "OrthogonallyDecoupledVariationalStrategy needs a covariance at inducing points, and an ensemble has "
            "none. Use EnsembleVariationalStrategy on its own, with wider members for a finer mean."
        )
    if isinstance(outer, variational.LMCVariationalStrategy):
        return outer.lmc_coefficients.shape[:-1]
    independent = isinstance(outer, variational.IndependentMultitaskVariationalStrategy)
    return torch.Size([outer.num_tasks]) if independent else None


def refuse_natural_gradients(ensemble: nn.Module) -> None:
    """Make `NGD` raise before it moves these weights. It would take plain steps that are N times too long."""
    _ensembles.add(ensemble)
    _watch_optimizers()


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)  # An optimiser cannot be reached from its parameters.


def _before_step(optimizer: Any, *_: Any) -> None:
    if not isinstance(optimizer, NGD):
        return
    weights = {parameter for ensemble in _ensembles for parameter in ensemble.parameters()}
    if any(parameter in weights for group in optimizer.param_groups for parameter in group["params"]):
        raise TypeError(
            "Natural gradients do not apply to an ensemble, whose weights are not the natural parameters of a normal. "
            "Use one torch.optim.Adam for all of model.parameters()."
        )
