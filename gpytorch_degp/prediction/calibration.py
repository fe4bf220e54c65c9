"""Fitting the noise, the temperature and the posterior's spread to held-out rows."""

import math
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any, TypedDict

import numpy as np
import scipy.optimize
import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._checks import check_rows
from .._modes import evaluating
from ..distributions import Marginals
from ..likelihoods import HeteroscedasticLikelihood
from ..models import Batch, Method, as_method
from ..models.method import batch_noise
from .predict import device_of, from_marginals

_NUM_SAMPLES = 256
# Held-out rows lie near the data, so they cannot see the variance that the prior adds away from it.
# Its scale is therefore held closer to 1 than the noise is, and may not fall far below.
_LOG_SCALE_RANGE = (math.log(0.25), math.log(100.0))
_SCALE_RIDGE, _RIDGE = 0.5, 0.1
_MAX_OWN_SHIFTS = 16


class HeldOut(TypedDict):
    """One trained model's view of rows that it was not trained on. Plain tensors, for checkpoints."""

    marginals: dict[str, Any]
    y: Tensor
    noise: Tensor | None
    likelihood: dict[str, Tensor]


class Calibration(TypedDict):
    """A scale for the posterior's variance, and shifts of the likelihood's raw parameters."""

    variance_scale: float
    shifts: dict[str, Tensor]


def calibrate(model: nn.Module, likelihood: Likelihood, x: Tensor, y: Tensor, *, batch_size: int = 1024) -> None:
    """Maximise the predictive density of held-out rows, in place. `fit` does this by default.

    It fits the likelihood's trainable parameters (noise, tails or temperature) and one scale for the
    posterior's variance. The members do not change. The result is part of the two ``state_dict``s.

    Args:
        model: A trained model.
        likelihood: The one it was trained with.
        x: Inputs that it was not trained on.
        y: Their targets.
        batch_size: Rows that go through the networks at once.
    """
    x, y, device = check_rows("inputs", x), check_rows("targets", y), device_of(model)
    if len(x) != len(y):
        raise ValueError(f"Expected one target for each input, got {len(x)} inputs and {len(y)} targets.")
    pairs = zip(x.split(batch_size), y.split(batch_size), strict=True)
    method = as_method(model)
    held_out = hold_out(method, likelihood, (Batch(a.to(device), b.to(device)) for a, b in pairs))
    apply_calibration(method, likelihood, solve_calibration(likelihood, [held_out])[0])


@torch.no_grad()
def hold_out(method: Method, likelihood: Likelihood, batches: Iterable[Batch]) -> HeldOut:
    """Run the model on held-out batches once, and keep what calibration and scoring need."""
    parts, targets = [], []
    noises: list[Tensor] = []
    with evaluating(method):
        for batch in batches:
            parts.append(method.marginals(batch.x.unsqueeze(-1) if batch.x.dim() == 1 else batch.x))
            targets.append(batch.y)
            if batch.index is not None:
                noises.extend(batch_noise(likelihood, batch).values())
    return HeldOut(
        marginals=vars(Marginals.concatenate(parts)),
        y=torch.cat(targets),
        noise=torch.cat(noises) if noises else None,
        likelihood={name: value.detach().clone() for name, value in likelihood.named_parameters()},
    )


@torch.no_grad()
def held_out_losses(likelihood: Likelihood, held_out: HeldOut, variance_scale: float = 1.0) -> Tensor:
    """Each row's negative log predictive density in float64, for a likelihood in evaluation mode."""
    marginals = Marginals(**{name: v.double() for name, v in held_out["marginals"].items() if v is not None})
    marginals = marginals.scale_variance(marginals.loc.new_tensor(variance_scale))
    return -from_marginals(likelihood, [marginals], _NUM_SAMPLES, held_out["noise"]).log_prob(held_out["y"])


@torch.no_grad()
def solve_calibration(likelihood: Likelihood, folds: Sequence[HeldOut]) -> tuple[Calibration, Tensor]:
    """The one calibration that best suits all folds, and each row's loss under it."""
    likelihood = deepcopy(likelihood).double().eval()
    # A matrix, such as SoftmaxLikelihood's mixing weights, is part of the model rather than of its noise.
    free = {name: p for name, p in likelihood.named_parameters() if p.requires_grad and p.dim() < 2}
    sizes = [p.numel() if p.numel() <= _MAX_OWN_SHIFTS else 1 for p in free.values()]
    centres = _starting_shifts(likelihood, folds[0])

    def unpack(point: np.ndarray) -> Calibration:
        shifts = {}
        for (name, parameter), step in zip(free.items(), torch.tensor(point[1:]).split(sizes), strict=True):
            # A softplus is linear above 1, where a step has to be relative to have any effect.
            unit = folds[0]["likelihood"][name].double().clamp_min(1)
            shifts[name] = (step.to(unit.device) * unit + centres.get(name, 0.0)).view(parameter.shape)
        return Calibration(variance_scale=math.exp(point[0]), shifts=shifts)

    def losses(calibration: Calibration) -> Tensor:
        rows = []
        for fold in folds:
            for name, parameter in likelihood.named_parameters():
                parameter.copy_(fold["likelihood"][name].double() + calibration["shifts"].get(name, 0.0))
            rows.append(held_out_losses(likelihood, fold, calibration["variance_scale"]))
        return torch.cat(rows)

    def objective(point: np.ndarray) -> float:
        rows = losses(unpack(point))
        return (rows.sum().item() + _SCALE_RIDGE * point[0] ** 2 + _RIDGE * point[1:] @ point[1:]) / len(rows)

    # Few enough unknowns for finite differences, which work for any likelihood.
    bounds = [_LOG_SCALE_RANGE, *[(-20.0, 20.0)] * sum(sizes)]
    options = {"maxiter": 40, "ftol": 1e-5, "eps": 1e-4}
    solution = scipy.optimize.minimize(objective, np.zeros(len(bounds)), bounds=bounds, options=options)
    calibration = unpack(solution.x)
    return calibration, losses(calibration)


@torch.no_grad()
def apply_calibration(method: Method, likelihood: Likelihood, calibration: Calibration) -> None:
    method.variance_scale.fill_(calibration["variance_scale"])
    for name, shift in calibration["shifts"].items():
        parameter = likelihood.get_parameter(name)
        parameter.add_(shift.to(parameter))


def _starting_shifts(likelihood: Likelihood, fold: HeldOut) -> dict[str, Tensor]:
    """The heteroscedastic offset starts at almost 0, where it has no slope. Start it near the typical noise."""
    log_noise = fold["marginals"]["log_noise"]
    if not isinstance(likelihood, HeteroscedasticLikelihood) or log_noise is None:
        return {}
    return {"log_offset": log_noise.double().mean((0, 1)) - 1 - fold["likelihood"]["log_offset"]}
