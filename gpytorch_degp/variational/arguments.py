"""Checks of a strategy's arguments, with the remedy for what is left over from a call to ``VariationalStrategy``."""

from typing import Any

from gpytorch.variational import _VariationalDistribution
from torch import Tensor

from ..ensembles import BaseEnsemble
from .remainder import Remainder

_USAGE = "Use EnsembleVariationalStrategy(self, FourierEnsemble(train_x), inducing_points=points)."


def check_members(ensemble: Any, others: tuple[Any, ...], sampler: Any, prior_inputs: Any) -> None:
    """``others`` are any further positional arguments."""
    if any(isinstance(argument, Tensor | _VariationalDistribution) for argument in (ensemble, *others)):
        raise TypeError(
            "EnsembleVariationalStrategy has no inducing points unless they are passed by keyword, as is a "
            f"variational_distribution. {_USAGE}"
        )
    if others:
        raise TypeError(f"Expected the options after the ensemble as keywords, got {len(others)} by position.")
    if not isinstance(ensemble, BaseEnsemble):
        raise TypeError(
            f"Expected an Ensemble, MLPEnsemble or MultiHeadEnsemble, got {type(ensemble).__name__}. For a "
            "list of networks, use Ensemble.from_modules. To compile an ensemble, call its compile method."
        )
    if ensemble.num_members < 2:
        raise ValueError("Expected at least 2 members, got 1: one member has no covariance. Try num_members=10.")
    if sampler is not None and not callable(sampler):
        raise TypeError("Expected measurement_sampler to be callable. For a tensor, use DatasetSampler.")
    if prior_inputs is not None and not callable(prior_inputs):
        raise TypeError(f"Expected prior_inputs to be a function of the members' inputs, got {prior_inputs!r}.")


def check_prior_part(points: Any, remainder: Any, distribution: Any, *options: Any) -> None:
    """``options`` are the other arguments that need inducing points."""
    if not isinstance(remainder, Remainder | None):
        raise TypeError(f"Expected remainder to be Remainder() or None, got {remainder!r}.")
    if not isinstance(distribution, _VariationalDistribution | None):
        raise TypeError(
            "Expected variational_distribution to be one of GPyTorch's, such as NaturalVariationalDistribution(m), got "
            f"{distribution!r}."
        )
    if points is None and any(option is not None for option in (distribution, *options)):
        raise TypeError(f"Got an option of inducing points, but no inducing points. {_USAGE}")
    if remainder is not None and points is not None:
        raise ValueError("Got both inducing_points and a remainder, which do the same job. Leave the remainder out.")
