"""Benchmarks, with their data loaders and networks. Run each from the root: python -m examples.benchmarks.NAME"""
