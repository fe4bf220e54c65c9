"""Fitting the noise, the temperature and the posterior's spread to held-out rows."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NotRequired, TypedDict

import numpy as np
import scipy
import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .._internal.checks import check_count
from .._internal.modes import copy_module, device_of
from ..data import rows as _rows
from ..data.rows import Batch, Inputs
from ..data.sampling import sample_rows
from ..likelihoods import as_observation_model
from ..models import Method, as_method
from .held_out import HeldOut, held_out_from, held_out_losses, hold_out, kind_held_out, losses_in_parts, posterior_of
from .readings import MAX_ROWS, learn_familiarity
from .regression import mixture_of
from .seen import check_unseen

__all__ = [
    "Calibration",
    "HeldOut",
    "apply_calibration",
    "calibrate",
    "calibrate_on",
    "held_out_from",
    "held_out_losses",
    "hold_out",
    "rough_losses",
    "solve_calibration",
]

MAX_SEEN = 10_000
"""The most training rows that `calibrate_on` has a use for."""
# Held-out rows lie near the data, so they cannot see the variance that the prior adds away from it.
# Its scale is therefore held closer to 1 than the noise is, and may not fall far below.
_LEAST_SCALE, _MOST_SCALE = 0.25, 100.0
_SCALE_RIDGE, _RIDGE, _SHARE_RIDGE = 0.5, 0.1, 1.0
_CLASS_RIDGE = 2.0  # A label says less than a number does.
_HIDDEN_NOISE = 0.25  # Beside this much variance of f, as a share of the noise, the two are hard to tell apart.


class Calibration(TypedDict):
    """A scale for the posterior's variance, and shifts of the likelihood's raw parameters.

    Attributes:
        share: If the held-out rows have a fallback, how far each output's mean should move towards it.
    """

    variance_scale: float
    shifts: dict[str, Tensor]
    share: NotRequired[Tensor]


def calibrate(
    model: nn.Module,
    likelihood: Likelihood,
    x: Inputs,
    y: Tensor,
    *,
    sample_weight: Tensor | None = None,
    noise: Tensor | None = None,
    spread: bool = True,
    seen: bool = True,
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
        seen: Whether the model may have been trained on these rows, which is then checked. Pass False if it has not.
        batch_size: The most rows that go through the networks at once.

    Raises:
        ValueError: `fit` has trained on these rows, or the model fits them too well for new ones. Nothing has changed.

    Example:
        >>> model = degp.DeepEnsembleGP(degp.MLPEnsemble(2, (8,), 1, num_members=4), degp.NNGPKernel(1))
        >>> likelihood, x = gpytorch.likelihoods.GaussianLikelihood(), torch.randn(500, 2)
        >>> y = x[:, 0] + 3 * torch.randn(500)
        >>> _ = degp.fit(model, likelihood, (x[:100], y[:100]), epochs=2, kl_weight=0.1, progress=False)
        >>> calibrate(model, likelihood, x[100:], y[100:])
        >>> 0.8 < degp.metrics.coverage(degp.predict(model, likelihood, x), y, 0.9) < 0.97
        True
    """
    method, observations = as_method(model), as_observation_model(likelihood)
    x, y, columns = _rows.split_item((_rows.as_inputs("inputs", x), y, dict(sample_weight=sample_weight, noise=noise)))
    if observations.takes_known_noise != (noise is not None):
        if noise is not None:
            raise ValueError(f"noise= is for a FixedNoiseGaussianLikelihood, got a {observations.name}.")
        warnings.warn("No noise= was given for these rows; using the mean training noise.", stacklevel=2)
    whole = Batch(x, y).carrying(columns.get("sample_weight"), columns.get("noise"))
    size, device = check_count("batch_size", batch_size), device_of(model)

    def batches(rows: Batch) -> Iterator[Batch]:
        return (rows.take(slice(start, start + size)).to(device) for start in range(0, len(rows.y), size))

    held_out = hold_out(method, likelihood, batches(whole))
    if seen:
        check_unseen(method, likelihood, whole, size)
    if method.record.familiarity is None:
        learn_familiarity(method, likelihood, None, batches(whole.take(sample_rows(len(y), MAX_ROWS))))
    calibrate_on(method, likelihood, [held_out], seen=held_out, spread=spread)


