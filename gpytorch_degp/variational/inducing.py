"""The kernel's own part of q, through inducing points, and the members for what those leave out.

The prior splits exactly into f = μ + φᵀv + f⊥, with v ~ N(0, I) and f⊥ ~ GP(0, K⊥ = K − φᵀφ). This is the orthogonal
decomposition of Shi, Titsias and Mnih (arXiv:1910.10596). q(v) is an SVGP's. q(f⊥) has the mean w·h and the covariance
c·K⊥ + w²·RRᵀ, where h and R are the members' mean and root. With w = 0 and c = 1 the model is an SVGP.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..distributions.moments import Moments
from ..gp.process import Process
from ..gp.reader import Folding, Forward, PriorCovariance, PriorValues
from ..gp.whitening import Whitening, split
from .cross_fitting import Evidence, hidden_members, mean_of_hidden, member_values
from .inducing_values import InducingValues
from .locations import Locations

_GAIN = 3.0
"""A member's output of 1 stands for this many standard deviations of what the inducing points leave out."""


@dataclass(frozen=True)
class Prior:
    """The model's prior, as a call needs it.

    Attributes:
        forward: The model's.
        lead: The shape of the batch of GPs, which the rows have before their last two dimensions.
        fixed: Whether none of its parameters needs a gradient.
    """

    forward: Forward
    lead: torch.Size
    fixed: bool


