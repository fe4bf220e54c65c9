"""Kernels of neural networks, for use as priors in DE-GP or in any GPyTorch model."""

from .convolutional import ConvNNGPKernel
from .empirical_ntk import EmpiricalNTKKernel
from .features import FeatureKernel
from .independent_output import IndependentOutputKernel
from .logits import LogitKernel
from .monte_carlo import MonteCarloNNGPKernel
from .nngp import NeuralTangentKernel, NNGPKernel

__all__ = [
    "ConvNNGPKernel",
    "EmpiricalNTKKernel",
    "FeatureKernel",
    "IndependentOutputKernel",
    "LogitKernel",
    "MonteCarloNNGPKernel",
    "NNGPKernel",
    "NeuralTangentKernel",
]
