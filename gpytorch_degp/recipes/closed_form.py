"""Giving a `PretrainedGP` the prior and the inducing values that its rows call for, without keeping the rows."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._internal.state import Resizable
from ..data.clusters import MIN_CLUSTER_SIZE
from ..data.rows import row_keys
from ..data.sampling import sample_rows
from ..distributions import Marginals
from ..ensembles.shared import FEATURES
from ..gp.regression import Basis
from ..gp.solver import DenseSolver
from ..prediction.calibration import held_out_from, solve_calibration
from .labelled import Labelled
from .left_out import Problem, Solution, expected_targets, search, solve
from .noise import FEWEST_HELD_OUT, Errors
from .plan import Plan
from .sparse_posterior import JITTER, SparsePosterior, Statistics, Update, rbf_covariance, rbf_kernel
from .stand_ins import points_like, stand_ins
from .targets import build_likelihood

MAX_POINTS = 2048
_CHEAP_POINTS, _POINTS_PER_ROW = 1024, 3
"""While they cost little, there are more points than rows, which brings the result closer to the exact GP's."""
_PROBES = 32
_LEAST_SPREAD, _MAX_LEFT_OUT = 1e-3, 1024
_MAX_COPIES = 10  # A more common input is likely to come again in use.


class _Scales(NamedTuple):
    """What turns the solution for a kernel of variance 1 into f.

    Attributes:
        gain: Multiplies the solution's mean, and ``sharpness`` the prior's.
        outputscale: Multiplies its variance, for each output.
        noise_variance: Of each target of a regression.
    """

    gain: Tensor
    sharpness: Tensor
    outputscale: Tensor
    noise_variance: Tensor


