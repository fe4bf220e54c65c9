"""Several models of one shape as one `Method`, so that folds and candidates share their steps.

On a CPU most of a small model's step is overhead, which the runs pay once here.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softshrink

from .._internal.processes import alone
from ..data.batches import Rows
from ..data.folds import Fold
from ..data.rows import Batch
from ..data.sampling import sample_rows
from ..distributions import FactoredPrior
from ..distributions.moments import Moments, centring_basis
from ..distributions.surrogates import scale_gradient
from ..likelihoods import side_by_side
from ..likelihoods.families.family import Family
from ..mlls.functional_elbo import elbo_terms
from ..models import Method, Objective
from ..prediction.calibration import rough_losses
from ..training import History
from ..training.loop import Plan, Trainer
from ..training.optimization import OptimizerSettings, cosine_decay
from ..training.options import Options
from ..training.stopping import Watch
from .features import Encoder
from .model import TabularModel, run_members
from .targets import likelihood_for

_BLOCK = 6  # Measurement sets whose priors are factored together.
_KL_EVERY = 3  # The KL costs about as much as the rest of a step, so one step in three takes it, at thrice the weight.
_GAIN_LASSO = 0.1
_MAX_WATCHED = 1500


@dataclass
class Run:
    """One model with its view of the rows.

    Attributes:
        features: Of all rows, as ``encoder`` gives them after learning from the fold's training rows.
        families: One for each target, or none for classes.
        prior_of: A run with the same prior, whose measurement sets this one shares.
        history: Of all the runs that were trained together, added up.
    """

    model: TabularModel
    encoder: Encoder
    features: Tensor
    fold: Fold
    families: list[Family]
    kl_weight: float
    prior_of: "Run | None" = None
    history: History = field(init=False)

    def training_rows(self, most: int) -> np.ndarray:
        """The positions of a sample of them, which is the same at every call."""
        return self.fold.training[sample_rows(len(self.fold.training), most).numpy()]

    def held_out_rows(self, most: int) -> np.ndarray:
        return self.fold.held_out[sample_rows(len(self.fold.held_out), most).numpy()]

    def matrix(self, rows: np.ndarray) -> np.ndarray:
        """These rows' features, as scikit-learn takes them."""
        return self.features[rows].double().cpu().numpy()


class Pace(NamedTuple):
    """``steps`` are those of an epoch, which need not be one pass. Without a ``label`` no progress is shown."""

    batch_size: int
    steps: int
    lr: float
    label: str | None


def step_size(batch_size: int) -> float:
    """How many steps one counts for in a budget of steps. Past 128 rows, a batch teaches as much as several."""
    return max(1.0, batch_size / 128)


def train(runs: Sequence[Run], y: np.ndarray, weight: np.ndarray, plan: Plan, pace: Pace) -> int:
    """Train the runs' members in place, each at its own α, and return the epoch that their weights are from.

    An averaged plan that does not say where to stop ends at the lowest loss on all the runs' held-out rows.
    """
    stack = Stack(runs, y, weight)
    settings = OptimizerSettings(partial(stack.optimizer, lr=pace.lr), cosine_decay)
    modules = nn.ModuleDict({"model": stack})
    trainer = Trainer(modules, stack, stack.likelihoods[0], Options(settings), progress=pace.label is not None)
    watch = (
        Watch(stack.held_out_losses, step_size=step_size(pace.batch_size))
        if plan.averaged and not plan.stop_at
        else None
    )
    with alone():
        seed = int(torch.randint(2**31, ()))
        history = trainer.run(_Batches(stack, pace), plan, seed=seed, label=pace.label or "", watch=watch)
    stack.unload()
    epochs = len(history) if history.best_epoch is None else history.best_epoch + 1
    terms = {name: values[:epochs] for name, values in history.terms.items()}
    for run in runs:
        run.history = replace(history, kl_weight=run.kl_weight, loss=history.loss[:epochs], terms=terms)
    return epochs


