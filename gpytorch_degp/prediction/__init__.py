"""Predictions with their uncertainty split, calibration, conformal wrappers and export."""

from .calibration import calibrate
from .classification import ClassificationPrediction, MultiLabelPrediction, OrdinalPrediction
from .conformal import SplitConformal
from .export import export
from .predict import predict
from .regression import RegressionPrediction
from .selection import select_batch

__all__ = [
    "ClassificationPrediction",
    "MultiLabelPrediction",
    "OrdinalPrediction",
    "RegressionPrediction",
    "SplitConformal",
    "calibrate",
    "export",
    "predict",
    "select_batch",
]
