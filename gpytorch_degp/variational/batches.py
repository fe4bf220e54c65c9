"""An ensemble's outputs as a batch of independent GPs, which is how GPyTorch's wrappers and deep GPs hold several."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._internal.checks import check_count
from ..distributions.moments import Moments


@dataclass(frozen=True)
class OutputBatch:
    """Output c of the members is the c-th GP of a batch with this shape."""

    shape: torch.Size

    @classmethod
    def of(cls, shape: Sequence[int]) -> "OutputBatch | None":
        if not isinstance(shape, Sequence):
            raise TypeError(f"Expected batch_shape to be sizes such as torch.Size([3]), got {shape!r}.")
        return cls(torch.Size(check_count("each size in batch_shape", size) for size in shape)) if shape else None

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

    def split(self, q: Moments, own_inputs: bool) -> Moments:
        """From …×n×C to …×``shape``×n×1. With ``own_inputs``, GP c takes output c at its own rows."""
        count = self.shape.numel()
        if q.mean.shape[-1] != count or q.output_shape is not None:
            raise ValueError(
                f"Expected members with {count} outputs, one for each GP of the batch {tuple(self.shape)}, got "
                f"{q.mean.shape[-1]}."
            )

        def batched(values: Tensor) -> Tensor:
            """From …×n×C×K."""
            if own_inputs:
                values = values.flatten(-3 - len(self.shape), -4).diagonal(dim1=-4, dim2=-2).movedim(-1, -2)
            return values.movedim(-2, -3).unflatten(-3, self.shape).unsqueeze(-2)

        def batched_values(values: Tensor) -> Tensor:
            return batched(values.expand(*values.shape[:-1], count).unsqueeze(-1)).squeeze(-1)

        log_noise = None if q.log_noise is None else batched_values(q.log_noise)
        return Moments(batched_values(q.mean), batched(q.root), batched_values(q.diag), log_noise)
