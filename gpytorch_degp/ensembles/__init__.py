"""Ensembles: modules that map n inputs to the M×n×C outputs of M members."""

from .base import BaseEnsemble
from .fourier import FourierEnsemble
from .mlp import MLPEnsemble
from .modules import Ensemble, MultiHeadEnsemble
from .sharded import ShardedEnsemble

__all__ = ["BaseEnsemble", "Ensemble", "FourierEnsemble", "MLPEnsemble", "MultiHeadEnsemble", "ShardedEnsemble"]
