"""Kernels of neural networks, for use as priors in DE-GP or in any GPyTorch model."""

from .independent_output import IndependentOutputKernel
from .monte_carlo import MonteCarloNNGPKernel
from .nngp import NNGPKernel

__all__ = ["IndependentOutputKernel", "MonteCarloNNGPKernel", "NNGPKernel"]
