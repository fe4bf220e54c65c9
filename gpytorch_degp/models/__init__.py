"""The ready-made model, and the protocol through which `fit` and `predict` see any model."""

from ..data.rows import Batch
from . import ensemble_gp as _ensemble_gp  # noqa: F401 (registers ApproximateGP with as_method)
from . import exact_gp as _exact_gp  # noqa: F401 (registers ExactGP with as_method)
from .deep_ensemble_gp import DeepEnsembleGP
from .defaults import FitDefaults, fit_defaults_of
from .method import Method, Objective, TrainingSet, as_method

__all__ = [
    "Batch",
    "DeepEnsembleGP",
    "FitDefaults",
    "Method",
    "Objective",
    "TrainingSet",
    "as_method",
    "fit_defaults_of",
]
