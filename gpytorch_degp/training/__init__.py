"""Training: the loop, its automatic settings, checkpoints and several processes."""

from .._storage import CheckpointError
from .capture import CapturedStep, CaptureWarning
from .fit import fit
from .history import History
from .monitor import NonFiniteLossError

__all__ = ["CaptureWarning", "CapturedStep", "CheckpointError", "History", "NonFiniteLossError", "fit"]
