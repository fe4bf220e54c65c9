"""Plumbing that any layer may use: checks, storage, seeds and the modes of modules."""
