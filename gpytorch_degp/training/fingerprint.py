"""Descriptions of a run's model and options, by which a checkpoint tells another run from its own.

A description holds what was chosen, and nothing that training changes or that is drawn afresh for each model.
"""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset, Sampler

from ..data.rows import digest
from ..ensembles import BaseEnsemble

_MAX_DEPTH = 6
_LIBRARIES = ("torch", "gpytorch", "gpytorch_degp")
# State rather than choices, or not what is meant by the same run.
_IGNORED = {"self", "model", "optimizer", "last_epoch", "verbose", "generator", "data_source", "dataset", "rank"}


def layout(modules: nn.Module) -> str:
    shapes = [(name, tuple(p.shape), str(p.dtype)) for name, p in modules.named_parameters()]
    count = sum(p.numel() for p in modules.parameters())
    return f"{count} parameters, layout {hashlib.sha256(repr(sorted(shapes)).encode()).hexdigest()[:12]}"


def summary(value: Any) -> str:
    """A description that is short enough for a message."""
    text = _describe(value, 0)
    return text if len(text) <= 160 else f"{text[:140]}… {hashlib.sha256(text.encode()).hexdigest()[:12]}"


def model_parts(model: nn.Module, likelihood: nn.Module) -> dict[str, str]:
    """A summary of each part, by the name under which a difference is reported."""
    parts: dict[str, list[str]] = {"members": [], "prior": [], "measurement sampler": [], "model options": []}
    owner = {id(m): "prior" for root in model.modules() if _is_prior(root) for m in root.modules()}
    for root in model.modules():
        if isinstance(root, BaseEnsemble):
            owner.update({id(module): "members" for module in root.modules()})
        if isinstance(sampler := getattr(root, "measurement_sampler", None), nn.Module):
            owner.update({id(module): "measurement sampler" for module in sampler.modules()})
    for module in model.modules():
        part = owner.get(id(module), "model options")
        parts[part].append(_module(module, 0, values=part == "measurement sampler"))
    parts["likelihood"] = [_module(module, 0, values=True) for module in likelihood.modules()]
    return {name: summary(_Text(" ".join(lines))) for name, lines in parts.items()}


class _Text(str):
    """A finished description."""


def _is_prior(module: nn.Module) -> bool:
    return isinstance(module, gpytorch.kernels.Kernel | gpytorch.means.Mean)


def _module(module: nn.Module, depth: int, *, values: bool) -> str:
    """One module without its children. Its fixed tensors count where they are settings rather than random weights."""
    fields: dict[str, Any] = dict(_choices(module))
    own = dict(module.named_parameters(recurse=False))
    fields["frozen"] = [name for name, parameter in own.items() if not parameter.requires_grad]
    is_setting = isinstance(module, gpytorch.constraints.Interval | gpytorch.priors.Prior)
    if values or is_setting or _is_prior(module):
        fields.update({name: own[name] for name in fields["frozen"]})
        fields.update(
            {n: b for n, b in module.named_buffers(recurse=False) if values or is_setting or n == "active_dims"}
        )
    if not _from_library(module):
        fields["forward"] = getattr(module.forward, "__func__", None)
    return f"{type(module).__name__}({_fields(fields, depth)})"


def _from_library(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in _LIBRARIES


def _choices(value: Any) -> Iterator[tuple[str, Any]]:
    """The attributes that are named as a constructor's arguments, and what else a user's own class seems to set.

    Those at their defaults are left out, so that a later release can add arguments and still resume this one's runs.
    """
    defaults: dict[str, Any] = {"autocast_dtype": None}
    for kind in reversed(type(value).__mro__):
        if isinstance(constructor := vars(kind).get("__init__"), FunctionType):
            defaults |= {name: p.default for name, p in inspect.signature(constructor).parameters.items()}
    for name, item in sorted(getattr(value, "__dict__", {}).items()):
        named = name in defaults and (_from_library(value) or isinstance(value, nn.Module | Sampler))
        own = not _from_library(value) and name[0] != "_" and _is_constant(item)
        usual = named and isinstance(item, bool | int | float | str | None) and repr(item) == repr(defaults[name])
        if name not in _IGNORED and (named or own) and not usual:
            yield name, item


def _is_constant(value: Any) -> bool:
    """Whole numbers, flags and containers are left out, as they are how functions count and log their calls."""
    return isinstance(value, float | np.floating | str | FunctionType | partial | type) or inspect.isbuiltin(value)


def _fields(fields: Mapping[Any, Any], depth: int) -> str:
    shown = ((name, value) for name, value in fields.items() if not _is_empty(value))
    return ", ".join(f"{name}={_describe(value, depth + 1)}" for name, value in shown)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)


def _describe(value: Any, depth: int) -> str:
    if isinstance(value, _Text | torch.dtype):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str | range | np.generic):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, Tensor | np.ndarray):
        values = torch.as_tensor(value)
        return f"{values.item():.7g}" if values.numel() == 1 else digest(values)
    if isinstance(value, type) or inspect.isbuiltin(value):
        return value.__name__
    if depth > _MAX_DEPTH:
        return type(value).__name__
    if isinstance(value, list | tuple):
        return f"[{', '.join(_describe(item, depth + 1) for item in value)}]"
    if isinstance(value, Mapping):
        return f"{{{_fields(value, depth)}}}"
    if isinstance(value, partial):
        return _describe([value.func, value.args, value.keywords], depth)
    if isinstance(value, MethodType):
        return _describe(value.__func__, depth)
    if isinstance(value, FunctionType):
        return _function(value, depth)
    if isinstance(value, nn.Module):
        return " ".join(_module(module, depth, values=False) for module in value.modules())
    if isinstance(value, Dataset):
        return f"{type(value).__name__} of {len(value) if hasattr(value, '__len__') else '?'}"  # type: ignore[arg-type]
    return f"{type(value).__name__}({_fields(dict(_choices(value)), depth)})"


def _function(function: FunctionType, depth: int) -> str:
    """The names and constants in its code, and the constants that it reads from around it."""
    code = function.__code__
    if (function.__module__ or "").partition(".")[0] in _LIBRARIES:
        return function.__name__
    around = {name: function.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not yet assigned.
            around[name] = cell.cell_contents
    constants = {name: value for name, value in around.items() if _is_constant(value)}
    defaults = [value for value in function.__defaults__ or () if _is_constant(value)]
    return f"{function.__name__}({_describe([_code(code), defaults, constants], depth + 1)})"


def _code(code: CodeType) -> _Text:
    numbers = (repr(value) for value in code.co_consts if isinstance(value, int | float))
    inner = (_code(value) for value in code.co_consts if isinstance(value, CodeType))
    return _Text(" ".join([*code.co_names, *numbers, *inner]))


def optimizer_choices(optimizer: Any, scheduled: bool) -> Any:
    """An optimiser's settings, without those that a scheduler moves."""
    if not isinstance(optimizer, Optimizer):
        return optimizer
    moved = ("params", "param_names", *(("lr", "momentum", "betas") if scheduled else ()))

    def set_in(options: dict[str, Any], *others: str) -> dict[str, Any]:  # Releases of torch add flags that are off.
        return {name: value for name, value in sorted(options.items()) if name not in others and value is not False}

    groups = [(len(group["params"]), set_in(group, *moved)) for group in optimizer.param_groups]
    return [type(optimizer), set_in(optimizer.defaults), groups]
