"""A fixed GP's means and variances at the cost of their arithmetic. All that does not depend on the rows is kept."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gp.whitening import inverse_factor
from .sparse_posterior import rbf_covariance

_SLACK = 1e-5
"""Added to I − S, which rounding can leave indefinite. It changes a variance by at most this share of itself."""
_CHECKED_POINTS, _TOLERANCE = 64, 1e-4


class Prepared(NamedTuple):
    """An SVGP with the kernel s·k, where k is an RBF kernel, K(Z, Z) = LLᵀ and q(v) = N(v, S) for each output.

    Attributes:
        points: Z/ℓ², m×d.
        offsets: −‖Z‖²/2ℓ², m.
        decay: −1/2ℓ².
        weights: √s·L⁻ᵀv, m×C. The mean is k(x, Z)·weights.
        explained: U, with UUᵀ = L⁻ᵀ(I − S)L⁻¹. The variance is s·(1 − ‖k(x, Z)·U‖²).
        scale: s, for each output.
    """

    points: Tensor
    offsets: Tensor
    decay: float
    weights: Tensor
    explained: Tensor
    scale: Tensor

    @classmethod
    def of(cls, points: Tensor, lengthscale: float, scale: Tensor, mean: Tensor, root: Tensor) -> "Prepared | None":
        """From q(v)'s mean (C×m) and root (m×m). None if q is wider than the prior, as gradient steps can leave it."""
        dtype, points, root = points.dtype, points.double(), root.double()
        identity = torch.eye(len(root)).to(root)
        factor, failed = torch.linalg.cholesky_ex(identity.addmm_(root, root.T, beta=1 + _SLACK, alpha=-1))
        if failed:
            return None
        covariance = rbf_covariance(points, points, lengthscale)
        inverse, decay = inverse_factor(covariance), -0.5 / lengthscale**2
        explained, some = inverse.T @ factor, covariance[:: 1 + len(points) // _CHECKED_POINTS]
        # Reading U is most of one row's time, so it takes the points' own precision if that is enough.
        rounded = explained.to(dtype)
        if (_variance(some, rounded) / _variance(some, explained) - 1).abs().max() < _TOLERANCE:
            explained = rounded
        scale = scale.double().expand(len(mean))
        weights = inverse.T @ mean.T.double() * scale.sqrt()
        return cls(-2 * decay * points, decay * points.square().sum(1), decay, weights, explained, scale)

    def __call__(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The means and the variances at n×d rows, n×C in float64."""
        rows = rows.double()
        offsets = self.offsets.add(rows.square().sum(1, keepdim=True), alpha=self.decay)
        cross = offsets.addmm(rows, self.points.T).exp()
        return cross @ self.weights, self.scale * _variance(cross, self.explained)


def _variance(cross: Tensor, explained: Tensor) -> Tensor:
    whitened = (cross.to(explained.dtype) @ explained).double()
    return (1 + _SLACK - whitened.square().sum(1, keepdim=True)).clamp_min(1e-10)


class PreparedCache:
    """Keeps a strategy's `Prepared` until its points, q(v) or the kernel change. A copy of it starts empty.

    Unlike a `Memo` it does not compare values, which would take longer than a prediction. It goes by the inducing
    part's token and by the tensors' counts of writes, so it misses a write through ``.data``, as GPyTorch's caches do.
    """

    def __init__(self) -> None:
        self._kept: tuple[Any, Prepared | None] = None, None

    def __call__(self, strategy: Any, kernel: Any) -> Prepared | None:
        if torch.compiler.is_exporting():  # The call before the trace has made it.
            return self._kept[1]
        tensors = strategy.inducing_points, *strategy._variational_distribution._parameters.values()
        writes = [(tensor.data_ptr(), tensor.dtype, tensor.is_inference() or tensor._version) for tensor in tensors]
        settings = kernel.base_kernel.raw_lengthscale.item(), kernel.raw_outputscale.tolist()
        kept, key = self._kept, (strategy.inducing_part.token, writes, settings)
        if kept[0] != key:
            with torch.inference_mode(False), torch.no_grad():
                (mean, root), lengthscale = strategy.inducing_values(), kernel.base_kernel.lengthscale.item()
                self._kept = kept = key, Prepared.of(tensors[0], lengthscale, kernel.outputscale, mean, root[0])
        return kept[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()
