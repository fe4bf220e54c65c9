"""The variational strategy that reads an ensemble as a Gaussian process."""

from ..guidance import TrainingWarning
from ..prior_part.remainder import Remainder
from .strategy import EnsembleVariationalStrategy

__all__ = ["EnsembleVariationalStrategy", "Remainder", "TrainingWarning"]
