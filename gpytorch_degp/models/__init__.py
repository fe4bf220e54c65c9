"""The ready-made model, and the protocol through which `fit` and `predict` see any model."""

from .deep_ensemble_gp import DeepEnsembleGP
from .method import Batch, Method, Objective, TrainingSet, as_method

__all__ = ["Batch", "DeepEnsembleGP", "Method", "Objective", "TrainingSet", "as_method"]
