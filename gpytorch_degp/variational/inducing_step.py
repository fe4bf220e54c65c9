"""A training call with inducing points: the q that the likelihood sees, its KL, and what a step teaches."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._internal.modes import without_autocast
from ..distributions.moments import Moments
from ..distributions.surrogates import scale_gradient, with_site_gradients
from ..gp.reader import Folding
from ..gp.sites import Sites
from ..gp.whitening import squared_norm
from .cross_fitting import batch_means, site_precision
from .inducing import InducingPart
from .prior_part import Prior
from .residual_kl import KL_ROWS, residual_kl

_CLEAR_RESIDUAL = 1e-3
"""If r(x)/k(x, x) is above this, float32 can resolve it, and a step spares the time of float64."""
_QUIET = 1e-2
"""The factor on the members' gradient while every step has had the same rows. Adam ignores it. A line search, which
needs the loss's own gradient, then leaves the members where they are and fits the SVGP."""


def spaced_rows(count: int, size: int, steps: Tensor) -> Tensor:
    """At most ``size`` evenly spaced positions among ``count``. They move on at each step."""
    size = min(size, count)
    return (torch.arange(0, size * count, count, device=steps.device) // size + steps.long()) % count


class InducingStep:
    """One call in training mode. It changes nothing until `learn` is called, after its backward pass.

    Args:
        part: The strategy's.
        prior: The model's.
        rows: What it reads, …×n×d.
        outputs: The members' there, …×n×C×M.
        num_rows: How many of the rows are data. Any others are extra measurement points.
        row_ids: Whole numbers that say which rows these are. By default a row is known by its values.

    Attributes:
        moments: The q to hand to the likelihood.
    """

    def __init__(
        self, part: InducingPart, prior: Prior, rows: Tensor, outputs: Tensor, num_rows: int, row_ids: Tensor | None
    ) -> None:
        self._part, self._data = part, rows.detach()[..., :num_rows, :]
        self._means: Tensor | None = None
        lead, folding, dtype = prior.lead, Folding.of(rows, prior.lead), outputs.dtype
        rows, outputs = folding.fold(rows), folding.fold(outputs, -3)

        # The inducing-point term, as in an SVGP.
        part.settle_width(rows.shape[-1])
        points = part.sparse.inducing_points
        if not (trained := bool(part.steps > 0)) and part.vacant > 0:
            points = points + (part.filled(self._data, last=False)[0] - points.detach())
        precise = not part.residual_share > _CLEAR_RESIDUAL
        self._prior, self._split = part.split(prior, rows, outputs.shape[-2], points, precise=precise)
        self._inducing_values = part.values(lead, dtype)
        mean, carried = self._inducing_values.project(self._split.features.to(dtype))
        mean, of_points, residual = map(self._prior.by_row, (mean, squared_norm(carried), self._split.residual))

        # The members' term. Its mean leans on the members from which each row is held out.
        self._summary = summary = part.cross_fit.summary_for(lead, dtype)
        if not trained:
            unit = self._prior.by_row(self._split.variance.detach()).mean(-2, keepdim=True).sqrt()
            self._summary = summary = summary._replace(unit=unit.to(dtype).expand_as(summary.unit))
        keys = part.keys(rows, self._data) if row_ids is None else row_ids
        self._folds = part.cross_fit.folds_of(keys).to(dtype)
        checksum = keys.sum() % 65_521
        self._same_rows = checksum.where(part.same_rows == checksum, -1) if trained else checksum
        # The likelihood's gradient grows as the error falls. This keeps the members' steps of one size.
        steady = (1 - summary.gain).sqrt() * torch.where(self._same_rows < 0, 1.0, _QUIET)
        self._values = scale_gradient(outputs, steady.unsqueeze(-1)) * summary.unit.unsqueeze(-1)
        self._fold_means = self._values.detach() @ self._folds.mT
        self._shown = summary.shown(self._fold_means)

        mean = mean + (self._prior.mean.to(dtype) + self._shown)
        variance = torch.addcmul(of_points, summary.share, residual.to(dtype)).clamp_min(torch.finfo(dtype).tiny)
        self._q = mean.detach(), variance.detach().expand(mean.shape)
        self._folding, self._unfolded = folding, (mean, variance.expand(mean.shape))

    def moments(self, watch: Callable[[Tensor], Tensor]) -> Moments:
        """The q to hand to the likelihood. ``watch`` passes the mean on, and notices if the model is trained on it."""
        mean, variance = self._unfolded
        q = with_site_gradients(self._members_gradient, (watch(mean), variance), (self._values,))
        mean, variance = map(self._folding.unfold, q)
        return Moments(mean, mean.new_zeros(*mean.shape, 1), variance, None)

    def _members_gradient(self, by_mean: Tensor | None, by_variance: Tensor | None) -> tuple[Tensor | None]:
        """That of each member's squared distance from the sites of the rows that are not held out from it."""
        if by_mean is None:
            return (None,)
        sites, values = Sites.from_gradients(*self._q, by_mean, by_variance), self._values.detach()
        precision = site_precision(sites)
        self._means = batch_means(sites.gradient, precision, self._shown, values, self._fold_means, self._folds)
        natural = torch.addcmul(sites.gradient, precision, self._shown)
        return ((precision.unsqueeze(-1) * values - natural.unsqueeze(-1)) * self._folds[..., 1:, :],)

    def kl(self) -> Tensor:
        """An SVGP's, plus the members' on a few of the rows."""
        prior, features = self._prior, self._split.features.detach()
        rows = spaced_rows(self._values.shape[-3], KL_ROWS, self._part.steps)
        with torch.no_grad(), without_autocast(features.device):
            features = features.unflatten(-2, (-1, prior.tasks))[..., rows, :, :].flatten(-3, -2).double()
            positions = rows + features.shape[-1] // prior.tasks
            covariance = prior.block(positions, positions) - features @ features.mT
        of_members = residual_kl(covariance, self._values[..., rows, :, :], self._summary, prior.tasks)
        return self._inducing_values.kl() + of_members.to(self._values.dtype)

    @torch.no_grad()
    def learn(self) -> None:
        """Count the step, and add what its rows and their sites have shown to the part's running means."""
        if self._means is None:
            return
        part, data, split = self._part, self._data, self._split
        part.learn_rows(data, last=False)
        part.steps.add_(1)
        part.token, rate = object(), part.cross_fit.rate
        part.cross_fit.note(self._means)
        part.region.note(data, data[..., :: 1 + data.shape[-2] // 512, :], part.landmarks, rate)
        share = (split.residual / split.variance).mean(-1).min().nan_to_num()
        part.residual_share.lerp_(share.to(part.residual_share), rate)
        part.same_rows.copy_(self._same_rows)
