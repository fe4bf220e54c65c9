"""A predictive distribution over real targets as a mixture, evaluated a few rows at a time in float64."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.checks import match_targets
from ..distributions import Marginals
from ..distributions.outcomes import Support

CHUNK_ELEMENTS = 2**19

Rows = slice | Tensor


class Mixture:
    """n rows of T targets. A subclass says how to build some rows' components, and what they give.

    Attributes:
        marginals: The posterior over f.
        like: Has the rows' count, and the results' dtype and device.
    """

    marginals: Marginals
    like: Tensor
    support = Support()
    symmetric = False

    def _chunks(self) -> Iterator[tuple[Rows, Any]]:
        """Rows, and their components."""
        raise NotImplementedError

    def moments(self) -> tuple[Tensor, ...]:
        """The mean, the epistemic variance and the aleatoric variance, each n×T."""
        raise NotImplementedError

    def draw(self, values: Tensor, log_noise: Tensor | None, component: Tensor, random: np.random.Generator) -> Tensor:
        """Targets D×n×T for D functions, with their noise outputs and the posterior's component that each is from."""
        raise NotImplementedError

    def with_exposure(self, exposure: Any) -> "Mixture":
        raise ValueError("Expected no exposure: it is for a TargetLikelihood whose training targets had one.")

    def _log_prob(self, parts: Any, y: Tensor) -> Tensor:
        """Of each row, or where they are independent of each of its targets. Targets of NaN are left out."""
        raise NotImplementedError

    def _cdf(self, parts: Any, y: Tensor) -> Tensor:
        raise NotImplementedError

    def _quantile(self, parts: Any, probability: Tensor, mean: Tensor, stddev: Tensor) -> Tensor:
        raise NotImplementedError

    def observations(self, y: Any, like: Tensor) -> Tensor:
        """What `log_probs` takes, for n×T targets like these."""
        return match_targets(y, like.squeeze(-1)).reshape(like.shape)

    def log_probs(self, y: Tensor) -> Tensor:
        """n×T, or n×1 if the targets have only a joint density."""
        return self._map(self._log_prob, y).reshape(len(y), -1)

    def cdf(self, y: Tensor) -> Tensor:
        return self._map(self._cdf, y)

    def quantile(self, probability: Tensor, mean: Tensor, stddev: Tensor) -> Tensor:
        """All three are n×T. The moments are where the search starts."""
        return self._map(self._quantile, probability, mean, stddev)

    def _slices(self, step: int) -> Iterator[slice]:
        """A graph takes all rows at once, as it does not know their number."""
        if torch.compiler.is_exporting():
            return iter([slice(None)])
        return (slice(start, start + max(1, step)) for start in range(0, len(self.like), max(1, step)))

    def _map(self, function: Callable[..., Tensor], *columns: Tensor) -> Tensor:
        result = None
        for rows, parts in self._chunks():
            values = function(parts, *(column[rows].double() for column in columns))
            if torch.compiler.is_exporting():
                return values.to(self.like.dtype)
            if result is None:  # Filled in place: small results kept between large temporaries pin their memory.
                result = self.like.new_empty(len(self.like), *values.shape[1:])
            result[rows] = values.to(result.dtype)
        assert result is not None
        return result
