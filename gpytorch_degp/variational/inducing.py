"""q with inducing points: an SVGP, and the members for what its points leave out.

The prior splits exactly into f = μ + φᵀv + f⊥, with v ~ N(0, I) and f⊥ ~ GP(0, K⊥ = K − φᵀφ). This is the orthogonal
decomposition of Shi, Titsias and Mnih (arXiv:1910.10596). q(v) is an SVGP's. q(f⊥) has the mean w·h and the covariance
c·K⊥ + w²·RRᵀ, where h and R are the members' mean and root. With w = 0 and c = 1 the model is an SVGP. A member is its
network less a share γ of the SVGP's centred mean, so at γ = 0 it fits the SVGP's residuals, and at γ = 1 it fits f.
"""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from gpytorch.variational import _VariationalDistribution
from torch import Tensor

from .._internal.memo import Memo
from .._internal.modes import without_autocast
from .._internal.settings import StoresSettings
from .._internal.state import assign
from ..distributions.moments import Moments
from ..ensembles import BaseEnsemble
from ..gp.process import Process
from ..gp.reader import Folding, PriorCovariance, PriorValues
from ..gp.solver import WeightSolver
from ..gp.whitening import Split, inverse_factor
from . import inducing_values
from .cross_fitting import CrossFit, Summary, row_keys
from .inducing_points import check_memory, check_width, choose_points
from .inducing_values import InducingValues
from .part_data import Observed
from .prior_part import Prior
from .region import Region


class Sparse(Protocol):
    """What holds Z and q(v). That is the strategy, so that they have the names that they have in GPyTorch."""

    ensemble: BaseEnsemble
    inducing_points: Tensor
    _variational_distribution: _VariationalDistribution
    max_measurement_size: int
    prior_inputs: Any


