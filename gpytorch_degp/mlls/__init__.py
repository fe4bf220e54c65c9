"""The functional ELBO and its regularisers."""

from .functional_elbo import FunctionalELBO
from .regularizers import PosteriorConstraint, Regularizer, WeightPenalty
from .regularizers import penalized_parameters as penalized_parameters

__all__ = ["FunctionalELBO", "PosteriorConstraint", "Regularizer", "WeightPenalty"]
