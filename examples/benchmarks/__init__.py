"""Benchmarks, with their data loaders and networks. README.md lists the commands."""
