"""Reading the members' outputs: as a batch or as dense outputs, and as values of f or as log noise variances."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions import Layout
from ..distributions.dense_moments import dense_training_moments
from ..distributions.moments import Moments
from ..distributions.surrogates import scale_gradient
from ..ensembles import BaseEnsemble

LEARNING_ROWS = 512
"""With inducing points on a CPU, the members learn from about this many rows of a large batch."""

# Layers that read several positions of a row, or indices. Without them, n×T×d inputs can be a batch of n data sets.
_ROW_READERS = (
    *(nn.modules.conv._ConvNd, nn.RNNBase, nn.MultiheadAttention, nn.Embedding),
    *(nn.modules.batchnorm._NormBase, nn.GroupNorm),
)


class MemberOutputs(NamedTuple):
    """The members' outputs on some rows.

    Attributes:
        values: Those that are f: M×…×n×C, or M×n×… if they are dense.
        log_noise: The mean of the noise outputs, …×n×C.
        dense: Whether each row has outputs at several positions, such as pixels.
    """

    values: Tensor
    log_noise: Tensor | None
    dense: bool

    @classmethod
    def of(
        cls, ensemble: BaseEnsemble, x: Inputs, outputs: Tensor, has_noise: bool, rows_first: bool
    ) -> "MemberOutputs":
        """With ``rows_first``, the first dimension of ``x`` counts rows even if it could be a batch dimension."""
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))  # Half precision loses their spread.
        dense = outputs.dim() > 3 and _is_dense(ensemble, x, outputs, rows_first)
        if not has_noise:
            return cls(outputs, None, dense)
        dim = 2 + (Layout.guess(tuple(outputs.shape[2:])).dim or 0) if dense else -1
        if outputs.shape[dim] % 2:
            raise ValueError(
                f"With noise_outputs=True, expected a value and a noise output for each target, got "
                f"{outputs.shape[dim]} outputs a row."
            )
        values, noise = outputs.chunk(2, dim)
        return cls(values, noise.mean(0).flatten(1) if dense else noise.mean(0), dense)

    def moments(
        self, basis: Tensor, diagonal_factor: float, variance_scale: Tensor | None, units: Tensor | None
    ) -> Moments:
        """q as in training, with one λ, or given a ``variance_scale`` as in prediction, with a λ for each row."""
        if self.dense and variance_scale is None and not torch.compiler.is_compiling():
            return dense_training_moments(self.values, basis, diagonal_factor, self.log_noise)
        # The positions of dense outputs do not share a λ in prediction, as padding must not reach the others.
        shared_dims = (-2, -1) if variance_scale is None else () if self.dense else (-1,)
        values = self.values.flatten(2) if self.dense else self.values
        q = Moments.of_members(
            values, basis, diagonal_factor, shared_dims=shared_dims, variance_scale=variance_scale, units=units
        )
        return replace(q, log_noise=self.log_noise, output_shape=tuple(self.values.shape[2:]) if self.dense else None)


def _is_dense(ensemble: BaseEnsemble, x: Inputs, outputs: Tensor, rows_first: bool) -> bool:
    """Whether outputs of more than two dimensions belong to positions of a row, rather than to a batch."""
    if not isinstance(x, Tensor):
        return True
    if ensemble.row_dim(x) > 0:
        return False
    pointwise = outputs.shape[1:-1] == x.shape[: outputs.dim() - 2] and x.dim() >= outputs.dim() - 1
    return rows_first or not pointwise or any(isinstance(module, _ROW_READERS) for module in ensemble.modules())


def refuse_dense(dense: bool) -> None:
    if dense:
        raise ValueError(
            "Inducing points and the remainder need one output vector for each row, not dense outputs. Build this "
            "model without them."
        )


def learning_from_some(ensemble: BaseEnsemble, x: Inputs, step: int) -> Tensor:
    """The outputs on all rows of a large batch, of which only every k-th has a gradient, k times as large."""
    count = _rows.count(x)
    stride = -(-count // LEARNING_ROWS)
    order = (torch.arange(count, device="cpu") + step).remainder(stride).argsort(stable=True)
    first, *others = _rows.chunks(_rows.take(x, order), count // stride)
    parts = [scale_gradient(ensemble.cross_fitted(first), stride)]
    with torch.no_grad():  # A few rows at a time stay in the processor's cache.
        parts += [ensemble.cross_fitted(chunk) for chunk in others]
    return torch.cat(parts, 1).index_select(1, order.argsort())
