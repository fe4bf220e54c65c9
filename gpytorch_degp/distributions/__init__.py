"""Distributions over function values, and the exact KL divergence between them."""

from .kl import FactoredPrior
from .marginals import Marginals
from .normal import EnsembleNormal, MultitaskEnsembleNormal, ensemble_normal

__all__ = ["EnsembleNormal", "FactoredPrior", "Marginals", "MultitaskEnsembleNormal", "ensemble_normal"]
