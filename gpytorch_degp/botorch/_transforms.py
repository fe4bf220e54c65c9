"""BoTorch's outcome transforms, at any scale and in any chain."""

from typing import Any

from botorch.models.transforms import ChainedOutcomeTransform, Standardize
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.posteriors import Posterior, TransformedPosterior
from torch import Tensor

from .._internal.scaling import Scaling


def steps_of(transform: Any) -> list[OutcomeTransform]:
    """The single transforms, in the order in which they are applied to the outcomes."""
    if isinstance(transform, ChainedOutcomeTransform):
        return [step for part in transform.values() for step in steps_of(part)]
    return [] if transform is None else [transform]


def transform(
    steps: list[OutcomeTransform], Y: Tensor, Yvar: Tensor | None, X: Tensor, *, learn: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The outcomes and their noise after the steps, each of which with ``learn`` is first trained on them."""
    for step in steps:
        if learn and type(step) is Standardize and Y.isfinite().all():
            _standardize(step, Y)
        elif learn:
            step.train()(Y, Yvar, X=X)
        Y, Yvar = step.eval()(Y, Yvar, X=X)
    return Y, Yvar


def untransform(
    steps: list[OutcomeTransform], Y: Tensor, Yvar: Tensor | None, X: Tensor
) -> tuple[Tensor, Tensor | None]:
    for step in reversed(steps):
        Y, Yvar = step.untransform(Y, Yvar, X=X)
    return Y, Yvar


def _standardize(step: Standardize, Y: Tensor) -> None:
    """BoTorch takes any spread under 1e-8 for a constant. Here only a spread within rounding error is one."""
    step.train()(Y.new_ones(2, Y.shape[-1]))
    chosen = step.means == 1  # It may have been told to leave some outcomes alone.
    center, spread = Scaling.of(Y, robust=False).tensors(Y)
    unbiased = spread * (len(Y) / max(len(Y) - 1, 1)) ** 0.5
    spread = unbiased.where(Y.amax(0) > Y.amin(0), spread.clamp_max(1)).where(chosen, 1.0)
    step.load_state_dict(step.state_dict() | {"means": center * chosen, "stdvs": spread, "_stdvs_sq": spread.square()})


def untransform_posterior(posterior: Posterior, steps: list[OutcomeTransform], X: Tensor) -> Posterior:
    """Undo the steps within one `TransformedPosterior`, as BoTorch's samplers look through no more than one."""
    nested: Any = posterior
    for step in reversed(steps):
        nested = step.untransform_posterior(nested, X=X)
    if len(steps) < 2:
        return nested

    def values(samples: Tensor) -> Tensor:
        return untransform(steps, samples, None, X)[0]

    return TransformedPosterior(posterior, values, lambda *_: nested.mean, lambda *_: nested.variance)
