"""A model and its likelihood in one file, which loads without any data."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from gpytorch.models import ApproximateGP, ExactGP
from torch import Tensor, nn

from .._internal import storage
from .._internal.modes import copy_module, device_of, evaluating, uncompiled
from .._internal.random import seeded
from ..data import rows as _rows
from ..ensembles import BaseEnsemble, ShardedEnsemble
from ..ensembles.last_layer import Trunk
from ..formats.networks import FILE_FORMAT, FILE_VERSION, upgrade_file
from ..likelihoods import HeteroscedasticLikelihood
from ..models import Method, as_method
from . import assembly, members, single
from .choices import Choices
from .members import Networks, route_of
from .model import NetworksGP
from .plan import Plan
from .sample import Sample
from .student import Form, Student, like_a_member, run
from .targets import build_likelihood

_ROUTES = {
    "factory": "a function that builds networks",
    "list": "a list of networks",
    "single": "a single network",
    "trunk": "a MultiHeadEnsemble",
}


class _MismatchError(ValueError):
    """What was passed to `load` does not suit the file."""


def save(path: str | os.PathLike[str], model: nn.Module, likelihood: Likelihood) -> None:
    """Write a model and its likelihood to one file, for `load`.

    The file holds all weights, the calibration and what familiarity needs, as tensors and plain values, and no training
    row. It replaces any file at ``path`` whole, or else not at all.

    Example:
        >>> network, data = nn.Linear(4, 2), (torch.randn(20, 4), torch.arange(20) % 2)
        >>> model, likelihood = degp.from_networks(network, data, verbose=False)
        >>> save("model.pt", model, likelihood)
        >>> model, likelihood = load("model.pt", network)
    """
    own = uncompiled(model)
    as_method(own)
    if not isinstance(likelihood, Likelihood):
        raise TypeError(f"Expected a GPyTorch likelihood as the third argument, got {type(likelihood).__name__}.")
    if any(isinstance(module, ShardedEnsemble) for module in own.modules()):
        raise TypeError("Expected a whole model, got a part of a sharded one. Save each process's state_dict.")
    content = dict(
        model=own.state_dict(), likelihood=likelihood.state_dict(), likelihood_class=type(likelihood).__name__
    )
    if isinstance(own, NetworksGP):
        content |= dict(plan=asdict(own.plan), choices=asdict(own.choices), defaults=dict(own.fit_defaults))
        content |= dict(probe=_probe(own))
    elif isinstance(own, Student):
        content |= dict(student=own.form._asdict(), plan=own.plan and asdict(own.plan))
        content |= dict(probe=_probe(own)) if own.plan else {}
    storage.write(Path(path), FILE_FORMAT, FILE_VERSION, content)


def load(
    path: str | os.PathLike[str],
    networks: Networks,
    likelihood: Likelihood | None = None,
    *,
    device: torch.device | str | None = None,
) -> tuple[Any, Likelihood]:
    """Read what `save` wrote, in evaluation mode. No code in the file is run.

    The arguments supply the code, and stay as they are. All weights come from the file.

    Args:
        path: The file.
        networks: What `from_networks` was given, or networks that are built in the same way. For a model that you
            built yourself, another one that is built in the same way. For a student, the function that `distill` was
            given, or else what its teacher would need. One network will do in place of a list.
        likelihood: One that is built as the saved one was, unless that came from `from_networks`.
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

    content = upgrade_file(storage.read(Path(path), FILE_FORMAT, FILE_VERSION, refuse))
    try:
        build = _student if "student" in content else _rebuilt if "plan" in content else _copied
        model, own_likelihood = build(content, networks, device)
        likelihood = own_likelihood if likelihood is None else copy_module(likelihood)
        if likelihood is None or type(likelihood).__name__ != content["likelihood_class"]:
            raise _MismatchError(f"it holds a {content['likelihood_class']}. Pass one that is built as that one was")
        likelihood.load_state_dict(content["likelihood"])
    except torch.OutOfMemoryError:
        raise
    except _MismatchError as error:
        raise refuse(str(error)) from None
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise refuse(f"it is for other networks. {str(error)[:600].rstrip('. ')}") from error
    return model.to(device).eval(), likelihood.to(device_of(model)).eval()


def _copied(content: dict[str, Any], model: Any, device: Any) -> tuple[nn.Module, None]:
    if not isinstance(model, ApproximateGP | ExactGP | Method):
        raise _MismatchError("its model did not come from from_networks. Pass a model that is built as that one was")
    model = copy_module(model)
    model.load_state_dict(content["model"])
    return model, None


