"""The prior's own part: how the kernel reaches a prediction."""
