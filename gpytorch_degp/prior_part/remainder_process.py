"""Import from `process` instead."""

from .process import Process, dense_normal

__all__ = ["Process", "dense_normal"]
