"""Predictive distributions over classes, ordered classes and labels."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from .._internal.checks import as_tensor, check_fraction, match_targets
from ..distributions import Marginals
from ..distributions.outcomes import Support
from ..likelihoods import ObservationModel, targets
from .grid import Grid
from .readings import HasFamiliarity

_CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True)
class ClassificationPrediction(HasFamiliarity):
    """Each row's class probabilities, and their entropy in nats split into its two sources.

    For dense outputs the probabilities have the outputs' shape, and all else has the targets' shape.

    Attributes:
        log_probs: n×C. A Bernoulli likelihood gives two columns.
        expected_entropy: The aleatoric part: the mean entropy of p(y | f) over the posterior.
        class_dim: The dimension of ``log_probs`` that holds the classes.
        ignore_index: The label of a row or position that has none.

    Example:
        >>> ClassificationPrediction(torch.tensor([[0.5, 0.5]]).log(), torch.zeros(1)).mutual_information
        tensor([0.6931])
    """

    log_probs: Tensor
    expected_entropy: Tensor
    class_dim: int = -1
    ignore_index: int | None = None

    def to(self, device: torch.device | str) -> Self:
        """The same prediction on another device."""
        moved: dict[str, Any] = {name: getattr(self, name).to(device) for name in ("log_probs", "expected_entropy")}
        has_familiarity = vars(self).get("_familiarity") is not None
        return replace(self, **moved).with_familiarity(self.familiarity.to(device) if has_familiarity else None)

    @property
    def probs(self) -> Tensor:
        """n×C."""
        return self.log_probs.exp()

    @property
    def outcome_log_probs(self) -> Tensor:
        """The log probability of each value that a target can take, along the last dimension."""
        return self.log_probs if self.class_dim == -1 else self.log_probs.movedim(self.class_dim, -1)

    @property
    def entropy(self) -> Tensor:
        """The total uncertainty."""
        return torch.special.entr(self.outcome_log_probs.exp()).sum(-1)

    @property
    def mutual_information(self) -> Tensor:
        """The epistemic part (Eq. 17): high on inputs unlike the training data."""
        return (self.entropy - self.expected_entropy).clamp_min(0)

    def log_prob(self, y: Tensor) -> Tensor:
        """The log probability of each row's label, or the mean under a soft label. Ignored labels count 0."""
        return targets.pick(self.outcome_log_probs.nan_to_num(0, 0, -math.inf).unsqueeze(-1), self._labels(y))[..., 0]

    def outcomes(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """For the N targets that are present: N×C log probabilities, and N labels or N×C soft labels."""
        present = ClassificationPrediction.has_targets(self, y)
        return self.outcome_log_probs[present], self._labels(y)[present]

    def has_targets(self, y: Tensor) -> Tensor:
        """Which entries of `log_prob` have any target."""
        labels = self._labels(y)
        present = (labels.sum(-1) > 0 if labels.is_floating_point() else labels >= 0) & ~self.expected_entropy.isnan()
        if not present.any():
            raise ValueError("Expected at least one label, but all are ignored or missing.")
        return present

    def _labels(self, y: Tensor) -> Tensor:
        *shape, num_classes = self.outcome_log_probs.shape
        y = as_tensor("labels", y).to(self.log_probs.device)
        if y.shape == self.log_probs.shape:
            y = y.movedim(self.class_dim, -1)
        elif len(shape) > 1 and targets.squeezed(y.shape) == targets.squeezed(tuple(shape)):
            y = y.reshape(shape)
        return targets.class_shares(y, torch.Size(shape), num_classes, self.ignore_index)


@dataclass(frozen=True)
class MultiLabelPrediction(ClassificationPrediction):
    """Each label's probability of being present. All tensors are n×L, as the targets are.

    Attributes:
        label_dim: The dimension that counts the labels, or None if dense outputs have one label at each position.

    Example:
        >>> MultiLabelPrediction(torch.tensor([[0.9, 0.2]]).log(), torch.zeros(1, 2)).log_prob([[1, 0]]).exp()
        tensor([0.7200])
    """

    label_dim: int | None = -1

    @property
    def outcome_log_probs(self) -> Tensor:
        """n×L×2: absent, then present."""
        tiny = torch.finfo(self.log_probs.dtype).tiny
        return torch.stack([(-self.log_probs.expm1()).clamp_min(tiny).log(), self.log_probs], -1)

    def log_prob(self, y: Tensor) -> Tensor:
        """The log probability of each row's labels, taken as independent. Missing ones count 0."""
        log_probs = super().log_prob(y)
        return log_probs if self.label_dim is None else log_probs.sum(self.label_dim)

    def has_targets(self, y: Tensor) -> Tensor:
        present = super().has_targets(y)
        return present if self.label_dim is None else present.any(self.label_dim)

    def _labels(self, y: Tensor) -> Tensor:
        y = _like(y, self.log_probs)
        targets.check_binary(y)
        return torch.stack([1 - y, y], -1).nan_to_num(0)


class OrdinalPrediction(ClassificationPrediction):
    """Classes in an order, which therefore also have the moments and quantiles of the numbers 0 to C − 1.

    Example:
        >>> OrdinalPrediction(torch.tensor([[0.1, 0.2, 0.7]]).log(), torch.zeros(1)).mean
        tensor([1.6000])
    """

    @property
    def support(self) -> Support:
        return Support(0, self.log_probs.shape[-1] - 1, whole=True)

    @property
    def _values(self) -> Tensor:
        return torch.arange(self.log_probs.shape[-1]).to(self.log_probs)

    @property
    def mean(self) -> Tensor:
        return self.probs @ self._values

    @property
    def variance(self) -> Tensor:
        return (self.probs * (self._values - self.mean.unsqueeze(-1)).square()).sum(-1)

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    def cdf(self, y: Tensor) -> Tensor:
        """The probability of a class of at most ``y``."""
        return (self.probs * (self._values <= _like(y, self.mean).unsqueeze(-1))).sum(-1)

    def quantile(self, probability: float) -> Tensor:
        """The first class at which `cdf` reaches this probability."""
        below = self.probs.cumsum(-1)[..., :-1] < check_fraction("probability", probability)
        return below.sum(-1).to(self.log_probs).where(~self.expected_entropy.isnan(), math.nan)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The first and last of the central classes that hold at least ``level`` of the probability."""
        tail = (1 - check_fraction("level", level)) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    def targets(self, y: Tensor) -> Tensor:
        """``y`` checked, in float64 and shaped as the mean, with NaN where it is missing."""
        y = _like(y, self.mean.double())
        missing = self.mean.isnan() if self.ignore_index is None else self.mean.isnan() | (y == self.ignore_index)
        return y.masked_fill(missing, math.nan)


def _like(y: Tensor, like: Tensor) -> Tensor:
    """Checked targets in the shape of ``like``. Dense ones may lack a channel dimension of size 1."""
    y = as_tensor("targets", y)
    fits = like.dim() > 2 and targets.squeezed(y.shape) == targets.squeezed(like.shape)
    return match_targets(y.reshape(like.shape) if fits else y, like)


def integrate_classes(observations: ObservationModel, marginals: Marginals, num_samples: int) -> tuple[Tensor, Tensor]:
    """The log probabilities, n×C or for labels n×L×2, and the expected entropy of all rows at once."""
    if (share := marginals.epistemic_share) is not None:
        log_probs = observations.class_log_probs(marginals.loc[0].unsqueeze(-1)).squeeze(-1)
        if log_probs.dim() == 3:
            share = share.unsqueeze(-1)
        elif share.shape[-1] != log_probs.shape[-1]:
            share = share.mean(-1, keepdim=True)
        return log_probs, (log_probs.exp() * log_probs.clamp_min(-1e30) * (share - 1)).sum(-1)
    log_probs = observations.class_log_probs(marginals.points(num_samples))
    count, mean = log_probs.shape[-1], observations.mean_class_log_probs(marginals)
    expected_entropy = (log_probs.exp() * log_probs.clamp_min(-1e30)).sum((-2, -1)) / -count
    return log_probs.logsumexp(-1) - math.log(count) if mean is None else mean, expected_entropy


def rows_at_once(marginals: Marginals, num_samples: int) -> int:
    """As many as stay in the cache."""
    return max(1, _CHUNK_ELEMENTS // (marginals.loc.shape[-1] * num_samples))


def as_prediction(
    kind: str, log_probs: Tensor, expected_entropy: Tensor, ignore_index: int | None, grid: Grid | None = None
) -> ClassificationPrediction:
    """The prediction of this kind, from the results of `integrate_classes`."""
    if kind == "labels":  # From the smaller of the two probabilities, which has not been rounded.
        absent, present = log_probs.unbind(-1)
        fields = torch.where(absent < present, (-absent.clamp_max(-0.5).exp()).log1p(), present), expected_entropy
        if grid is None:
            return MultiLabelPrediction(*fields)
        label_dim = None if grid.dim is None else grid.dim + 1
        return MultiLabelPrediction(_labels_on(grid, fields[0]), _labels_on(grid, fields[1]), label_dim=label_dim)
    if grid is None:
        return _KINDS[kind](log_probs, expected_entropy, -1, ignore_index)
    class_dim = 1 if grid.dim == 0 and kind == "classes" else -1
    log_probs = grid.spread(log_probs).movedim(-1, class_dim)
    return _KINDS[kind](log_probs, grid.spread(expected_entropy), class_dim, ignore_index)


def _labels_on(grid: Grid, values: Tensor) -> Tensor:
    return grid.spread(values.squeeze(-1) if grid.dim is None else values, channels=True)


_KINDS = {"classes": ClassificationPrediction, "ordered": OrdinalPrediction}
