"""When a run with inducing points has nothing left to learn.

With Gaussian noise and few rows, the prior, the noise and q(v) are at their optimum before the first step. If the
points also leave out next to nothing, the model is the exact GP, and only the members could improve on it.
"""

from typing import Any

import torch

from ..data.sampling import sample_batches
from .held_prior import MAX_ROWS
from .inducing_fit import NEGLIGIBLE, residual_variance
from .method import TrainingSet

TRIAL_STEPS = 64
"""The members get so many steps to show a gain."""
_LEAST_GAIN = 0.01


@torch.no_grad()
def equals_exact_gp(strategy: Any, data: TrainingSet, noise_model: Any) -> bool:
    """Whether the inducing points stand for all the rows, to which the prior has just been fitted."""
    if data.num_rows > MAX_ROWS or not any(weight.requires_grad for weight in strategy.ensemble.parameters()):
        return False
    if strategy.inducing_part.steps:  # Then q(v) is solved only at the end of the run.
        return False
    return residual_variance(strategy, sample_batches(data, MAX_ROWS)[0].x) < NEGLIGIBLE * noise_model.noise.item()


def members_add_nothing(strategy: Any) -> bool:
    return bool(strategy.member_gain.max() < _LEAST_GAIN)
