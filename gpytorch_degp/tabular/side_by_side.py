"""Training several models of one shape in the same steps: folds, candidates and the final model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softshrink
from torch.optim.adam import adam
from tqdm.auto import tqdm

from ..likelihoods import side_by_side
from ..likelihoods.families.family import Family
from ..training import History, NonFiniteLossError
from .features import Encoder
from .model import TabularModel, run_members
from .objective import Precision, kl_divergence
from .sample import Fold
from .targets import likelihood_for

_ADAM: dict[str, Any] = dict(amsgrad=False, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=1e-8, maximize=False)
_BLOCK = 6  # Steps whose batches and priors are prepared together.
_KL_EVERY = 2  # The KL costs as much as the rest of a step, so every second step takes it, at twice the weight.
_GAIN_LASSO = 0.1
_CHECKS, _AVERAGING = 40, 0.03
_MAX_WATCHED = 1500


@dataclass
class Run:
    """One model with its view of the rows.

    Attributes:
        features: Of all rows, as ``encoder`` gives them after learning from the fold's training rows.
        families: One for each target, or none for classes.
        prior_of: A run with the same prior, whose measurement sets this one shares.
    """

    model: TabularModel
    encoder: Encoder
    features: Tensor
    fold: Fold
    families: list[Family]
    kl_weight: float
    prior_of: "Run | None" = None
    history: History = field(init=False)

    def sample_rows(self, most: int) -> np.ndarray:
        """The positions of at most this many training rows. They are the same at every call."""
        return np.random.default_rng(0).permutation(self.fold.training)[:most]

    def matrix(self, rows: np.ndarray) -> np.ndarray:
        """These rows' features, as scikit-learn takes them."""
        return self.features[rows].double().cpu().numpy()


class Schedule(NamedTuple):
    """The learning rate decays to 0 over ``steps``.

    Attributes:
        averaged: Whether the result is a running average of the weights, which is good wherever training stops.
        stop_at: The step to stop at. By default it is the last, or with ``averaged`` the best on held-out rows.
    """

    steps: int
    batch_size: int
    lr: float
    label: str | None
    averaged: bool = False
    stop_at: int | None = None


