"""A GP on frozen features, with all its settings chosen by how it predicts the rows that it leaves out.

It regresses what the prior's mean gets wrong. For classes and labels that is the label less its probability, which a
gain turns into logits: one Newton step from the mean, under a constant curvature. Everything is in closed form.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import scipy.optimize
import torch
import torch.nn.functional as F
from gpytorch.kernels import RBFKernel
from torch import Tensor

from ..gp.regression import Basis, Regression
from .targets import Task

_SEARCH_ROWS = 768
_STEP, _MOST_STEPS, _SLACK = 3.0, 6, 1.5
"""The search multiplies a setting by this, at most so often, and takes losses within so many nats for equal."""
_FIRST_LENGTH, _FIRST_NOISE = 1.5, 0.6
"""Relative to the rows' mean squared distance, and to the variance that the kernel gives their differences."""
_USUAL_GAIN, _MOST_GAIN = 10.0, 1000.0


@dataclass(frozen=True)
class Problem:
    """Rows to regress, in float64.

    Attributes:
        points: What the kernel reads, n×d.
        offset: The prior's mean, n×C.
        targets: n×C, with classes as shares, and NaN where one is missing.
        weight: n, with mean 1.
        groups: Rows with the same number are left out together.
        outputs: The likelihood's. If they are more than C, so many consecutive rows are one question's choices.
    """

    task: Task
    points: Tensor
    offset: Tensor
    targets: Tensor
    weight: Tensor
    groups: Tensor
    outputs: int

    def residuals(self) -> Tensor:
        if self.task == "regression":
            return self.targets - self.offset
        logits = self.offset.view(-1, self.outputs)
        return self.targets - (logits.softmax(-1) if self.task == "classes" else logits.sigmoid()).view_as(self.targets)

    def judged(self) -> Tensor:
        """Each row's weight in a loss. Without its only label a class cannot be predicted, which says nothing."""
        if self.task != "classes" or self.outputs != self.targets.shape[1]:
            return self.weight
        present = torch.zeros_like(self.targets).index_add(0, self.groups, self.targets) > 0
        return self.weight * (self.targets @ (present.sum(0) > 1).double())

    def spread_out(self, count: int, *, whole_groups: bool) -> Tensor:
        """The positions of about ``count`` rows, whatever their order."""
        direction = torch.randn(self.points.shape[1], generator=torch.Generator().manual_seed(0)).to(self.points)
        units = self.groups if whole_groups else torch.arange(len(self.groups), device=self.groups.device)
        order = direction.new_zeros(int(units.max()) + 1).index_add(0, units, self.points @ direction).argsort()
        kept = max(2, round(len(order) * min(1, count / len(units))))
        return torch.isin(units, order[torch.linspace(0, len(order) - 1, kept).round().long()]).nonzero()[:, 0]

    def take(self, rows: Tensor) -> "Problem":
        parts = {name: getattr(self, name)[rows] for name in ("points", "offset", "targets", "weight")}
        return replace(self, **parts, groups=self.groups[rows].unique(return_inverse=True)[1])  # type: ignore[arg-type]


@dataclass(frozen=True)
class Solution:
    """The settings, and each row's prediction without it, under a kernel of variance 1.

    Attributes:
        noise: The variance of a residual of weight 1.
        correction: The mean of the residuals, n×C, and ``variance`` that of f.
        gain: Multiplies the correction.
        scale: The kernel's variance that suits each output's residuals.
        loss: The rows' log loss.
    """

    basis: Basis
    noise: float
    correction: Tensor
    variance: Tensor
    gain: float
    scale: Tensor
    loss: float


def solve(problem: Problem, max_points: int, noise_factor: float = 1.0) -> Solution:
    """Search on some of the rows, and solve for all. ``noise_factor`` multiplies the noise that was found."""
    few = problem.take(problem.spread_out(_SEARCH_ROWS, whole_groups=True))
    distance = 2 * problem.points.var(0, correction=0).sum().item() or 1.0

    def solver(rows: Problem) -> Callable[[int, float], Solution]:
        @cache
        def basis(length: int) -> Basis:
            kernel = (
                RBFKernel().double().initialize(lengthscale=math.sqrt(distance * _FIRST_LENGTH * _STEP**length / 2))
            )
            return Basis(kernel, rows.points, max_points, rows.spread_out(max_points, whole_groups=False))

        @cache
        def solution(length: int, noise: float) -> Solution:
            signal = -math.expm1(-1 / (_FIRST_LENGTH * _STEP**length))
            return _left_out(rows, basis(length), signal * _FIRST_NOISE * _STEP**noise)

        return solution

    solution = solver(few)
    noise = _descend(0, lambda step: solution(0, step).loss)
    length = _descend(0, lambda step: solution(step, noise).loss)
    noise = _descend(noise, lambda step: solution(length, step).loss)
    if len(few.points) < len(problem.points):
        solution = solver(problem)
    return solution(length, noise + math.log(max(noise_factor, 1e-6), _STEP))


