"""Cross-fitting: letting the members fit the residual of the inducing-point term, without passing off noise as signal.

Each row is held out from about a fifth of the members. The others learn from it, through its site. The errors of the
held-out members are out of sample, so they say how much weight the members deserve and what error a new row will have.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._internal.state import Resizable
from ..gp.sites import Sites

UNIT = 3.0
"""A member's output of 1 stands for this many times the root mean square of what it has to fit."""
_TINY = 1e-200
_PATTERNS = 1021
_CELLS = 2**14
"""Along one standard deviation. Rows in one cell have one key, so rounding and a change of units leave it alone."""
_MEMORY = 4, 20
"""The steps that a running mean spans: if they all have the same rows, and if they add new ones."""
_CAUTION = 2.0, 0.5
"""In the same two cases, the multiple of one batch's gain by chance that the members have to exceed."""
_LEAST_PRECISION = 0.01
"""Relative to a batch's mean. A site with almost no precision would observe a value that is almost infinite."""
_TRUSTED_STEP = 3.0
"""In the prior's standard deviations, or in the units of a link function if those are larger."""
_LEAST_GAIN = 0.01
"""Members that remove less than this share of the squared error get no weight, as their roughness has a cost too."""
_DOUBTED_STEPS = 48
"""In so many first steps on the same rows, only a large gain counts. A line search leaves the members as they began,
and a small gain of theirs by chance would change the loss under its feet."""
_SPREAD_SHARE = 0.2
"""The members' spread accounts for at most this share of a prediction's squared error. The noise takes the rest."""
_MOST_EXCESS = 0.8
"""The share of the held-out members' squared error that averaging all of them would remove, if they had no bias."""
_TAKEOVER_RATE, _TOLERATED = 0.08, 0.15
"""γ grows while the members' errors correlate with the term by less than ``_TOLERATED`` times their gain."""
_RISE, _FALL = 0.15, 0.04
"""Limits on each change. Small errors swing to and fro along the term, and only a lasting correlation may lower γ."""
_SLACK = 1.5
"""γ is capped only when it is read, and the unit changes only when it is off by this factor. A change of either
moves the members' targets, so noise in the running means must not reach them."""


def row_keys(standardized: Tensor) -> Tensor:
    """A whole number for each of …×n×d rows, computed on their device."""
    width = standardized.shape[-1]
    direction = torch.arange(1, width + 1, dtype=torch.float64, device=standardized.device).sqrt().add(0.3).frac() + 0.5
    return (standardized @ (direction * (_CELLS / width**0.5)) + 0.37).clamp(-1e15, 1e15).floor().long()


def fold_table(num_members: int) -> Tensor:
    """P×2×M weights: for each pattern, those of the mean of its held-out members, and of the mean of the others.

    Some rows are held out from two members even in a small ensemble, so that their spread is known out of sample.
    """
    draws = torch.rand(_PATTERNS, 1 + num_members, generator=torch.Generator().manual_seed(0), device="cpu")
    counts = (max(num_members / 5, 1.25) + draws[:, :1]).floor().clamp_max(num_members - 1)
    held_out = draws[:, 1:].argsort() < counts
    masks = torch.stack([held_out, ~held_out], 1).to(torch.get_default_dtype())
    return masks / masks.sum(-1, keepdim=True)


class Summary(NamedTuple):
    """What training has shown of the members. Each is a value for each output.

    Attributes:
        weight: w, from 0 to 1: the coefficient with which their mean predicts the residuals of held-out rows.
        unit: What a member's output of 1 stands for.
        gain: The share of the residuals' mean square that they remove.
        explained: The same, as a variance.
        share: c, the share of the prior's residual variance that still counts where they do.
        spread: A factor on their deviations from their mean.
        blend: How far the mean that the likelihood sees in training is from the held-out members' towards the others'.
            The held-out ones alone are worse than all together, and the noise would be fitted to their error.
        takeover: γ, from 0 to 1: the share of the SVGP's mean that the members fit too, and that they replace. Its
            ripples and the noise of its steps are harder to cancel than f is to fit. γ stays low if that mean has a
            pattern that they cannot follow, such as a season.
        level: The average of the SVGP's mean. They replace only the deviations from it, as they learn an offset slowly.
    """

    weight: Tensor
    unit: Tensor
    gain: Tensor
    explained: Tensor
    share: Tensor
    spread: Tensor
    blend: Tensor
    takeover: Tensor
    level: Tensor

    def values(self, outputs: Tensor, svgp_mean: Tensor) -> Tensor:
        """Each member's h, from their ``outputs`` (…×n×C×M) and the SVGP's mean (…×n×C)."""
        return torch.addcmul((self.takeover * (self.level - svgp_mean)).unsqueeze(-1), outputs, self.unit.unsqueeze(-1))

    def shown(self, fold_means: Tensor) -> Tensor:
        """The members' part of the mean in training, from the held-out members' mean and the others' (…×n×C×2)."""
        return self.weight * torch.lerp(fold_means[..., 0], fold_means[..., 1], self.blend)


