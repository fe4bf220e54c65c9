"""Giving a `PretrainedGP` the prior and the inducing values that its rows call for."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.rows import row_keys
from ..distributions import Marginals
from ..ensembles.shared import FEATURES
from ..likelihoods import as_observation_model
from ..prediction.calibration import HeldOut, solve_calibration
from .left_out import Problem, Solution, solve
from .sample import counted
from .single import SAMPLE_ROWS, Labelled
from .targets import set_noise

MAX_POINTS = 2048
_LEAST_SPREAD, _ENOUGH_ROWS = 1e-3, 100
_MAX_COPIES = 10  # A more common input is likely to come again in use.


class ClosedForm(nn.Module):
    """Remembers which rows the model has been solved for, so that `fit` does not repeat what `from_networks` did.

    Attributes:
        least_noise: A floor on each target's noise variance, where the network's own errors cannot be trusted.
        left_out: Each row's posterior without it, and ``loss`` their mean log loss.
        heads_learn: Whether there are enough rows beyond the inducing points for the heads to learn from.
    """

    key: Tensor
    least_noise: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("key", torch.zeros((), dtype=torch.long))
        self.register_buffer("least_noise", torch.zeros(()))
        self.left_out: Marginals | None = None
        self.loss = 0.0
        self.heads_learn, self._solved = False, (0, torch.zeros(()))

    @torch.no_grad()
    def fit_rows(self, model: Any, likelihood: Any, rows: Any, noise_factor: float) -> None:
        """For the rows of a run, of which a sample settles the prior."""
        trunk = model.ensemble.trunk
        sample = Labelled.read(trunk, counted(rows, SAMPLE_ROWS))
        if trunk.reads != "choices":
            as_observation_model(likelihood).check_targets(sample.y)
        whole = len(sample.y) < SAMPLE_ROWS and rows.num_rows <= SAMPLE_ROWS
        others = None if whole else lambda: (Labelled.of(trunk, batch) for batch in counted(rows))
        self.fit(model, likelihood, sample, others, noise_factor)

    @torch.no_grad()
    def fit(
        self,
        model: Any,
        likelihood: Any,
        sample: Labelled,
        everything: Callable[[], Iterable[Labelled]] | None = None,
        noise_factor: float = 1.0,
    ) -> None:
        """``noise_factor`` is α over the usual one: the KL's weight has the same effect as the noise's variance."""
        y, weight = sample.y.double(), sample.weight / sample.weight.mean()
        key = int(row_keys((sample.features, y, y - y.float(), weight.half() + noise_factor)).sum())
        self.heads_learn = len(sample.y) >= 2 * max_points(model.plan)
        if everything is not None or not key == self.key == self._solved[0]:
            self._solved = (
                key if everything is None else 0,
                self._solve(model, likelihood, sample, everything, noise_factor),
            )
            self.key.fill_(self._solved[0])
        if model.plan.task == "regression":
            set_noise(likelihood, self._solved[1])

    def _solve(self, model: Any, likelihood: Any, sample: Labelled, everything: Any, noise_factor: float) -> Tensor:
        """Returns the noise's variance."""
        plan, mean, layer = model.plan, model.mean_module, model.ensemble.last_layer
        mean.space.fit(sample.features)
        mean.weight.copy_(layer.weight)
        mean.bias.copy_(layer.bias if layer.weight.any() else _constant(plan, sample))
        problem = _problem(model, sample, sample.weight.mean())
        solution = solve(problem, max_points(plan), noise_factor)
        scale, sharpness, spread = self._prior_scale(problem, solution), 1.0, 1.0
        logits = problem.offset + solution.gain * solution.correction
        if plan.task != "regression" and not plan.seen:
            sharpness, spread = _calibrated(likelihood, problem, _marginals(problem, logits, scale * solution.variance))
        scale, gain = scale * spread * sharpness**2, solution.gain * sharpness
        if plan.task == "classes" and not layer.weight.any():  # A left-out row's class is one label short.
            gain *= 1 + problem.targets.any(0).sum().item() / len(problem.targets)
        left_out = _marginals(
            problem, sharpness * problem.offset + gain * solution.correction, scale * solution.variance
        )
        self.loss = solution.loss / len(problem.points)
        # An inducing point is a little better explained than a new row, even when it is left out.
        ordinary = (solution.basis.left_out > 1e-6).view(left_out.loc.shape[1], -1).any(1)
        left_out = left_out[ordinary] if ordinary.sum() >= _ENOUGH_ROWS else left_out
        self.left_out = None if plan.reads == "tokens" else left_out

        def pseudo_observations(parts: Iterable[Labelled]) -> Iterator[tuple[Any, Tensor, Tensor]]:
            for part in (part for part in parts if len(part.y)):
                rows = problem if part is sample else _problem(model, part, sample.weight.mean(), sharpness)
                unexplained = solution.basis.left_out if part is sample else solution.basis.at(rows.points)[1]
                noise = (solution.noise / rows.weight + unexplained).unsqueeze(-1) * scale
                yield {FEATURES: part.features}, sharpness * rows.offset + gain * rows.residuals(), noise

        mean.weight.mul_(sharpness)
        mean.bias.mul_(sharpness)
        kernel, strategy = model.covar_module, model.variational_strategy
        kernel.base_kernel.lengthscale = solution.basis.kernel.lengthscale
        kernel.outputscale = scale if kernel.batch_shape else scale[0]
        points = solution.basis.rows.to(sample.features)
        zeros = points.new_zeros(strategy.inducing_part.num_outputs, len(points))
        strategy.inducing_part.restart()
        strategy.set_inducing_values(points, zeros, torch.eye(len(points)).to(points)[None])
        strategy.fit_inducing_values(pseudo_observations([sample] if everything is None else everything()))
        return torch.maximum(solution.noise * solution.scale, self.least_noise)

    def _prior_scale(self, problem: Problem, solution: Solution) -> Tensor:
        """The kernel's variance for each output. A network that leaves little to correct is still unsure elsewhere."""
        if problem.task == "regression":
            variance = (problem.targets - problem.targets.nanmean(0)).square().nanmean(0).nan_to_num()
            size = variance.where(variance > 0, problem.offset.square().mean(0))
            return solution.scale.maximum(self.least_noise).maximum(1e-8 * size.where(size > 0, 1))
        logits = problem.offset.view(-1, problem.outputs)
        logits = logits - logits.mean(-1, keepdim=True) * (problem.task == "classes")
        return (solution.gain**2 * solution.scale).clamp_min(max(logits.var(0, correction=0).mean().item(), 1e-6))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (floor := state_dict.get(f"{prefix}least_noise")) is not None:
            self.least_noise = self.least_noise.new_empty(floor.shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def max_points(plan: Any) -> int:
    """Each target of a regression has a kernel of its own scale, which is factored on its own."""
    return round(MAX_POINTS / max(1, plan.num_outputs / 4) ** 0.5) if plan.task == "regression" else MAX_POINTS


def _targets(plan: Any, rows: Labelled) -> Tensor:
    if plan.task == "classes" and plan.reads != "choices" and rows.y.dim() == 1:
        return F.one_hot(rows.y.long(), plan.num_outputs).double()
    return rows.y.reshape(len(rows.y), -1).double()


def _constant(plan: Any, rows: Labelled) -> Tensor:
    """The best guess that reads no features. Half a label more of each class keeps it finite."""
    targets = _targets(plan, rows)
    weight = (rows.weight / rows.weight.mean()).unsqueeze(-1) * ~targets.isnan()
    total, count = (weight * targets).nansum(0), weight.sum(0)
    if plan.task == "regression":
        return total / count.clamp_min(1e-30)
    return (total + 0.5).log() - (count - total * (plan.task == "labels") + 0.5).log()


def _problem(model: Any, rows: Labelled, mean_weight: Tensor, sharpness: float = 1.0) -> Problem:
    plan, points, groups = model.plan, model.mean_module.space(rows.features), rows.groups
    if plan.reads not in ("tokens", "choices"):  # A row's copy would give it away.
        _, same, copies = row_keys(points).to(points.device).unique(return_inverse=True, return_counts=True)
        groups = torch.where(copies[same] <= _MAX_COPIES, same, len(copies) + groups)
    offset, weight = model.mean_module(points).double() / sharpness, (rows.weight / mean_weight).double()
    groups = groups.unique(return_inverse=True)[1]
    return Problem(plan.task, points.double(), offset, _targets(plan, rows), weight, groups, plan.num_outputs)


def _marginals(problem: Problem, mean: Tensor, variance: Tensor) -> Marginals:
    return Marginals(mean.view(1, -1, problem.outputs), diag=variance.view(-1, problem.outputs))


def _calibrated(likelihood: Any, problem: Problem, marginals: Marginals) -> tuple[float, float]:
    """The factors on the logits and on their variance that calibrate them."""
    y, weight = problem.targets.view(-1, problem.outputs), problem.judged().view(marginals.loc.shape[1], -1)[:, 0]
    if not weight.any():
        return 1.0, 1.0
    start = {"log_temperature": torch.zeros_like(likelihood.log_temperature)}
    held_out = HeldOut(marginals=vars(marginals), y=y, noise=None, weight=weight, likelihood=start)
    found = solve_calibration(likelihood, [held_out], least_scale=_LEAST_SPREAD)[0]
    return math.exp(-found["shifts"].get("log_temperature", 0.0)), found["variance_scale"]
