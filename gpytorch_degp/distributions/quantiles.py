"""The one solver for quantiles, of continuous and of whole-numbered distributions.

Eagerly it stops when every entry has converged. In an exported graph it takes a fixed number of bisections.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .outcomes import Support

Function = Callable[[Tensor], Tensor]

_TOLERANCE = 1e-8
_SIGN = 2**63 - 1
_GRAPH_STEPS, _STEPS_BEFORE_A_SECANT = 28, 14
"""Each step adds a copy of the CDF to a graph. On the real line there is no mass at a limit, so a secant can finish."""


def normal_quantile(probability: Tensor) -> Tensor:
    return torch.special.ndtri(probability)


def invert(
    cdf: Function, density: Function, probability: Tensor, mean: Tensor, stddev: Tensor, support: Support
) -> Tensor:
    """The quantiles of a continuous CDF, by Newton's method on the log of the nearer tail.

    A step that leaves the bracket is replaced by the middle one of the floating-point numbers in it, which finds
    a quantile of any magnitude within 64 steps.
    """
    if torch.compiler.is_exporting():
        return _bisect(cdf, probability, mean, stddev, support)
    guess = mean + stddev * normal_quantile(probability)
    if support.lower == 0:  # That of the log-normal with these moments.
        spread = (stddev / mean).square().log1p()
        guess = mean * (spread.sqrt() * normal_quantile(probability) - spread / 2).exp()
    low, high = (torch.full_like(guess, end) for end in (max(support.lower, -1e300), min(support.upper, 1e300)))
    upper = probability > 0.5
    tail, sign = torch.where(upper, 1 - probability, probability), 1 - 2 * upper
    guess = torch.where((low < guess) & (guess < high), guess, support.inside)
    done = torch.zeros_like(upper)
    if math.isfinite(support.lower) and not support.open:  # It may have a mass of its own.
        done = cdf(low) >= probability
        guess = torch.where(done, low, guess)
    if support.is_real_line:  # Between two modes Newton's steps fail, and the floats' middle is far from both.
        ends = _bracket(probability, mean, 2 * stddev, support)
        low, high = (end.where(end.isfinite(), wide) for end, wide in zip(ends, (low, high), strict=True))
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
        near = (high - low) < 64 * torch.maximum(torch.minimum(low.abs(), high.abs()), stddev)
        halved = torch.where(near & (number < 24), (low + high) / 2, _middle(low, high))
        guess = torch.where(done, guess, torch.where(trusted, newton, halved))
    return guess


def invert_whole(
    cdf: Function, mass: Function, probability: Tensor, mean: Tensor, stddev: Tensor, support: Support
) -> Tensor:
    """The least whole number at which ``cdf`` reaches the probability.

    The mass of a guess gives the CDF just below it too, so a right guess takes one evaluation. A wrong one is
    followed by Newton's steps, then by steps that double, and by bisection. Entries that are done are passed as NaN.
    """
    least = probability - 1e-10 * torch.minimum(probability, 1 - probability) - 4e-16 * (probability > 0.5)
    if torch.compiler.is_exporting():
        return _bisect(cdf, least, mean, stddev, support)
    guess = mean + stddev * normal_quantile(probability)
    if support.lower >= 0:  # Wilson and Hilferty's, for the gamma with these moments.
        ratio = stddev / mean / 3
        guess = mean * (1 - ratio.square() + ratio * normal_quantile(probability)) ** 3
    guess = guess.nan_to_num(0, 0, 0).round().clamp(support.lower, support.upper)
    low, high = torch.full_like(guess, support.lower - 1), torch.full_like(guess, support.upper)
    step, done = stddev.nan_to_num(1, 1).ceil().clamp_min(1), torch.zeros_like(guess, dtype=torch.bool)
    for number in range(256):
        below, own = (function(guess.masked_fill(done, math.nan)) for function in (cdf, mass))
        reached, before = below >= least, below - own >= least
        low = torch.where(done | before, low, guess - reached.to(guess))
        high = torch.where(done | ~reached, high, guess - before.to(guess))
        middle = ((low + high) / 2).floor()
        done = (high - low).isfinite() & ((middle == low) | (middle == high))
        if done.all():
            break
        move = ((least - below) / own).nan_to_num(0).ceil().clamp(-step, step) if number < 4 else step * ~reached
        move = move if number < 4 else move - step * reached
        stepped = torch.minimum(torch.maximum(guess + move, low + 1), high)
        guess, step = torch.where((high - low).isfinite() & (number >= 4), middle, stepped), 2 * step
    return high


def _bracket(probability: Tensor, mean: Tensor, stddev: Tensor, support: Support) -> tuple[Tensor, Tensor]:
    """By Cantelli's inequality."""
    odds = (probability / (1 - probability)).sqrt()
    return (mean - stddev / odds).clamp_min(support.lower), (mean + stddev * odds).clamp_max(support.upper)


def _bisect(cdf: Function, probability: Tensor, mean: Tensor, stddev: Tensor, support: Support) -> Tensor:
    low, high = _bracket(probability, mean, 2 * stddev, support)
    low, high = (low.floor() - 1, high.ceil()) if support.whole else (low, high)
    smooth = support.is_real_line and not support.whole
    for _ in range(_STEPS_BEFORE_A_SECANT if smooth else _GRAPH_STEPS):
        middle = ((low + high) / 2).ceil() if support.whole else (low + high) / 2
        reached = cdf(middle) >= probability
        low, high = torch.where(reached, low, middle), torch.where(reached, middle, high)
    if not smooth:
        return high
    below = cdf(low)
    return low + (high - low) * ((probability - below) / (cdf(high) - below).clamp_min(1e-30)).clamp(0, 1)


def _middle(low: Tensor, high: Tensor) -> Tensor:
    def reorder(bits: Tensor) -> Tensor:
        return torch.where(bits < 0, bits ^ _SIGN, bits)

    first, second = (reorder(end.contiguous().view(torch.int64)) for end in (low, high))
    return reorder((first >> 1) + (second >> 1) + (first & second & 1)).view(torch.float64)