def train(runs: Sequence[Run], y: np.ndarray, weight: np.ndarray, schedule: Schedule) -> int:
    """Train the runs' members in place with Adam, and return the step that their weights are from."""
    stack = Stack(runs, y, weight)
    rows = torch.from_numpy(np.unique(np.concatenate([run.fold.training for run in runs])))
    per_epoch, last = math.ceil(len(rows) / schedule.batch_size), schedule.stop_at or schedule.steps
    weights = [part.detach() for part in stack.weights]
    first, second = ([torch.zeros_like(part) for part in weights] for _ in range(2))
    counts = [weights[0].new_zeros(()) for _ in weights]
    average = [part.clone() for part in weights] if schedule.averaged else weights
    watch = _Watch(stack) if schedule.averaged and not schedule.stop_at else None
    terms = weights[0].new_zeros(last, 2, len(runs))
    check_every = max(10, schedule.steps // _CHECKS)
    batches = islice(stack.batches(rows, math.ceil(len(rows) / per_epoch)), last)
    for step, batch in enumerate(tqdm(batches, schedule.label, last, disable=schedule.label is None), 1):
        terms[step - 1], slopes = stack.gradients(*batch)
        _clip(slopes, len(runs))
        lr = schedule.lr * (1 + math.cos(math.pi * (step - 1) / schedule.steps)) / 2
        adam(
            weights, slopes, first, second, [], counts, fused=weights[0].device.type in ("cpu", "cuda"), lr=lr, **_ADAM
        )
        if not runs[0].families:  # A lasso on the features' gains: labels say too little to bear many features.
            weights[0].copy_(softshrink(weights[0], _GAIN_LASSO * lr))
        if schedule.averaged:
            torch._foreach_lerp_(average, weights, max(_AVERAGING, min(1, 8 / step)))
        if step % check_every == 0 or step == last:
            if not all(part.sum().isfinite() for part in average):
                raise NonFiniteLossError("weights", f"step {step}")
            if watch and watch.should_stop(average, step):
                break
    average, last = (watch.weights, watch.step) if watch else (average, last)
    stack.unload(average)
    means = torch.stack([epoch.mean(0) for epoch in terms[:last].split(per_epoch)]).cpu()
    for run, (log_likelihood, kl) in zip(runs, means.permute(2, 1, 0), strict=True):
        named = {"log likelihood": log_likelihood.tolist()} | ({"KL": kl.tolist()} if run.kl_weight else {})
        run.history = History(run.kl_weight, (-log_likelihood - kl).tolist(), named)
    return last


def _clip(slopes: list[Tensor], num_runs: int) -> None:
    """To a norm of 1 for each run, so that no run's steps depend on another's."""
    parts = [slope.view(num_runs, slope.numel() // num_runs) for slope in slopes]
    norms = torch.stack([part.norm(dim=1, keepdim=True) for part in parts]).norm(dim=0).clamp_min_(1)
    for part in parts:
        part.div_(norms)


class Stack:
    """The members of R runs as one ensemble, and each run's objective."""

    def __init__(self, runs: Sequence[Run], y: np.ndarray, weight: np.ndarray) -> None:
        self.runs, model = runs, runs[0].model
        columns = zip(*(run.model.ensemble.columns() for run in runs), strict=True)
        self.weights = [torch.cat(parts).detach().contiguous().requires_grad_() for parts in columns]
        device, self._white = self.weights[0].device, model.variational_strategy.diagonal_factor
        self.row_weight = torch.tensor(weight / weight.mean(), dtype=torch.float32, device=device)
        self._shares = self.row_weight.new_zeros(len(runs), len(y))
        for shares, run in zip(self._shares, runs, strict=True):
            shares[run.fold.training] = self.row_weight[run.fold.training]
        likelihoods = [likelihood_for(run.families, model.num_outputs).to(device) for run in runs]
        self._terms, self._own_terms = side_by_side(likelihoods), [side_by_side([each]) for each in likelihoods]
        self._targets, self._regression = self._terms.encode(torch.tensor(y, device=device)), model.regression
        for terms in self._own_terms:
            terms.encode(torch.tensor(y, device=device))
        self._kl_weights = self.row_weight.new_tensor([run.kl_weight for run in runs])

    def batches(self, rows: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor, Precision | None]]:
        """Each step's inputs, targets, row weights and prior. A run gives its held-out rows the weight 0."""
        pending, owners = rows[:0], [run.prior_of or run for run in self.runs]
        distinct, has_prior = {id(owner): owner for owner in owners}, self._kl_weights.any()
        every, block = _KL_EVERY, _BLOCK * _KL_EVERY
        while True:
            while len(pending) < block * size:
                pending = torch.cat([pending, rows[torch.randperm(len(rows))]])
            index, pending = (
                pending[: block * size].view(block, size).to(self.row_weight.device),
                pending[block * size :],
            )
            stacked = torch.stack([run.features[index] for run in self.runs], 1)
            x, priors = list(stacked), list[Precision | None]([None] * block)
            if has_prior:
                measured = {key: _measure(owner, index[::every]) for key, owner in distinct.items()}
                extra, *factors = (
                    torch.stack(parts, 1) for parts in zip(*(measured[id(o)] for o in owners), strict=True)
                )
                x[::every], priors[::every] = torch.cat([stacked[::every], extra], 2), map(Precision, *factors)
            yield from zip(x, self._targets[:, index].unbind(1), self._shares[:, index].unbind(1), priors, strict=True)

    def gradients(
        self, x: Tensor, targets: Tensor, shares: Tensor, prior: Precision | None
    ) -> tuple[Tensor, list[Tensor]]:
        """The objective's two terms for each run, per row, and the gradient of the loss in the weights."""
        size = shares.shape[1]
        with torch.enable_grad():
            values, log_noise = self._split(_outputs(self.weights, x))
            batch = values[:, :, :size], None if log_noise is None else log_noise[:, :, :size]
            log_probs = self._terms.expected_log_prob(targets, *batch, self._white)
        slopes, kl_terms = {log_probs: shares / -size}, torch.zeros_like(self._kl_weights)
        if prior is not None:
            (kl, slope), kl_weights = kl_divergence(values, prior, self._white), _KL_EVERY * self._kl_weights
            slopes[values], kl_terms = slope * (kl_weights / size).view(-1, 1, 1, 1), -kl_weights * kl
        gradients = torch.autograd.grad(list(slopes), self.weights, list(slopes.values()))
        terms = torch.stack([(log_probs.detach() * shares).sum(1), kl_terms]) / size
        return terms, [gradient.contiguous() for gradient in gradients]

    @torch.no_grad()
    def held_out_losses(self, weights: list[Tensor], position: int, rows: np.ndarray) -> Tensor:
        """One run's loss on these rows under each of a few rough calibrations, G×n×C."""
        run, own = self.runs[position], [part.chunk(len(self.runs))[position] for part in weights]
        outputs = torch.cat([_outputs(own, chunk[None]) for chunk in run.features[rows].split(128)], 2)
        return self._own_terms[position].rough_losses(self._targets[position, rows][None], *self._split(outputs))[:, 0]

    def _split(self, outputs: Tensor) -> Any:
        return outputs.chunk(2, -1) if self._regression else (outputs, None)

    @torch.no_grad()
    def unload(self, weights: list[Tensor]) -> None:
        for position, run in enumerate(self.runs):
            for own, part in zip(run.model.ensemble.columns(), weights, strict=True):
                own.copy_(part.chunk(len(self.runs))[position])


def _outputs(weights: list[Tensor], x: Tensor) -> Tensor:
    """R×M×n×O, from each run's inputs, R×n×d."""
    own = x.mT.contiguous().repeat_interleave(len(weights[0]) // len(x), 0)
    return run_members(weights, own).mT.unflatten(0, (len(x), -1))


def _measure(run: Run, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The extra points of several steps' batches, and the prior's precision on each batch with its points."""
    x, sampler = run.features[index], run.model.variational_strategy.measurement_sampler
    extra = torch.stack([sampler(batch) for batch in x])
    return extra, *Precision.of(run.model, torch.cat([x, extra], 1))


class _Watch:
    """Keeps the weights with the lowest held-out loss over all folds."""

    weights: list[Tensor]

    def __init__(self, stack: Stack) -> None:
        self._stack, self.step = stack, 0
        generator = np.random.default_rng(0)
        self._rows = {
            position: generator.permutation(run.fold.held_out)[:_MAX_WATCHED]
            for position, run in enumerate(stack.runs)
            if len(run.fold.held_out)
        }
        self._shares = torch.cat([stack.row_weight[rows] for rows in self._rows.values()])
        self._losses: Tensor | None = None

    def should_stop(self, weights: list[Tensor], step: int) -> bool:
        """Once the loss is clearly above its lowest, and as many steps have passed as it took to get there."""
        grid = torch.cat([self._stack.held_out_losses(weights, *pair) for pair in self._rows.items()], 1)
        grid = grid * self._shares.unsqueeze(-1)
        losses = grid.take_along_dim(grid.sum(1, keepdim=True).argmin(0, keepdim=True), 0)[0].sum(-1)
        if self._losses is None or losses.mean() < self._losses.mean():
            self.weights, self.step, self._losses = [part.clone() for part in weights], step, losses
            return False
        excess = losses - self._losses
        return step >= 2 * self.step + 50 and bool(excess.mean() > excess.std() / math.sqrt(len(excess)))
