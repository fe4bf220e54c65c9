"""One training loop, its checkpoints, and `fit` with its search for α and the length of a run."""

from .._internal.storage import CheckpointError
from .capture import CapturedStep, CaptureWarning
from .fitting import fit
from .history import History
from .monitor import NonFiniteLossError

__all__ = ["CaptureWarning", "CapturedStep", "CheckpointError", "History", "NonFiniteLossError", "fit"]
