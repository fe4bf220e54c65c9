"""The variational strategy that reads an ensemble as a Gaussian process."""

from .diagnosis import TrainingWarning
from .remainder import Remainder
from .strategy import EnsembleVariationalStrategy

__all__ = ["EnsembleVariationalStrategy", "Remainder", "TrainingWarning"]
