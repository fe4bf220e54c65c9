"""Fitting the noise, the temperature and the posterior's spread to held-out rows."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
import scipy.optimize
import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .._internal.checks import check_count, check_rows, match_targets
from .._internal.modes import copy_module, device_of, evaluating
from ..data import rows as _rows
from ..data.rows import Batch, Inputs
from ..distributions import Marginals
from ..likelihoods import ObservationModel, as_observation_model
from ..models import Method, as_method
from .classification import as_prediction, integrate_classes, rows_at_once
from .familiar import learn_familiarity
from .predict import in_parts, kind_of, mixture_of

_NUM_SAMPLES = 256
_ROWS_AT_ONCE = 2048
_POSITIONS_A_ROW, _MAX_POSITIONS = 64, 8192
# Held-out rows lie near the data, so they cannot see the variance that the prior adds away from it.
# Its scale is therefore held closer to 1 than the noise is, and may not fall far below.
_LOG_SCALE_RANGE = (math.log(0.25), math.log(100.0))
_SCALE_RIDGE, _RIDGE = 0.5, 0.1


class HeldOut(TypedDict):
    """One trained model's view of rows that it was not trained on. Plain tensors, for checkpoints."""

    marginals: dict[str, Any]
    y: Tensor
    noise: Tensor | None
    weight: NotRequired[Tensor | None]
    likelihood: dict[str, Tensor]


class Calibration(TypedDict):
    """A scale for the posterior's variance, and shifts of the likelihood's raw parameters."""

    variance_scale: float
    shifts: dict[str, Tensor]


def calibrate(
    model: nn.Module,
    likelihood: Likelihood,
    x: Inputs,
    y: Tensor,
    *,
    sample_weight: Tensor | None = None,
    noise: Tensor | None = None,
    spread: bool = True,
    batch_size: int = 1024,
) -> None:
    """Maximise the predictive density of held-out rows, in place. `fit` does this by default.

    It fits the likelihood's trainable parameters (noise, tails or temperature) and one scale for the
    posterior's variance. The members do not change. The result is part of the two ``state_dict``s, and
    lapses when the members are trained further.

    Args:
        model: A trained model.
        likelihood: The one it was trained with.
        x: Inputs that it was not trained on: a tensor, or a dict or tuple of them.
        y: Their targets.
        sample_weight: How much each row counts.
        noise: Each row's noise variance, for a `FixedNoiseGaussianLikelihood`.
        spread: Whether to fit the posterior's scale. Familiar rows tend to narrow it, which blunts the mutual
            information on unfamiliar ones.
        batch_size: The most rows that go through the networks at once.
    """
    method, observations = as_method(model), as_observation_model(likelihood)
    x, y, columns = _rows.split_item((_rows.as_inputs("inputs", x), y, dict(sample_weight=sample_weight, noise=noise)))
    warn_if_seen(method, x, "calibration rows")
    if observations.takes_known_noise != (noise is not None):
        if noise is not None:
            raise ValueError(f"noise= is for a FixedNoiseGaussianLikelihood, got a {observations.name}.")
        warnings.warn("No noise= was given for these rows; using the mean training noise.", stacklevel=2)
    whole = Batch(x, y).carrying(columns.get("sample_weight"), columns.get("noise"))
    size, device = check_count("batch_size", batch_size), device_of(model)

    def batches() -> Iterator[Batch]:
        return (whole.take(slice(start, start + size)).to(device) for start in range(0, len(y), size))

    held_out = hold_out(method, likelihood, batches())
    if method.record.ordinary_rows is None:
        learn_familiarity(method, likelihood, batches())
    apply_calibration(method, likelihood, solve_calibration(likelihood, [held_out], spread=spread)[0])