@torch.no_grad()
def calibrate_on(
    method: Method,
    likelihood: Likelihood,
    folds: Sequence[HeldOut],
    *,
    seen: HeldOut | None = None,
    spread: bool = True,
    least_scale: float = _LEAST_SCALE,
    later: bool = False,
) -> Calibration:
    """Everything that follows training, in place. Only a ``share`` in the result is left to the caller.

    Args:
        method: The final model.
        likelihood: Its likelihood.
        folds: The held-out rows. With none, only what rests on ``seen`` is fitted.
        seen: The final model's view of some training rows, for a likelihood with a `ResidualFit`: held-out rows
            are too few to show the shape of the noise or the weight of a long tail.
        spread: Whether to fit the posterior's scale.
        least_scale: The smallest that it may be.
        later: Whether the held-out rows are forecasts. Where the variance of f hides the noise, they cannot lower it.
    """
    observations, calibration = as_observation_model(likelihood), Calibration(variance_scale=1.0, shifts={})
    residual_fit, other = None if seen is None else observations.residual_fit(), None
    if seen is not None and residual_fit is not None:
        rows = seen["y"], torch.ones(len(seen["y"])) if (weight := seen.get("weight")) is None else weight
        other = residual_fit.with_noise_shape(posterior_of(seen, torch.zeros(()), None), *rows)

    def solve(candidate: Likelihood) -> tuple[Calibration, Tensor]:
        solve_for = partial(solve_calibration, candidate, folds, spread=spread, least_scale=least_scale, by_target=True)
        found, losses = solve_for()
        if later and _lowers_hidden_noise(candidate, folds, found):
            found, losses = solve_for(hold_likelihood=True)
        return found, losses.sum(0)

    if folds:
        calibration, losses = solve(likelihood)
        if residual_fit is not None and other is not None:
            shaped, other_losses = solve(other)
            residual_fit.adopt(other, better := (other_losses < losses).tolist())
            calibration = shaped if all(better) else solve(likelihood)[0] if any(better) else calibration
        apply_calibration(method, likelihood, calibration)
    elif residual_fit is not None and other is not None:
        residual_fit.adopt(other)
    if seen is not None and residual_fit is not None:
        log_scale = torch.tensor(calibration["variance_scale"], dtype=torch.float64).log()
        residual_fit.match_mean(posterior_of(seen, log_scale, calibration.get("share")), *rows)
    return calibration


def _lowers_hidden_noise(likelihood: Likelihood, folds: Sequence[HeldOut], calibration: Calibration) -> bool:
    """Whether it lowers the noise of a target, on rows whose variance is largely that of f."""
    observations = as_observation_model(likelihood := copy_module(likelihood).double().eval())
    if kind_held_out(observations, fold := folds[0]) != "values":
        return False
    noise = None if fold["noise"] is None else fold["noise"].double().unsqueeze(-1)

    def variances(shifts: dict[str, Tensor]) -> list[Tensor]:
        _set_parameters(likelihood, fold, shifts)
        moments = mixture_of(observations, posterior_of(fold, torch.zeros(()), None), noise).moments()
        return [variance.mean(0) for variance in moments[1:]]

    (epistemic, before), (_, after) = variances({}), variances(calibration["shifts"])
    return bool(((after < before) & (epistemic > _HIDDEN_NOISE * before)).any())


def _set_parameters(likelihood: Likelihood, fold: HeldOut, shifts: dict[str, Tensor]) -> None:
    for name, parameter in likelihood.named_parameters():
        parameter.data = fold["likelihood"][name].double() + shifts.get(name, 0.0)


