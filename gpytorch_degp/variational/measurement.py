"""A measurement set: the rows of one call and q there, and the prior that the KL compares it with."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from .._internal.modes import SETTINGS
from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions import FactoredPrior, Layout
from ..distributions.kl import Jitter, check_factor_size
from ..distributions.moments import Moments
from .batches import OutputBatch
from .feedback import Feedback

KL_POSITIONS = 16
"""The most pixels or tokens of a dense output at which the KL is taken."""


@dataclass(frozen=True)
class Measurement:
    """One call of the model.

    Attributes:
        batch: Its inputs.
        extra: The extra measurement points, if there are any.
        moments: q on the batch followed by the extra points.
        prior_options: The keywords that were meant for the prior.
        seed: For dense outputs, decides the positions at which the KL is taken.
        num_rows: The caller's own rows, if a batch of inputs has the extra points joined to it.
        feedback: What reads this call's backward pass, if anything does.
        own_kl: With inducing points, gives the KL, which needs no prior on the whole set.
    """

    batch: Inputs
    extra: Inputs | None
    moments: Moments
    prior_options: dict[str, Any]
    seed: int = 0
    num_rows: int | None = None
    feedback: Feedback | None = None
    own_kl: Callable[[], Tensor] | None = None

    @property
    def scored(self) -> Moments:
        """q on the caller's rows."""
        count = self.num_rows if self.extra is None else _rows.count(self.batch)
        return self.moments if count is None else self.moments.first_rows(count)

    def as_batch(self, batch: OutputBatch, own_inputs: bool) -> "Measurement":
        """The same call with each output as a GP of its own."""
        moments = batch.split(self.moments, own_inputs)
        points = _rows.join([self.batch] if self.extra is None else [self.batch, self.extra])
        row_dim = self.moments.mean.dim() - 2
        if not own_inputs:
            points = points.unflatten(row_dim, (*[1] * len(batch.shape), -1))
            points = points.expand(*moments.mean.shape[:-1], *points.shape[moments.mean.dim() - 1 :])
        num_rows = self.num_rows if self.extra is None else _rows.count(self.batch)
        return replace(self, batch=points, extra=None, moments=moments, num_rows=num_rows)

    def kl_to(self, prior: FactoredPrior) -> Tensor:
        if self.own_kl is not None:
            return self.own_kl()
        q = self.moments
        return prior.kl_from(q.mean, q.root, q.diag) if self.feedback is None else self.feedback.kl(q, prior)

    def at_some_positions(self, prior_outputs: int) -> tuple[Moments, float]:
        """A dense q with a sample of its positions as a batch dimension, and how many positions each stands for."""
        q = self.moments
        assert q.output_shape is not None
        layout = Layout.guess(q.output_shape, prior_outputs if prior_outputs > 1 else None)
        total = math.prod(q.output_shape) // layout.channels
        positions = torch.arange(total)
        if total > KL_POSITIONS:
            positions = torch.randint(total, (KL_POSITIONS,), generator=torch.Generator().manual_seed(self.seed))
        index = layout.indices(positions.to(q.mean.device))
        mean, root, diag = (part[:, index].transpose(0, 1) for part in (q.mean, q.root, q.diag.expand(q.mean.shape)))
        return replace(q, mean=mean, root=root, diag=diag, log_noise=None, output_shape=None), total / len(positions)


def factored_prior(
    forward: Callable[[Tensor], MultivariateNormal], points: Tensor, shape: torch.Size, *, jitter: Jitter, limit: int
) -> FactoredPrior:
    """The prior over values of ``shape`` (…×n×C) at flat ``points``. One that is too large is refused unbuilt."""

    def evaluate(points: Tensor, shape: torch.Size) -> FactoredPrior:
        # Lazy evaluation would only add overhead, as the whole matrix is needed at once.
        with SETTINGS, gpytorch.settings.lazily_evaluate_kernels(False):
            prior = forward(points)
        return FactoredPrior.from_distribution(prior, shape, jitter=jitter, limit=limit)

    check_factor_size(shape[-2], limit, "this measurement set")
    # A dense prior would be too large. Two points show its structure before it is built.
    large = len(shape) == 2 and shape.numel() > limit and shape[-2] > 2
    if large and evaluate(points[:2], torch.Size([2, shape[-1]])).covariance.shape[-1] > 2:
        check_factor_size(shape.numel(), limit, "a prior that is not a Kronecker product")
    return evaluate(points, shape)