def _rebuilt(content: dict[str, Any], networks: Any, device: Any) -> assembly.Pair:
    plan, (route, networks) = Plan(**content["plan"]), route_of(networks)
    if route != plan.route or (route == "list" and len(networks) != plan.num_members):
        count = f" ({plan.num_members})" * (plan.route == "list")
        raise _MismatchError(f"it is for other networks: it was made from {_ROUTES[plan.route]}{count}. Pass the same")
    with seeded(0):
        model, likelihood = _blank(networks, plan, device)
    _load_checked(model, content)
    model.fit_defaults = content["defaults"]
    model.choices = Choices(**content["choices"] | {"training": model.fit_defaults})
    return model, likelihood


def _student(content: dict[str, Any], networks: Any, device: Any) -> tuple[nn.Module, Likelihood | None]:
    form, plan = Form(**content["student"]), content["plan"] and Plan(**content["plan"])
    with seeded(0):
        ensemble = _one_member(networks, form, plan, device)
        model = Student(ensemble, form, plan).to(device_of(ensemble))
    if plan is None:
        model.load_state_dict(content["model"])
        return model, None
    _load_checked(model, content)
    likelihood = build_likelihood(plan.task, plan.num_outputs, torch.ones(plan.num_outputs))
    if content["likelihood_class"] == HeteroscedasticLikelihood.__name__:
        heavy_tails = any("deg_free" in name for name in content["likelihood"])
        likelihood = HeteroscedasticLikelihood(plan.num_outputs, heavy_tails=heavy_tails)
    return model, likelihood.to(model.output_center.dtype)


def _one_member(networks: Any, form: Form, plan: Plan | None, device: Any) -> BaseEnsemble:
    if isinstance(networks, ApproximateGP | ExactGP | Method):
        return like_a_member(networks)
    if plan is not None and plan.route in ("single", "trunk"):
        return like_a_member(_blank(networks, plan, device)[0])
    route, networks = route_of(networks)
    if route != "factory":
        route, networks = "list", [networks] if route == "single" else networks[:1]
    ensemble = members.whole_networks(route, networks, 1, device)
    ensemble.joins_pairs = form.varying_noise  # type: ignore[assignment]
    if plan is not None:
        assembly.put_in_units(ensemble, plan, _made_up_sample(plan))
    return ensemble


def _load_checked(model: Any, content: dict[str, Any]) -> None:
    model.load_state_dict(content["model"])
    found, wanted = _probe(model), content["probe"]
    if found.shape != wanted.shape or (found - wanted).abs().max() > 0.05 * wanted.abs().max():
        raise _MismatchError(
            "it is for other networks: these have weights of the same shapes, but compute something else with them. "
            "Check their activations and settings"
        )


def _blank(networks: Any, plan: Plan, device: Any) -> assembly.Pair:
    """The model that the plan describes, with made-up numbers."""
    sample = _made_up_sample(plan)
    if plan.route != "single":
        ensemble = members.whole_networks(plan.route, networks, plan.num_members, device)
        ensemble.joins_pairs = plan.pair  # type: ignore[assignment]
        return assembly.around_whole(ensemble, plan, sample)
    trunk = Trunk(single.frozen_copy(networks, device), plan.last_layer, plan.reads, plan.padding)
    trunk.ignores_padding = plan.ignores_padding
    around = assembly.around_heads if plan.adapter_rank is None else assembly.around_adapters
    return around(single.shared_ensemble(trunk, plan, sample, None), plan, sample, None)


def _made_up_sample(plan: Plan) -> Sample:
    x, y = _two_rows(plan), torch.zeros(2, plan.num_outputs)
    unknown = y * torch.nan
    return Sample([_rows.Batch(x, unknown)], unknown, y, plan.num_rows, plan.batch_size, plan.splittable, 1)


def _two_rows(plan: Plan) -> Any:
    return _rows.take(plan.example, torch.zeros(2, dtype=torch.long, device="cpu"))


@torch.no_grad()
def _probe(model: Any) -> Tensor:
    """What the user's code computes for the plan's made-up row, less its mean, in which a bias would hide a change."""
    ensemble = model.ensemble
    with evaluating(model), seeded(0):
        x = ensemble.cast(_rows.move(_two_rows(model.plan), device_of(ensemble)))
        if model.plan.route == "single":
            values = ensemble.trunk(x)
        else:  # A student may have a single output, so its features count.
            values = run(ensemble, model.form, x)[1] if isinstance(model, Student) else ensemble(x)
    values = values.double().cpu()
    return (values - values.mean()).nan_to_num()
