"""Samplers of the extra measurement points, at which the KL is taken besides the batch."""

from .blending import BlendSampler, ShuffleSampler, TokenBlendSampler
from .samplers import DatasetSampler, MeasurementSampler, NearDataSampler, UniformSampler

__all__ = [
    "BlendSampler",
    "DatasetSampler",
    "MeasurementSampler",
    "NearDataSampler",
    "ShuffleSampler",
    "TokenBlendSampler",
    "UniformSampler",
]