class InducingPart(nn.Module):
    """What ``inducing_points=`` adds to a strategy.

    Args:
        points: m×d, with any dimensions of a batch of GPs first, or the number to choose from the data.
        learn_locations: Whether the points are trained.
        shared_covariance: Whether all outputs share one covariance of v, which many classes need to fit in memory.
    """

    def __init__(self, points: Tensor | int, *, learn_locations: bool = True, shared_covariance: bool = False) -> None:
        super().__init__()
        self.locations, self.values = Locations(points, learn_locations), InducingValues(shared_covariance)
        self.evidence, self._whitening, self.token = Evidence(), Whitening(), object()
        self.to(self.locations.start)

    @property
    def landmarks(self) -> Tensor:
        return self.locations.points.detach()

    @property
    def num_outputs(self) -> int:
        """0 until it is known."""
        return len(self.values.mean)

    @property
    def member_weight(self) -> Tensor:
        """w, for each output."""
        return self.evidence.summary()[0]

    def prepare(self, width: int | None, outputs: int | None) -> None:
        """Give the parameters their shapes, as far as those are known."""
        if width is not None:
            self.locations.check_width(width)
        if outputs is not None and self.values.mean.shape != (shape := (outputs, self.locations.start.shape[-2])):
            self.values.reset(*shape)
            self.evidence.reset(outputs)

    def place(self, points: Tensor) -> None:
        """Take other inducing points. q goes back to the prior."""
        self.locations.place(points)
        self.restart()

    def restart(self) -> None:
        """Undo all training. A frozen q stays, unless the number of points has changed."""
        outputs, count = self.num_outputs, self.locations.start.shape[-2]
        if outputs and (self.values.mean.requires_grad or self.values.mean.shape[-1] != count):
            self.values.reset(outputs, count)
        self.locations.offset.data.zero_()
        self.evidence.reset(outputs)
        self.token = object()

    def split(
        self, prior: Prior, rows: Tensor, outputs: int, *more: Tensor, precise: bool = True
    ) -> tuple[PriorValues, Tensor, Tensor, Tensor]:
        """The prior at Z, ``rows`` and any ``more``, and `split` at ``rows``."""
        points = self.locations.points
        if points.shape[:-2] not in ((), prior.lead):
            raise ValueError(
                f"Expected inducing_points of shape m×d, after the shape of any batch of GPs, {tuple(prior.lead)}, "
                f"got {tuple(points.shape)}. Flatten each point."
            )
        count, points = points.shape[-2], points.to(rows.dtype).expand(*prior.lead, -1, -1)
        values = PriorValues(prior.forward, torch.cat([points, rows, *more], -2))
        fixed = not torch.is_grad_enabled() or (prior.fixed and not points.requires_grad)
        inverse = self._whitening(values, points, fixed)
        if any(size != 1 and size != outputs for size in (inverse.shape[-3] * values.tasks, values.mean.shape[-1])):
            raise ValueError(
                f"Expected a prior with 1 or {outputs} outputs, as the members have, got "
                f"{max(inverse.shape[-3] * values.tasks, values.mean.shape[-1])}. For a batch of GPs, pass batch_shape."
            )
        if values.tasks > 1:
            self.values.join_outputs()
        own = slice(count, count + rows.shape[-2] if more else None)
        values.mean = values.mean[..., own, :]
        return values, *split(values, inverse, own, precise)

    def unit(self, lead: torch.Size) -> Tensor:
        """What a member's output of 1 stands for."""
        return _GAIN * self.evidence.leftover.sqrt().view(*lead, 1, -1)

    def process(self, prior: Prior, rows: Tensor, members: Moments, variance_scale: Tensor) -> Process:
        """q at ``rows`` (…×n×d), where the members alone give the calibrated ``members``."""
        lead, folding, outputs = prior.lead, Folding.of(rows, prior.lead), members.mean.shape[-1]
        self.prepare(rows.shape[-1], lead.numel() * outputs)
        values, features, variance, leftover = self.split(prior, folding.fold(rows), outputs)
        mean, carried = self.values(features, lead, values.tasks)
        mean = folding.unfold(mean + values.mean)
        variance, leftover, spread = (
            folding.unfold(values.by_row(part)) for part in (variance, leftover, carried.square().sum(-1))
        )
        scale, gate = variance_scale.double(), self.locations.gate(rows.double())
        weight, share, explained = (part.view(*lead, 1, -1) for part in self.evidence.summary())
        # Where the members fade, what they explain among the data is unknown again, up to the prior's variance.
        lost = (variance - spread - leftover).clamp_min(0).minimum(explained)
        own = torch.lerp(leftover + lost, share * leftover, gate.square())
        factor = gate * weight * self.unit(lead)
        return Process(
            PriorCovariance(prior.forward, lead, features.shape[-3], rows.dtype),
            rows.double(),
            mean + factor * members.mean,
            members.root * (factor / scale.sqrt()).unsqueeze(-1),
            variance.mean(-1).sqrt(),
            folding.unfold(features),
            (own / leftover).sqrt(),
            own + spread,
            scale,
            carried=folding.unfold(carried),
        )

    def leftover_share(self, prior: Prior, rows: Tensor, outputs: int) -> Tensor:
        """r(x)/k(x, x), …×n."""
        self.prepare(rows.shape[-1], None)
        folding = Folding.of(rows, prior.lead)
        values, _, variance, leftover = self.split(prior, folding.fold(rows), outputs)
        return folding.unfold(values.by_row(leftover / variance)).mean(-1)

    @torch.no_grad()
    def fit_values(
        self, prior: Prior, batches: Iterable[tuple[Tensor, Moments, Tensor, Tensor]], basis: Tensor
    ) -> None:
        """Set q(v) to its optimum for batches of rows (n×d), the members there, and targets and their noise (n×C)."""
        grams: Tensor | float = 0.0
        projections: Tensor | float = 0.0
        for rows, members, targets, noise in batches:
            self.prepare(rows.shape[-1], outputs := targets.shape[-1])
            values, features, variance, _ = self.split(prior, rows, outputs)
            factor = self.locations.gate(rows) * self.unit(prior.lead)
            hidden = hidden_members(self.locations.keys(rows), len(basis))
            known = values.mean + self.member_weight * mean_of_hidden(member_values(members, basis, factor), hidden)
            precision = (targets == targets) / noise.maximum(1e-10 * values.by_row(variance).mean(-2))
            pulls = precision * (targets - known).nan_to_num()
            if values.tasks > 1:
                precision, pulls = precision.reshape(-1, 1), pulls.reshape(-1, 1)
            elif (precision == precision[:, :1]).all():
                precision = precision[:, :1]
            grams = grams + (features * precision.T.unsqueeze(-1)).mT @ features
            projections = projections + (
                features[0].T @ pulls if len(features) == 1 else (features * pulls.T.unsqueeze(-1)).sum(-2).T
            )
        if not isinstance(grams, Tensor) or not isinstance(projections, Tensor):
            raise ValueError("Expected at least one batch of rows to fit the inducing values to, got none.")
        self.values.solve(grams, projections)
        self.token = object()

    def _load_from_state_dict(self, *args: object, **kwargs: object) -> None:
        self.token, self._whitening = object(), Whitening()
        super()._load_from_state_dict(*args, **kwargs)  # type: ignore[arg-type]
