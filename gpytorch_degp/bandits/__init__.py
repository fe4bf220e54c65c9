"""Contextual bandits."""

from .thompson import ThompsonSampling

__all__ = ["ThompsonSampling"]
