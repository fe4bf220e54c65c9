"""A GP on frozen features, with all its settings chosen by how it predicts the rows that it leaves out.

It regresses what the prior's mean gets wrong. For classes and labels that is the label less its probability, which a
gain turns into logits: one Newton step from the mean, under a constant curvature. Everything is in closed form.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from ..gp.grid import descend
from ..gp.solver import DenseSolver
from .sparse_posterior import Update, rbf_covariance
from .targets import Task

_NOISE_RANGE = 1e-7, 1e8
"""Of a row's noise variance, relative to the kernel's. The greatest stands for a missing target."""
_SEARCH_ROWS = 768
_STEP, _SLACK = 3.0, 1.5
"""The search multiplies a setting by this, and takes losses within so many nats for equal."""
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
        return self.targets - expected_targets(self.task, self.offset, self.outputs)

    def noise_of_rows(self, noise: float) -> Tensor:
        """Each row's variance, where one of weight 1 has ``noise``."""
        return (noise / self.weight).clamp(*_NOISE_RANGE)

    def judged(self) -> Tensor:
        """Each row's weight in a loss. Without its only label a class cannot be predicted, which says nothing."""
        if self.task != "classes" or self.outputs != self.targets.shape[1]:
            return self.weight
        present = torch.zeros_like(self.targets).index_add(0, self.groups, self.targets) > 0
        return self.weight * (self.targets @ (present.sum(0) > 1).double())

    def spread_out(self, count: int) -> Tensor:
        """The positions of about ``count`` rows in whole groups, whatever their order."""
        generator = torch.Generator().manual_seed(0)
        direction = torch.randn(self.points.shape[1], generator=generator, device="cpu").to(self.points)
        order = direction.new_zeros(int(self.groups.max()) + 1).index_add(0, self.groups, self.points @ direction)
        kept = max(2, round(len(order) * min(1, count / len(self.groups))))
        chosen = order.argsort()[torch.linspace(0, len(order) - 1, kept).round().long()]
        return torch.isin(self.groups, chosen).nonzero()[:, 0]

    def take(self, rows: Tensor) -> "Problem":
        parts = {name: getattr(self, name)[rows] for name in ("points", "offset", "targets", "weight")}
        return replace(self, **parts, groups=self.groups[rows].unique(return_inverse=True)[1])  # type: ignore[arg-type]


@dataclass(frozen=True)
class Solution:
    """Each row's prediction without its group, under a kernel of variance 1.

    Attributes:
        correction: The mean of the residuals, n×C, and ``variance`` that of f.
        gain: Multiplies the correction.
        scale: The kernel's variance that suits each output's residuals.
        loss: The rows' log loss.
    """

    correction: Tensor
    variance: Tensor
    gain: float
    scale: Tensor
    loss: float


def expected_targets(task: Task, offset: Tensor, outputs: int) -> Tensor:
    """Under the prior's mean ``offset``: itself for a regression, and otherwise its probabilities."""
    if task == "regression":
        return offset
    logits = offset.view(-1, outputs)
    return (logits.softmax(-1) if task == "classes" else logits.sigmoid()).view_as(offset)


def search(problem: Problem) -> tuple[float, float]:
    """The lengthscale, and the noise variance of a row of weight 1, that best predict some left-out rows."""
    few = problem.take(problem.spread_out(_SEARCH_ROWS))
    distance = 2 * problem.points.var(0, correction=0).sum().item() or 1.0

    def lengthscale(length: int) -> float:
        return math.sqrt(distance * _FIRST_LENGTH * _STEP**length / 2)

    def variance(length: int, noise: int) -> float:
        return -math.expm1(-1 / (_FIRST_LENGTH * _STEP**length)) * _FIRST_NOISE * _STEP**noise

    @cache
    def covariance(length: int) -> Tensor:
        return rbf_covariance(few.points, few.points, lengthscale(length))

    @cache
    def loss(length: int, noise: int) -> float:
        return solve(few, covariance(length), variance(length, noise)).loss

    noise = descend(lambda step: loss(0, step), slack=_SLACK)
    length = descend(lambda step: loss(step, noise), slack=_SLACK)
    noise = descend(lambda step: loss(length, step), noise, slack=_SLACK)
    return lengthscale(length), variance(length, noise)


def solve(problem: Problem, covariance: Tensor, noise: float, update: Update | None = None) -> Solution:
    """The exact GP on these rows, whose kernel has the matrix ``covariance``.

    An ``update`` brings in any other rows, which are never left out, and is given the posterior.
    """
    residuals, parts = problem.residuals(), []
    known, has_others = ~residuals.isnan(), update is not None and update.others is not None
    together = known.all() and not (update is not None and update.outputs_differ)
    for columns in [slice(None)] if together else [slice(c, c + 1) for c in range(known.shape[1])]:
        values = residuals[:, columns].nan_to_num()
        row_noise = problem.noise_of_rows(noise).where(known[:, columns.start or 0], _NOISE_RANGE[1])
        # A further column of ones shows how far a row's prediction follows the targets' mean.
        targets = values if has_others else F.pad(values, (0, 1), value=1)
        if update is None:
            solver = DenseSolver(covariance, targets, row_noise)
        else:
            solver = update.observe(covariance, targets, row_noise, columns, values.shape[1])
        errors, variance = solver.leave_groups_out(problem.groups)
        if not has_others:
            errors = errors[:, :-1] - (1 - errors[:, -1:]) * _imbalance(problem, values)
        parts.append((values - errors, (variance - row_noise).clamp(1e-12, 1).unsqueeze(-1).expand_as(values)))
    correction, variance = (torch.cat(part, 1) for part in zip(*parts, strict=True))
    # A weight says how much a row counts. It is taken for one that is as noisy as any other.
    total, weight = variance + noise, (problem.weight.unsqueeze(-1) * known)
    weight = weight / weight.sum(0).clamp_min(1e-300)
    scale = (weight * (residuals - correction).nan_to_num().square() / total).sum(0)
    if problem.task == "regression":
        per_row = 1 + (2 * math.pi * scale).clamp_min(1e-300).log() + (weight * total.log()).sum(0)
        return Solution(correction, variance, 1.0, scale, per_row.mean().item() * len(total) / 2)
    best = scipy.optimize.minimize_scalar(
        _log_loss(problem, correction), bounds=(-1, math.log(_MOST_GAIN)), method="bounded", options={"xatol": 0.02}
    )
    return Solution(correction, variance, math.exp(best.x), scale.mean().expand_as(scale), best.fun)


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
