"""One gradient step. The eager loop and the captured step both take it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from . import distributed
from .units import Scaled, in_standard_units, standardize_gradients

Terms = dict[str, Tensor]


@dataclass
class GradientStep:
    """Call `zero_grad`, `backward` for each batch, `gradient_norm`, and `update`.

    Attributes:
        terms_of: From a batch to a scalar, or to a dict of named scalars that are added up.
        parameters: All that the optimisers move.
        clipped: Those whose gradients are scaled down to a norm of ``max_norm``.
        averages: Whether it is left to this step to average the gradients over the processes.
        scaled: Parameters in the targets' units. Clipping and the optimisers see them in standard units.
    """

    terms_of: Callable[..., Tensor | Mapping[str, Tensor]]
    optimizers: Sequence[Optimizer]
    parameters: Sequence[nn.Parameter]
    clipped: Sequence[nn.Parameter]
    max_norm: float
    averages: bool = True
    scaled: Sequence[Scaled] = ()

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def backward(self, batch: Sequence[Any], weight: float = 1.0) -> Terms:
        """Add the gradient of ``weight`` times the sum of the batch's terms, and return those."""
        result = self.terms_of(*batch)
        terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if not terms or not all(isinstance(term, Tensor) and term.dim() == 0 for term in terms.values()):
            raise TypeError(f"Expected the loss to be a scalar tensor or a dict of them, got {result!r:.80}.")
        first, *others = terms.values()
        (weight * sum(others, first)).backward()
        return terms

    def gradient_norm(self) -> Tensor:
        """Complete the gradients, and return the norm of those that are clipped."""
        if self.averages:
            distributed.average_gradients(self.parameters)
        standardize_gradients(self.scaled)
        return distributed.total_norm(self.clipped or self.parameters, of_gradients=True)

    def update(self, norm: Tensor) -> None:
        if self.max_norm < math.inf:
            nn.utils.clip_grads_with_norm_(self.clipped, self.max_norm, norm, foreach=True)
        with in_standard_units(self.scaled):
            for optimizer in self.optimizers:
                optimizer.step()
