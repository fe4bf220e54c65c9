"""A distribution with an extra point mass at zero."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.nn.functional import logsigmoid

from .outcomes import Support, cdf


def zero_inflated_log_prob(
    base_log_prob: Tensor, log_weights: tuple[Tensor, Tensor], holds_zero: Tensor, is_mass: Tensor | bool
) -> Tensor:
    """The log probability of a value or an interval, or the log density of a continuous value other than 0.

    Args:
        base_log_prob: Its log probability or density under the base distribution.
        log_weights: The log probabilities of the extra zero and of the base.
        holds_zero: Whether the value is 0, or the interval holds 0.
        is_mass: Whether ``base_log_prob`` is a probability. A density counts for nothing beside the point mass.
    """
    at_zero, drawn = log_weights[0], log_weights[1] + base_log_prob
    both = torch.logaddexp(at_zero, drawn).where(torch.as_tensor(is_mass, device=drawn.device), at_zero)
    return both.where(holds_zero, drawn)


class ZeroInflated(Distribution):
    """0 with probability sigmoid(``zero_logits``), and otherwise a draw of ``base``."""

    arg_constraints: ClassVar[dict[str, Any]] = {"zero_logits": constraints.real}  # type: ignore[misc]

    def __init__(self, base: Distribution, zero_logits: Tensor) -> None:
        self.base, self.zero_logits, self.base_support = base, zero_logits, Support.of(base)
        super().__init__(base.batch_shape, validate_args=False)

    @property
    def log_weights(self) -> tuple[Tensor, Tensor]:
        """The log probabilities of the extra zero and of the base."""
        return logsigmoid(self.zero_logits), logsigmoid(-self.zero_logits)

    @property
    def support(self) -> Any:
        if self.base_support.lower < 0:
            return self.base.support
        return constraints.nonnegative_integer if self.base_support.whole else constraints.nonnegative

    @property
    def mean(self) -> Tensor:
        return (-self.zero_logits).sigmoid() * self.base.mean

    @property
    def variance(self) -> Tensor:
        zero = self.zero_logits.sigmoid()
        return (1 - zero) * (self.base.variance + zero * self.base.mean.square())

    def sample(self, sample_shape: Any = ()) -> Tensor:
        draws = self.base.sample(torch.Size(sample_shape))
        return draws * (torch.rand_like(draws) >= self.zero_logits.detach().sigmoid())

    def log_prob(self, value: Tensor) -> Tensor:
        """A probability at 0, and elsewhere whatever ``base`` gives."""
        is_zero, whole = value == 0, self.base_support.whole
        drawn = self.base.log_prob(value if whole else value.masked_fill(is_zero, self.base_support.inside))
        return zero_inflated_log_prob(drawn, self.log_weights, is_zero, whole)

    def cdf(self, value: Tensor) -> Tensor:
        return self.zero_logits.sigmoid() * (value >= 0) + (-self.zero_logits).sigmoid() * self._base_cdf(value)

    def _base_cdf(self, value: Tensor) -> Tensor:
        return cdf(self.base, value)

    def icdf(self, value: Tensor) -> Tensor:
        share = (-self.zero_logits).sigmoid()
        negative = share * self._base_cdf(torch.full_like(value, -1e-300))
        above = value > negative + 1 - share
        level = torch.where(above, 1 - (1 - value) / share, value / share)
        drawn = above | (value < negative)
        return self.base.icdf(level.where(drawn, 0.5).clamp(1e-300, 1 - 1e-16)).where(drawn, 0)
