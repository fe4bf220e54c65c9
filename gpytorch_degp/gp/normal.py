"""The distribution that a model with a prior part returns: its marginals at once, its correlations when asked for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator

from ..distributions import EnsembleNormal
from ..distributions.moments import Moments
from ..distributions.operators import EnsembleCovariance
from .paths import PathFeatures, anchor_count
from .process import Process


def process_normal(parts: Sequence[Process], q: Moments) -> EnsembleNormal:
    """From the process at consecutive chunks of rows, and its marginals ``q``.

    Its covariance is low-rank plus diagonal, and its samples are functions. It is exact for up to 256 values.
    """
    plain = q.distribution()
    marginal = plain.lazy_covariance_matrix
    result = type(plain)(plain.mean, _DeferredCovariance.of(marginal, partial(_correlated, parts, marginal)))
    result.log_noise = plain.log_noise
    return result


def _correlated(parts: Sequence[Process], marginal: EnsembleCovariance) -> EnsembleCovariance:
    total, count = sum(q.rows.shape[-2] for q in parts), anchor_count(parts[0].mean.shape[-1])
    positions = torch.linspace(0, total - 1, min(total, count), device=marginal.device).round().long()
    anchors, start = [], 0
    for q in parts:
        end = start + q.rows.shape[-2]
        anchors.append(q.take(positions[(positions >= start) & (positions < end)] - start))
        start = end
    features = PathFeatures(Process.join(anchors), waves=total > count)
    root, variance = torch.cat([features(q).to(marginal.dtype) for q in parts], -2), marginal._diagonal()
    least = 10 * torch.finfo(root.dtype).eps * variance  # It keeps the matrix regular.
    return EnsembleCovariance.from_factors(root, (variance - root.square().sum(-1)).maximum(least))


class _DeferredCovariance(EnsembleCovariance):
    """Its factors are computed when they are first read. Its shape, its diagonal and added noise do not read them.

    So ``likelihood(model(x)).variance`` does not pay for the correlations between rows.
    """

    _pending: tuple[EnsembleCovariance, Callable[[], LinearOperator], bool] | None = None
    _memoize_cache: dict[Any, Any]

    @classmethod
    def of(cls, marginal: Any, compute: Callable[[], LinearOperator]) -> "_DeferredCovariance":
        """``marginal`` is right within each row, and ``compute`` gives the whole."""
        result = cls.__new__(cls)
        result._pending, result._memoize_cache = (marginal, compute, torch.is_grad_enabled()), {}
        return result

    @property
    def within_rows(self) -> EnsembleCovariance:
        return self if self._pending is None else self._pending[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.within_rows._diag_tensor.dtype

    @property
    def device(self) -> torch.device:
        return self.within_rows._diag_tensor.device

    def _size(self) -> torch.Size:
        return self.within_rows._diag_tensor._size()

    def __add__(self, other: Any) -> LinearOperator:
        if self._pending is None or not isinstance(other, DiagLinearOperator):
            return super().__add__(other)
        return self.of(self.within_rows + other, partial(super().__add__, other))

    def _compute(self) -> None:
        if (pending := self._pending) is not None:
            with torch.set_grad_enabled(pending[2]):
                self.__dict__.update(vars(pending[1]()), _pending=None)

    def __getattr__(self, name: str) -> Any:
        """Called only for what is missing: the attributes that the constructor sets."""
        if not name.startswith("__"):
            self._compute()
        return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        self._compute()
        return self.__dict__