class InducingPart(StoresSettings):
    """The `PriorPart` of a strategy with inducing points.

    Args:
        sparse: The strategy.
        chooses: Whether the points are to come from the data.
        resizes: Whether q(v) is the default one, whose shape follows the outputs.
        shared: Whether its outputs share one covariance.
        jitter: An absolute one for K(Z, Z), or 0 for a relative one.

    Attributes:
        vacant: How many points have yet to be chosen. Until then they repeat the others.
        scaled: Whether the region's scaling has been set.
        residual_share: A running mean of r(x)/k(x, x), for the output where it is least.
        same_rows: While every step has had the same rows, a checksum of them. After that, −1.
        members_kl: The members' KL, as it was last taken.
    """

    _adopted_settings = ("jitter",)
    sparse: Sparse
    vacant: Tensor
    scaled: Tensor
    residual_share: Tensor
    same_rows: Tensor
    members_kl: Tensor

    def __init__(self, sparse: Sparse, *, chooses: bool, resizes: bool, shared: bool, jitter: float) -> None:
        super().__init__()
        object.__setattr__(self, "sparse", sparse)  # As a submodule it would make a cycle.
        self.chooses, self.resizes, self.shared, self.jitter = chooses, resizes, shared, jitter
        self.region, self.cross_fit = Region(), CrossFit()
        for name in ("vacant", "scaled", "residual_share", "same_rows", "members_kl"):
            self.register_buffer(name, torch.zeros(()))
        self.to(sparse.inducing_points)
        self.restart()

    @property
    def landmarks(self) -> Tensor:
        return self.sparse.inducing_points.detach()

    @property
    def num_outputs(self) -> int:
        return len(self.cross_fit.means)

    @property
    def member_weight(self) -> Tensor:
        """w, for each output."""
        return self.cross_fit.summary[0].clone()

    @property
    def steps(self) -> Tensor:
        return self.cross_fit.steps

    @property
    def is_silent(self) -> bool:
        """Whether the members are known to have no weight in any output."""
        return self.num_outputs > 0 and not self.cross_fit.summary[0].any()

    def forget(self) -> None:
        """Drop what was computed from the weights, and end the functions that were drawn from them."""
        self.token = object()
        self.clear_cache()

    def clear_cache(self) -> None:
        self._inverse: Memo[Tensor] = Memo()
        self._values: Memo[InducingValues] = Memo()

    def restart(self) -> None:
        """Forget what training has shown of the rows and the members."""
        count, width = self.landmarks.shape[-2:]
        self.region.reset(width)
        self.cross_fit.reset(self.num_outputs)
        self.vacant.fill_(count * self.chooses)
        for state in (self.scaled, self.residual_share, self.same_rows, self.members_kl):
            state.zero_()
        self.forget()

    def settle_width(self, width: int) -> None:
        """Points that are to be chosen get their width once it is known."""
        if not self.landmarks.shape[-1]:
            assign(self.sparse, inducing_points=torch.zeros(len(self.landmarks), width))
            self.region.reset(width)
        check_width(self.sparse.inducing_points, width)

    def settle_outputs(self, lead: torch.Size, outputs: int, tasks: int = 1) -> None:
        """Give q(v) and the members' summary their shapes, for ``outputs`` in each GP of a batch."""
        distribution, size = self.sparse._variational_distribution, self.sparse.inducing_points.shape[-2] * tasks
        if self.num_outputs != (total := lead.numel() * outputs):
            self.cross_fit.reset(total)
        held, wanted = distribution.batch_shape.numel(), total // tasks
        if distribution.num_inducing_points == size and (held == wanted or (lead and not self.resizes)):
            return
        if not self.resizes:
            raise ValueError(
                f"Expected a variational distribution over {size} values for each of {wanted} output(s), got one over "
                f"{distribution.num_inducing_points} with batch_shape {tuple(distribution.batch_shape)}. Give it the "
                "number of inducing points, and a batch_shape with one entry for each of the members' outputs."
            )
        check_memory(size, 1 if self.shared else wanted, self.sparse.max_measurement_size)
        inducing_values.resize(distribution, lead or torch.Size([wanted] * (wanted > 1)), size, self.shared)

    def filled(self, rows: Tensor, *, last: bool) -> tuple[Tensor, int]:
        """Z with vacant points chosen from …×n×d ``rows``, and how many stay vacant for later rows to fill."""
        rows, points, vacant = rows.detach().flatten(0, -2), self.landmarks, int(self.vacant)
        found = choose_points(rows, vacant if last else min(vacant, len(rows))).to(points)
        found = torch.cat([points[: len(points) - vacant], found])
        return found[torch.arange(len(points), device=points.device) % len(found)], len(points) - len(found)

    def scaling_of(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The columns' centres and spreads: the region's, or until it has any, those of these rows and given points."""
        if self.scaled > 0:
            return self.region.center, self.region.spread
        rows = rows.detach().flatten(0, -2)
        return Region.scaling_of(rows if self.vacant else torch.cat([rows, self.landmarks.flatten(0, -2).to(rows)]))

    def keys(self, rows: Tensor, data: Tensor) -> Tensor:
        """A whole number for each row, which decides its fold. ``data`` are training rows."""
        center, spread = self.scaling_of(data)
        return row_keys((rows.detach().double() - center) / spread)

    @torch.no_grad()
    def learn_rows(self, rows: Tensor, *, last: bool) -> None:
        """Take the scaling and any vacant points from these training rows."""
        if self.scaled == 0:
            center, spread = self.scaling_of(rows)
            self.region.assign(center=center, spread=spread)
            self.scaled.fill_(1)
        if self.vacant > 0:
            points, vacant = self.filled(rows, last=last)
            self.sparse.inducing_points.data.copy_(points)
            self.vacant.fill_(vacant)

    @torch.no_grad()
    def replace(self, points: Tensor | None, mean: Tensor, root: Tensor) -> None:
        """Take this q(v) (C×m and G×m×m), and these points, if any are given."""
        if points is not None:
            if points.shape[-1] != self.landmarks.shape[-1]:
                self.region.reset(points.shape[-1])
            assign(self.sparse, inducing_points=points)
            self.chooses = False
            self.vacant.zero_()
        self.settle_outputs(torch.Size(), len(mean))
        inducing_values.write(self.sparse._variational_distribution, mean, root)
        self.forget()

    def values(self, lead: torch.Size, dtype: torch.dtype) -> InducingValues:
        distribution = self.sparse._variational_distribution
        sources = [*distribution.parameters(), torch.empty(*lead, 0, dtype=dtype, device="cpu")]
        return self._values(lambda: InducingValues.of(distribution, lead).to(dtype), sources)

    def split(
        self, prior: Prior, rows: Tensor, outputs: int, points: Tensor | None = None, *, precise: bool = True
    ) -> tuple[PriorValues, Split]:
        """The prior at Z followed by ``lead``×n×d ``rows``, with its mean at the rows alone, and its split there."""
        self.settle_width(rows.shape[-1])
        points = self.sparse.inducing_points if points is None else points
        count = points.shape[-2]
        values = PriorValues(prior.forward, torch.cat([points.to(rows.dtype).expand(*prior.lead, -1, -1), rows], -2))

        inverse = self._inverse_factor(values, slice(count), bool(prior.trainable) or points.requires_grad)
        sizes = inverse.shape[-3] * values.tasks, values.mean.shape[-1]
        if any(size != 1 and size != outputs for size in sizes):
            raise ValueError(
                f"Expected a prior with 1 or {outputs} outputs, as the members have, got {max(sizes)}. For a batch of "
                "GPs, pass batch_shape."
            )
        self.settle_outputs(prior.lead, outputs, values.tasks)
        values.mean = values.mean[..., count:, :]
        return values, Split.of(values, inverse, self.jitter, precise)

    def _inverse_factor(self, values: PriorValues, points: slice, trains: bool) -> Tensor:
        def compute() -> Tensor:
            return inverse_factor(values.block(points, points), self.jitter, values.tasks)

        if (trains and torch.is_grad_enabled() and not torch.compiler.is_exporting()) or not (
            sources := values.sources(points)
        ):
            return compute()
        with torch.no_grad():  # The rows beside the points may need a gradient, which this factor does not affect.
            return self._inverse(compute, sources)

    def process(self, prior: Prior, rows: Tensor, members: Moments, variance_scale: Tensor) -> Process:
        lead, folding = prior.lead, Folding.of(rows, prior.lead)
        with without_autocast(rows.device):
            values, split = self.split(prior, folding.fold(rows), members.mean.shape[-1])
        mean, carried = self.values(lead, torch.float64).project(split.features)
        mean, variance, residual, of_points = (
            folding.unfold(values.by_row(part))
            for part in (mean, split.variance, split.residual, carried.square().sum(-1))
        )
        summary, scale = self.cross_fit.summary_for(lead, torch.float64), variance_scale.double()
        gate = self.region.gate(precise_rows := rows.double(), self.sparse.inducing_points)
        # Where the members fade, what they explain among the data is unknown again, up to the prior's variance.
        lost = (variance - of_points - residual).clamp_min(0).minimum(summary.explained)
        own = torch.lerp(residual + lost, summary.share * residual, gate.square() * self._known(rows, summary))
        factor, taken = gate * (summary.weight * summary.unit), gate * (summary.weight * summary.takeover)
        return Process(
            PriorCovariance(prior.forward, lead, split.features.shape[-3], rows.dtype),
            precise_rows,
            torch.lerp(folding.unfold(values.mean) + mean, summary.level, taken) + factor * members.mean,
            members.root * (factor * (summary.spread / scale.sqrt())).unsqueeze(-1),
            variance.mean(-1).sqrt(),
            folding.unfold(split.features),
            (own / residual).sqrt(),
            own + of_points,
            scale,
            carried=folding.unfold(carried),
        )

    def _known(self, rows: Tensor, summary: Summary) -> Tensor | float:
        """The share of what the members explain that is still known in a gap between the training rows.

        As the gap widens to the points' spacing, the error grows by a power law from theirs to the SVGP's.
        """
        sparse = self.sparse
        if sparse.prior_inputs is not None or (gap := sparse.ensemble.gap(rows, self.landmarks.shape[-2])) is None:
            return 1.0
        left = (1 - summary.gain).clamp(1e-6, 1 - 1e-6)
        return (1 - left ** (1 - gap.double())) / (1 - left)

    def members_mean(self, prior: Prior, rows: Tensor, members: Moments) -> Tensor:
        """w·h at …×n×d rows, …×n×C."""
        folding, dtype = Folding.of(rows, prior.lead), members.mean.dtype
        values, split = self.split(prior, folding.fold(rows), members.mean.shape[-1])
        term = values.by_row(self.values(prior.lead, torch.float64).project(split.features)[0])
        term = folding.unfold(values.mean + term)
        summary, gate = self.cross_fit.summary_for(prior.lead, dtype), self.region.gate(rows, self.landmarks)
        return gate * summary.weight * summary.values(members.mean.unsqueeze(-1), term.to(dtype)).squeeze(-1)

    def residual_ratio(self, prior: Prior, rows: Tensor, outputs: int) -> Tensor:
        """r(x)/k(x, x), …×n."""
        folding = Folding.of(rows, prior.lead)
        values, split = self.split(prior, folding.fold(rows), outputs)
        return folding.unfold(values.by_row(split.residual / split.variance)).mean(-1)

    @torch.no_grad()
    def solve(self, prior: Prior, batches: Iterable[Observed]) -> None:
        """Set q(v) to its optimum under Gaussian noise, beside the members' mean as training sees it."""
        gram: Any = None
        projection: Any = None
        for rows, outputs, targets, noise, row_ids in batches:
            self.settle_width(rows.shape[-1])
            self.learn_rows(rows, last=True)
            values, (features, variance, _) = self.split(prior, rows, targets.shape[-1])
            summary = self.cross_fit.summary_for(prior.lead, outputs.dtype)
            folds = self.cross_fit.folds_of(
                self.keys(rows, rows) if row_ids is None else row_ids, outputs.shape[-1]
            ).to(outputs)
            term = values.by_row(self.values(prior.lead, features.dtype).project(features)[0])
            of_members = summary.shown(summary.values(outputs, values.mean + term) @ folds.mT)
            precision = (targets == targets) / noise.maximum(1e-10 * values.by_row(variance).mean(-2))
            weighted = precision * (targets - values.mean - of_members).nan_to_num()
            if values.tasks > 1:
                precision, weighted = precision.reshape(-1, 1), weighted.reshape(-1, 1)
            elif (precision == precision[:, :1]).all():
                precision = precision[:, :1]
            more = (features * precision.T.unsqueeze(-1)).mT @ features, features.mT @ weighted.T.unsqueeze(-1)
            gram, projection = more if gram is None else (gram + more[0], projection + more[1])
        if gram is None:
            raise ValueError("Expected at least one batch of rows to fit the inducing values to, got none.")
        solver = WeightSolver(gram, projection)
        shared = WeightSolver(gram.mean(0, keepdim=True), projection[:1]) if self.shared else solver
        inducing_values.write(self.sparse._variational_distribution, solver.mean, shared.covariance_cholesky)
        self.forget()
