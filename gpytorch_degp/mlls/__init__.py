"""The functional ELBO and its regularisers."""

from .functional_elbo import FunctionalELBO
from .regularizers import PosteriorConstraint, Regularizer, WeightPenalty

__all__ = ["FunctionalELBO", "PosteriorConstraint", "Regularizer", "WeightPenalty"]
