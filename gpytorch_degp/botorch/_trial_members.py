"""A quick trial of some members: all folds in one run, each with its own share of them."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import torch
from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from ..data.rows import Batch
from ..ensembles import BaseEnsemble
from ..mlls import Regularizer
from ..models import Method, Objective, TrainingSet
from ..training.fitting import fit

_RATE, _WARM_UP = 0.04, 20


class _FoldMembers(Method):
    """Least squares, where member i leaves out the fold ``own[i]``. A row's targets are its outcome and its fold."""

    def __init__(self, members: BaseEnsemble, own: Tensor) -> None:
        super().__init__()
        self.members, self.own = members, own

    def objective(
        self, likelihood: Likelihood, data: TrainingSet, kl_weight: float, regularizers: Sequence[Regularizer]
    ) -> Objective:
        def terms(batch: Batch) -> dict[str, Tensor]:
            outcome, fold = batch.y.T
            errors = (self.members(batch.x)[..., 0] - outcome) * (self.own.unsqueeze(-1) != fold)
            return {"squared error": -errors.square().mean(-1).sum()}

        return terms


def _schedule(optimizer: torch.optim.Optimizer, steps: int) -> LambdaLR:
    return LambdaLR(optimizer, lambda step: min(1, (step + 1) / _WARM_UP, 2 * (1 - step / steps)))


def cross_fitted(untrained: BaseEnsemble, X: Tensor, y: Tensor, folds: Tensor, steps: int, size: int) -> Tensor:
    """For each fold, the mean at all rows of copies of the members that were trained on the other folds."""
    count, X, targets = int(folds.max()) + 1, X.float(), torch.stack([y, folds], -1).float()
    own = torch.arange(untrained.num_members, device=y.device) % count
    trial = _FoldMembers(deepcopy(untrained).float(), own).to(X.device)
    rows = [torch.randint(len(y), (size,)) if len(y) > size else slice(None) for _ in range(steps)]
    fit(
        trial,
        GaussianLikelihood().requires_grad_(False),
        DataLoader(rows, batch_size=None, collate_fn=lambda chosen: (X[chosen], targets[chosen])),  # type: ignore[arg-type]
        epochs=1,
        kl_weight=0,
        optimizer=partial(torch.optim.Adam, lr=_RATE, betas=(0.9, 0.99), fused=True),
        scheduler=_schedule,
        familiarity=False,
        progress=False,
    )
    with torch.no_grad():
        values = trial.members(X)[..., 0]
    return torch.stack([values[own == fold].mean(0) for fold in range(count)])
