"""Fitting the noise or the temperature, the posterior's spread and the linear model's share to held-out rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.stats
import torch
from sklearn.mixture import GaussianMixture
from torch import Tensor

from ..distributions import Marginals
from ..likelihoods.families.family import Family
from .distribution import mixing_of, posterior_parts, target_laws
from .predictor import Predictor

# Held-out rows lie near the data, so they cannot see the variance that the prior adds away from it.
# Its scale is therefore held closer to 1 than the noise is, and may not fall far below.
_LOG_SCALE_RANGE = (math.log(0.25), math.log(100.0))
_SCALE_RIDGE, _RIDGE = 0.5, 0.1
_SHARE_RIDGE = 1.0
_CLASS_RIDGE, _CLASS_POINTS = 2.0, 64
_SKEW_GAIN = 8.0  # In nats: one for each of the mixture's parameters.
_MIN_SKEW_ROWS, _MAX_SKEW_ROWS = 200, 10_000


class HeldOut(NamedTuple):
    """What uncalibrated models, and their linear models, say of rows that they were not trained on."""

    marginals: Marginals
    linear: Tensor
    y: Tensor
    weight: Tensor

    @classmethod
    @torch.no_grad()
    def of(
        cls, parts: Sequence[tuple[Predictor, np.ndarray]], x: np.ndarray, y: np.ndarray, weight: np.ndarray
    ) -> "HeldOut":
        marginals = Marginals.concatenate([m for predictor, rows in parts for m in predictor.in_chunks(x[rows])])
        linear = torch.cat([predictor.linear_outputs(marginals.loc.new_tensor(x[rows])) for predictor, rows in parts])
        rows, like = np.concatenate([rows for _, rows in parts]), marginals.loc
        shares = like.new_tensor(weight[rows] / weight[rows].mean())
        return cls(marginals, linear[:, : like.shape[-1]], torch.tensor(y[rows], device=like.device), shares)


class Calibration(NamedTuple):
    """``parameters`` are the likelihood's, and ``losses`` each row's weighted loss for each target, n×C."""

    variance_scale: Tensor
    linear_share: Tensor
    parameters: dict[str, Tensor]
    losses: Tensor

    @torch.no_grad()
    def apply(self, predictor: Predictor) -> None:
        predictor.model.variational_strategy.variance_scale.copy_(self.variance_scale)
        predictor.model.ensemble.linear_share[: len(self.linear_share)] = self.linear_share
        for name, value in self.parameters.items():
            predictor.likelihood.get_parameter(name).copy_(value)


def calibrate_classes(held_out: HeldOut) -> Calibration:
    """The linear model alone is among the choices, so the result is not worse than it on these rows."""
    marginals, (rows, classes) = held_out.marginals, held_out.linear.shape
    mean = marginals.loc.mean(0)
    spread = marginals.points(_CLASS_POINTS) - mean.unsqueeze(-1)

    def evaluate(point: Tensor) -> Calibration:
        logits = torch.lerp(mean, held_out.linear, point[1]).unsqueeze(-1) + spread * (point[0] / 2).exp()
        log_probs = (logits / point[2].exp()).log_softmax(1)[torch.arange(rows), held_out.y]
        losses = (math.log(log_probs.shape[-1]) - log_probs.logsumexp(-1)) * held_out.weight
        return Calibration(point[0].exp(), point[1].expand(classes), {"log_temperature": point[2]}, losses[:, None])

    bounds = [_LOG_SCALE_RANGE, (0, 1), (-2, 3)]
    return _minimize(evaluate, mean.new_tensor([0, 0, 0]), bounds, [_CLASS_RIDGE, _SHARE_RIDGE, _CLASS_RIDGE])


def calibrate_targets(held_out: HeldOut, families: Sequence[Family], *, steps: int = 40) -> Calibration:
    marginals, count = held_out.marginals, held_out.linear.shape[1]
    assert marginals.log_noise is not None
    log_noise, mean = marginals.log_noise.clamp(-16, 16), marginals.loc.mean(0)
    typical = log_noise.mean((0, 1)) - 1  # The offset starts near the typical noise: at 0 it would have no slope.

    def evaluate(point: Tensor) -> Calibration:
        share, log_scale, log_offset = point[2:].view(3, count)
        moved = replace(marginals, loc=marginals.loc + share * (held_out.linear - mean))
        f = posterior_parts(moved.scale_variance(point[0].exp()))
        noise = (log_noise + log_scale).exp() + (log_offset + typical).exp()
        laws = target_laws(families, f, noise, mixing_of(2.5 + 6 * point[1].exp()))
        losses = -torch.stack([law.log_prob(y) for law, y in zip(laws, held_out.y.T, strict=True)], 1)
        parameters = {
            "log_scale": log_scale,
            "log_offset": log_offset + typical,
            "raw_deg_free": point[1] + math.log(6),
        }
        return Calibration(point[0].exp(), share, parameters, losses * held_out.weight.unsqueeze(1))

    shares = [(0, float(column.any())) for column in held_out.linear.T]
    bounds = [_LOG_SCALE_RANGE, (-6, 3), *shares, *[(-20, 20)] * (2 * count)]
    ridges = [_SCALE_RIDGE, _RIDGE, *[_SHARE_RIDGE] * count, *[_RIDGE] * (2 * count)]
    return _minimize(evaluate, mean.new_zeros(len(bounds)), bounds, ridges, steps)


@torch.no_grad()
def with_skew(predictor: Predictor, x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> list[Family]:
    """The families, with a mixture for the noise where the training rows' residuals are clearly not a Student-t's.

    A Student-t is centred on the bulk of skewed residuals, and so misses their mean. Held-out rows are too few
    to find it.
    """
    families = list(predictor.families)
    if len(x) < _MIN_SKEW_ROWS or not any(family.may_skew for family in families):
        return families
    generator = np.random.default_rng(0)
    rows = np.sort(
        np.searchsorted(weight.cumsum(), np.linspace(0, weight.sum(), min(len(x), _MAX_SKEW_ROWS), False), "right")
    )
    marginals = Marginals.concatenate(list(predictor.in_chunks(x[rows])))
    assert marginals.log_noise is not None
    mean, spread = marginals.loc.mean(0).cpu(), (marginals.log_noise.mean(0).clamp(-16, 16) / 2).exp().cpu()
    for column, (family, values) in enumerate(zip(families, y[rows].T, strict=True)):
        kept = family.from_base(values)
        if not family.may_skew or kept.sum() < _MIN_SKEW_ROWS // 2:
            continue
        values = values + family.whole * generator.uniform(-0.5, 0.5, len(values))
        errors = ((family.to_working(torch.tensor(values)) - mean[:, column]) / spread[:, column])[kept].numpy()
        mixture = GaussianMixture(
            3, covariance_type="spherical", reg_covar=0.02 * np.median(errors**2) + 1e-9, random_state=0
        )
        own = mixture.fit(errors[:, None]).score(errors[:, None])
        plain = max(
            scipy.stats.t.logpdf(errors, nu, 0, scale * np.median(np.abs(errors)) + 1e-9).mean()
            for nu in (2.5, 4, 8, 30)
            for scale in np.linspace(1.1, 1.7, 9)
        )
        if (own - plain) * len(errors) > _SKEW_GAIN:
            shape = [mixture.weights_, mixture.means_[:, 0], np.sqrt(mixture.covariances_)]
            families[column] = family._replace(skew=[part.tolist() for part in shape])
    return families


def _minimize(
    evaluate: Callable[[Tensor], Calibration],
    start: Tensor,
    bounds: list[tuple[float, float]],
    ridges: list[float],
    steps: int = 40,
) -> Calibration:
    first = evaluate(start).losses.detach()

    @torch.enable_grad()
    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = start.new_tensor(values).requires_grad_()
        losses = evaluate(point).losses - first  # The stopping rule then does not depend on the targets' units.
        total = (losses.sum() + start.new_tensor(ridges) @ (point - start).square()) / len(losses)
        return total.item(), torch.autograd.grad(total, point)[0].nan_to_num().cpu().numpy()

    options = {"maxiter": steps, "ftol": 1e-5}
    best = scipy.optimize.minimize(objective, start.cpu().numpy(), jac=True, bounds=bounds, options=options)
    with torch.no_grad():
        return evaluate(start.new_tensor(best.x))
