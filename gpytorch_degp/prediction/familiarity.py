"""How ordinary a row is, as a conformal p-value."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..data.sampling import sample_rows

_MAX_ROWS = 2000  # Enough to place the 5% threshold within half a point.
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
        columns = _columns(scores)[:, sample_rows(len(scores), _MAX_ROWS).to(scores.device)]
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
