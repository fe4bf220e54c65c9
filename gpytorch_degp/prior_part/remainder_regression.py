"""Import from `regression` instead."""

from .regression import Basis, Regression, cross_covariance, frozen_copy, sample_rows

__all__ = ["Basis", "Regression", "cross_covariance", "frozen_copy", "sample_rows"]
