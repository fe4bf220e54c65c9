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
"""A member's output of 1 stands for this many times the residuals' root mean square."""
_PATTERNS = 1021
_CELLS = 2**14
"""Along one standard deviation. Rows in one cell have one key, so rounding and a change of units leave it alone."""
_MEMORY = 20
"""The steps that a running mean spans."""
_LEAST_PRECISION = 0.01
"""Relative to a batch's mean. A site with almost no precision would observe a value that is almost infinite."""
_LEAST_GAIN = 0.02
"""Members that remove only this share of the squared error get half their weight, as their roughness has a cost too."""
_SPREAD_SHARE = 0.2
"""The members' spread accounts for at most this share of a prediction's squared error. The noise takes the rest."""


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
    """

    weight: Tensor
    unit: Tensor
    gain: Tensor
    explained: Tensor
    share: Tensor
    spread: Tensor
    blend: Tensor

    def shown(self, fold_means: Tensor) -> Tensor:
        """The members' part of the mean in training, from the held-out members' mean and the others' (…×n×C×2)."""
        return self.weight * torch.lerp(fold_means[..., 0], fold_means[..., 1], self.blend)


class CrossFit(Resizable):
    """Running means over the training steps, and the `Summary` that follows from them.

    Attributes:
        steps: The training steps so far.
        means: Those of `batch_means`.
        summary: The fields of `Summary`, stacked.
    """

    steps: Tensor
    means: Tensor
    summary: Tensor
    folds: Tensor

    def __init__(self, num_members: int) -> None:
        super().__init__()
        for name in ("steps", "means", "summary"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("folds", fold_table(num_members), persistent=False)
        self._excess = self.folds[:, 0].square().sum(-1).mean().item() - 1 / num_members
        self.reset(0)

    def reset(self, outputs: int) -> None:
        zero, one = torch.zeros(outputs), torch.ones(outputs)
        first = Summary(weight=zero, unit=zero, gain=zero, explained=zero, share=one, spread=one, blend=zero)
        self.assign(steps=torch.zeros(()), means=torch.zeros(outputs, 12), summary=torch.stack(first))

    def summary_for(self, lead: torch.Size, dtype: torch.dtype) -> Summary:
        """A copy, with each field ``lead``×1×C."""
        return Summary(*self.summary.to(dtype, copy=True).view(len(self.summary), *lead, 1, -1))

    def folds_of(self, keys: Tensor) -> Tensor:
        """…×n×2×M."""
        return self.folds[keys % _PATTERNS]

    @property
    def rate(self) -> Tensor:
        return 1 / self.steps.clamp(1, _MEMORY)

    def note(self, means: Tensor) -> None:
        """Take in the `batch_means` of a step, after ``steps`` has counted it."""
        means = means.reshape(self.means.shape).to(self.means)
        # A loss scaler lets some steps overflow, and an output can be missing from a whole batch.
        self.means.lerp_(means.where(means.sum(-1, keepdim=True).isfinite(), self.means), self.rate)
        self.summary.copy_(torch.stack(self._summarize(self.means.double())))

    def _summarize(self, means: Tensor) -> Summary:
        """With r the residual, a the held-out members' mean and d the others' less that, ``ra`` is the mean of r·a."""
        rr, ra, rd, _, aa, ad, _, _, dd, deviations, freedom, chance = means.unbind(-1)
        tiny = 1e-200
        variance = deviations / (freedom + tiny)  # Of one held-out member.
        square = (aa - self._excess * variance).maximum(ra).clamp_min(tiny)  # Of the mean of all, on a new row.
        # The weight is shrunk as by James and Stein, so it is 0 unless the gain stands out from chance.
        signal = ra.clamp_min(0).square()
        weight = (signal - chance).clamp_min(0) / (ra.abs() * square + tiny)
        weight = weight * (signal / (signal + _LEAST_GAIN * square * (rr - signal / square).clamp_min(0) + tiny))
        explained = (weight * (2 * ra - weight * square)).minimum(rr)
        error, variance = rr - explained, weight.square() * variance
        of_members = variance.minimum(_SPREAD_SHARE * error)
        # The least blend at which the error in training is that of a new row, less the members' own variance there.
        slope, curvature = weight * (rd - weight * ad), weight.square() * dd + tiny
        fall = self._excess * variance + of_members
        blend = (slope - (slope.square() - curvature * fall).clamp_min(0).sqrt()) / curvature
        left = (error + tiny) / (rr + tiny)
        spread = ((of_members + tiny) / (variance + tiny)).sqrt()
        share = left.square().clamp_min(1e-6)
        return Summary(weight, UNIT * rr.sqrt(), 1 - left, explained, share, spread, blend.clamp(0, 1))


def site_precision(sites: Sites) -> Tensor:
    """With a floor, where it is not 0."""
    precision = sites.precision
    read = (precision + sites.gradient.abs()).sign()
    return precision.maximum(read * (_LEAST_PRECISION * precision.mean(-2, keepdim=True)))


def batch_means(
    gradient: Tensor, precision: Tensor, shown: Tensor, values: Tensor, fold_means: Tensor, folds: Tensor
) -> Tensor:
    """…×C×12 means over a batch, weighted by the sites' precisions, from which `CrossFit` works.

    Args:
        gradient: The sites', …×n×C.
        precision: Theirs.
        shown: The members' part of the mean that the likelihood saw.
        values: Each member's, …×n×C×M.
        fold_means: The held-out members' mean and the others', …×n×C×2.
        folds: …×n×2×M.
    """
    error = (gradient / precision).nan_to_num(0.0, 0.0, 0.0)
    weights, (held_out, others) = precision / precision.sum(-2, keepdim=True), fold_means.unbind(-1)
    columns = torch.stack([shown + error, held_out, others - held_out], -1)
    mask = folds[..., :1, :].sign()
    deviations = ((values - held_out.unsqueeze(-1)).square() * mask).sum(-1)
    freedom, chance = (mask.sum(-1) - 1).expand_as(error), weights * (held_out * error).square()
    products = (columns.unsqueeze(-1) * columns.unsqueeze(-2)).flatten(-2)
    terms = torch.cat([products, torch.stack([deviations, freedom, chance], -1)], -1)
    return (terms * weights.unsqueeze(-1)).sum(-3)
