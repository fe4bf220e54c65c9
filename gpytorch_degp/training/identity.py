"""What tells one run from another, so that a checkpoint resumes only its own.

An object is described by its public class name and its settings. This package's private classes and the places of
modules within a model do not count, as they may change between releases. Nor does anything that is drawn afresh for
each model, such as the first weights of an untrained one. Code is not read: a `Probe` compares what it computes.
"""

import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import gpytorch
import numpy as np
import torch
from torch import Tensor, nn

from .._internal import processes
from .._internal.modes import evaluating
from .._internal.random import seeded
from ..data.batches import Rows
from ..data.rows import Inputs, digest
from ..ensembles import BaseEnsemble
from ..models import as_method
from ..variational.diagnosis import interim
from .options import Options

_PACKAGE = __name__.partition(".")[0]
_MAX_DEPTH = 4
_PROBE_TOLERANCE = 0.01
_NOT_SETTINGS = {"model", "optimizer", "generator", "data_source", "dataset", "rank", "verbose", "last_epoch"}
_RUNS: WeakKeyDictionary[nn.Module, tuple[Path, dict[str, str], dict[str, str]]] = WeakKeyDictionary()
"""For each model, the checkpoint of its latest run, and its parts at the end of that run and at the start."""


def of_call(model: nn.Module, options: Options, rows: Rows, validation: Rows | None) -> dict[str, Any]:
    """The data and the options, each under the name by which a difference is reported."""
    optimizer = options.optimizer
    plain = ("epochs", "kl_weight", "calibrate", "patience", "seed", "mixed_precision", "spread")
    described = {
        "weights, noise, groups or times": rows.columns,
        "order of rows": rows.sampler,
        "validation rows": validation and [validation.digest(), validation.columns],
        "regularizers": options.regularizers,
        "optimizer or scheduler": optimizer.choices(model),
        "max_grad_norm": optimizer.max_grad_norm and float(optimizer.max_grad_norm),
    }
    return {
        "data": rows.outline(),
        "rows": rows.digest(),
        "validation": options.fraction if validation is None else validation.outline(),
        "batch_size": rows.batch_size,
        "processes": processes.row_shares(),
        "optimizer": [option is not None for option in (optimizer.optimizer, optimizer.scheduler)],
        "lr": optimizer.lr and float(optimizer.lr),
        "likelihood_lr": optimizer.likelihood_lr and float(optimizer.likelihood_lr),
        "accumulate": optimizer.accumulate,
        **{name: getattr(options, name) for name in plain},
        **{name: _shortened(_describe(value, 0)) for name, value in described.items()},
    }


@contextmanager
def of_model(model: nn.Module, likelihood: nn.Module, path: Path) -> Iterator[dict[str, str]]:
    """The model's parts, for the block of a run. A model that is as this run left it counts as it did at the start."""
    parts = _model_parts(model, likelihood)
    earlier_path, left, first = _RUNS.get(model, (None, None, parts))
    parts = first if (earlier_path, left) == (path.resolve(), parts) else parts
    try:
        yield parts
    finally:
        _RUNS[model] = path.resolve(), _model_parts(model, likelihood), parts


class Probe:
    """A summary of the model's predictions on a few rows. With the same weights, other code gives another one."""

    def __init__(self, model: nn.Module, x: Inputs) -> None:
        self._model, self._x = model, x

    @torch.no_grad()
    def __call__(self) -> dict[str, Any]:
        method = as_method(self._model)
        with seeded(0), interim(), evaluating(method):
            values = method.marginals(self._x).loc.double()
        return {
            "of": f"{digest(self._x)} {values.device.type}",
            "moments": [values.mean().item(), values.std(correction=0).item()],
        }

    def contradicts(self, stored: dict[str, Any]) -> bool:
        """It cannot tell on another kind of device, or if the rows are augmented at random."""
        found = self()
        tolerance = _PROBE_TOLERANCE * max(map(abs, stored["moments"]))
        pairs = zip(found["moments"], stored["moments"], strict=True)
        return found["of"] == stored["of"] and any(abs(now - then) > tolerance for now, then in pairs)


