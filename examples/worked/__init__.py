"""Worked examples of inputs and targets that are not one tensor and one label."""
