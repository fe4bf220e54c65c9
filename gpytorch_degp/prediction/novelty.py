"""How much of a prior the training rows leave unexplained at a row."""

import math
from typing import Any, Self

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._internal.state import Float64State
from ..data.sampling import sample_rows
from ..gp.regression import Basis, Regression

_MAX_ROWS, _NOISE = 4096, 0.003
_LENGTH = 2.0  # In units of the rows' root mean squared distance from their centre.
_WAVES = 64


class Novelty(Float64State):
    """A GP's variance given the training rows, from 0 among them to 1 far away. It needs no targets.

    The kernel is 1 / (1 + ‖x − x′‖² / ℓ²), a mixture of RBF kernels of all lengthscales. So the variance rises both in
    gaps between rows and where inputs that go together do not. All inputs count alike, since a kernel that has learned
    to ignore one cannot see it go wrong.

    Args:
        max_rows: The most rows to store. The time to score a row grows with its square.
        keep_rows: If False, draws from a normal with the rows' mean and covariance are stored in their place.

    Example:
        >>> novelty = Novelty()
        >>> left_out = novelty.fit(torch.randn(100, 2))
        >>> bool(novelty(torch.full((1, 2), 9.0)) > left_out.max())
        True
    """

    center: Tensor
    length: Tensor
    rows: Tensor
    explained: Tensor

    def __init__(self, max_rows: int = 512, *, keep_rows: bool = True) -> None:
        super().__init__("center", "length", "rows", "explained")
        self.max_rows, self.keep_rows = max_rows, keep_rows

    @property
    def is_fitted(self) -> bool:
        return self.rows is not None

    @torch.no_grad()
    def fit(self, rows: Tensor) -> Tensor:
        """Condition on the rows, n×d. Returns the variance at those that are `scored`, each given the others alone."""
        scored, rows = self._scored(len(rows)), rows[sample_rows(len(rows), _MAX_ROWS)].double()
        self.center, spread = rows.mean(0), rows.var(0, correction=0).sum().sqrt()
        self.length = _LENGTH * spread.where(spread > 1e-12 * self.center.norm(), 1.0)
        rows = self._scaled(rows)
        anchors = rows[sample_rows(len(rows), self.max_rows)] if self.keep_rows else _like(rows, self.max_rows)
        basis = Basis(_CauchyKernel(), torch.cat([anchors, rows]), self.max_rows, torch.arange(len(anchors)))
        regression = Regression(basis, rows.new_zeros(len(anchors) + len(rows), 1), _NOISE, slice(len(anchors), None))
        self.rows, self.explained = basis.rows, regression.explained().contiguous()
        return regression.leave_one_out()[1][scored.to(rows.device)]

    def scored(self, count: int) -> Tensor:
        """The positions, among ``count`` rows, of those whose variance `fit` returns."""
        return sample_rows(count, _MAX_ROWS)[self._scored(count)]

    def _scored(self, count: int) -> Tensor:
        """A stored row looks too ordinary even when it is left out, so only the others count, if they are enough."""
        scored = torch.ones(count := min(count, _MAX_ROWS), dtype=torch.bool)
        if self.keep_rows and count >= 1.5 * self.max_rows:
            scored[sample_rows(count, self.max_rows)] = False
        return scored

    def forward(self, rows: Tensor) -> Tensor:
        """The variance at each of n rows."""
        return 1 - (_cauchy(self._scaled(rows), self.rows) @ self.explained).square().sum(-1)

    def waves(self, rows: Tensor) -> Tensor:
        """Features of unit length, n×K. With normal weights they give functions that vary over the rows' own spread."""
        frequencies = torch.randn(len(self.center), _WAVES, generator=torch.Generator().manual_seed(0))
        phases = self._scaled(rows) @ frequencies.to(self.rows) * math.sqrt(2)
        return torch.cat([phases.cos(), phases.sin()], -1) / math.sqrt(_WAVES)

    def _scaled(self, rows: Tensor) -> Tensor:
        return (rows.double() - self.center) / self.length

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if prefix + "rows" in state_dict:
            self.make_room(state_dict, prefix, (self.rows if self.is_fitted else state_dict[prefix + "rows"]).device)
        else:
            self._buffers.update(dict.fromkeys(self._buffers))
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class _CauchyKernel(Kernel):
    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return 1 / (1 + (x1 - x2).square().sum(-1)) if diag else _cauchy(x1, x2)


