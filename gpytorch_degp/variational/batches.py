"""An ensemble's outputs as a batch of independent GPs, which is how GPyTorch's wrappers and deep GPs hold several."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gpytorch import variational
from gpytorch.models.deep_gps import DeepGPLayer
from torch import Tensor

from .._internal.checks import check_count
from ..distributions.moments import Moments


def checked_shape(shape: Sequence[int] | None) -> torch.Size:
    if not isinstance(shape, Sequence | None):
        raise TypeError(f"Expected batch_shape to be sizes such as torch.Size([3]), got {shape!r}.")
    return torch.Size(check_count("each size in batch_shape", size) for size in shape or ())


@dataclass(frozen=True)
class OutputBatch:
    """Output c of the members is the c-th GP of a batch with this shape."""

    shape: torch.Size

    @classmethod
    def of(cls, *shapes: torch.Size) -> "OutputBatch | None":
        """The batch to which these shapes broadcast, if any has a dimension."""
        if len(distinct := {shape for shape in shapes if shape}) < 2:
            return cls(distinct.pop()) if distinct else None
        try:
            return cls(torch.Size(np.broadcast_shapes(*distinct)))
        except ValueError:
            raise ValueError(
                "Expected the batch shapes of the inducing points, the variational distribution and the model to "
                f"broadcast, got {sorted(map(tuple, distinct))}."
            ) from None

    def distinct(self, x: Any) -> tuple[Tensor, bool]:
        """Inputs …×n×d without the copies that ``expand`` made for the batch, and whether each GP has its own."""
        if not isinstance(x, Tensor):
            raise TypeError(f"Expected one tensor as the inputs of a batch of GPs, got a {type(x).__name__}.")
        dims = range(max(0, x.dim() - 2 - len(self.shape)), x.dim() - 2)
        for dim, size in zip(dims[::-1], self.shape[::-1], strict=False):
            if x.shape[dim] not in (1, size):
                raise ValueError(
                    f"Expected inputs whose batch dimensions broadcast with the batch of GPs, {tuple(self.shape)}, got "
                    f"shape {tuple(x.shape)}."
                )
        if any(x.shape[dim] > 1 and x.stride(dim) for dim in dims):
            return x.expand(*x.shape[: dims.start], *self.shape, *x.shape[-2:]), True
        return x[(slice(None),) * dims.start + (0,) * len(dims)], False

    def split(self, values: Tensor, own_inputs: bool) -> Tensor:
        """From …×n×C×K to …×``shape``×n×1×K. With ``own_inputs``, GP c takes output c at its own rows."""
        if values.shape[-2] != (count := self.shape.numel()):
            raise ValueError(
                f"Expected members with {count} outputs, one for each GP of the batch {tuple(self.shape)}, got "
                f"{values.shape[-2]}. Use FourierEnsemble(train_x, {count})."
            )
        if own_inputs:
            values = values.flatten(-3 - len(self.shape), -4).diagonal(dim1=-4, dim2=-2).movedim(-1, -2)
        return values.movedim(-2, -3).unflatten(-3, self.shape).unsqueeze(-2)

    def split_values(self, values: Tensor, own_inputs: bool) -> Tensor:
        """As `split`, from …×n×C to …×``shape``×n×1."""
        return self.split(values.unsqueeze(-1), own_inputs).squeeze(-1)

    def split_moments(self, q: Moments, own_inputs: bool) -> Moments:
        if q.output_shape is not None:
            raise ValueError(f"Expected one output for each GP of the batch {tuple(self.shape)}, got dense outputs.")
        diag = q.diag.expand(*q.mean.shape[:-2], -1, q.mean.shape[-1])  # The rows may go on sharing it.
        mean, diag = (self.split_values(part, own_inputs) for part in (q.mean, diag))
        log_noise = None if q.log_noise is None else self.split_values(q.log_noise, own_inputs)
        return Moments(mean, self.split(q.root, own_inputs), diag, log_noise)

    def repeat(self, rows: Tensor, row_dim: int) -> Tensor:
        """Rows that the GPs share, with the batch's dimensions put before ``row_dim``."""
        shape = (*rows.shape[:row_dim], *self.shape, *rows.shape[row_dim:])
        return rows.unflatten(row_dim, (*[1] * len(self.shape), -1)).expand(shape)


def implied_shape(model: Any, strategy: Any) -> torch.Size:
    """The batch of GPs that a multitask wrapper around ``strategy``, or a deep GP's layer, expects of it."""
    outer = model.variational_strategy
    if outer is strategy:
        return torch.Size([model.output_dims] if isinstance(model, DeepGPLayer) and model.output_dims else [])
    if isinstance(outer, variational.OrthogonallyDecoupledVariationalStrategy):
        raise TypeError(
            "OrthogonallyDecoupledVariationalStrategy needs another strategy's covariance at its own inducing "
            "points. Use EnsembleVariationalStrategy on its own, with wider members for a finer mean."
        )
    if isinstance(outer, variational.LMCVariationalStrategy):
        return outer.lmc_coefficients.shape[:-1]
    return torch.Size(
        [outer.num_tasks] if isinstance(outer, variational.IndependentMultitaskVariationalStrategy) else []
    )


class LatentOutputs:
    """Without inducing points, it stands for the distribution whose batch shape `LMCVariationalStrategy` reads."""

    def __init__(self, shape: torch.Size, outputs: int | None) -> None:
        self._shape = shape or (None if outputs is None else torch.Size([outputs]))

    @property
    def batch_shape(self) -> torch.Size:
        if self._shape is None:
            raise RuntimeError("These members do not say how many outputs they have. Pass batch_shape=[latents].")
        return self._shape
