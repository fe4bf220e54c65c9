"""Bandits and Bayesian optimisation."""
