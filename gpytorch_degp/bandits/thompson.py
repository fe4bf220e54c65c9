"""Thompson sampling for contextual bandits (Section 5.4 of the paper)."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from gpytorch.models import ApproximateGP
from torch import Tensor, nn

from .._internal import storage as _storage
from .._internal.checks import as_tensor, check_count, check_finite, check_number
from .._internal.random import derive_seed, seeded
from .._internal.storage import CheckpointError
from ..formats import bandit as _format
from ._history import Rounds
from ._reward_model import RewardModel, default_model

_MAX_REFITS_AT_ONCE = 20


class ThompsonSampling:
    """Plays the action that is best under one draw from the posterior over rewards.

    The model has one output for each action and learns from the chosen action only. It is refitted from
    its current weights every ``refit_every`` observations. Until the first refit, play is uniform.
    Contexts and rewards can have any scale: both are standardised at each refit. A feature that has had only
    one value counts for nothing until a refit has seen it vary.

    Args:
        num_features: The length of a context.
        num_actions: Actions are numbered from 0.
        seed: Makes the agent repeatable. It then never touches the global random state.
        model: A DE-GP model or another `Method`, from standardised contexts to ``num_actions`` outputs. It
            is trained in place. By default, MLP members under an NN-GP prior of the same depth.
        hidden_features: The default model's hidden widths.
        num_members: The default model's M.
        refit_every: Observations between refits, or None to refit only when `refit` is called.
        refit_steps: Gradient steps in a refit, however long the history is.
        batch_size: Rows in a step.
        kl_weight: α while the history fits in one batch. With N rows it is multiplied by B/N, so that the
            data outweigh the prior as they accumulate. Other methods get it unchanged, as they do that themselves.
            Larger values explore for longer.
        noise: The reward's noise variance as a fraction of its total variance, which the actions share. By default it
            is learned.
        lr: The learning rate at the start of each refit. By default, that of `fit`.
        remainder: Whether the default model has a `Remainder`, which keeps each action uncertain in contexts
            where it has not been tried. To give a ``model`` one, build it with one.

    Example:
        >>> agent = ThompsonSampling(num_features=3, num_actions=2, seed=0)
        >>> action = agent.select([0.1, 0.5, -1.0])
        >>> agent.update([0.1, 0.5, -1.0], action, reward=1.0)
    """

    def __init__(
        self,
        num_features: int,
        num_actions: int,
        *,
        seed: int | None = None,
        model: nn.Module | None = None,
        hidden_features: Sequence[int] = (64, 64),
        num_members: int = 10,
        refit_every: int | None = 50,
        refit_steps: int = 32,
        batch_size: int = 128,
        kl_weight: float = 1.0,
        noise: float | None = None,
        lr: float | None = None,
        remainder: bool = False,
    ) -> None:
        num_features, num_actions = (
            check_count("num_features", num_features),
            check_count("num_actions", num_actions, 2),
        )
        seed = int(torch.randint(2**31, ())) if seed is None else check_count("seed", seed, minimum=0)
        self._settings: dict[str, Any] = {
            "num_features": num_features,
            "num_actions": num_actions,
            "seed": seed,
            "hidden_features": [check_count("a hidden width", width) for width in hidden_features],
            "num_members": check_count("num_members", num_members),
            "refit_every": None if refit_every is None else check_count("refit_every", refit_every),
            "refit_steps": check_count("refit_steps", refit_steps),
            "batch_size": check_count("batch_size", batch_size),
            "kl_weight": check_number("kl_weight", kl_weight),
            "noise": None if noise is None else check_number("noise", noise, allow_zero=False),
            "lr": None if lr is None else check_number("lr", lr, allow_zero=False),
            "remainder": remainder,
        }
        if not isinstance(remainder, bool) or (remainder and model is not None):
            raise ValueError("Expected remainder to be False, or True with the default model. Build yours with one.")
        self._own_model = model is None
        with seeded(derive_seed(seed, 0)):
            if model is None:
                model = default_model(
                    num_features, num_actions, self._settings["hidden_features"], num_members, remainder
                )
            self._rewards = RewardModel(model, num_features, num_actions, self._settings["noise"])
            outputs = self._rewards.moments(torch.zeros(1, num_features, device="cpu"))[0].shape[-1]
        if outputs != num_actions:
            raise ValueError(f"Expected a model with one output for each of {num_actions} actions, got {outputs}.")
        self._rounds = Rounds(num_features, num_actions)
        self._generator = torch.Generator().manual_seed(derive_seed(seed, 1))
        self._num_refits = 0
        self._num_fitted = 0

    @property
    def num_observations(self) -> int:
        """How many rewards the agent has been given."""
        return len(self._rounds)

    def select(self, context: Any, *, available: Any = None) -> Any:
        """Choose an action. Each context gets a posterior draw of its own.

        Args:
            context: One context (d) or a batch (n×d), as a tensor, an array or a list.
            available: Booleans that say which actions may be played: one for each action, or a row of them
                for each context.

        Returns:
            An ``int`` for one context, and a tensor of n actions for a batch.
        """
        given = self._rounds.check_contexts(context)
        contexts = torch.atleast_2d(given)
        shape = (len(contexts), self._settings["num_actions"])
        mask = None if available is None else _check_mask(available, shape)
        if self._num_refits:
            scores = self._rewards.sample(contexts, self._generator)
            check_finite("rewards from the model", scores)
        else:  # The prior treats all actions alike.
            scores = torch.rand(shape, generator=self._generator, device="cpu")
        actions = (scores if mask is None else scores.masked_fill(~mask, -math.inf)).argmax(-1)
        return int(actions) if given.dim() == 1 else actions

    def update(self, context: Any, action: Any, reward: Any) -> None:
        """Record one round, or a batch of n, and refit if that is due.

        The action need not have come from `select`, so feedback can be late or from a log. A batch that
        spans several refits gets one with the steps of all, up to 20 times ``refit_steps``.

        Raises:
            ValueError: A value is not finite, an action is unknown or a shape is wrong. Nothing has changed.
        """
        self._rounds.add(context, action, reward)
        every = self._settings["refit_every"]
        if every is not None and (due := (len(self._rounds) - self._num_fitted) // every):
            self.refit(self._settings["refit_steps"] * min(due, _MAX_REFITS_AT_ONCE))

    def refit(self, steps: int | None = None) -> None:
        """Train on the whole history now, for ``steps`` steps or else ``refit_steps``.

        If training fails or is interrupted, the agent keeps its history and its previous model.
        """
        settings, count = self._settings, len(self._rounds)
        steps = settings["refit_steps"] if steps is None else check_count("steps", steps)
        if not count:
            raise ValueError("Expected at least one observation to refit on, got none. Call update first.")
        batch_size = min(settings["batch_size"], count)
        share = batch_size / count if isinstance(self._rewards.model, ApproximateGP) else 1.0
        self._rewards.refit(
            *self._rounds.columns(),
            steps=steps,
            batch_size=batch_size,
            kl_weight=settings["kl_weight"] * share,
            lr=settings["lr"],
            seed=derive_seed(settings["seed"], 2, self._num_refits),
        )
        self._num_refits, self._num_fitted = self._num_refits + 1, count

    def expected_rewards(self, context: Any) -> tuple[Tensor, Tensor]:
        """The posterior mean and standard deviation of each action's expected reward, as of the last refit.

        Both are in the rewards' own units, with one entry for each action, or n×C for a batch.
        """
        given = self._rounds.check_contexts(context)
        if not self._num_refits:
            raise RuntimeError("The agent has no model of the rewards yet. Call update and then refit.")
        mean, deviation = self._rewards.moments(torch.atleast_2d(given))
        return (mean[0], deviation[0]) if given.dim() == 1 else (mean, deviation)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings, history, weights and random state. An older file is replaced atomically."""
        state = {
            "settings": self._settings,
            "own_model": self._own_model,
            "rounds": self._rounds.columns(),
            "weights": dict(self._rewards.state_dict()),
            "generator": self._generator.get_state(),
            "num_refits": self._num_refits,
            "num_fitted": self._num_fitted,
        }
        _storage.write(Path(path), _format.NAME, _format.VERSION, state)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, model: nn.Module | None = None) -> "ThompsonSampling":
        """Restore an agent, which goes on exactly as the saved one would have.

        Args:
            path: A file written by `save`. Loading it runs no code from it.
            model: If the agent was given a model, another built in the same way. It gets the saved weights.

        Raises:
            CheckpointError: The file is damaged, foreign or newer, or does not fit ``model``.
        """
        expected = f"Expected an agent written by ThompsonSampling.save at {path}"
        state = _storage.read(
            Path(path), _format.NAME, _format.VERSION, lambda why: CheckpointError(f"{expected}, but {why}.")
        )
        state = _format.upgrade(state)
        if model is None and not state["own_model"]:
            raise CheckpointError(f"The agent in {path} was given a model. Build that again and pass it as model=.")
        agent = cls(**state["settings"], model=model)
        try:
            agent._rewards.load_state_dict(state["weights"])
        except (RuntimeError, ValueError) as error:  # Torch reports other keys and shapes as the former.
            raise CheckpointError(f"Expected a model like the one saved in {path}. {error}") from error
        if len(state["rounds"][0]):
            agent._rounds.add(*state["rounds"])
        agent._generator.set_state(state["generator"])
        agent._num_refits, agent._num_fitted = state["num_refits"], state["num_fitted"]
        return agent


def _check_mask(available: Any, shape: tuple[int, int]) -> Tensor:
    mask = as_tensor("available", available).cpu()
    # Numbers are refused because [0, 1] could as well be a list of actions.
    if mask.dtype != torch.bool or mask.shape not in (shape, shape[1:]):
        raise ValueError(
            f"Expected available to be booleans of shape {shape[1:]} or {shape}, got {mask.dtype} of shape "
            f"{tuple(mask.shape)}."
        )
    if (empty := ~mask.expand(shape).any(-1)).any():
        raise ValueError(f"Expected at least one available action, got none for context {int(empty.nonzero()[0])}.")
    return mask