class ClosedForm(Resizable):
    """Solves for a model's GP, and holds what a later solve needs in order to add rows to it.

    Attributes:
        least_noise: A floor on each target's noise variance, where the network's own errors cannot be trusted.
        keys: For each input that `fit` has been given, a hash of it and one of it with its target, n×2.
        num_rows: How many those are. If there are no ``keys``, the posterior cannot be added to.
        noise: The variance of a row of weight 1, relative to the kernel's.
        gain, sharpness, noise_variance: See `_Scales`.
        loss: The mean log loss of the latest rows, each left out in turn.
        left_out_variance: The variance of f, relative to the kernel's, at a sample of such rows.
        left_out_logits: Their logits, each row's in order of size. With the variances they set the familiarity.
        digest: Of what the latest solve was given, so that `fit` does not repeat that of `from_networks`.
        new_share: Of the rows of the present `fit`, those that are not known yet. None if they replace the known ones.
    """

    new_share: float | None = None
    least_noise: Tensor
    keys: Tensor
    num_rows: Tensor
    noise: Tensor
    gain: Tensor
    sharpness: Tensor
    noise_variance: Tensor
    loss: Tensor
    left_out_variance: Tensor
    left_out_logits: Tensor
    digest: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("least_noise", "noise", "gain", "sharpness", "loss"):
            self.register_buffer(name, torch.zeros(()))
        for name in ("noise_variance", "left_out_variance", "left_out_logits"):
            self.register_buffer(name, torch.zeros(0))
        for name, shape in (("keys", (0, 2)), ("num_rows", ()), ("digest", ())):
            self.register_buffer(name, torch.zeros(shape, dtype=torch.long))

    def left_out(self, model: Any) -> Marginals | None:
        if not len(self.left_out_variance):
            return None
        loc = self.left_out_logits.expand(-1, model.plan.num_outputs)
        variance = self.left_out_variance.unsqueeze(-1) * model.covar_module.outputscale
        return Marginals(loc.unsqueeze(0), diag=variance.expand_as(loc))

    @torch.no_grad()
    def fit(
        self,
        model: Any,
        sample: Labelled,
        rest: Iterable[Labelled] | None = None,
        *,
        share: float = 1.0,
        noise_factor: float = 1.0,
    ) -> None:
        """Solve, in place.

        Args:
            model: The `PretrainedGP` that this belongs to.
            sample: Rows that choose the settings and the inducing points.
            rest: Any further rows, which are read once.
            share: Of all these rows among those that the result is to know. Below 1, the model's posterior stands for
                the others.
            noise_factor: α over the usual one. The KL's weight has the same effect as the noise's variance.
        """
        y, weight = sample.y.double(), sample.weight / sample.weight.mean()
        digest = row_keys((sample.features, y, y - y.float(), weight.half() + noise_factor)).sum()
        if rest is not None or share < 1:
            digest = torch.zeros_like(digest)
        elif digest == self.digest.cpu():
            return
        self._solve(model, sample, rest or (), share, noise_factor)
        self.assign(digest=digest)

    def _solve(self, model: Any, sample: Labelled, rest: Iterable[Labelled], share: float, noise_factor: float) -> None:
        plan, limit, old_noise = model.plan, max_points(model.plan), self.noise.item()
        earlier = self._posterior(model) if share < 1 else None
        expected_before = 0.0 if earlier is None else _expected(model, earlier.points, self.sharpness)
        self._set_mean(model, sample, share)
        problem = _problem(model, sample, sample.weight.mean())
        lengthscale, noise = search(problem) if earlier is None or share > 0.5 else (earlier.lengthscale, old_noise)
        self.assign(noise=torch.tensor(noise))
        old_weight, noise = old_noise / noise, noise * max(noise_factor, 1e-6)

        covariance = rbf_covariance(problem.points, problem.points, lengthscale)
        kept = None if earlier is None else earlier.points
        basis, lost = _basis(problem, covariance, noise, lengthscale, kept, limit, sample.features.dtype)
        others = None
        if earlier is not None:  # Those rows' residuals were from the prior's mean as it was then.
            others = earlier.statistics(basis, expected_before - _expected(model, earlier.points, 1.0), old_weight)
        for rows in (_problem(model, block, sample.weight.mean()) for block in rest):
            others = Statistics.of(basis, rows.points, rows.residuals(), rows.noise_of_rows(noise)).plus(others)
        update = Update(basis, others)
        solution = solve(problem, covariance, noise, update)

        scales = self._scales(model, problem, solution, noise, share)
        if earlier is None:  # Any heads were trained beside another solution.
            model.variational_strategy.inducing_part.restart()
        self._write(model, update.posterior(), scales)
        self.assign(loss=torch.tensor(solution.loss / len(problem.points)))
        if plan.reads != "tokens":
            self._note_left_out(problem, replace(solution, variance=solution.variance + lost), share)
        if plan.task == "regression" and share > 0.5:
            _fit_noise(model, sample, problem, solution, scales)

    def _posterior(self, model: Any) -> SparsePosterior:
        """The model's, in the units of the solution that it came from."""
        strategy, kernel = model.variational_strategy, model.covar_module
        mean, root = (part.double() for part in strategy.inducing_values())
        mean = mean.T * kernel.outputscale.sqrt() / self.gain
        return SparsePosterior(strategy.inducing_points.double(), kernel.base_kernel.lengthscale.item(), mean, root[0])

    def _write(self, model: Any, posterior: SparsePosterior, scales: _Scales) -> None:
        kernel, mean = model.covar_module, model.mean_module
        mean.weight.mul_(scales.sharpness)
        mean.bias.mul_(scales.sharpness)
        kernel.base_kernel.lengthscale = posterior.lengthscale
        kernel.outputscale = scales.outputscale if kernel.batch_shape else scales.outputscale[0]
        values = posterior.mean * scales.gain / scales.outputscale.sqrt()
        model.variational_strategy.set_inducing_values(posterior.points.to(mean.weight), values.T, posterior.root[None])
        self.assign(gain=scales.gain, sharpness=scales.sharpness, noise_variance=scales.noise_variance)

    def _set_mean(self, model: Any, rows: Labelled, share: float) -> None:
        """The network's own last layer, or if that knows nothing of the targets, the best constant."""
        task, mean, layer = model.plan.task, model.mean_module, model.ensemble.last_layer
        mean.space.fit(rows.features, extend=share < 1)
        bias = layer.bias
        if not layer.weight.any():
            typical = _typical_targets(model.plan, rows)
            if share < 1:
                typical = expected_targets(task, mean.bias.double() / self.sharpness, len(bias)).lerp(typical, share)
            bias = typical if task == "regression" else typical.log() if task == "classes" else typical.logit()
        mean.assign(weight=layer.weight, bias=bias)

    def _scales(self, model: Any, problem: Problem, solution: Solution, noise: float, share: float) -> _Scales:
        """Those that calibrate the left-out rows, averaged with any earlier ones by the numbers of rows."""
        scale, sharpness, spread = self._prior_scale(problem, solution), 1.0, 1.0
        if problem.task != "regression" and not model.plan.seen:
            logits = problem.offset + solution.gain * solution.correction
            sharpness, spread = _calibrated(problem, logits, scale * solution.variance)
        gain = solution.gain * sharpness
        if problem.task == "classes" and not model.ensemble.last_layer.weight.any():
            # A left-out row's class is one label short.
            gain *= 1 + share * problem.targets.any(0).sum().item() / len(problem.targets)
        noise_variance = torch.maximum(noise * solution.scale, self.least_noise)
        outputscale = scale * spread * sharpness**2
        found = _Scales(scale.new_tensor(gain), scale.new_tensor(sharpness), outputscale, noise_variance)
        if share == 1:
            return found
        old = _Scales(self.gain, self.sharpness, model.covar_module.outputscale, self.noise_variance)
        old = old if problem.task == "regression" else old._replace(noise_variance=noise_variance)
        return _Scales(*(new.lerp(before.to(new), 1 - share) for new, before in zip(found, old, strict=True)))

    def _prior_scale(self, problem: Problem, solution: Solution) -> Tensor:
        """The kernel's variance for each output. A network that leaves little to correct is still unsure elsewhere."""
        if problem.task == "regression":
            variance = (problem.targets - problem.targets.nanmean(0)).square().nanmean(0).nan_to_num()
            size = variance.where(variance > 0, problem.offset.square().mean(0))
            return solution.scale.maximum(self.least_noise).maximum(1e-8 * size.where(size > 0, 1))
        logits = problem.offset.view(-1, problem.outputs)
        logits = logits - logits.mean(-1, keepdim=True) * (problem.task == "classes")
        return (solution.gain**2 * solution.scale).clamp_min(max(logits.var(0, correction=0).mean().item(), 1e-6))

    def _note_left_out(self, problem: Problem, solution: Solution, share: float) -> None:
        logits = (self.sharpness * problem.offset + self.gain * solution.correction).view(-1, problem.outputs)
        logits = logits.sort(descending=True).values if problem.task == "classes" else torch.zeros_like(logits[:, :1])
        variance = solution.variance.reshape(len(logits), -1).mean(1)
        rows = sample_rows(len(logits), math.ceil(share * _MAX_LEFT_OUT)).to(logits.device)
        logits, variance = logits[rows].to(self.gain), variance[rows].to(self.gain)
        if share < 1:
            old = sample_rows(len(self.left_out_variance), math.floor((1 - share) * _MAX_LEFT_OUT)).to(logits.device)
            added = logits.shape[1] - self.left_out_logits.shape[1]  # New classes count as the least likely.
            logits = torch.cat([F.pad(self.left_out_logits[old], (0, added), "replicate"), logits])
            variance = torch.cat([self.left_out_variance[old], variance])
        self.assign(left_out_logits=logits, left_out_variance=variance)