@torch.inference_mode(False)
def solve_calibration(
    likelihood: Likelihood,
    folds: Sequence[HeldOut],
    *,
    spread: bool = True,
    least_scale: float = _LEAST_SCALE,
    steps: int | None = None,
    by_target: bool = False,
    hold_likelihood: bool = False,
) -> tuple[Calibration, Tensor]:
    """The one calibration that best suits all folds, and each row's loss under it, or ``by_target`` n×T losses."""
    # Tensors that were made under inference_mode cannot enter a graph.
    folds = tree_map_only(Tensor, lambda t: t.clone() if t.is_inference() else t, list(folds))
    likelihood = copy_module(likelihood).double().eval()
    observations = as_observation_model(likelihood)
    free, first = {} if hold_likelihood else observations.calibration_parameters(), folds[0]["likelihood"]
    starts = observations.calibration_start(folds[0]["marginals"]["log_noise"])
    units = [observations.calibration_unit(name, first[name].double()) for name in free]
    values, fallback = kind_held_out(observations, folds[0]) == "values", folds[0].get("fallback")
    # Logits move together. Otherwise each output that has a fallback has a share of its own.
    movable = [] if fallback is None else (fallback.any(0) if values else fallback.any()[None]).tolist()
    sizes, num_rows = [1, len(movable), *(p.numel() for p in free.values())], sum(len(fold["y"]) for fold in folds)
    # Weights have mean 1 over all rows, but a row that counts for nothing is no evidence against the ridge.
    counted = sum(len(fold["y"]) if (w := fold.get("weight")) is None else int(w.count_nonzero()) for fold in folds)
    scale_ridge, ridge = (_SCALE_RIDGE, _RIDGE) if values else (_CLASS_RIDGE, _CLASS_RIDGE)
    baseline: list[float] = []

    def unpack(point: np.ndarray) -> tuple[Calibration, Tensor, Tensor]:
        log_scale, share, *moves = torch.tensor(point).split(sizes)
        calibration = Calibration(variance_scale=math.exp(point[0]), shifts={})
        for name, unit, move in zip(free, units, moves, strict=True):
            start = starts[name] - first[name] if name in starts else 0
            calibration["shifts"][name] = move.to(unit).view_as(unit) * unit + start
        if fallback is not None:
            calibration["share"] = share.expand(fallback.shape[-1]).clone()
        return calibration, log_scale[0].clone().requires_grad_(), share.clone().requires_grad_()

    def losses(calibration: Calibration, log_scale: Tensor, share: Tensor) -> Iterator[Tensor]:
        for fold in folds:
            _set_parameters(likelihood, fold, calibration["shifts"])
            yield from losses_in_parts(observations, fold, log_scale, share)

    @torch.enable_grad()
    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        calibration, *leaves = unpack(point)
        # The penalty on the likelihood's parameters is logarithmic, so that the rows can still move one far.
        near, moves = np.split(point, [1 + len(movable)])
        ridges = np.array([scale_ridge, *[_SHARE_RIDGE] * len(movable)])
        total = (ridges @ near**2 + ridge * np.log1p(moves**2).sum()) * num_rows / counted
        gradient = 2 * np.append(ridges * near, ridge * moves / (1 + moves**2)) * num_rows / counted
        for rows in losses(calibration, *leaves):
            gradients = torch.autograd.grad(
                rows.sum(), [*leaves, *free.values()], materialize_grads=True, allow_unused=True
            )
            parts = [
                (part * unit).flatten().cpu() for part, unit in zip(gradients, [*torch.ones(2), *units], strict=True)
            ]
            total, gradient = total + rows.sum().item(), gradient + torch.cat(parts).detach().numpy()
        if not np.isfinite([total, *gradient]).all():  # The line search then steps back.
            return 1e10, np.zeros_like(point)
        baseline.append(total)  # Against the first loss, the stopping rule does not depend on the targets' units.
        return (total - baseline[0]) / num_rows, gradient / num_rows

    scales = (math.log(least_scale), math.log(_MOST_SCALE)) if spread else (0.0, 0.0)
    bounds = [scales, *((0.0, float(may)) for may in movable), *[(-20.0, 20.0)] * sum(sizes[2:])]
    options = {"maxiter": steps or 40 + 2 * len(bounds) // 3, "ftol": 1e-5}
    solution = scipy.optimize.minimize(objective, np.zeros(len(bounds)), jac=True, bounds=bounds, options=options)
    calibration, *leaves = unpack(solution.x)
    with torch.no_grad():
        found = torch.cat(list(losses(calibration, *leaves)))
    return calibration, found if by_target else found.sum(-1)


def rough_losses(log_marginal: Callable[[Tensor, Tensor], Tensor], *, floors: bool = True) -> Tensor:
    """Each row's loss if each target's noise were roughly calibrated. This is cheap enough to score every epoch.

    Args:
        log_marginal: From G factors on the noise's variance or the squared temperature, and G shares of the typical
            noise to add to it (each G×1×1×1), to the weighted log predictive densities of T targets, G×n×T.
        floors: Whether there is a noise to add to.
    """
    scales, shares = ((0.5, 1.0, 2.0, 4.0), (0.0, 0.5, 2.0, 8.0)) if floors else ((0.64, 1.0, 1.5625, 2.56), (0.0,))
    losses = -log_marginal(*torch.cartesian_prod(torch.tensor(scales), torch.tensor(shares)).T.reshape(2, -1, 1, 1, 1))
    return losses.take_along_dim(losses.sum(1, keepdim=True).argmin(0, keepdim=True), 0)[0].sum(-1)


@torch.no_grad()
def apply_calibration(method: Method, likelihood: Likelihood, calibration: Calibration) -> None:
    method.record.variance_scale.fill_(calibration["variance_scale"])
    method.record.calibrated = True
    for name, shift in calibration["shifts"].items():
        parameter = likelihood.get_parameter(name)
        parameter.add_(shift.to(parameter))