class CrossFit(Resizable):
    """Running means over the training steps, and the `Summary` that follows from them.

    Attributes:
        steps: The training steps so far.
        means: Those of `batch_means`.
        summary: The fields of `Summary`, stacked.
        raw_takeover: γ before its cap.
    """

    steps: Tensor
    means: Tensor
    summary: Tensor
    raw_takeover: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("steps", "means", "summary", "raw_takeover"):
            self.register_buffer(name, torch.zeros(()))
        self._folds, self._excess = torch.zeros(0), 0.0
        self.reset(0)

    def reset(self, outputs: int) -> None:
        zero, one = torch.zeros(outputs), torch.ones(outputs)
        first = Summary(*[zero] * len(Summary._fields))._replace(share=one, spread=one)
        self.assign(
            steps=torch.zeros(()), means=torch.zeros(outputs, 20), summary=torch.stack(first), raw_takeover=zero
        )

    @property
    def has_taken_over(self) -> bool:
        """Whether the members stand in for the inducing-point term's whole mean, in every output."""
        return len(self.raw_takeover) > 0 and bool(self.raw_takeover.min() >= 1)

    def summary_for(self, lead: torch.Size, dtype: torch.dtype) -> Summary:
        """A copy, with each field ``lead``×1×C."""
        return Summary(*self.summary.to(dtype, copy=True).view(len(self.summary), *lead, 1, -1))

    def folds_of(self, keys: Tensor, num_members: int) -> Tensor:
        """Each row's entry of the `fold_table`, …×n×2×M."""
        if (self._folds.shape[-1], self._folds.device) != (num_members, keys.device):
            table = fold_table(num_members)
            # A member's variance counts this much more in the held-out members' mean than in the mean of all.
            self._excess = float(table[:, 0].square().sum(-1).numpy().mean()) - 1 / num_members
            self._folds = table.to(keys.device)
        return self._folds[keys % _PATTERNS]

    def note(self, means: Tensor, residual: Tensor, level: Tensor, interval: int, same_rows: Tensor) -> Tensor:
        """Take in the `batch_means` of one step in ``interval``, once ``steps`` has counted it. Returns its weight.

        ``residual`` and ``level`` are the batch's averages of the prior's residual variance and of the SVGP's mean.
        """
        memory = self.steps.clamp_min(1).minimum(torch.where(same_rows, *_MEMORY))
        means, rate = means.reshape(self.means.shape).to(self.means), interval**0.5 / memory
        # A loss scaler lets some steps overflow, and an output can be missing from a whole batch.
        means = means.where(means.sum(-1, keepdim=True).isfinite(), self.means)
        # A step counts by its precision, so the large errors of early steps do not outweigh the small ones of late.
        new = rate * means[:, -1:]
        # On the same rows, a sudden rise of the error is a trial point of a line search, which it will reject.
        calm = (self.means[:, :1] / means[:, :1]).nan_to_num(1.0).clamp(0.1, 1).square()
        new = new * calm.where(same_rows & (self.steps > 1), 1)
        total = new + (1 - rate) * self.means[:, -1:].minimum(4 * means[:, -1:])
        self.means.lerp_(means, (new / total).nan_to_num())[:, -1:] = total
        means, before = self.means.double().T, Summary(*self.summary.double())
        (rr, ra, _, rs), (_, aa, _, sa), _, (*_, ss) = means[:16].unflatten(0, (4, 4))
        missed = (rs - sa) / ((rr - 2 * ra + aa).clamp_min(0) * ss + _TINY).sqrt()
        change = (_TOLERATED * before.gain - missed).clamp_min(-_FALL).minimum(_RISE * before.weight.sign())
        self.raw_takeover.add_(_TAKEOVER_RATE * interval * change).clamp_(0, _SLACK)
        summary = self._summarize(means, residual.flatten().double(), same_rows)
        unit = before.unit.clamp(summary.unit / _SLACK, summary.unit * _SLACK).where(self.steps > 3, summary.unit)
        pace = (3 * interval / self.steps.double()).clamp_max(1)  # Ever slower, as a change moves the members' targets.
        level = level.flatten().double()
        level = before.level.lerp(level.where(level.isfinite(), before.level), pace.where(before.takeover > 0, 1))
        self.summary.copy_(torch.stack(summary._replace(unit=before.unit.lerp(unit, pace), level=level)))
        return rate

    def _summarize(self, means: Tensor, residual: Tensor, same_rows: Tensor) -> Summary:
        """``ra`` is the mean of r·a, and so on, for the four columns of `batch_means`."""
        (rr, ra, rd, _), (_, aa, ad, _), (_, _, dd, _), (*_, ss) = means[:16].unflatten(0, (4, 4))
        deviations, freedom, chance, _ = means[16:]
        variance = deviations / (freedom + _TINY)  # Of one held-out member.
        excess = (self._excess * variance).minimum(_MOST_EXCESS * (rr - 2 * ra + aa))
        square = (aa - excess).clamp_min(_TINY)  # Of the mean of all, on a new row.
        # The weight is shrunk as by James and Stein, so it is 0 unless the gain stands out from chance.
        signal = ra.clamp_min(0).square()
        least_gain = _LEAST_GAIN + same_rows * (1 - self.steps.double() / _DOUBTED_STEPS).clamp_min(0) / 2
        least = torch.where(same_rows, *_CAUTION) * chance + least_gain * (square * rr - signal).clamp_min(0)
        weight = ((signal - least) / (ra.abs() * square + _TINY)).clamp(0, 1)
        explained = (weight * (2 * ra - weight * square)).minimum(rr)
        error, variance = rr - explained, weight.square() * variance
        of_members = variance.minimum(_SPREAD_SHARE * error)
        # The least blend at which the error in training is that of a new row, less the members' own variance there.
        slope, curvature = weight * (rd - weight * ad), weight.square() * dd + _TINY
        fall = self._excess * variance + of_members
        blend = (slope - (slope.square() - curvature * fall).clamp_min(0).sqrt()) / curvature
        left = (error + _TINY) / (rr + _TINY)
        spread = ((of_members + _TINY) / (variance + _TINY)).sqrt()
        # A prior that was fitted without the members can leave more variance than the residuals have.
        share = (left.square() * ((rr + _TINY) / (residual + _TINY)).clamp_max(1) ** (1 - left)).clamp_min(1e-6)
        takeover = self.raw_takeover.double().clamp_max(1)
        unit = UNIT * (rr + takeover.square() * ss).sqrt()
        return Summary(weight, unit, 1 - left, explained, share, spread, blend.clamp(0, 1), takeover, 0 * unit)


