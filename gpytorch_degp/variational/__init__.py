"""The variational strategy that reads an ensemble as a Gaussian process."""

from ..prior_part.remainder import Remainder
from .diagnosis import TrainingWarning
from .strategy import EnsembleVariationalStrategy

__all__ = ["EnsembleVariationalStrategy", "Remainder", "TrainingWarning"]
