"""Joint draws of a table's posterior, for totals over rows."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..distributions import Marginals
from .features import Encoder
from .predictor import CHUNK, Predictor, Terms
from .unfamiliar import Versions


class Functions:
    """Draws functions at the rows ``x`` of a read table. Each row's draws follow its `Predictor.marginals`."""

    def __init__(self, predictor: Predictor, x: np.ndarray) -> None:
        self._predictor, self._x = predictor, predictor.as_tensor(x)

    @cached_property
    def _terms(self) -> Terms:
        predictor = self._predictor
        parts = [predictor.terms(x, Versions.of(predictor.encoder, x)) for x in self._x.split(CHUNK)]
        members, *others = zip(*parts, strict=True)
        return Terms(Marginals.concatenate(members), *map(torch.cat, others))

    @cached_property
    def _prior_features(self) -> Tensor:
        """O×n×K. Their inner products are the covariance of the prior part's linear model and far field."""
        part, unfamiliar = self._predictor.prior_part, self._predictor.unfamiliar
        assert part is not None and unfamiliar is not None
        features = self._predictor.features(self._x)
        far = self._terms.far.sqrt().T.unsqueeze(-1) * unfamiliar.waves(features)
        return torch.cat([part.linear_features(features), far], -1)

    @torch.no_grad()
    def __call__(self, count: int, generator: np.random.Generator) -> Tensor:
        """``count``×n×O."""

        def normal(*shape: int) -> Tensor:
            return torch.from_numpy(generator.standard_normal((*shape, count))).to(self._x.device)

        (members, novel, shift, *_), part = self._terms, self._predictor.prior_part
        assert members.root is not None and members.diag is not None
        draws = normal(*novel.shape).mul_(members.diag.sqrt().unsqueeze(-1))  # In place, as they can be large.
        draws += (members.loc[0] + shift).unsqueeze(-1)
        draws.flatten(0, 1).addmm_(members.root.flatten(0, 1), normal(members.root.shape[-1]))
        if novel.any():
            sources = _sources(self._predictor.encoder, self._x)
            draws.addcmul_(novel.sqrt().unsqueeze(-1), normal(int(sources.max()) + 1, novel.shape[1])[sources])
        if part is not None:
            features = self._prior_features
            draws.transpose(0, 1).baddbmm_(features, normal(len(features), features.shape[-1]))
            for effects in part.levels:
                draws += effects.draw(self._x, normal)
        return draws.permute(2, 0, 1)


def _sources(encoder: Encoder, x: Tensor) -> Tensor:
    """A number that rows with the same new levels share. What a gap in a number hides differs from row to row."""
    novel = encoder.novel(x)[:, encoder.categories]
    codes = torch.where(novel, x[:, encoder.categories].nan_to_num(-2), -3)
    own = torch.arange(len(x), device=x.device) * ~novel.any(1)
    return torch.column_stack([codes, own]).unique(dim=0, return_inverse=True)[1]
