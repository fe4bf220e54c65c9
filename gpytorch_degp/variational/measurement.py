"""A measurement set: the rows of one call and q there, and the prior that the KL compares it with."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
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
from ..ensembles import BaseEnsemble
from ..gp.reader import in_float64
from ..measurement import MeasurementSampler, NearDataSampler
from .batches import OutputBatch
from .feedback import Feedback
from .inputs import checked

KL_POSITIONS = 16
"""The most pixels or tokens of a dense output at which the KL is taken."""
_DEFAULT_EXTRA_POINTS = 16

PriorJitter = Callable[[torch.dtype, Tensor], Tensor]
"""From the dtype in which the prior was computed and its mean variance, to what is added to its diagonal."""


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
        updates: What is to be done if the model is trained on this call, at the end of its backward pass.
    """

    batch: Inputs
    extra: Inputs | None
    moments: Moments
    prior_options: dict[str, Any]
    seed: int = 0
    num_rows: int | None = None
    feedback: Feedback | None = None
    own_kl: Callable[[], Tensor] | None = None
    updates: list[Callable[[], None]] = field(default_factory=list)

    @property
    def points(self) -> Any:
        """The batch, followed by its extra points."""
        return self.batch if self.extra is None else _rows.join([self.batch, self.extra])

    @property
    def scored(self) -> Moments:
        """q on the caller's rows."""
        count = self.num_rows if self.extra is None else _rows.count(self.batch)
        return self.moments if count is None else self.moments.first_rows(count)

    def as_batch(self, batch: OutputBatch, own_inputs: bool) -> "Measurement":
        """The same call with each output as a GP of its own."""
        moments = batch.split_moments(self.moments, own_inputs)
        points = self.points if own_inputs else batch.repeat(self.points, self.moments.mean.dim() - 2)
        num_rows = self.num_rows if self.extra is None else _rows.count(self.batch)
        return replace(self, batch=points, extra=None, moments=moments, num_rows=num_rows)

    def kl_to(self, prior: FactoredPrior) -> Tensor:
        q = self.moments
        return prior.kl_from(q.mean, q.root, q.diag) if self.feedback is None else self.feedback.kl(q, prior)

    def prior_points(self, read: Callable[..., Tensor]) -> Tensor:
        """What the prior reads of the whole set, given the strategy's ``prior_rows``."""
        batch_dims = self.moments.mean.dim() - 2
        inputs = self.batch if self.feedback is None else self.feedback.for_the_prior(self.batch)
        if self.extra is None:
            return read(inputs, batch_dims)
        if _rows.row_shapes(inputs) == _rows.row_shapes(self.extra):
            return read(_rows.join([inputs, self.extra]), batch_dims)
        return join_prior_rows(read(inputs), read(self.extra))

    def compared(
        self, forward: Callable[..., MultivariateNormal], read: Callable[..., Tensor], jitter: PriorJitter, limit: int
    ) -> tuple[Moments, FactoredPrior, float | None]:
        """The two sides of the KL, and for dense outputs how many positions each sampled one stands for."""
        q, positions, points = self.moments, None, self.prior_points(read)
        forward, shape = partial(forward, **self.prior_options), q.mean.shape
        if q.output_shape is not None:
            q, positions = self._at_some_positions(forward(points[:1]).mean.numel())
            shape = q.mean.shape[1:]

        def evaluate(points: Tensor) -> FactoredPrior:
            return _factored_prior(forward, points, shape, jitter=partial(jitter, points.dtype), limit=limit)

        return q, in_float64(evaluate, points) if points.is_floating_point() else evaluate(points), positions

    def _at_some_positions(self, prior_outputs: int) -> tuple[Moments, float]:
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


def join_prior_rows(batch: Tensor, extra: Tensor) -> Tensor:
    if batch.shape[1:] != extra.shape[1:]:
        raise ValueError(
            f"Expected the prior to read rows of one length, got {batch.shape[1]} values for the batch and "
            f"{extra.shape[1]} for the extra measurement points. Pad them alike, or pass prior_inputs= a "
            "function that pools each row."
        )
    return torch.cat([batch, extra])


def extra_points(ensemble: BaseEnsemble, sampler: MeasurementSampler | None, x: Any) -> Inputs | None:
    """The ``sampler``'s points for this batch, checked."""
    if sampler is None:
        return None
    if isinstance(x, Tensor):
        x = x.flatten(0, ensemble.row_dim(x))
    extra: Any = sampler(x)
    if isinstance(extra, Tensor | dict | tuple) and _rows.first(extra).numel() == 0:
        return None
    extra = checked(ensemble, extra, "extra measurement points")[0]
    own, given = _rows.row_shapes(x), _rows.row_shapes(extra)
    if isinstance(x, Tensor):  # Only tokens can be of another length.
        alike = own == given or (isinstance(extra, Tensor) and not x.is_floating_point() and len(own) == len(given))
    else:
        alike = not isinstance(extra, Tensor) and own.keys() == given.keys()
    if not alike:
        raise ValueError(f"Expected extra measurement points shaped like a row of the inputs, {own}, got {given}.")
    return extra


def default_sampler(ensemble: BaseEnsemble, x: Any) -> MeasurementSampler | None:
    """For members that know the range of the data, it draws a few points between the batch and the edge."""
    if (box := ensemble.measurement_box) is None or not isinstance(x, Tensor) or x.shape[-1] != box.shape[-1]:
        return None  # Inputs of the wrong width are for the ensemble to refuse.
    sampler = NearDataSampler(box[0], box[1], num_points=_DEFAULT_EXTRA_POINTS, move="line")
    return lambda rows: sampler(rows.detach())


def _factored_prior(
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
