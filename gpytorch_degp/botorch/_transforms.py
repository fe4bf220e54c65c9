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


def learn(transform: OutcomeTransform, Y: Tensor, Yvar: Tensor | None, X: Tensor) -> tuple[Tensor, Tensor | None]:
    """Train the transform on the outcomes, and return them transformed."""
    for step in steps_of(transform):
        if type(step) is Standardize and Y.isfinite().all():
            _standardize(step, Y)
        else:
            step.train()(Y, Yvar, X=X)
        Y, Yvar = step.eval()(Y, Yvar, X=X)
    transform.eval()
    return Y, Yvar


def _standardize(step: Standardize, Y: Tensor) -> None:
    """BoTorch takes any spread under 1e-8 for a constant. Here only a spread within rounding error is one."""
    step.train()(Y)
    columns = list(range(Y.shape[-1])) if step._outputs is None else step._outputs
    center, spread = map(Y.new_tensor, Scaling.of(Y.double().cpu().numpy(), constant_spread=0.0, robust=False))
    size = center.abs().where(center != 0, 1.0)
    spread = (spread * (len(Y) / max(len(Y) - 1, 1)) ** 0.5).where(spread > 0, size.clamp_max(1))
    step.stdvs[..., columns] = spread[columns]
    step._stdvs_sq = step.stdvs.square()


def untransform_posterior(posterior: Posterior, steps: list[OutcomeTransform], X: Tensor) -> Posterior:
    """Undo the steps within one `TransformedPosterior`, as BoTorch's samplers look through no more than one."""
    nested: Any = posterior
    for step in reversed(steps):
        nested = step.untransform_posterior(nested, X=X)
    if len(steps) < 2:
        return nested

    def untransform(samples: Tensor) -> Tensor:
        for step in reversed(steps):
            samples = step.untransform(samples, X=X)[0]
        return samples

    return TransformedPosterior(posterior, untransform, lambda *_: nested.mean, lambda *_: nested.variance)
