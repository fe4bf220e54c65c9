"""What a model says of some rows, kept as plain tensors, and the loss of each."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NotRequired, TypedDict

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from .._internal.checks import check_rows
from .._internal.modes import copy_module, evaluating
from ..data import rows as _rows
from ..data.rows import Batch
from ..distributions import Marginals
from ..likelihoods import ObservationModel, as_observation_model
from ..models import Method
from .classification import as_prediction, rows_at_once
from .predict import bounded_parts, kind_of, mixture_of

_CLASS_POINTS = 64
_ROWS_AT_ONCE = 2048
_POSITIONS_A_ROW, _MAX_POSITIONS = 64, 8192


class HeldOut(TypedDict):
    """One trained model's view of rows that it was not trained on. Plain tensors, for checkpoints.

    Attributes:
        weight: Each row's, with a mean of 1.
        total_weight: Their sum as they were given.
        fallback: The outputs of a simpler model, n×C, towards which calibration may move the mean.
        added: A variance, n×C, that ``variance_scale`` does not multiply.
    """

    marginals: dict[str, Any]
    y: Tensor
    noise: Tensor | None
    weight: NotRequired[Tensor | None]
    total_weight: NotRequired[float]
    fallback: NotRequired[Tensor | None]
    added: NotRequired[Tensor]
    likelihood: dict[str, Tensor]


@torch.no_grad()
def hold_out(method: Method, likelihood: Likelihood, batches: Iterable[Batch]) -> HeldOut:
    """Run the model on held-out batches once, and keep what calibration and scoring need.

    Of dense outputs that is a fixed, bounded sample of the positions, each of which then counts as a row.
    """
    observations, generator = as_observation_model(likelihood), torch.Generator().manual_seed(0)
    parts, rows, dense = [], [], False
    with evaluating(method):
        for batch in batches:
            start = 0
            for marginals in map(method.marginals, bounded_parts(method, _rows.as_inputs("inputs", batch.x))):
                count = marginals.loc.shape[1]
                part, start = batch.take(slice(start, start + count)), start + count
                if dense := marginals.output_shape is not None:
                    marginals, part = _some_positions(observations, marginals, part, generator)
                parts.append(marginals)
                rows.append(Batch(part.y, part.y).carrying(part.weight, part.noise))
    marginals, batch = Marginals.concatenate(parts), Batch.join(rows)
    if dense:
        kept = torch.randperm(len(batch.y), generator=generator)[:_MAX_POSITIONS]
        marginals, batch = marginals[kept], batch.take(kept)
    return held_out_from(likelihood, marginals, batch.y, batch.weight, noise=batch.noise)


def held_out_from(
    likelihood: Likelihood,
    marginals: Marginals,
    y: Tensor,
    weight: Tensor | None = None,
    fallback: Tensor | None = None,
    *,
    noise: Tensor | None = None,
) -> HeldOut:
    """From a posterior that is already at hand, before `variance_scale`."""
    observations = as_observation_model(likelihood)
    observations.check_outputs(marginals.loc.shape[-1])
    shares = torch.ones(len(y), dtype=torch.float64, device=y.device) * observations.row_weights(y)
    shares = shares if weight is None else shares * weight
    if not shares.any():
        raise ValueError("Expected held-out rows with a target and a weight above 0, but all are zero or ignored.")
    return HeldOut(
        marginals=vars(marginals),
        y=y,
        noise=noise,
        weight=shares / shares.mean(),
        total_weight=float(shares.sum()),
        fallback=fallback,
        likelihood={name: value.detach().clone() for name, value in likelihood.named_parameters()},
    )


def _some_positions(
    observations: ObservationModel, marginals: Marginals, batch: Batch, generator: torch.Generator
) -> tuple[Marginals, Batch]:
    assert marginals.output_shape is not None
    layout, count = observations.layout(marginals.output_shape), len(batch.y)
    y = observations.targets_by_position(batch.y, layout, count)
    # Among those that have a target, so that padding and unlabelled pixels take no places.
    present = (torch.ones(len(y), device=y.device) * observations.row_weights(y)).nonzero()[:, 0].cpu()
    kept = present[torch.randperm(len(present), generator=generator)[: _POSITIONS_A_ROW * count]]
    owners = Batch(batch.y, batch.y).carrying(batch.weight, batch.noise).take(kept // (len(y) // count))
    share = y.new_full((len(kept),), len(present) / max(1, len(kept)), dtype=torch.float64)
    weight = share if owners.weight is None else share * owners.weight
    return marginals.by_position(layout)[kept], Batch(y[kept], y[kept]).carrying(weight, owners.noise)


@torch.no_grad()
def held_out_losses(likelihood: Likelihood, held_out: HeldOut, variance_scale: float = 1.0) -> Tensor:
    """Each row's negative log predictive density times its weight, in float64."""
    observations = as_observation_model(copy_module(likelihood).double().eval())
    log_scale = torch.tensor(variance_scale, dtype=torch.float64).log()
    return torch.cat(list(losses_in_parts(observations, held_out, log_scale))).sum(-1)


def posterior_of(held_out: HeldOut, log_scale: Tensor, share: Tensor | None, rows: slice = slice(None)) -> Marginals:
    """In float64, with its variance scaled, and its mean moved this share of the way to the fallback."""
    part = Marginals(**held_out["marginals"])[rows].map_rows(lambda values, _: values.double())
    if share is not None and (fallback := held_out.get("fallback")) is not None:
        part = replace(part, loc=part.loc + share.to(part.loc) * (fallback[rows] - part.loc.mean(0)))
    part = part.scale_variance(log_scale.to(part.loc).exp())
    if (added := held_out.get("added")) is None:
        return part
    return replace(part, diag=added[rows] if part.diag is None else part.diag + added[rows])


def kind_held_out(observations: ObservationModel, held_out: HeldOut) -> str:
    return kind_of(observations, posterior_of(held_out, torch.zeros(()), None, slice(1)))


def losses_in_parts(
    observations: ObservationModel, held_out: HeldOut, log_scale: Tensor, share: Tensor | None = None
) -> Iterator[Tensor]:
    """Each target's weighted loss, a few rows at a time, so that each part's graph can be freed before the next."""
    marginals, y, weight = Marginals(**held_out["marginals"]), held_out["y"], held_out.get("weight")
    kind = kind_held_out(observations, held_out)
    step = _ROWS_AT_ONCE // marginals.loc.shape[-1] + 1 if kind == "values" else rows_at_once(marginals, _CLASS_POINTS)
    for start in range(0, len(y), step):
        part = posterior_of(held_out, log_scale, share, rows := slice(start, start + step))
        if kind == "values":
            noise = None if held_out["noise"] is None else held_out["noise"][rows].double().unsqueeze(-1)
            mixture, targets = mixture_of(observations, part, noise), check_rows("targets", y[rows], missing=True)
            like = part.loc[0] if observations.elementwise else part.loc.new_empty(len(targets), targets[0].numel())
            log_probs = mixture.log_probs(mixture.observations(targets, like))
        else:
            if (mean := observations.mean_class_log_probs(part)) is None:
                each = observations.class_log_probs(part.points(_CLASS_POINTS))
                mean = each.logsumexp(-1) - math.log(each.shape[-1])
            prediction = as_prediction(kind, mean, torch.zeros_like(mean[..., 0]), observations.ignore_index)
            log_probs = prediction.log_prob(y[rows]).unsqueeze(-1)
        yield -log_probs if weight is None else -log_probs.where(weight[rows, None] > 0, 0) * weight[rows, None]
