"""The parts of GPyTorch's variational package that cannot apply to an ensemble, each with what to use instead."""

import inspect
from typing import Any

import torch
from gpytorch import variational
from gpytorch.optim import NGD
from torch import Tensor


def check_arguments(ensemble: Any, others: tuple[Any, ...], stray_option: bool) -> None:
    """Refuse what is left over from a call to ``VariationalStrategy``."""
    kinds = Tensor | variational._VariationalDistribution
    if stray_option or any(isinstance(argument, kinds) for argument in (ensemble, *others)):
        raise TypeError(
            "EnsembleVariationalStrategy has no inducing points unless they are passed by keyword, and takes no "
            "variational distribution. Use EnsembleVariationalStrategy(self, FourierEnsemble(train_x), "
            "inducing_points=points)."
        )
    if others:
        raise TypeError(f"Expected the options after the ensemble as keywords, got {len(others)} by position.")


def wrapped_shape(outer: Any) -> torch.Size | None:
    """The batch of GPs that the model's own strategy, which holds ours, expects of it."""
    if isinstance(outer, variational.OrthogonallyDecoupledVariationalStrategy):
        raise TypeError(
            "OrthogonallyDecoupledVariationalStrategy needs another strategy's covariance at its own inducing "
            "points. Use EnsembleVariationalStrategy on its own, with wider members for a finer mean."
        )
    if isinstance(outer, variational.LMCVariationalStrategy):
        return outer.lmc_coefficients.shape[:-1]
    independent = isinstance(outer, variational.IndependentMultitaskVariationalStrategy)
    return torch.Size([outer.num_tasks]) if independent else None


def refuse_natural_gradients() -> None:
    """If `NGD` is collecting the weights, make its step raise. It would take plain steps that are N times too long."""
    frame = inspect.currentframe()
    while frame is not None:  # An optimiser cannot be reached from its parameters, but here it is among the callers.
        if frame.f_code is torch.optim.Optimizer.__init__.__code__ and isinstance(frame.f_locals["self"], NGD):
            frame.f_locals["self"].register_step_pre_hook(_refuse_step)
        frame = frame.f_back


def _refuse_step(*_: Any) -> None:
    raise TypeError(
        "Natural gradients do not apply to an ensemble, whose weights are not the natural parameters of a normal. "
        "Use one torch.optim.Adam for all of model.parameters()."
    )