def max_points(plan: Plan) -> int:
    """Each target of a regression has a kernel of its own scale, which is factored on its own."""
    return round(MAX_POINTS / max(1, plan.num_outputs / 4) ** 0.5) if plan.task == "regression" else MAX_POINTS


def _typical_targets(plan: Plan, rows: Labelled) -> Tensor:
    """The best guess that reads no features. Half a label more of each class keeps it above 0."""
    targets = rows.targets(plan)
    weight = (rows.weight / rows.weight.mean()).unsqueeze(-1) * ~targets.isnan()
    total, count = (weight * targets).nansum(0), weight.sum(0)
    if plan.task == "regression":
        return total / count.clamp_min(1e-30)
    return (total + 0.5) / (count + (1 if plan.task == "labels" else len(total) / 2))


def _expected(model: Any, points: Tensor, sharpness: Tensor | float) -> Tensor:
    """The targets that the prior's mean expects at these points. Those of a choice depend on the other choices."""
    offset = model.mean_module(points.to(model.mean_module.weight)).double() / sharpness
    if model.plan.reads == "choices":
        return torch.zeros_like(offset)
    return expected_targets(model.plan.task, offset, model.plan.num_outputs)


def _problem(model: Any, rows: Labelled, mean_weight: Tensor) -> Problem:
    plan, points, groups = model.plan, model.mean_module.space(rows.features), rows.groups
    if not plan.by_position:  # A row's copy would give it away.
        _, same, copies = row_keys(points).to(points.device).unique(return_inverse=True, return_counts=True)
        groups = torch.where(copies[same] <= _MAX_COPIES, same, len(copies) + groups)
    offset, weight = model.mean_module(points).double(), (rows.weight / mean_weight).double()
    groups = groups.unique(return_inverse=True)[1]
    return Problem(plan.task, points.double(), offset, rows.targets(plan), weight, groups, plan.num_outputs)


