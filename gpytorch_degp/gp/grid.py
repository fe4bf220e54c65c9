"""Choosing a GP's settings on a grid, by how it predicts each row from the others."""

import math
from collections.abc import Callable
from functools import cache

from torch import Tensor


def descend(
    loss: Callable[[int], float], start: int = 0, *, limits: tuple[int, int] = (-6, 6), slack: float = 0.0
) -> int:
    """Walk downhill on a grid of integer steps, each of which usually multiplies a setting by a constant.

    Args:
        loss: Of a step. It is called once for each step that is tried.
        start: The first step.
        limits: The lowest and the highest step.
        slack: Losses within this of the least count as equal, and the first such step on the way down is returned.
            It keeps a few rows from leading the search far away for a negligible gain.
    """
    loss, path = cache(loss), [start]
    for direction in (-1, 1):
        while limits[0] <= (step := path[-1] + direction) <= limits[1] and loss(step) < loss(path[-1]) - slack / 10:
            path.append(step)
        if len(path) > 1:
            break
    return next((step for step in path if loss(step) <= loss(path[-1]) + slack), start)


def left_out_loss(residuals: Tensor, variances: Tensor, amplitude: Tensor | float = 1.0) -> float:
    """Minus the log density of left-out ``residuals`` (n×T), with the variances ``variances`` (n) × ``amplitude``."""
    total = amplitude * variances.unsqueeze(-1)
    return (residuals.square() / total + (2 * math.pi * total).log()).sum().item() / 2
