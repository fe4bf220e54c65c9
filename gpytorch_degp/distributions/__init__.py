"""Distributions over function values and noise, and the exact KL divergence between them."""

from .dense import DenseEnsembleNormal, Layout
from .kl import FactoredPrior
from .marginals import Marginals
from .noise import AdditiveNoise
from .normal import EnsembleNormal, MultitaskEnsembleNormal, ensemble_normal

__all__ = [
    "AdditiveNoise",
    "DenseEnsembleNormal",
    "EnsembleNormal",
    "FactoredPrior",
    "Layout",
    "Marginals",
    "MultitaskEnsembleNormal",
    "ensemble_normal",
]