def _basis(
    problem: Problem,
    covariance: Tensor,
    noise: float,
    lengthscale: float,
    kept: Tensor | None,
    limit: int,
    dtype: torch.dtype,
) -> tuple[Basis, Tensor]:
    """The inducing points, and n draws of the variance that predicting through them adds at a new row (n×1).

    That matters once there are under two points for each row. A few rows then have no part in the points, and show it.
    """
    probes = torch.zeros_like(problem.groups, dtype=torch.bool)
    probes[problem.spread_out(_PROBES)] = 2 * len(probes) > min(limit, _CHEAP_POINTS)
    probes &= 4 * probes.sum() < len(probes)  # They come in whole groups.
    rows = problem.take(~probes)
    solver = DenseSolver(covariance[~probes][:, ~probes], rows.residuals().nan_to_num(), rows.noise_of_rows(noise))
    points = _points(rows.points, solver.weights, kept, limit).to(dtype)
    basis = Basis(rbf_kernel(lengthscale), problem.points, limit, points=points, jitter=JITTER)
    exact, through_points = covariance[:, probes], basis.features @ basis.features[probes].T
    explained, less = (solver.whiten(cross[~probes]).square().sum(0) for cross in (exact, through_points))
    lost = (explained - less).clamp_min(0) if probes.any() else covariance.new_zeros(1)
    return basis, lost.repeat(math.ceil(len(probes) / len(lost)))[: len(probes), None]


def _points(rows: Tensor, weights: Tensor, kept: Tensor | None, limit: int) -> Tensor:
    """Stand-ins for rows that have these ``weights`` in the posterior mean, after any points that are ``kept``."""
    count = min(limit, max(len(rows), min(_POINTS_PER_ROW * len(rows), _CHEAP_POINTS)))
    if kept is None or len(distinct := rows.unique(dim=0)) >= MIN_CLUSTER_SIZE:
        points = stand_ins(rows, weights, count)[0]
        return points if kept is None else torch.cat([kept, points])
    # Too few to hide among each other, they are mixed with the nearest points, as many as stand for a cluster.
    kept, count = kept[torch.cdist(kept, rows).amin(1).argsort()], _POINTS_PER_ROW * MIN_CLUSTER_SIZE
    mixed = torch.cat([distinct, kept[:count]])
    return torch.cat([kept[count:], points_like(mixed, count + _POINTS_PER_ROW * len(distinct))])


def _fit_noise(model: Any, sample: Labelled, problem: Problem, solution: Solution, scales: _Scales) -> None:
    """To the left-out rows' errors, of which a quarter decide whether it varies."""
    model.noise_network.clear()
    count, mean = len(problem.points), problem.offset + model.closed_form.gain * solution.correction
    if count >= 4 * FEWEST_HELD_OUT and not model.plan.seen:
        inputs = model.noise_inputs({FEATURES: sample.features}, mean)
        errors = Errors(inputs, (problem.targets - mean).square(), scales.outputscale * solution.variance)
        held = torch.isin(torch.arange(count, device=mean.device), problem.spread_out(count // 4))
        model.noise_network.fit(errors.take(~held), errors.take(held), scales.noise_variance)


def _calibrated(problem: Problem, logits: Tensor, variance: Tensor) -> tuple[float, float]:
    """The factors on the left-out rows' logits and on their variance that calibrate them."""
    marginals = Marginals(logits.view(1, -1, problem.outputs), diag=variance.view(-1, problem.outputs))
    y, weight = problem.targets.view(-1, problem.outputs), problem.judged().view(marginals.loc.shape[1], -1)[:, 0]
    if not weight.any():
        return 1.0, 1.0
    likelihood = build_likelihood(problem.task, problem.outputs).to(y.device)
    held_out = held_out_from(likelihood, marginals, y, weight)
    found, *_ = solve_calibration(likelihood, [held_out], least_scale=_LEAST_SPREAD)
    return math.exp(-found["shifts"]["log_temperature"]), found["variance_scale"]
