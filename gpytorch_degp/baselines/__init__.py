"""The alternatives to DE-GP. Each works with the same `fit` and `predict`."""

from .anchored import AnchoredEnsemble
from .bootstrap import BootstrapEnsemble, NTKGPEnsemble
from .deep_ensemble import MAP, DeepEnsemble
from .deep_gp import RandomFeatureDeepGP
from .dropout import MCDropout
from .hmc import HMC
from .laplace import Laplace
from .mean_field import MeanFieldVI
from .prior import WeightPrior

__all__ = [
    "HMC",
    "MAP",
    "AnchoredEnsemble",
    "BootstrapEnsemble",
    "DeepEnsemble",
    "Laplace",
    "MCDropout",
    "MeanFieldVI",
    "NTKGPEnsemble",
    "RandomFeatureDeepGP",
    "WeightPrior",
]
