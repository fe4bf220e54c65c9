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
from .cross_fitting import batch_means, damped_precision, site_precision
from .inducing import InducingPart
from .prior_part import Prior
from .residual_kl import KL_ROWS, residual_kl

_CLEAR_RESIDUAL = 1e-3
"""If r(x)/k(x, x) is above this, float32 can resolve it, and a step spares the time of float64."""
_QUIET = 1e-2
"""The factor on the members' gradient while every step has had the same rows. Adam ignores it. A line search, which
needs the loss's own gradient, then leaves the members where they are and fits the SVGP."""
_MOST_NOISE = 30.0
"""What the members explain is noise to the SVGP only up to this multiple of the variance that its points leave out.
The rest is the SVGP's own to fit. Otherwise one that a bad step has thrown off would lose its gradient, and stay so."""
_WARM_UP, _INTERVAL = 48, 4
"""After so many steps, a CPU takes the members' KL and the running means at only one step in so many. They are small
tensors, which cost it their overhead. A GPU can replay all its steps from one graph only if they are alike."""


class InducingStep:
    """One call in training mode. It changes nothing until `learn` is called, after its backward pass.

    Args:
        part: The strategy's.
        prior: The model's.
        rows: What it reads, …×n×d.
        outputs: The members' ``cross_fitted`` ones there, …×n×C×M or …×n×C×2M.
        num_rows: How many of the rows are data. Any others are extra measurement points.
        row_ids: Whole numbers that say which rows these are. By default a row is known by its values.
    """

    def __init__(
        self, part: InducingPart, prior: Prior, rows: Tensor, outputs: Tensor, num_rows: int, row_ids: Tensor | None
    ) -> None:
        self._part, self._data = part, rows.detach()[..., :num_rows, :]
        self._folding, lead, dtype = Folding.of(rows, prior.lead), prior.lead, outputs.dtype
        rows, outputs = self._folding.fold(rows), self._folding.fold(outputs, -3)
        self._interval = _INTERVAL if rows.is_cpu and part.steps >= _WARM_UP else 1
        self._is_full = self._interval == 1 or int(part.steps) % _INTERVAL == 0
        first = self._interval == 1 and bool(part.steps == 0)
        self._means: Tensor | None = None
        self._members_kl = part.members_kl

        # The inducing-point term, as in an SVGP.
        part.settle_width(rows.shape[-1])
        points = part.sparse.inducing_points
        if first and part.vacant > 0:
            points = points + (part.filled(self._data, last=False)[0] - points.detach())
        precise = not part.residual_share > _CLEAR_RESIDUAL
        self._prior, self._split = part.split(prior, rows, outputs.shape[-2], points, precise=precise)
        self._inducing_values = part.values(lead, dtype)
        mean, carried = self._inducing_values.project(self._split.features.to(dtype))
        mean, of_points, residual = map(self._prior.by_row, (mean, squared_norm(carried), self._split.residual))
        self._svgp_mean, self._residual = mean + self._prior.mean.to(dtype), residual.to(dtype)

        # The members' term. Its mean leans on the members from which each row is held out.
        self._summary = summary = part.cross_fit.summary_for(lead, dtype)
        self._prior_variance = self._prior.by_row(self._split.variance.detach()).mean(-2, keepdim=True).to(dtype)
        if first:
            self._summary = summary = summary._replace(unit=self._prior_variance.sqrt().expand_as(summary.unit))
        keys = part.keys(rows, self._data) if row_ids is None else row_ids
        self._folds = part.cross_fit.folds_of(keys, num_members := part.sparse.ensemble.num_members).to(dtype)
        # The likelihood's gradient grows as the error falls. This factor keeps the members' steps of one size.
        self._steady, self._same_rows = (1 - summary.gain).sqrt(), part.same_rows
        if part.same_rows >= 0:
            checksum = keys.sum() % 65_521
            self._same_rows = checksum if first else checksum.where(part.same_rows == checksum, -1)
            self._steady = self._steady * torch.where(self._same_rows < 0, 1.0, _QUIET)
        self._outputs, self._term = outputs, self._svgp_mean.detach()
        self._values = summary.values(outputs.detach()[..., :num_members], self._term)
        self._fold_means = self._values @ self._folds.mT
        self._shown = summary.shown(self._fold_means)

        # Where the members stand in for the term, its variance is no error for the noise to cover.
        of_points = of_points - summary.weight * summary.takeover * of_points.detach()
        variance = torch.addcmul(of_points, summary.share, self._residual).clamp_min(torch.finfo(dtype).tiny)
        self._mean = self._term + self._shown
        self._variance = variance.expand_as(self._mean)

    def moments(self, watch: Callable[[Tensor], Tensor]) -> Moments:
        """The q to hand to the likelihood. ``watch`` passes the mean on, and notices if the model is trained on it."""
        trained = self._outputs, self._svgp_mean, self._residual
        q = with_site_gradients(self._gradients, (watch(self._mean), self._variance), trained)
        mean, variance = map(self._folding.unfold, q)
        return Moments(mean, mean.new_zeros(*mean.shape, 1), variance, None)

    def _gradients(self, by_mean: Tensor | None, by_variance: Tensor | None) -> tuple[Tensor | None, ...]:
        """Those of two surrogate losses, which are squared distances from the sites.

        Each member has its own, on the rows that are not held out from it. The inducing-point term has that of an SVGP
        without members, whose noise is its own residuals. So it goes on describing f, as it has to where they fade.
        """
        if by_mean is None:
            return None, None, None
        sites = Sites.from_gradients(self._mean.detach(), self._variance.detach(), by_mean, by_variance, averaged=True)
        curvature, summary, values = site_precision(sites), self._summary, self._values
        precision = damped_precision(sites, curvature, self._prior_variance)
        if self._is_full:
            term = self._term - summary.level.where(summary.takeover > 0, self._term.mean(-2, keepdim=True))
            self._means = batch_means(
                sites.gradient, precision, self._shown, term, values, self._fold_means, self._folds
            )
        natural = torch.addcmul(sites.gradient, precision, self._shown)  # The precision times the SVGP's residual.
        each = (precision.unsqueeze(-1) * values - natural.unsqueeze(-1)) * (summary.unit * self._steady).unsqueeze(-1)
        by_outputs = each * self._folds[..., 1:, :]
        if self._outputs.shape[-1] > values.shape[-1]:
            by_outputs = torch.cat([by_outputs, each * self._folds[..., :1, :]], -1)
        # To that SVGP, what the members explain is noise. The floor serves a loss that is not a mean over the rows.
        factor = (1 + self._data.shape[-2] * curvature * summary.explained).reciprocal().maximum(1 - summary.gain)
        most = _MOST_NOISE * self._residual.detach().mean(-2, keepdim=True)
        factor = factor / torch.lerp(factor, torch.ones_like(factor), most / summary.explained.maximum(most))
        by_residual = (factor - summary.share).clamp_min(0) * curvature / 2  # The loss itself gives the share c.
        return by_outputs, -factor * natural, by_residual.sum_to_size(self._residual.shape)

    def kl(self) -> Tensor:
        """An SVGP's, plus the members' on a few of the rows. Between the steps that take the latter, its last value."""
        of_points = self._inducing_values.kl()
        if not self._is_full:
            return of_points + self._members_kl.to(of_points.dtype)
        prior, summary, (count, _, num_members) = self._prior, self._summary, self._values.shape[-3:]
        size, steps = min(count, KL_ROWS), self._part.steps
        # Evenly spaced rows, which move on from one step to the next.
        rows = torch.arange(0, size * count, count, device=steps.device) // size + steps.long() // self._interval
        rows = rows % count
        with torch.no_grad(), without_autocast(steps.device):
            features = self._split.features.unflatten(-2, (-1, prior.tasks))[..., rows, :, :].flatten(-3, -2).double()
            positions = rows + features.shape[-1] // prior.tasks
            covariance = prior.block(positions, positions) - features @ features.mT
        outputs = scale_gradient(self._outputs[..., rows, :, :num_members], (self._interval * self._steady)[..., None])
        of_members = residual_kl(covariance, summary.values(outputs, self._term[..., rows, :]), summary, prior.tasks)
        self._members_kl = of_members.detach().mean()
        return of_points + of_members.to(of_points.dtype)

    @torch.no_grad()
    def learn(self) -> None:
        """Count the step, and add what its rows and their sites have shown to the part's running means."""
        part, data, split = self._part, self._data, self._split
        if self._is_full and self._means is None:  # The loss has not read the mean.
            return
        part.token = object()
        part.steps.add_(1)
        part.same_rows.copy_(self._same_rows)
        if self._means is None:
            return
        part.learn_rows(data, last=False)
        residual, level = (each.mean(-2).expand(self._means.shape[:-1]) for each in (self._residual, self._term))
        rate = part.cross_fit.note(self._means, residual, level, self._interval, self._same_rows >= 0)
        part.region.note(data, some := data[..., :: 1 + data.shape[-2] // 512, :], part.landmarks, rate)
        if part.sparse.prior_inputs is None:
            part.sparse.ensemble.note_rows(some)
        share = (split.residual / split.variance).mean(-1).min().nan_to_num()
        part.residual_share.lerp_(share.to(part.residual_share), rate)
        part.members_kl.copy_(self._members_kl.nan_to_num())
