"""A GP on frozen features, with all its settings chosen by how it predicts the rows that it leaves out.

It regresses what the prior's mean gets wrong. For classes and labels that is the label less its probability, which a
gain turns into logits: one Newton step from the mean, under a constant curvature. Everything is in closed form.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import scipy
import torch
import torch.nn.functional as F
from gpytorch.kernels import RBFKernel
from torch import Tensor

from ..gp.grid import descend
from ..gp.regression import Basis, Regression
from ..gp.solver import WeightSolver
from .targets import Task

JITTER = 1e-6
"""On the kernel's diagonal, relative to its variance. It is the strategy's, so that both whiten alike."""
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

    def statistics(self, basis: Basis, noise: float) -> "Statistics":
        """Of these rows, on a basis that was built on others."""
        (features, unexplained), residuals = basis.at(self.points), self.residuals()
        known = ~residuals.isnan()
        precision = (known[:, :1] if known.all() else known) / (noise / self.weight + unexplained).unsqueeze(-1)
        gram = torch.stack([features.T * column @ features for column in precision.T])
        return Statistics(gram, features.T @ (precision * residuals.nan_to_num()))

    def judged(self) -> Tensor:
        """Each row's weight in a loss. Without its only label a class cannot be predicted, which says nothing."""
        if self.task != "classes" or self.outputs != self.targets.shape[1]:
            return self.weight
        present = torch.zeros_like(self.targets).index_add(0, self.groups, self.targets) > 0
        return self.weight * (self.targets @ (present.sum(0) > 1).double())

    def spread_out(self, count: int, *, whole_groups: bool) -> Tensor:
        """The positions of about ``count`` rows, whatever their order."""
        generator = torch.Generator().manual_seed(0)
        direction = torch.randn(self.points.shape[1], generator=generator, device="cpu").to(self.points)
        units = self.groups if whole_groups else torch.arange(len(self.groups), device=self.groups.device)
        order = direction.new_zeros(int(units.max()) + 1).index_add(0, units, self.points @ direction).argsort()
        kept = max(2, round(len(order) * min(1, count / len(units))))
        return torch.isin(units, order[torch.linspace(0, len(order) - 1, kept).round().long()]).nonzero()[:, 0]

    def take(self, rows: Tensor) -> "Problem":
        parts = {name: getattr(self, name)[rows] for name in ("points", "offset", "targets", "weight")}
        return replace(self, **parts, groups=self.groups[rows].unique(return_inverse=True)[1])  # type: ignore[arg-type]


class Statistics(NamedTuple):
    """All that some rows say about the weights of a basis's m features.

    Attributes:
        gram: ΦᵀΣ⁻¹Φ, 1×m×m, or C×m×m if the outputs have different rows.
        projection: ΦᵀΣ⁻¹ times the residuals, m×C.
    """

    gram: Tensor
    projection: Tensor

    def plus(self, other: "Statistics | None") -> "Statistics":
        return self if other is None else Statistics(self.gram + other.gram, self.projection + other.projection)


@dataclass(frozen=True)
class Solution:
    """The posterior, and each row's prediction without it, under a kernel of variance 1.

    Attributes:
        mean: Of the basis's weights, m×C.
        solvers: Their covariance: one for all outputs, or one for each if they have different rows.
        correction: The mean of the residuals, n×C, and ``variance`` that of f.
        gain: Multiplies the correction.
        scale: The kernel's variance that suits each output's residuals.
        loss: The rows' log loss.
    """

    mean: Tensor
    solvers: list[WeightSolver]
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


def rbf_kernel(lengthscale: float) -> RBFKernel:
    return RBFKernel().double().initialize(lengthscale=lengthscale).requires_grad_(False)


def search(problem: Problem, max_points: int) -> tuple[float, float]:
    """The lengthscale, and the noise variance of a row of weight 1, that best predict some left-out rows."""
    few = problem.take(problem.spread_out(_SEARCH_ROWS, whole_groups=True))
    candidates = few.points[few.spread_out(max_points, whole_groups=False)]
    distance = 2 * problem.points.var(0, correction=0).sum().item() or 1.0

    def lengthscale(length: int) -> float:
        return math.sqrt(distance * _FIRST_LENGTH * _STEP**length / 2)

    def variance(length: int, noise: int) -> float:
        return -math.expm1(-1 / (_FIRST_LENGTH * _STEP**length)) * _FIRST_NOISE * _STEP**noise

    @cache
    def basis(length: int) -> Basis:
        return Basis(rbf_kernel(lengthscale(length)), few.points, max_points, points=candidates, jitter=JITTER)

    @cache
    def loss(length: int, noise: int) -> float:
        return solve(few, basis(length), variance(length, noise)).loss

    noise = descend(lambda step: loss(0, step), slack=_SLACK)
    length = descend(lambda step: loss(step, noise), slack=_SLACK)
    noise = descend(lambda step: loss(length, step), noise, slack=_SLACK)
    return lengthscale(length), variance(length, noise)


def solve(problem: Problem, basis: Basis, noise: float, others: Statistics | None = None) -> Solution:
    """Regress the rows on which ``basis`` was built, together with any ``others``, which are never left out."""
    residuals, variances = problem.residuals(), noise / problem.weight
    known, solvers, parts = ~residuals.isnan(), [], []
    together = known.all() and (others is None or len(others.gram) == 1)
    for number, columns in enumerate([slice(None)] if together else torch.arange(known.shape[1]).split(1)):
        values, row_noise = residuals[:, columns].nan_to_num(), variances.where(known[:, columns][:, 0], 1e12)
        if others is None:  # A further column of ones shows how far a row's prediction follows the targets' mean.
            regression = Regression(basis, F.pad(values, (0, 1), value=1), row_noise)
            errors, variance = regression.leave_groups_out(problem.groups)
            errors = errors[:, :-1] - (1 - errors[:, -1:]) * _imbalance(problem, values)
        else:
            earlier = others.gram[number % len(others.gram)], others.projection[:, columns]
            regression = Regression(basis, values, row_noise, earlier=earlier)
            errors, variance = regression.leave_groups_out(problem.groups)
        solvers.append(regression.solver)
        parts.append(
            (values - errors, variance.unsqueeze(-1).expand_as(values), regression.solver.mean[:, : values.shape[1]])
        )
    correction, variance, mean = (torch.cat(part, 1) for part in zip(*parts, strict=True))
    # A weight says how much a row counts. It is taken for one that is as noisy as any other.
    total, weight = variance + noise, (problem.weight.unsqueeze(-1) * known)
    weight = weight / weight.sum(0).clamp_min(1e-300)
    scale = (weight * (residuals - correction).nan_to_num().square() / total).sum(0)
    if problem.task == "regression":
        per_row = 1 + (2 * math.pi * scale).clamp_min(1e-300).log() + (weight * total.log()).sum(0)
        return Solution(mean, solvers, correction, variance, 1.0, scale, per_row.mean().item() * len(total) / 2)
    best = scipy.optimize.minimize_scalar(
        _log_loss(problem, correction), bounds=(-1, math.log(_MOST_GAIN)), method="bounded", options={"xatol": 0.02}
    )
    return Solution(mean, solvers, correction, variance, math.exp(best.x), scale.mean().expand_as(scale), best.fun)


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
