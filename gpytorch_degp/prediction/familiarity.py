"""How ordinary a row is, as a conformal p-value of its novelty and of any other scores.

`Familiarity` works on vectors, which come from a table's columns or from a model's `readings`. Of the training rows
only `cluster_means` are kept.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .._internal.state import Float64State
from ..data.clusters import MIN_CLUSTER_SIZE, cluster_means, clusters
from ..data.sampling import sample_rows
from ..gp.solver import DenseSolver

_MAX_ORDINARY = 1000  # Enough to place the 5% threshold within a point.
_FOLDS = 10  # Fewer would leave each fold's clusters sparser than the final ones, and new rows too familiar.
_TIE = 1e-6  # Scores this close are ties, so that a row's result does not depend on the batch that it came in.
_NOISE, _DIRECTIONS, _SHRINKAGE = 0.003, 32, 0.2


class Novelty(Float64State):
    """A GP's variance given the means of clusters of rows, from about 0 at those means to 1 far away.

    The kernel is 1 / (1 + ‖x − x′‖² / ℓ²), a mixture of RBF kernels of all lengthscales, where ℓ is the rows' spread.
    The directions in which rows vary most within a cluster count less, as in Mahalanobis' distance. So the variance
    rises both in gaps between rows and where inputs that go together do not.

    Attributes:
        directions: V, such that I − VVᵀ shrinks those directions.
        centers: The clusters' means, `scaled`.
        explained: U, such that the variance is 1 − ‖k(x, centers)·U‖².
    """

    center: Tensor
    directions: Tensor
    length: Tensor
    centers: Tensor
    explained: Tensor

    def __init__(self) -> None:
        super().__init__("center", "directions", "length", "centers", "explained")

    def fit(self, rows: Tensor, max_centers: int) -> Self:
        rows = rows[sample_rows(len(rows), MIN_CLUSTER_SIZE * max_centers)].double()
        means, numbers = cluster_means(rows, max_centers), clusters(rows, max_centers)
        self.center, self.length = means.mean(0), rows.new_ones(())
        self.directions = _damped_directions(rows - means[numbers.to(rows.device)])
        spread = self.scaled(rows).square().sum(1).mean().sqrt()
        self.length = spread.where(spread > 1e-12 * self.center.norm(), 1.0)
        self.centers = self.scaled(means)
        covariance = 1 / (1 + _squared_distances(self.centers, self.centers))
        solver = DenseSolver(covariance, rows.new_zeros(len(means), 1), _NOISE)
        self.explained = solver.whiten(rows.new_ones(len(means)).diag()).T.contiguous()
        return self

    def scaled(self, rows: Tensor) -> Tensor:
        """The rows in the kernel's coordinates, in which ℓ is 1."""
        rows = (rows.double() - self.center) / self.length
        return rows - rows @ self.directions @ self.directions.T

    def forward(self, rows: Tensor) -> Tensor:
        """The variance at each of …×d rows."""
        return self.scores(rows)[0]

    def scores(self, rows: Tensor, undamping: Tensor | None = None) -> list[Tensor]:
        """The variance, and with the `undamping` also the plain squared distance to the nearest cluster's mean."""
        scaled = self.scaled(rows)
        squares = _squared_distances(scaled, self.centers)
        found = [1 - ((1 + squares).reciprocal() @ self.explained).square().sum(-1)]
        if undamping is not None:
            found.append((squares + _squared_distances(scaled @ undamping, self.centers @ undamping)).amin(-1))
        return found

    def undamping(self) -> Tensor:
        """W, such that a difference z of `scaled` rows had the squared length ‖z‖² + ‖zW‖² before it was shrunk."""
        shrinkage = self.directions.square().sum(0)
        return self.directions * (2 - shrinkage).sqrt() / (1 - shrinkage)


def _squared_distances(x1: Tensor, x2: Tensor) -> Tensor:
    return (F.linear(x1, -2 * x2, x2.square().sum(-1)) + x1.square().sum(-1, keepdim=True)).clamp_min(0)


def _damped_directions(residuals: Tensor) -> Tensor:
    """V, such that I − VVᵀ is proportional to (Σ + cI)^(−½) along the main axes of the residuals' covariance Σ."""
    (count, width), total = residuals.shape, residuals.square().sum()
    if count < MIN_CLUSTER_SIZE or total == 0:
        return residuals.new_zeros(width, 1)
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(width, min(width, _DIRECTIONS), generator=generator, device="cpu").to(residuals)
    for _ in range(3):  # Subspace iteration, as a table can have thousands of columns.
        basis = torch.linalg.qr(residuals.T @ (residuals @ basis)).Q
    projected = residuals @ basis
    variances, axes = torch.linalg.eigh(projected.T @ projected)
    others = width - len(variances)
    least, floor = (total - variances.sum()) / others if others else variances[0], _SHRINKAGE * total / width
    return basis @ axes * (1 - ((least + floor) / (variances + floor)).sqrt()).clamp_min(0).sqrt()