def _descend(start: int, loss: Callable[[int], float]) -> int:
    """The first step on the way down whose loss is about the least. A few rows would otherwise lead it astray."""
    path = [start]
    for direction in (-1, 1):
        while abs(step := path[-1] + direction) <= _MOST_STEPS and loss(step) < loss(path[-1]) - _SLACK / 10:
            path.append(step)
        if len(path) > 1:
            break
    return next(step for step in path if loss(step) <= loss(path[-1]) + _SLACK)


def _left_out(problem: Problem, basis: Basis, noise: float) -> Solution:
    residuals, variances = problem.residuals(), noise / problem.weight
    known = ~residuals.isnan()
    parts = []
    for columns in [slice(None)] if known.all() else torch.arange(known.shape[1]).split(1):
        values = residuals[:, columns].nan_to_num()
        regression = Regression(basis, F.pad(values, (0, 1), value=1), variances.where(known[:, columns][:, 0], 1e12))
        errors, variance = regression.leave_groups_out(problem.groups)
        mean = values - errors[:, :-1] + (1 - errors[:, -1:]) * _imbalance(problem, values)
        parts.append((mean, variance.unsqueeze(-1).expand_as(values)))
    correction, variance = (torch.cat(part, 1) for part in zip(*parts, strict=True))
    # A weight says how much a row counts. It is taken for one that is as noisy as any other.
    total, weight = variance + noise, (problem.weight.unsqueeze(-1) * known)
    weight = weight / weight.sum(0).clamp_min(1e-300)
    scale = (weight * (residuals - correction).nan_to_num().square() / total).sum(0)
    if problem.task == "regression":
        loss = (
            (1 + (2 * math.pi * scale).clamp_min(1e-300).log() + (weight * total.log()).sum(0)).mean().item()
            * len(total)
            / 2
        )
        return Solution(basis, noise, correction, variance, 1.0, scale, loss)
    best = scipy.optimize.minimize_scalar(
        _log_loss(problem, correction), bounds=(-1, math.log(_MOST_GAIN)), method="bounded", options={"xatol": 0.02}
    )
    return Solution(basis, noise, correction, variance, math.exp(best.x), scale.mean().expand_as(scale), best.fun)


def _imbalance(problem: Problem, residuals: Tensor) -> Tensor:
    """How far the residuals' mean falls without each row's group, n×C. It is put back before predicting that group.

    Otherwise a row's own class would always be the one that lacks a label, which hides a weak signal.
    """
    if problem.task == "regression":
        return torch.zeros_like(residuals)
    weight = problem.weight.unsqueeze(-1)
    sums = torch.cat([weight * (residuals - (weight * residuals).sum(0) / weight.sum()), weight], 1)
    sums = torch.zeros_like(sums).index_add(0, problem.groups, sums)[problem.groups]
    return sums[:, :-1] / (weight.sum() - sums[:, -1:]).clamp_min(1e-12)


def _log_loss(problem: Problem, correction: Tensor) -> Callable[[float], float]:
    """Of the logarithm of the gain. A weak prior and one imagined wrong label settle it where the rows do not."""
    parts = problem.offset, correction, problem.targets, problem.judged().unsqueeze(-1).expand_as(correction)
    offset, correction, targets, weight = (part.reshape(-1, problem.outputs).float() for part in parts)
    weight = weight * ~targets.isnan()
    even = 1 / problem.outputs if problem.task == "classes" else 0.5
    targets = torch.lerp(targets.nan_to_num(), torch.tensor(even).to(targets), 1 / (1 + len(offset)))

    def loss(log_gain: float) -> float:
        logits, doubt = offset.add(correction, alpha=math.exp(log_gain)), (log_gain - math.log(_USUAL_GAIN)) ** 2 / 8
        if problem.task == "classes":
            return doubt - (weight * targets * logits.log_softmax(-1)).sum().item()
        return doubt + F.binary_cross_entropy_with_logits(logits, targets, weight, reduction="sum").item()

    return loss