def site_precision(sites: Sites) -> Tensor:
    """With a floor, where it is not 0."""
    precision = sites.precision
    read = (precision + sites.gradient.abs()).sign()
    return precision.maximum(read * (_LEAST_PRECISION * precision.mean(-2, keepdim=True)))


def damped_precision(sites: Sites, precision: Tensor, prior_variance: Tensor) -> Tensor:
    """Raised until each site is within a trust region around q's mean. That changes no gradient, and so no optimum.

    A site is a Newton step. Under a link such as exp it can overshoot by any amount: from f = 0, a count of 30 is
    observed as f = 29. If all rows have one curvature, the loss is quadratic, and the step is exact at any length.
    """
    is_quadratic = ((precision == precision.amax(-2, keepdim=True)) | (precision == 0)).all(-2, keepdim=True)
    radius = _TRUSTED_STEP * prior_variance.clamp_min(1).sqrt()
    return precision.maximum(sites.gradient.abs() * ((sites.noisy | ~is_quadratic) / radius))


def batch_means(
    gradient: Tensor, precision: Tensor, shown: Tensor, term: Tensor, values: Tensor, fold_means: Tensor, folds: Tensor
) -> Tensor:
    """…×C×20 means over a batch, weighted by the sites' precisions, from which `CrossFit` works.

    Sixteen are the products of four columns: the residual r of the inducing-point term, the held-out members' mean a,
    the others' mean less that, d, and s, the SVGP's mean less its level. The last is the sum of the precisions.

    Args:
        gradient: The sites', …×n×C.
        precision: Theirs.
        shown: The members' part of the mean that the likelihood saw.
        term: s.
        values: Each member's, …×n×C×M.
        fold_means: The held-out members' mean and the others', …×n×C×2.
        folds: …×n×2×M.
    """
    error = (gradient / precision).nan_to_num(0.0, 0.0, 0.0)
    weights, (held_out, others) = precision / precision.sum(-2, keepdim=True), fold_means.unbind(-1)
    columns = torch.stack([shown + error, held_out, others - held_out, term], -1)
    mask = folds[..., :1, :].sign()
    deviations = ((values - held_out.unsqueeze(-1)).square() * mask).sum(-1)
    freedom, chance = (mask.sum(-1) - 1).expand_as(error), weights * (held_out * error).square()
    products = (columns.unsqueeze(-1) * columns.unsqueeze(-2)).flatten(-2)
    terms = torch.cat([products, torch.stack([deviations, freedom, chance], -1)], -1)
    return torch.cat([(terms * weights.unsqueeze(-1)).sum(-3), precision.sum(-2).unsqueeze(-1)], -1)
