"""The variational strategy that reads an ensemble as a Gaussian process."""

from .strategy import EnsembleVariationalStrategy

__all__ = ["EnsembleVariationalStrategy"]
