"""`fit`, and what it chooses for any model: how long to train, at which α, and the calibration."""

from .fit import fit

__all__ = ["fit"]