class Familiarity(Float64State):
    """The share of ordinary rows that are at least as unusual as a row: (1 + their count) / (1 + n), in (0, 1].

    Rejecting under 0.05 loses at most about 5% of rows that are exchangeable with the ordinary ones. A row's scores are
    its `Novelty` and any others that grow as it gets more unusual. Fisher's statistic, −Σ log p, joins them, and is
    ranked in the same way. A new module loads any fitted one's state dict.

    Attributes:
        scores: The ordinary rows' scores, K×n, each in ascending order. The novelty comes first.
        joint: Their n joined scores, in ascending order.
        undamping: The novelty's, if the plain distance to the nearest cluster's mean is the second score.
        weights: Of the K scores in Fisher's statistic, if they differ.

    Example:
        >>> familiarity = Familiarity().fit(torch.randn(200, 2))
        >>> familiarity(torch.tensor([[0.0, 0.0], [9.0, 9.0]])) < 0.05
        tensor([False,  True])
    """

    scores: Tensor
    joint: Tensor
    undamping: Tensor | None
    weights: Tensor | None

    def __init__(self) -> None:
        super().__init__("scores", "joint", "undamping", "weights")
        self.novelty = Novelty()

    @torch.no_grad()
    def fit(
        self,
        rows: Tensor | None,
        extra: Tensor | None = None,
        held_out: Tensor | None = None,
        max_centers: int = 256,
        *,
        nearest: bool = False,
        weights: Sequence[float] = (),
    ) -> Self:
        """Learn what is ordinary.

        Args:
            rows: The training rows, n×d, or None to go by ``extra`` alone.
            extra: Further scores, K for each ordinary row.
            held_out: The ordinary rows, in a form that `forward` takes. By default they are the training rows, each
                scored against the clusters of other rows.
            max_centers: The most cluster means to keep. The time to score a row grows with its square.
            nearest: Whether the distance to the nearest of those means is a score too. It finds what lies between
                clusters, where the novelty is low.
            weights: Of the last scores, if not 1.
        """
        if rows is not None:
            self.novelty.fit(rows, max_centers)
        self.undamping = self.novelty.undamping() if nearest and rows is not None else None
        if rows is None or held_out is not None:
            scores = self._scores(held_out, extra)
        else:
            scored, novelty = _cross_fitted_novelty(rows, max_centers, nearest)
            scores = torch.column_stack([novelty, *([] if extra is None else [extra[scored].double()])]).T
        if scores.isnan().any():
            raise ValueError("Expected the ordinary rows and their scores to have no NaN.")
        scores = scores[:, sample_rows(scores.shape[1], _MAX_ORDINARY)]
        self.weights = scores.new_tensor([1] * (len(scores) - len(weights)) + [*weights]) if weights else None
        self.scores = scores.sort(1).values.contiguous()
        self.joint = self._fisher(scores, 0).sort().values  # Each of these rows already counts itself.
        return self

    def forward(self, rows: Tensor | None, extra: Tensor | None = None) -> Tensor:
        """The p-values of n rows with their n×K ``extra`` scores. A NaN is more unusual than any ordinary row.

        ``rows`` are n×d, or n×V×d for V versions of each, of which the least novel counts.
        """
        if self.scores is None:
            raise RuntimeError("Expected ordinary rows to compare with. Call fit first.")
        scores = self._scores(rows, extra)
        if len(scores) != len(self.scores):
            raise ValueError(f"Expected {len(self.scores)} score(s) for each row, as in fit, got {len(scores)}.")
        joint = self._fisher(torch.where(scores.isnan(), math.inf, scores), 0.5)  # Between two of their ranks.
        return (1 + _count_at_least(self.joint[None], joint[None])[0]) / (1 + len(self.joint))

    def _scores(self, rows: Tensor | None, extra: Tensor | None) -> Tensor:
        """K×n."""
        columns = [] if extra is None else [extra.double()]
        if rows is not None:
            own = self.novelty.scores(rows, self.undamping)
            columns[:0] = [score if score.dim() == 1 else score.amin(1) for score in own]
        return torch.column_stack(columns).T

    def _fisher(self, scores: Tensor, own: float) -> Tensor:
        counts = own + _count_at_least(self.scores, scores)
        terms = -(counts / (1 + self.scores.shape[1])).log()
        return (terms if self.weights is None else terms * self.weights.unsqueeze(-1)).sum(0)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for module, start in ((self, prefix), (self.novelty, f"{prefix}novelty.")):
            for name in module._buffers:
                stored = state_dict.get(start + name)
                module._buffers[name] = None if stored is None else torch.empty_like(stored, dtype=torch.float64)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _cross_fitted_novelty(rows: Tensor, max_centers: int, nearest: bool) -> tuple[Tensor, Tensor]:
    """Some rows' positions, and each one's scores without its fold. A row's own cluster would look too near."""
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
    size, scored, novelty = min(math.ceil(len(rows) / _FOLDS), _MAX_ORDINARY), [], []
    for start in range(0, min(len(rows), _MAX_ORDINARY), size):
        fold, others = order[start : start + size], torch.cat([order[:start], order[start + size :]])
        scored.append(fold)
        own = Novelty().fit(rows[others if len(others) else fold], max_centers)
        novelty.append(torch.stack(own.scores(rows[fold], own.undamping() if nearest else None), 1))
    return torch.cat(scored), torch.cat(novelty)


def _count_at_least(ascending: Tensor, values: Tensor) -> Tensor:
    """For each of K×m values, how many of its n ``ascending`` ones (K×n) are at least as large."""
    values, count = values * (1 - _TIE * values.sign()), ascending.shape[1]
    search = _search_by_blocks if torch.compiler.is_exporting() else torch.searchsorted
    return (count - search(ascending, values.contiguous())).double()


def _search_by_blocks(ascending: Tensor, values: Tensor) -> Tensor:
    """`torch.searchsorted`, which ONNX lacks, in 2√n comparisons: the block, and then the place within it."""
    size, values = math.isqrt(ascending.shape[1]) + 1, values.unsqueeze(-1)
    blocks = F.pad(ascending, (0, size**2 - ascending.shape[1]), value=math.inf).unflatten(1, (size, size))
    block = (blocks[:, None, 1:, 0] < values).sum(-1)
    starts = size * torch.arange(len(blocks), device=blocks.device).unsqueeze(-1)
    return size * block + (F.embedding(starts + block, blocks.flatten(0, 1)) < values).sum(-1)