def _cauchy(x1: Tensor, x2: Tensor) -> Tensor:
    norms = x1.square().sum(-1, keepdim=True) + (1 + x2.square().sum(-1))
    return 1 / (norms - 2 * x1 @ x2.T).clamp_min(1)


def _like(rows: Tensor, count: int) -> Tensor:
    """Draws from a normal with these centred rows' covariance, which is all that they give away."""
    _, values, directions = torch.linalg.svd(rows[sample_rows(len(rows), 2 * count)], full_matrices=False)
    draws = torch.randn(min(count, len(rows)), len(values), generator=torch.Generator().manual_seed(0)).to(rows)
    return draws * values @ directions / math.sqrt(min(len(rows), 2 * count))


_MAX_SCORES = 2000  # Enough to place the 5% threshold within half a point.
_ROUNDING = 1e-6  # Scores this close are ties, so that a row's result does not depend on the batch that it came in.


class Familiarity(nn.Module):
    """The share of ordinary rows that are at least as unusual as a row: (1 + their count) / (1 + n), in (0, 1].

    Rejecting under 0.05 loses at most about 5% of rows that are exchangeable with the ordinary ones. A score is any
    number that grows with unusualness, such as the prior's variance given the training rows. Several scores for each
    row are joined by Fisher's statistic, −Σ log p, which is then ranked in the same way.

    Only sorted scores are stored. They stay in float64, and a new module loads any fitted one's state dict.

    Example:
        >>> Familiarity().fit(torch.arange(9.0))(torch.tensor([-1.0, 4.0, 50.0]))
        tensor([1.0000, 0.6000, 0.1000], dtype=torch.float64)
    """

    scores: Tensor  # K×n, each row ascending.
    joint: Tensor  # n, ascending.

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scores", None)
        self.register_buffer("joint", None)

    @property
    def is_fitted(self) -> bool:
        return self.scores is not None

    @torch.no_grad()
    def fit(self, scores: Tensor) -> Self:
        """Keep the scores, n or n×K, of ordinary rows that were held out or left out of whatever scored them."""
        if scores.dim() not in (1, 2) or scores.isnan().any():
            raise ValueError(f"Expected n or n×K scores without NaN, got shape {tuple(scores.shape)}.")
        columns = _columns(scores)[:, sample_rows(len(scores), _MAX_SCORES).to(scores.device)]
        self.scores = columns.sort(1).values.contiguous()
        self.joint = self._fisher(columns, 0).sort().values  # Each of these rows already counts itself.
        return self

    def forward(self, scores: Tensor) -> Tensor:
        """The p-values, n, of scores n or n×K. A NaN counts as more unusual than any ordinary row."""
        if not self.is_fitted:
            raise RuntimeError("Expected the scores of ordinary rows to compare with. Call fit first.")
        columns = _columns(scores)
        if len(columns) != len(self.scores):
            raise ValueError(f"Expected {len(self.scores)} score(s) for each row, as in fit, got {len(columns)}.")
        joint = self._fisher(torch.where(columns.isnan(), math.inf, columns), 0.5)  # Between two of their ranks.
        return (1 + _at_least(self.joint, joint)) / (1 + len(self.joint))

    def _fisher(self, columns: Tensor, own: float) -> Tensor:
        counts = torch.stack([own + _at_least(*pair) for pair in zip(self.scores, columns, strict=True)])
        return -(counts / (1 + self.scores.shape[1])).log().sum(0)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for name, old in self._buffers.items():
            new = state_dict.get(prefix + name)
            device = None if old is None else old.device
            self._buffers[name] = None if new is None else torch.empty_like(new, dtype=torch.float64, device=device)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _columns(scores: Tensor) -> Tensor:
    return (scores.unsqueeze(0) if scores.dim() == 1 else scores.T).double()


def _at_least(ascending: Tensor, values: Tensor) -> Tensor:
    """For each value, how many of ``ascending`` are at least as large."""
    values = values * (1 - _ROUNDING * values.sign())
    if torch.compiler.is_exporting():  # ONNX has no sorted search.
        return (ascending >= values.unsqueeze(-1)).sum(-1).double()
    return (len(ascending) - torch.searchsorted(ascending, values.contiguous())).double()
