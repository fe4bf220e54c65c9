"""Getting a strategy with inducing points ready for a state dict: one of its own, or a trained SVGP's."""

from typing import Any

import torch
from gpytorch import settings

from .._internal.settings import PREFIX
from .._internal.state import adopt_shapes, assign
from .inducing import InducingPart


def prepare_to_load(part: InducingPart | None, state_dict: dict[str, Any], prefix: str) -> None:
    """Give Z and q(v) the stored shapes. With an SVGP's state, also take its jitter and silence the members."""
    if (points := state_dict.get(f"{prefix}inducing_points")) is None:
        return
    if part is None:
        raise ValueError("This state was saved with inducing points. Build the model with inducing_points=.")
    strategy, start = part.sparse, f"{prefix}_variational_distribution."
    distribution = strategy._variational_distribution
    stored = {key.removeprefix(start): value for key, value in state_dict.items() if key.startswith(start)}
    if not stored:  # The points alone.
        return
    if f"{prefix}updated_strategy" not in state_dict:
        raise ValueError("Expected the state of a whitened VariationalStrategy, got that of another strategy.")
    if stored.keys() != (own := dict(distribution.named_parameters())).keys():
        raise ValueError(
            f"Expected a variational distribution with {sorted(own)}, got the state of one with {sorted(stored)}. Pass "
            "variational_distribution= one of the class that it was trained with."
        )
    if part.resizes:
        assign(strategy, inducing_points=points)
        adopt_shapes(distribution, state_dict, start)
        mean, root = stored["variational_mean"], stored["chol_variational_covar"]
        distribution.batch_shape, distribution.num_inducing_points = mean.shape[:-1], mean.shape[-1]
        part.shared = root.shape[:-2] != mean.shape[:-1] or (part.shared and mean.dim() == 1)
    elif not strategy.inducing_points.shape[-1]:
        part.settle_width(points.shape[-1])
    part.forget()
    if f"{prefix}inducing_part.vacant" not in state_dict:
        part.restart()
        part.vacant.zero_()
        part.jitter = part.jitter or settings.variational_cholesky_jitter.value(points.dtype)
        state_dict[f"{prefix}record.variance_scale"] = torch.ones(())
        state_dict[f"{prefix}record.{PREFIX}trained"] = state_dict[f"{prefix}variational_params_initialized"]
        state_dict[f"{prefix}record.{PREFIX}calibrated"] = torch.zeros(())
