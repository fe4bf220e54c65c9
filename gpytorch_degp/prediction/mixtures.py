"""A predictive distribution over real targets as a mixture, evaluated a few rows at a time in float64."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import scipy.special
import torch
from torch import Tensor

from ..distributions.outcomes import Support

CHUNK_ELEMENTS = 2**19
_TOLERANCE = 1e-8
_SIGN = 2**63 - 1

Rows = slice | Tensor


class Mixture:
    """n rows of T targets. A subclass says how to build some rows' components, and what they give.

    Attributes:
        like: Has the rows' count, and the results' dtype and device.
    """

    like: Tensor
    support = Support()
    symmetric = False

    def _chunks(self) -> Iterator[tuple[Rows, Any]]:
        """Rows, and their components."""
        raise NotImplementedError

    def moments(self) -> tuple[Tensor, ...]:
        """The mean, the epistemic variance and the aleatoric variance, each n×T."""
        raise NotImplementedError

    def _log_prob(self, parts: Any, y: Tensor) -> Tensor:
        """Of each row. Targets of NaN are left out."""
        raise NotImplementedError

    def _cdf(self, parts: Any, y: Tensor) -> Tensor:
        raise NotImplementedError

    def _quantile(self, parts: Any, probability: Tensor, mean: Tensor, stddev: Tensor) -> Tensor:
        raise NotImplementedError

    def log_prob(self, y: Tensor) -> Tensor:
        return self._map(self._log_prob, y)

    def cdf(self, y: Tensor) -> Tensor:
        return self._map(self._cdf, y)

    def quantile(self, probability: Tensor, mean: Tensor, stddev: Tensor) -> Tensor:
        """All three are n×T. The moments are where the search starts."""
        return self._map(self._quantile, probability, mean, stddev)

    def _map(self, function: Callable[..., Tensor], *columns: Tensor) -> Tensor:
        result = None
        for rows, parts in self._chunks():
            values = function(parts, *(column[rows].double() for column in columns))
            if result is None:  # Filled in place: small results kept between large temporaries pin their memory.
                result = self.like.new_empty(len(self.like), *values.shape[1:])
            result[rows] = values.to(result.dtype)
        assert result is not None
        return result


def normal_quantile(probability: Tensor) -> Tensor:
    return torch.from_numpy(scipy.special.ndtri(probability.cpu().numpy())).to(probability)


def invert(
    cdf: Callable[[Tensor], Tensor],
    density: Callable[[Tensor], Tensor],
    probability: Tensor,
    guess: Tensor,
    support: Support,
) -> Tensor:
    """The quantiles of a continuous CDF, by Newton's method on the log of the nearer tail.

    A step that leaves the bracket is replaced by the middle one of the floating-point numbers in it, which finds
    a quantile of any magnitude within 64 steps.
    """
    low, high = (torch.full_like(guess, end) for end in (max(support.lower, -1e300), min(support.upper, 1e300)))
    upper = probability > 0.5
    tail, sign = torch.where(upper, 1 - probability, probability), 1 - 2 * upper
    guess = torch.where((low < guess) & (guess < high), guess, support.inside)
    done = torch.zeros_like(upper)
    if math.isfinite(support.lower) and not support.open:  # It may have a mass of its own.
        done = cdf(low) >= probability
        guess = torch.where(done, low, guess)
    for number in range(160):
        below = cdf(guess)
        excess = below - probability
        middle = _middle(low, high)
        done = done | (excess.abs() <= _TOLERANCE * tail + 4e-16 * upper) | (middle == low) | (middle == high)
        if done.all():
            break
        low, high = torch.where(excess < 0, guess, low), torch.where(excess < 0, high, guess)
        reached = torch.where(upper, 1 - below, below)
        newton = guess - sign * (reached / tail).log() * reached / density(guess)
        trusted = (low < newton) & (newton < high) & (number < 24 or number % 2 == 1)
        # Newton's steps overshoot to one side of a steep rise, where halving is quicker than the floats' middle.
        near = (high - low) < 64 * torch.minimum(low.abs(), high.abs()).clamp_min(1)
        halved = torch.where(near & (number < 24), (low + high) / 2, _middle(low, high))
        guess = torch.where(done, guess, torch.where(trusted, newton, halved))
    return guess


def _middle(low: Tensor, high: Tensor) -> Tensor:
    def reorder(bits: Tensor) -> Tensor:
        return torch.where(bits < 0, bits ^ _SIGN, bits)

    first, second = (reorder(end.contiguous().view(torch.int64)) for end in (low, high))
    return reorder((first >> 1) + (second >> 1) + (first & second & 1)).view(torch.float64)


def invert_whole(cdf: Callable[[Tensor], Tensor], probability: Tensor, guess: Tensor, support: Support) -> Tensor:
    """The least whole number at which ``cdf`` reaches the probability: steps that double, and then bisection."""
    low, high = torch.full_like(guess, -math.inf), torch.full_like(guess, math.inf)
    guess = guess.nan_to_num(0, 0, 0).round().clamp(support.lower, support.upper)
    step = (guess.abs() / 8).ceil().clamp_min(1)
    slack = 1e-10 * torch.minimum(probability, 1 - probability) + 4e-16 * (probability > 0.5)
    for _ in range(256):
        reached = cdf(guess) >= probability - slack
        low, high = torch.where(reached, low, guess), torch.where(reached, guess, high)
        middle = ((low + high) / 2).floor()
        bracketed = (high - low).isfinite()
        if (bracketed & ((middle == low) | (middle == high))).all():
            break
        outward = torch.where(reached, guess - step, guess + step).clamp(support.lower - 1, support.upper)
        guess, step = torch.where(bracketed, middle, outward), 2 * step
    return high
