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
from ..distributions.surrogates import with_site_gradients
from ..gp.site_posterior import SitePosterior
from ..gp.sites import Sites

_MIN_ALIGNMENT = 0.99

Observed = tuple[Sites, Callable[[], SitePosterior | None]]
"""A step's sites, and a function that conditions the prior on them."""


class Feedback:
    """Gives the hyperparameters of one step the gradient of the sites' marginal likelihood, in place of the KL's.

    The two agree where q is the best Gaussian. But M members are of rank M − 1 and are rough, and the KL's own
    gradient shrinks the prior until it matches those faults. Values, and the members' gradients, are unchanged.
    A backward pass that holds the KL and no likelihood gives the KL's own gradient.

    Attributes:
        scored: The q to hand to the likelihood.
        observed: After a backward pass, what it showed.
    """

    def __init__(self, measured: Moments, scored: Moments, hyperparameters: Sequence[Tensor], inputs: Any) -> None:
        # Inputs that come from a network, or from a layer before, are steered too. The prior reads a copy that is
        # cut off from them, so that a parameter that lies on both paths is not counted twice.
        steered = [inputs] if hyperparameters and isinstance(inputs, Tensor) and inputs.requires_grad else []
        self._copies = [part.detach().requires_grad_() for part in steered]
        self.observed: list[Observed] = []
        self._step = _Step(_detached(measured), _detached(scored), [*hyperparameters, *self._copies], self.observed)
        watched = scored.mean, scored.root, scored.mean.new_zeros(scored.mean.shape[:-2])
        mean, root, self._zero = with_site_gradients(self._step.gradients, watched, [*hyperparameters, *steered])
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
    scored: tuple[Tensor, Tensor, Tensor]
    leaves: list[Tensor]
    observed: list[Observed]
    prior: FactoredPrior | None = None

    @torch.enable_grad()
    def gradients(
        self, by_mean: Tensor | None, by_root: Tensor | None, by_kl: Tensor | None
    ) -> Sequence[Tensor | None]:
        """The leaves' gradients, from the loss's in q's mean, in its root and in the KL."""
        if by_kl is None:
            return [None] * len(self.leaves)
        prior, posterior, num_points = self.prior, None, self.measured[0].shape[-2]
        assert prior is not None
        if by_mean is not None and by_root is not None:
            weight = torch.where(by_kl == 0, 1.0, by_kl).double()[..., None, None]
            sites = _sites(self.scored, by_mean / weight, by_root / weight.unsqueeze(-1))
            condition = cache(lambda: SitePosterior.of(prior, num_points, sites))
            posterior = condition() if self.leaves else None
            self.observed[:] = [(sites, condition)]
        if not self.leaves:
            return ()
        loss = prior.kl_from(*self.measured) if posterior is None else posterior.loss()
        loss = (loss * by_kl).sum()
        if not loss.requires_grad:
            return [None] * len(self.leaves)
        return torch.autograd.grad(loss, self.leaves, allow_unused=True, retain_graph=True)


def _detached(q: Moments) -> tuple[Tensor, Tensor, Tensor]:
    return q.mean.detach(), q.root.detach(), q.diag.detach()


def _constant(prior: FactoredPrior) -> FactoredPrior:
    between_outputs = None if prior.output_covariance is None else prior.output_covariance.detach()
    return FactoredPrior(prior.mean.detach(), prior.covariance.detach(), between_outputs)


def _sites(q: tuple[Tensor, Tensor, Tensor], by_mean: Tensor, by_root: Tensor) -> Sites:
    """From q's mean, root and diagonal, and a loss's gradients in the first two."""
    mean, root, diag = (part.double() for part in q)
    spread = root.square().sum(-1)
    along = (by_root * root).sum(-1)
    by_variance = along / (2 * spread.clamp_min(torch.finfo(torch.float32).tiny))
    sites = Sites.from_gradients(mean, spread + diag, by_mean, by_variance).bounded()
    # A likelihood that reads only a value's own variance pushes its root along itself. A softmax does not.
    separate = (2 * along * by_variance).sum() >= _MIN_ALIGNMENT * by_root.square().sum()
    return replace(sites, noisy=sites.noisy | ~separate)
