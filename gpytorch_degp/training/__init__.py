"""The training loop, its checkpoints, and training on several processes."""

from .._internal.storage import CheckpointError
from .capture import CapturedStep, CaptureWarning
from .history import History
from .monitor import NonFiniteLossError

__all__ = ["CaptureWarning", "CapturedStep", "CheckpointError", "History", "NonFiniteLossError"]
