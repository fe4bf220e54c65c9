"""Reading blocks of any GPyTorch prior through its model's ``forward``, at a cost linear in the rows.

Tensors have the shape ``lead``×G×nT×mT. ``lead`` is the shape of a batch of GPs. G is 1, or C for a kernel with a
batch of one for each output. T is 1, or C for a multitask kernel, whose values are interleaved.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import to_dense, to_linear_operator
from torch import Tensor

from .._internal.modes import SETTINGS, submodules, without_autocast
from .regression import kernel_block

Forward = Callable[[Tensor], MultivariateNormal]
Result = TypeVar("Result")


def in_float64(evaluate: Callable[[Tensor], Result], x: Tensor) -> Result:
    """``evaluate`` at ``x`` in float64. Most priors promote to that, but one with float32 weight matrices cannot."""
    try:
        return evaluate(x.double())
    except RuntimeError as error:  # torch has no class for a mismatch of dtypes, and names them in the message.
        if x.dtype == torch.float64 or not re.search("double|float64|dtype", str(error), re.IGNORECASE):
            raise
    return evaluate(x)


class PriorValues:
    """The prior at ``points`` (``lead``×n×d). Only the blocks that are asked for are computed, in float64.

    Attributes:
        tasks: T.
        mean: ``lead``×n×1 or ``lead``×n×C.
    """

    def __init__(self, forward: Forward, points: Tensor) -> None:
        with SETTINGS, gpytorch.settings.lazily_evaluate_kernels(True), without_autocast(points.device):
            prior = forward(points)
        self._dims, self._operator, mean = points.dim(), prior.lazy_covariance_matrix, prior.mean
        if not isinstance(prior, MultitaskMultivariateNormal):
            self.tasks, self.mean = 1, mean.mT if mean.dim() == points.dim() else mean.unsqueeze(-1)
            return
        self.tasks, self.mean = mean.shape[-1], mean
        if not prior._interleaved:
            order = torch.arange(mean.shape[-2:].numel(), device=mean.device).view(self.tasks, -1).T.flatten()
            self._operator = to_linear_operator(self._operator.to_dense()[..., order, :][..., order])

    def block(
        self, first: slice | Tensor, second: slice | Tensor, diag: bool = False, *, precise: bool = True
    ) -> Tensor:
        """Unless ``precise``, a kernel stays in the precision of its inputs."""
        operator = self._operator
        if isinstance(operator, LazyEvaluatedKernelTensor) and not operator.last_dim_is_batch:
            x1 = operator.x1[..., first, :]
            x2 = x1 if second is first and operator.x2 is operator.x1 else operator.x2[..., second, :]

            def evaluate(x: Tensor) -> Tensor:
                return kernel_block(operator.kernel, x, x if diag or x2 is x1 else x2.to(x), diag, **operator.params)

            with without_autocast(x1.device):
                # What the inducing points leave out is a small difference of large numbers.
                values = in_float64(evaluate, x1) if precise else evaluate(x1)
        else:
            part = operator[..., self._values(first), :][..., self._values(second)]
            values = part.diagonal(dim1=-2, dim2=-1) if diag else to_dense(part)
        values = values.double() if precise else values
        return values if values.dim() + diag > self._dims else values.unsqueeze(-3 + diag)

    def variance(self, rows: slice) -> Tensor:
        """``lead``×G×nT."""
        return self.block(rows, rows, diag=True)

    def sources(self, rows: slice) -> list[Tensor] | None:
        """The kernel's inputs at these rows and its own tensors, if their block depends on nothing else."""
        operator = self._operator
        if not isinstance(operator, LazyEvaluatedKernelTensor) or operator.params:
            return None
        tensors = (t for m in submodules(operator.kernel) for t in (*m._parameters.values(), *m._buffers.values()))
        return [operator.x1[..., rows, :], *(tensor for tensor in tensors if tensor is not None)]

    def by_row(self, values: Tensor) -> Tensor:
        """From …×G×nT to …×n×GT."""
        return values.mT if self.tasks == 1 else values.squeeze(-2).unflatten(-1, (-1, self.tasks))

    def _values(self, rows: slice | Tensor) -> slice | Tensor:
        if isinstance(rows, Tensor):
            return (rows.unsqueeze(-1) * self.tasks + torch.arange(self.tasks, device=rows.device)).flatten()
        return slice(*(end and end * self.tasks for end in (rows.start, rows.stop)))


@dataclass(frozen=True)
class Folding:
    """Joins the dimensions before a batch of GPs, such as BoTorch's candidates, to the rows: they share one prior."""

    shape: torch.Size

    @classmethod
    def of(cls, rows: Tensor, lead: torch.Size) -> "Folding":
        return cls(rows.shape[: rows.dim() - 2 - len(lead)])

    def fold(self, values: Tensor, dim: int = -2) -> Tensor:
        """``dim`` counts the rows, from the end."""
        return (
            values.flatten(0, len(self.shape) - 1).movedim(0, dim - 1).flatten(dim - 1, dim) if self.shape else values
        )

    def unfold(self, values: Tensor, dim: int = -2) -> Tensor:
        if not self.shape:
            return values
        return values.unflatten(dim, (self.shape.numel(), -1)).movedim(dim - 1, 0).unflatten(0, self.shape)


@dataclass(frozen=True)
class PriorCovariance:
    """k(x1, x2) as …×G×nT×mT, for rows whose leading dimensions broadcast."""

    forward: Forward
    lead: torch.Size
    groups: int
    dtype: torch.dtype

    def __call__(self, x1: Tensor, x2: Tensor) -> Tensor:
        folding = Folding.of(x1, self.lead) if x2.dim() == 2 + len(self.lead) else Folding(torch.Size())
        x1 = folding.fold(x1)
        batch_shape, count = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2]
        points = torch.cat([x.to(self.dtype).expand(*batch_shape, -1, -1) for x in (x1, x2)], -2)
        room = self.groups > 1 and len(batch_shape) > 0  # For the kernel's own batch.
        block = PriorValues(self.forward, points.unsqueeze(-3) if room else points).block(
            slice(count), slice(count, None)
        )
        return folding.unfold(block.squeeze(-3) if room else block)