class Stack(Method):
    """The members of R runs as one ensemble.

    Attributes:
        weights: RM×P, all weights of a member in its row. One tensor is quicker to clip, update and average.
        shares: R×N, each row's weight in each run. A run's held-out rows have 0.
        targets: R×N×…, as each run's likelihood encodes them.
    """

    def __init__(self, runs: Sequence[Run], y: np.ndarray, weight: np.ndarray) -> None:
        super().__init__()
        self.runs, model, device = runs, runs[0].model, runs[0].features.device
        self._shapes = [part.shape[1:] for part in model.ensemble.columns()]
        rows = [torch.cat([part.detach().flatten(1) for part in run.model.ensemble.columns()], 1) for run in runs]
        self.weights = nn.Parameter(torch.cat(rows))
        self._basis, self._regression = centring_basis(len(rows[0])).to(rows[0]), model.regression
        self._diagonal_factor = model.variational_strategy.diagonal_factor
        self._row_weight = torch.tensor(weight / weight.mean(), dtype=torch.float32, device=device)
        self.shares = self._row_weight.new_zeros(len(runs), len(y))
        for shares, run in zip(self.shares, runs, strict=True):
            shares[run.fold.training] = self._row_weight[run.fold.training]
        self.likelihoods = [
            likelihood_for(r.families, model.num_outputs).to(device).requires_grad_(False) for r in runs
        ]
        self._y, self._terms = torch.tensor(y, device=device), side_by_side(self.likelihoods)
        self.targets = self._terms.encode(self._y)
        self._kl_weights = self._row_weight.new_tensor([run.kl_weight for run in runs])
        self.has_prior = any(run.kl_weight for run in runs)
        self._latest_kl: Tensor | None = None

    def objective(self, likelihood: Any, data: Any, kl_weight: float, regularizers: Any) -> Objective:
        return self._objective

    def _objective(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.weight is not None
        (x, prior), size = batch.x, batch.y.shape[1]
        q, kl = self.moments(self._outputs(self.weights, x)), self._latest_kl
        log_probs = self._terms.expected_log_prob(batch.y, q.first_rows(size)) * batch.weight
        if prior is not None:  # Its value stands for the steps without one, and its gradient makes up for them.
            kl = prior.kl_from(q.mean, q.root, q.diag) @ self._kl_weights
            self._latest_kl, kl = kl.detach(), scale_gradient(kl, _KL_EVERY)
        return elbo_terms(log_probs.flatten(), kl, 1.0, size)

    def moments(self, outputs: Tensor) -> Moments:
        """Each run's q, from its members' outputs, M×R×n×O."""
        if not self._regression:
            return Moments.of_members(outputs, self._basis, self._diagonal_factor)
        values, log_noise = outputs.chunk(2, -1)
        return replace(Moments.of_members(values, self._basis, self._diagonal_factor), log_noise=log_noise.mean(0))

    def _outputs(self, weights: Tensor, x: Tensor) -> Tensor:
        """M×R×n×O, from each run's inputs, R×n×d."""
        own = x.mT.contiguous().repeat_interleave(len(weights) // len(x), 0)
        return run_members(self._columns(weights), own).unflatten(0, (len(x), -1)).permute(1, 0, 3, 2)

    def _columns(self, weights: Tensor) -> list[Tensor]:
        parts = weights.split([shape.numel() for shape in self._shapes], 1)
        return [part.view(len(part), *shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        """Adam, with each run's gradient clipped to a norm of 1 by itself, so that no run depends on another."""
        adam = torch.optim.Adam(parameters, lr, fused=self.weights.is_cpu or self.weights.is_cuda)
        gains = self._columns(self.weights.detach())[0]

        def clip(*_: Any) -> None:
            assert self.weights.grad is not None
            gradients = self.weights.grad.view(len(self.runs), -1)
            gradients.mul_(torch.linalg.vecdot(gradients, gradients).clamp_min_(1).rsqrt_().unsqueeze(1))

        def shrink(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            gains.copy_(softshrink(gains, _GAIN_LASSO * optimizer.param_groups[0]["lr"]))

        adam.register_step_pre_hook(clip)
        if not self._regression:  # A lasso on the features' gains: labels say too little to bear many features.
            adam.register_step_post_hook(shrink)
        return adam

    @cached_property
    def _watched(self) -> list[tuple[np.ndarray, Any, Tensor]]:
        """For each run: some held-out rows, its likelihood as a stack of one, and their targets as that reads them."""
        watched = []
        for run, likelihood in zip(self.runs, self.likelihoods, strict=True):
            rows, terms = run.held_out_rows(_MAX_WATCHED), side_by_side([likelihood])
            watched.append((rows, terms, terms.encode(self._y[rows])))
        return watched

    @torch.no_grad()
    def held_out_losses(self) -> Tensor:
        """Of all runs' held-out rows, under one rough calibration."""

        def log_marginal(scale: Tensor, floor: Tensor) -> Tensor:
            parts, weights = [], self.weights.chunk(len(self.runs))
            for run, own, (rows, terms, y) in zip(self.runs, weights, self._watched, strict=True):
                q = self.moments(torch.cat([self._outputs(own, x[None]) for x in run.features[rows].split(128)], 2))
                parts.append(terms.log_marginal(y, q, scale, floor)[:, 0] * self._row_weight[rows].unsqueeze(-1))
            return torch.cat(parts, 1)

        return rough_losses(log_marginal, floors=self._regression)

    @torch.no_grad()
    def unload(self) -> None:
        """Give each run's model its trained weights."""
        for run, weights in zip(self.runs, self.weights.chunk(len(self.runs)), strict=True):
            for own, part in zip(run.model.ensemble.columns(), self._columns(weights), strict=True):
                own.copy_(part)


class _Batches(Rows):
    """Shuffled passes without end. A batch's inputs are R×n×d, paired with their prior in the steps that take a KL."""

    def __init__(self, stack: Stack, pace: Pace) -> None:
        rows = torch.from_numpy(np.unique(np.concatenate([run.fold.training for run in stack.runs])))
        self.num_rows, self.steps = len(rows), pace.steps
        self.batch_size = math.ceil(len(rows) / math.ceil(len(rows) / pace.batch_size))
        self._stream = _stream(stack, rows, self.batch_size)

    def epoch(self, seed: int, number: int) -> Iterator[Batch]:
        return islice(self._stream, self.steps)


def _stream(stack: Stack, rows: Tensor, size: int) -> Iterator[Batch]:
    pending, count = rows[:0], _BLOCK * _KL_EVERY
    owners = [run.prior_of or run for run in stack.runs]
    owners = owners[:1] if all(owner is owners[0] for owner in owners) else owners
    while True:
        while len(pending) < count * size:
            pending = torch.cat([pending, rows[torch.randperm(len(rows))]])
        index, pending = pending[: count * size].view(count, size).to(stack.shares.device), pending[count * size :]
        batches = torch.stack([run.features[index] for run in stack.runs], 1)
        inputs: list[tuple[Tensor, FactoredPrior | None]] = [(x, None) for x in batches]
        if stack.has_prior:
            points, priors = _measured(owners, index[::_KL_EVERY])
            steps = range(_BLOCK) if len(owners) > 1 else [(step, 0) for step in range(_BLOCK)]
            points = points.expand(-1, len(stack.runs), -1, -1)
            inputs[::_KL_EVERY] = [(x, priors[step]) for x, step in zip(points, steps, strict=True)]
        for x, y, shares in zip(
            inputs, *(part[:, index].unbind(1) for part in (stack.targets, stack.shares)), strict=True
        ):
            yield Batch(x, y).carrying(shares, None)


@torch.no_grad()
def _measured(runs: Sequence[Run], index: Tensor) -> tuple[Tensor, FactoredPrior]:
    """For S batches and these runs, the batch and its extra points, S×R×n×d, and the priors there."""
    sets, covariances = [], []
    for run in runs:
        x, strategy = run.features[index], run.model.variational_strategy
        sets.append(torch.cat([x, torch.stack([strategy.measurement_sampler(batch) for batch in x])], 1))
        covariances.append(run.model.covar_module.forward(sets[-1], sets[-1]))
    return torch.stack(sets, 1), FactoredPrior.centred(torch.stack(covariances, 1), jitter=strategy.prior_jitter)
