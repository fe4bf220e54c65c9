"""A model of each action's reward that takes contexts and rewards in their own units."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gpytorch.models import ApproximateGP
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset, default_collate

from .._internal.modes import device_of, evaluating
from .._internal.scaling import Scaling
from ..distributions import Marginals
from ..ensembles import MLPEnsemble
from ..kernels import NNGPKernel
from ..models import DeepEnsembleGP, as_method
from ..training import fit
from ..variational import Remainder
from ._likelihood import ChosenActionLikelihood

_MAX_STANDARDISED = 100.0
"""A context far outside those seen must not overflow the members."""
_CHUNK_ROWS = 4096
_ONE_RUN: dict[str, Any] = {"calibrate": False, "familiarity": False, "progress": False}


def default_model(
    num_features: int, num_actions: int, hidden: Sequence[int], num_members: int, remainder: bool
) -> DeepEnsembleGP:
    ensemble = MLPEnsemble(num_features, hidden, num_actions, num_members=num_members, activation=nn.SiLU)
    kernel = NNGPKernel(len(hidden), weight_variance=1.5, bias_variance=0.05)
    return DeepEnsembleGP(ensemble, kernel, prior_jitter=1e-2, remainder=Remainder() if remainder else None)


class _Table(TensorDataset):
    def __getitems__(self, rows: list[int]) -> tuple[Tensor, ...]:
        return self[torch.tensor(rows, device="cpu")]  # One indexing operation a batch instead of one a row.


def _collate(items: Any) -> Any:
    return items if isinstance(items, tuple) else default_collate(items)


class RewardModel(nn.Module):
    """A `Method` with one output for each action, between two standardisations that each refit renews.

    The standardisations and the random draws stay on the CPU, wherever the model is.
    """

    center: Tensor
    scale: Tensor
    reward_center: Tensor
    reward_scale: Tensor

    def __init__(self, model: nn.Module, num_features: int, num_actions: int, noise: float | None) -> None:
        super().__init__()
        self.model = model
        self.likelihood = ChosenActionLikelihood(num_actions, noise)
        zeros = torch.zeros(num_features, dtype=torch.float64, device="cpu")
        self.register_buffer("center", zeros)
        self.register_buffer("scale", zeros + 1)
        self.register_buffer("reward_center", zeros.new_tensor(0.0))
        self.register_buffer("reward_scale", zeros.new_tensor(1.0))

    def refit(
        self, contexts: Tensor, actions: Tensor, rewards: Tensor, *, steps: int, batch_size: int, **options: Any
    ) -> None:
        """Take ``steps`` gradient steps from the current weights. If that fails, nothing has changed."""
        before = {name: value.clone() for name, value in self.state_dict().items()}
        try:
            self.center, self.scale = _context_scaling(contexts.numpy()).tensors(contexts)
            self.reward_center, self.reward_scale = _reward_scaling(rewards)
            x = self._standardise(contexts)
            y = torch.stack([actions.double(), (rewards - self.reward_center) / self.reward_scale], -1)
            table = _Table(x, y.to(x.dtype))
            sampler = RandomSampler(table, num_samples=steps * batch_size)
            loader = DataLoader(table, batch_size, sampler=sampler, collate_fn=_collate)
            with torch.enable_grad():
                fit(self.model, self.likelihood, loader, epochs=1, **_ONE_RUN, **options)
            if isinstance(self.model, ApproximateGP) and self.model.variational_strategy.has_remainder:
                # `fit` cannot know that a round says nothing of the actions that were not played.
                played = F.one_hot(actions, self.likelihood.num_tasks).bool()
                known = y[:, 1:].where(played, torch.nan)
                self.model.variational_strategy.fit_remainder(x.to(device_of(self.model)), known)
        except BaseException:
            self.load_state_dict(before)
            raise

    def _standardise(self, contexts: Tensor) -> Tensor:
        x = ((contexts - self.center) / self.scale).clamp(-_MAX_STANDARDISED, _MAX_STANDARDISED)
        return x.to(next(self.model.parameters()).dtype)

    def _marginals(self, contexts: Tensor) -> Iterator[Marginals]:
        method = as_method(self.model)
        for chunk in self._standardise(contexts).split(_CHUNK_ROWS):
            with evaluating(self.model):
                marginals = method.scaled_marginals(chunk.to(device_of(self.model)))
            yield marginals

    @torch.no_grad()
    def sample(self, contexts: Tensor, generator: torch.Generator) -> Tensor:
        """An independent posterior draw of the standardised rewards for each row, n×C."""
        normal, draws = partial(torch.randn, generator=generator, device="cpu"), []
        for marginals in self._marginals(contexts):
            components, count = marginals.loc.shape[:2]
            component = torch.randint(components, (count,), generator=generator, device="cpu")
            draw = marginals.loc.cpu()[component, torch.arange(count, device="cpu")]
            if marginals.root is not None:
                draw = draw + (marginals.root.cpu() * normal(count, 1, marginals.root.shape[-1])).sum(-1)
            if marginals.diag is not None:
                draw = draw + marginals.diag.cpu().sqrt() * normal(draw.shape)
            draws.append(draw)
        return torch.cat(draws)

    @torch.no_grad()
    def moments(self, contexts: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean and standard deviation of each action's expected reward, n×C."""
        means, variances = [], []
        for marginals in self._marginals(contexts):
            means.append(marginals.loc.mean(0).cpu())
            variances.append((marginals.loc.var(0, correction=0) + marginals.component_variance).cpu())
        mean, deviation = torch.cat(means).double(), torch.cat(variances).double().sqrt()
        return self.reward_center + self.reward_scale * mean, self.reward_scale * deviation


def _reward_scaling(rewards: Tensor) -> tuple[Tensor, Tensor]:
    """A rare large reward is what the agent is after, so it counts in full. Equal ones get a scale of at most 1."""
    center, scale = (part[0] for part in Scaling.of(rewards.unsqueeze(-1), robust=False).tensors(rewards))
    return center, scale if rewards.max() > rewards.min() else scale.clamp_max(1)


def _context_scaling(contexts: np.ndarray) -> Scaling:
    """A centre and a scale for each feature that give the contexts a mean square of 1.

    A two-valued feature is scaled by its range. By its standard deviation, a rare category would outweigh all else.
    A constant one has no unit that its next value could be measured in, so it counts for nothing until it has varied.
    """
    center, spread = Scaling.of(contexts, constant_spread=0.0, robust=False)
    low, high = contexts.min(0), contexts.max(0)
    two_valued = ((contexts == low) | (contexts == high)).all(0)
    scale = np.where(spread > 0, np.where(two_valued, (high - low) / 2, spread), 1.0)
    overall = np.sqrt(np.mean((spread / scale) ** 2))
    return Scaling(center, np.where(spread > 0, scale * overall, np.inf))
