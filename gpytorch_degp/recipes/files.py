"""A model from `from_networks` and its likelihood in one file, which loads without any data."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._internal import storage
from .._internal.modes import device_of, evaluating, uncompiled
from .._internal.random import seeded
from ..data import rows as _rows
from ..ensembles.last_layer import Trunk
from ..models import DeepEnsembleGP
from . import assembly, members, single
from .build import Networks, as_list
from .choices import Choices
from .plan import Plan
from .sample import Sample

_FORMAT, _VERSION = "gpytorch_degp.save", 1
_ROUTES = {"factory": "a function that builds networks", "list": "a list of networks", "single": "a single network"}


def save(path: str | os.PathLike[str], model: nn.Module, likelihood: Likelihood) -> None:
    """Write a model from `from_networks` and its likelihood to one file, for `load`.

    The file holds all weights, the calibration and what familiarity needs, as tensors and plain values. It replaces any
    file at ``path`` whole, or else not at all.

    Example:
        >>> network, data = nn.Linear(4, 2), (torch.randn(20, 4), torch.arange(20) % 2)
        >>> model, likelihood = degp.from_networks(network, data, verbose=False)
        >>> save("model.pt", model, likelihood)
        >>> model, likelihood = load("model.pt", network)
    """
    own: Any = uncompiled(model)
    if not isinstance(plan := getattr(own, "plan", None), Plan):
        raise TypeError(
            f"Expected a model from from_networks, got a {type(own).__name__} that was built another way. Save its "
            "state_dict and the likelihood's, and load them into the same model."
        )
    if plan.sharded:
        raise TypeError("Expected a whole model, got a part of a sharded one. Save each process's state_dict.")
    if type(likelihood).__name__ != own.choices.likelihood:
        raise TypeError(
            f"Expected the {own.choices.likelihood} that from_networks made, got a {type(likelihood).__name__}. Save "
            "the two state dicts instead."
        )
    content = dict(plan=asdict(plan), choices=asdict(own.choices), defaults=dict(own.fit_defaults), probe=_probe(own))
    storage.write(
        Path(path), _FORMAT, _VERSION, content | dict(model=own.state_dict(), likelihood=likelihood.state_dict())
    )


def load(
    path: str | os.PathLike[str], networks: Networks, *, device: torch.device | str | None = None
) -> tuple[DeepEnsembleGP, Likelihood]:
    """Read what `save` wrote, in evaluation mode. No code in the file is run.

    Args:
        path: The file.
        networks: What `from_networks` was given, or networks that are built in the same way. They supply the code and
            stay as they are. The weights come from the file.
        device: Where to put the model. By default it is where the networks are.

    Raises:
        CheckpointError: The file is damaged, foreign, newer, or for other networks.

    Example:
        >>> def network():
        ...     return nn.Linear(4, 1)
        >>> save("model.pt", *degp.from_networks(network, (torch.randn(20, 4), torch.randn(20)), verbose=False))
        >>> degp.predict(*load("model.pt", network), torch.randn(3, 4)).mean.shape
        torch.Size([3])
    """

    def refuse(problem: str) -> storage.CheckpointError:
        return storage.CheckpointError(f"Cannot load {os.fspath(path)}: {problem}.")

    given, content = as_list(networks), storage.read(Path(path), _FORMAT, _VERSION, refuse)
    plan = Plan(**content["plan"])
    route = "factory" if given is None else "single" if len(given) == 1 else "list"
    if route != plan.route or (route == "list" and len(given or ()) != plan.num_members):
        count = f" ({plan.num_members})" * (plan.route == "list")
        raise refuse(f"it is for other networks: it was made from {_ROUTES[plan.route]}{count}. Pass the same")
    try:
        with seeded(0):
            model, likelihood = _blank(given or networks, replace(plan, released=False), device)
        if plan.released:
            model.as_released()
        _make_room(model, content["model"])
        model.load_state_dict(content["model"])
        likelihood.load_state_dict(content["likelihood"])
        found, wanted = _probe(model), content["probe"]
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise refuse(f"it is for other networks. {str(error)[:600].rstrip('. ')}") from error
    if found.shape != wanted.shape or (found - wanted).abs().max() > 0.05 * wanted.abs().max():
        raise refuse(
            "it is for other networks: these have weights of the same shapes, but compute something else with them. "
            "Check their activations and settings"
        )
    model.fit_defaults = content["defaults"]
    model.choices = Choices(**content["choices"] | {"training": model.fit_defaults})
    return model.eval(), likelihood.eval()


def _blank(networks: Any, plan: Plan, device: Any) -> assembly.Pair:
    """The model that the plan describes, with made-up numbers."""
    x, y = _rows.take(plan.example, torch.zeros(2).long()), torch.zeros(2, plan.num_outputs)
    sample = Sample(
        [_rows.Batch(x, y * torch.nan)], y * torch.nan, y, plan.num_rows, plan.batch_size, plan.splittable, 1
    )
    if plan.route != "single":
        ensemble = members.whole_networks(networks, plan.num_members, device)
        return assembly.around_whole(ensemble, members.prepare(ensemble, plan, sample), plan, sample, None)
    trunk = Trunk(single.frozen_copy(networks[0], device), plan.last_layer, plan.reads, plan.padding)
    trunk.ignores_padding = plan.ignores_padding
    around = assembly.around_heads if plan.adapter_rank is None else assembly.around_adapters
    return around(single.shared_ensemble(trunk, plan, sample, None), plan, sample, None)


def _make_room(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Give the buffers that hold the data's statistics their saved shapes. The networks' own have to match."""
    for name, buffer in model.named_buffers():
        if name in state and ".members." not in name and ".trunk." not in name:
            buffer.data = torch.empty_like(state[name], device=buffer.device)


@torch.no_grad()
def _probe(model: Any) -> Tensor:
    """What the user's code computes for the plan's made-up row, less its mean, in which a bias would hide a change."""
    ensemble = model.ensemble
    with evaluating(model), seeded(0):
        x = ensemble.cast(_rows.move(_rows.take(model.plan.example, torch.zeros(2).long()), device_of(ensemble)))
        values = (ensemble.trunk(x) if model.plan.route == "single" else ensemble(x)).double().cpu()
    return (values - values.mean()).nan_to_num()
