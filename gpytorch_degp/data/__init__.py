"""Rows: how they are counted, sliced, weighted, loaded and split."""
