"""The alternatives to DE-GP. Each works with the same `fit` and `predict`."""

from .anchored import AnchoredEnsemble
from .deep_ensemble import MAP, DeepEnsemble
from .dropout import MCDropout
from .prior import WeightPrior

__all__ = ["MAP", "AnchoredEnsemble", "DeepEnsemble", "MCDropout", "WeightPrior"]
