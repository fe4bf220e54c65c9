"""The distribution that a model with a prior part returns: its marginals at once, its correlations when asked for."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal
from linear_operator import LinearOperator

from ..distributions import EnsembleNormal
from ..distributions.moments import Moments
from ..distributions.operators import EnsembleCovariance
from .paths import PathFeatures, anchor_count
from .process import Process


class ProcessNormal(EnsembleNormal):
    """Its covariance is low-rank plus diagonal, and its samples are functions. It is exact for up to 256 values."""

    _parts: Sequence[Process] | None = None
    _tracks_gradients = False

    @classmethod
    def of(cls, parts: Sequence[Process], q: Moments) -> EnsembleNormal:
        """From the process at consecutive chunks of rows, and its marginals ``q``."""
        plain = q.distribution()
        result = (cls if q.mean.shape[-1] == 1 else MultitaskProcessNormal)(plain.mean, plain.lazy_covariance_matrix)
        result.log_noise, result._parts, result._tracks_gradients = plain.log_noise, parts, torch.is_grad_enabled()
        return result

    @property
    def marginal_covariance(self) -> LinearOperator:
        return self._marginal

    @property
    def _covar(self) -> LinearOperator:
        if self._parts is not None:
            with torch.set_grad_enabled(self._tracks_gradients):
                self._joint, self._parts = self._correlated(self._parts), None
        return self._joint

    @_covar.setter
    def _covar(self, covariance: LinearOperator) -> None:
        self._marginal = self._joint = covariance

    def _correlated(self, parts: Sequence[Process]) -> EnsembleCovariance:
        total, count = sum(q.rows.shape[-2] for q in parts), anchor_count(parts[0].mean.shape[-1])
        positions = torch.linspace(0, total - 1, min(total, count), device=self.loc.device).round().long()
        anchors, start = [], 0
        for q in parts:
            end = start + q.rows.shape[-2]
            anchors.append(q.take(positions[(positions >= start) & (positions < end)] - start))
            start = end
        features = PathFeatures(Process.join(anchors), waves=total > count)
        root = torch.cat([features(q).to(self.loc.dtype) for q in parts], -2)
        variance = self.variance.reshape(self.loc.shape)
        least = 10 * torch.finfo(root.dtype).eps * variance  # It keeps the matrix regular.
        return EnsembleCovariance.from_factors(root, (variance - root.square().sum(-1)).maximum(least))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_joint": self._covar, "_parts": None}


class MultitaskProcessNormal(ProcessNormal, MultitaskMultivariateNormal):
    """For several outputs, interleaved."""
