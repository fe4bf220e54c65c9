"""What earlier releases stored, as functions from an old dict to today's. Only this package knows version numbers."""

from .pickles import state_from_pickle

__all__ = ["state_from_pickle"]