def frozen_weights_that_differ(modules: nn.Module, state: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """The frozen weights of the user's networks that loading ``state`` would change, each with a copy."""
    frozen = {weight for weight in _network_weights(modules) if not weight.requires_grad}
    stored = (
        (weight, state[name]) for name, weight in modules.named_parameters() if weight in frozen and name in state
    )
    return [(weight, weight.clone()) for weight, value in stored if not torch.equal(weight.cpu(), value.cpu())]


def _model_parts(model: nn.Module, likelihood: nn.Module) -> dict[str, str]:
    shapes = [f"{tuple(p.shape)} {p.dtype}" for p in nn.ModuleList([model, likelihood]).parameters()]
    parts = {"model": shapes, "members": [], "prior": [], "measurement sampler": [], "model options": []}
    for part, place, module in _walk(model, "model options"):
        if _public_name(type(module)) and not isinstance(module, nn.ModuleList | nn.ModuleDict):
            parts[part].append(place + _describe_module(module, part))
    parts["likelihood"] = [_describe_module(m, "likelihood") for m in likelihood.modules() if _public_name(type(m))]
    trained = _network_weights(model) if as_method(model).record.trained else []
    parts["trained weights to start from"] = [digest(weight) for weight in trained]
    return {name: _shortened(" ".join(sorted(lines))) for name, lines in parts.items()}


def _network_weights(model: nn.Module) -> list[nn.Parameter]:
    """The weights in the user's own networks. Those in a prior are left out, as they are often random."""
    layers = (module for part, _, module in _walk(model, "members") if part == "members" and _is_plain(module))
    return [weight for layer in layers for weight in layer.parameters(recurse=False)]


def _walk(module: nn.Module, part: str, place: str = "") -> Iterator[tuple[str, str, nn.Module]]:
    """Each module, with the part of the model that it belongs to and its path within a network of the user's."""
    if isinstance(module, gpytorch.kernels.Kernel | gpytorch.means.Mean):
        part = "prior"
    elif isinstance(module, BaseEnsemble) and part != "prior":
        part = "members"
    yield part, place, module
    for name, child in module.named_children():
        within = "" if _is_ours(type(module)) or _is_ours(type(child)) else f"{place}{name}."
        yield from _walk(child, "measurement sampler" if name == "measurement_sampler" else part, within)


def _describe_module(module: nn.Module, part: str) -> str:
    """One module without its children. Its fixed tensors count where they are settings, and not weights."""
    fields = dict(_settings(module))
    frozen = {name: p for name, p in module.named_parameters(recurse=False) if not p.requires_grad}
    buffers = dict(module.named_buffers(recurse=False))
    if part in ("likelihood", "measurement sampler") or isinstance(
        module, gpytorch.constraints.Interval | gpytorch.priors.Prior
    ):
        fields |= frozen | buffers
    elif isinstance(module, gpytorch.kernels.Kernel | gpytorch.means.Mean):
        fields |= frozen | {"active_dims": buffers.get("active_dims")}
    elif frozen:
        fields["frozen"] = len(frozen)
    return f"{_public_name(type(module))}({_describe_fields(fields, 0)})"


def _is_plain(module: nn.Module) -> bool:
    return type(module).__module__.partition(".")[0] not in ("gpytorch", _PACKAGE)


def _is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == _PACKAGE


def _public_name(kind: type) -> str:
    """The name that programs know a class by. A private class of this package has none."""
    if not _is_ours(kind):
        return kind.__name__
    namespace = vars(sys.modules[".".join(kind.__module__.split(".")[:2])])
    return next((name for name in namespace.get("__all__", ()) if namespace.get(name) is kind), "")


def _settings(value: Any) -> Iterator[tuple[str, Any]]:
    """The attributes that are named as a constructor's arguments, and a foreign class's other constants.

    Arguments at their defaults are left out, so that a later release can add some and still resume this one's runs.
    Other whole numbers and flags are left out, as they are how objects count and log their calls.
    """
    defaults: dict[str, Any] = {}
    for kind in reversed(type(value).__mro__):
        if inspect.isfunction(constructor := vars(kind).get("__init__")):
            defaults |= {name: p.default for name, p in inspect.signature(constructor).parameters.items()}
    from_library = type(value).__module__.partition(".")[0] in ("torch", "gpytorch", _PACKAGE)
    for name, item in vars(value).items():
        if name in defaults:
            chosen = not (isinstance(item, bool | int | float | str | None) and repr(item) == repr(defaults[name]))
        else:
            constant = isinstance(item, float | str | partial | type) or inspect.isroutine(item)
            chosen = constant and not from_library and not name.startswith("_")
        if chosen and name not in _NOT_SETTINGS:
            yield name, item


def _describe_fields(fields: Mapping[Any, Any], depth: int) -> str:
    return ", ".join(sorted(f"{name}={_describe(v, depth + 1)}" for name, v in fields.items() if v is not None))


def _describe(value: Any, depth: int) -> str:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        values = torch.as_tensor(value)
        return f"{values.item():.6g}" if values.numel() == 1 else digest(values)
    if value is None or isinstance(value, bool | int | float | str | range | torch.dtype):
        return repr(value)
    if isinstance(value, type):
        return _public_name(value)
    if inspect.isroutine(value):
        return "function" if (value.__module__ or "").partition(".")[0] == _PACKAGE else value.__name__
    if depth > _MAX_DEPTH:
        return "…"
    if isinstance(value, partial):
        return _describe([value.func, value.args, value.keywords], depth)
    if isinstance(value, list | tuple):
        return f"[{', '.join(_describe(item, depth + 1) for item in value)}]"
    if isinstance(value, Mapping):
        return f"{{{_describe_fields(value, depth)}}}"
    name = _public_name(type(value))
    if not name or not hasattr(value, "__dict__") or isinstance(value, torch.utils.data.Dataset):
        return name
    return f"{name}({_describe_fields(dict(_settings(value)), depth)})"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _shortened(text: str) -> str:
    return text if len(text) <= 160 else f"{text[:140]}… {_hash(text)}"
