"""A whole training step, recorded once as a CUDA graph and replayed."""

from .step import CapturedStep, CaptureWarning

__all__ = ["CaptureWarning", "CapturedStep"]
