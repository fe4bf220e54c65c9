"""A `DEGPModel`'s state dict of version 2 holds a posterior, and does not say which data that came from."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..gp.regression import Basis


def warn_of_other_rows(outputs: Iterable[Any], own_inputs: Callable[[], Tensor]) -> None:
    """Such a state predicts as it did. Its stored rows can show that the model that it went into has other data."""
    for output in outputs:
        strategy = output.variational_strategy
        if not strategy.has_remainder or strategy.conditioning is not None:
            continue
        remainder, inputs = strategy.remainder, own_inputs().double()
        stored = remainder.rows
        lacks_some = bool((torch.cdist(stored, inputs).amin(1) > 1e-5).any())
        basis = Basis(remainder.kernel, torch.cat([stored, inputs]), len(stored), torch.arange(len(stored)))
        if lacks_some or (len(stored) < remainder.max_rows and basis.left_out.max() > 1e-6 * basis.variance):
            warnings.warn(
                "This state dict of version 2 was fitted to other rows than the model's train_X, and the posterior "
                "follows those. To use the model's own, call fit_degp_model(model).",
                stacklevel=3,
            )
            return