def warn_if_seen(method: Method, x: Inputs, name: str) -> None:
    if (share := method.record.share_seen(x)) > 0.5:
        warnings.warn(
            f"The model has been trained on the inputs of {share:.0%} of these {name}. Unless inputs often recur in "
            "use, its intervals will come out too narrow. Pass rows that it has not seen.",
            stacklevel=3,
        )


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
            for marginals in in_parts(method.marginals, _rows.as_inputs("inputs", batch.x)):
                count = marginals.loc.shape[1]
                part, start = batch.take(slice(start, start + count)), start + count
                if dense := marginals.output_shape is not None:
                    marginals, part = _some_positions(observations, marginals, part, generator)
                parts.append(marginals)
                rows.append(Batch(part.y, part.y).carrying(part.weight, part.noise))
    marginals, batch = Marginals.concatenate(parts), Batch.join(rows)
    observations.check_outputs(marginals.loc.shape[-1])
    if dense:
        kept = torch.randperm(len(batch.y), generator=generator)[:_MAX_POSITIONS]
        marginals, batch = marginals[kept], batch.take(kept)
    weight = torch.ones(len(batch.y), dtype=torch.float64, device=batch.y.device) * observations.row_weights(batch.y)
    weight = weight if batch.weight is None else weight * batch.weight
    if not weight.any():
        raise ValueError("Expected held-out rows with a target and a weight above 0, but all are zero or ignored.")
    return HeldOut(
        marginals=vars(marginals),
        y=batch.y,
        noise=batch.noise,
        weight=weight / weight.mean(),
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
    return torch.cat(list(_losses(observations, held_out, torch.tensor(variance_scale, dtype=torch.float64))))


def _losses(observations: ObservationModel, held_out: HeldOut, variance_scale: Tensor) -> Iterator[Tensor]:
    """The losses of a few rows at a time, so that each part's graph can be freed before the next is built."""
    marginals, y, weight = Marginals(**held_out["marginals"]), held_out["y"], held_out.get("weight")
    kind = kind_of(observations, marginals[:1].map_rows(lambda values, _: values.double()))
    step = _ROWS_AT_ONCE // marginals.loc.shape[-1] + 1 if kind == "values" else rows_at_once(marginals, _NUM_SAMPLES)
    for start in range(0, len(y), step):
        rows = slice(start, start + step)
        part = marginals[rows].map_rows(lambda values, _: values.double()).scale_variance(variance_scale.to(y.device))
        if kind == "values":
            noise = None if held_out["noise"] is None else held_out["noise"][rows].double().unsqueeze(-1)
            targets = check_rows("targets", y[rows], missing=True)
            targets = (
                match_targets(targets, part.loc[0]) if observations.elementwise else targets.reshape(len(targets), -1)
            )
            log_probs = mixture_of(observations, part, noise).log_prob(targets)
        else:
            classes = integrate_classes(observations, part, _NUM_SAMPLES)
            log_probs = as_prediction(kind, *classes, observations.ignore_index).log_prob(y[rows])
        yield -log_probs if weight is None else -log_probs.where(weight[rows] > 0, 0) * weight[rows]


@torch.inference_mode(False)
def solve_calibration(
    likelihood: Likelihood, folds: Sequence[HeldOut], *, spread: bool = True
) -> tuple[Calibration, Tensor]:
    """The one calibration that best suits all folds, and each row's loss under it."""
    # Tensors that were made under inference_mode cannot enter a graph.
    folds = tree_map_only(Tensor, lambda t: t.clone() if t.is_inference() else t, list(folds))
    likelihood = copy_module(likelihood).double().eval()
    observations, own = as_observation_model(likelihood), dict(likelihood.named_parameters())
    free, first = observations.calibration_parameters(), folds[0]["likelihood"]
    sizes, num_rows = [p.numel() for p in free.values()], sum(len(fold["y"]) for fold in folds)
    starts = observations.calibration_start(folds[0]["marginals"]["log_noise"])
    # A softplus is linear above 1, where a step has to be relative to have any effect.
    units = [first[name].double().clamp_min(1) for name in free]
    # Weights have mean 1 over all rows, but a row that counts for nothing is no evidence against the ridge.
    counted = sum(len(fold["y"]) if (w := fold.get("weight")) is None else int(w.count_nonzero()) for fold in folds)
    ridge = np.array([_SCALE_RIDGE, *[_RIDGE] * sum(sizes)]) * num_rows / counted

    def unpack(point: np.ndarray) -> Calibration:
        shifts = {}
        for name, unit, step in zip(free, units, torch.tensor(point[1:]).split(sizes), strict=True):
            shifts[name] = step.to(unit).view_as(unit) * unit + (starts[name] - first[name] if name in starts else 0)
        return Calibration(variance_scale=math.exp(point[0]), shifts=shifts)

    def losses(calibration: Calibration, scale: Tensor) -> Iterator[Tensor]:
        for fold in folds:
            for name, parameter in own.items():
                parameter.data = fold["likelihood"][name].double() + calibration["shifts"].get(name, 0.0)
            yield from _losses(observations, fold, scale)

    @torch.enable_grad()
    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        calibration = unpack(point)
        scale = torch.tensor(calibration["variance_scale"], dtype=torch.float64, requires_grad=True)
        total, gradient = ridge @ point**2, 2 * ridge * point
        for rows in losses(calibration, scale):
            slopes = torch.autograd.grad(rows.sum(), [scale, *free.values()], materialize_grads=True, allow_unused=True)
            parts = [
                (slope * unit).flatten().cpu() for slope, unit in zip(slopes, [scale.detach(), *units], strict=True)
            ]
            total, gradient = total + rows.sum().item(), gradient + torch.cat(parts).numpy()
        if not np.isfinite([total, *gradient]).all():  # The line search then steps back.
            return 1e10, np.zeros_like(point)
        return total / num_rows, gradient / num_rows

    bounds = [_LOG_SCALE_RANGE if spread else (0.0, 0.0), *[(-20.0, 20.0)] * sum(sizes)]
    options = {"maxiter": 40 + 2 * len(bounds) // 3, "ftol": 1e-5}
    solution = scipy.optimize.minimize(objective, np.zeros(len(bounds)), jac=True, bounds=bounds, options=options)
    calibration = unpack(solution.x)
    with torch.no_grad():
        scale = torch.tensor(calibration["variance_scale"], dtype=torch.float64)
        return calibration, torch.cat(list(losses(calibration, scale)))


@torch.no_grad()
def apply_calibration(method: Method, likelihood: Likelihood, calibration: Calibration) -> None:
    method.record.variance_scale.fill_(calibration["variance_scale"])
    method.record.calibrated = True
    for name, shift in calibration["shifts"].items():
        parameter = likelihood.get_parameter(name)
        parameter.add_(shift.to(parameter))
