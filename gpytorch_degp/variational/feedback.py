"""Reading the likelihood's sites from a backward pass, and steering the prior's hyperparameters by them.

A strategy never sees the targets, but the gradients that return to q carry all that it needs of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..distributions import FactoredPrior
from ..distributions.moments import Moments
from ..gp.sites import SitePosterior, Sites

Observer = Callable[[Sites, Callable[[], SitePosterior | None]], None]
"""Gets a step's sites, and a function that conditions the prior on them."""


class Feedback:
    """Gives the hyperparameters of one step the gradient of the sites' marginal likelihood, in place of the KL's.

    The two agree where q is the best Gaussian. But M members are of rank M − 1 and are rough, and the KL's own
    gradient shrinks the prior until it matches those faults. Values, and the members' gradients, are unchanged.
    A backward pass that holds the KL and no likelihood gives the KL's own gradient.

    Attributes:
        scored: The q to hand to the likelihood.
    """

    def __init__(
        self, measured: Moments, scored: Moments, hyperparameters: Sequence[Tensor], inputs: Any, observer: Observer
    ) -> None:
        # Inputs that come from a network, or from a layer before, are steered too. The prior reads a copy that is
        # cut off from them, so that a parameter that lies on both paths is not counted twice.
        steered = [inputs] if hyperparameters and isinstance(inputs, Tensor) and inputs.requires_grad else []
        self._copies = [part.detach().requires_grad_() for part in steered]
        constant = measured.mean.detach(), measured.root.detach(), measured.diag.detach()
        self._step = _Step(constant, [*hyperparameters, *self._copies], observer)
        mean, root, self._zero = _Listen.apply(
            self._step, scored.mean, scored.root, scored.diag, *hyperparameters, *steered
        )
        self.scored = replace(scored, mean=mean, root=root)

    def for_the_prior(self, inputs: Any) -> Any:
        return self._copies[0] if self._copies else inputs

    def kl(self, q: Moments, prior: FactoredPrior) -> Tensor:
        """The KL, plus a zero through which the backward pass shows its weight."""
        if not torch.is_grad_enabled():  # As when it is logged. This prior has no graph to keep.
            return prior.kl_from(q.mean, q.root, q.diag)
        self._step.prior = prior
        return (_constant(prior) if self._step.leaves else prior).kl_from(q.mean, q.root, q.diag) + self._zero


@dataclass
class _Step:
    """What the backward pass needs. It holds none of that pass's outputs, which would make a cycle."""

    measured: tuple[Tensor, Tensor, Tensor]
    leaves: list[Tensor]
    observer: Observer
    prior: FactoredPrior | None = None

    @torch.enable_grad()
    def gradients(self, sites: Sites | None, kl_slope: Tensor) -> Sequence[Tensor | None]:
        prior, posterior, num_points = self.prior, None, self.measured[0].shape[-2]
        assert prior is not None
        if sites is not None:
            condition = cache(lambda: SitePosterior.of(prior, num_points, sites))
            posterior = condition() if self.leaves else None
            self.observer(sites, condition)
        if not self.leaves:
            return ()
        loss = prior.kl_from(*self.measured) if posterior is None else posterior.loss()
        loss = (loss * kl_slope.detach()).sum()
        if not loss.requires_grad:
            return [None] * len(self.leaves)
        return torch.autograd.grad(loss, self.leaves, allow_unused=True, retain_graph=True)


def _constant(prior: FactoredPrior) -> FactoredPrior:
    between_outputs = None if prior.output_covariance is None else prior.output_covariance.detach()
    return FactoredPrior(prior.mean.detach(), prior.covariance.detach(), between_outputs)


class _Listen(torch.autograd.Function):
    """Passes q on. Its backward pass has the gradients from the likelihood and the weight of the KL at one time."""

    @staticmethod
    def forward(
        ctx: Any, step: _Step, mean: Tensor, root: Tensor, diag: Tensor, *hyperparameters: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.step, ctx.q = step, (mean.detach(), root.detach(), diag.detach())
        return mean.clone(), root.clone(), mean.new_zeros(mean.shape[:-2])

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        by_mean, by_root, kl_slope = slopes
        if kl_slope is None:
            return None, by_mean, by_root, *[None] * (len(ctx.needs_input_grad) - 3)
        sites = None
        if by_mean is not None and by_root is not None:
            weight = torch.where(kl_slope == 0, 1.0, kl_slope.detach()).double()[..., None, None]
            mean, root, diag = ctx.q
            sites = Sites.from_gradients(
                mean, root, diag, by_mean.detach() / weight, by_root.detach() / weight.unsqueeze(-1)
            )
        return None, by_mean, by_root, None, *ctx.step.gradients(sites, kl_slope)
