"""Training the prior's hyperparameters beside an ensemble, and telling the user when the ensemble cannot follow it."""

from .diagnosis import TrainingWarning
from .feedback import Feedback
from .steps import Guidance

__all__ = ["Feedback", "Guidance", "TrainingWarning"]
