"""Temporary changes to the mode of torch modules and to GPyTorch's settings, and copies of modules."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)

SETTINGS = threading.RLock()
"""Take this before building a context of GPyTorch's settings. Each belongs to the process and puts back the value
that it saw, so two threads that overlap would leave it changed."""


@contextmanager
def in_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put exactly these modules, and not their children, in evaluation mode for a block."""
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@dataclass
class _Loan:
    """A module in training mode that this many `evaluating` blocks have put in evaluation mode."""

    blocks: int = 0


_LOANS: dict[int, _Loan] = {}
_LOANS_LOCK = threading.RLock()


@contextmanager
def evaluating(*roots: nn.Module) -> Iterator[None]:
    """Call ``eval()`` on each root for a block, then give every submodule its own mode back.

    If the blocks of several threads overlap, the last one to end does that.
    """
    modules: dict[int, nn.Module] = {}
    for root in roots:
        if id(root) not in modules:  # A method holds its model.
            modules |= {id(module): module for module in submodules(root)}
    loans: dict[int, _Loan] = {}
    try:
        with _LOANS_LOCK:
            _LOANS.update({key: _Loan() for key, module in modules.items() if module.training})
            for key in modules.keys() & _LOANS.keys():
                loans[key] = _LOANS[key]
                loans[key].blocks += 1
            for root in roots if loans else ():
                root.eval()
        yield
    finally:
        with _LOANS_LOCK:
            for key, module in modules.items():
                if key in loans:
                    loans[key].blocks -= 1
                if key in loans and not loans[key].blocks:
                    module.training = True
                    _LOANS.pop(key, None)
                elif module.training:
                    module.training = False


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    active = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else nullcontext()


def submodules(root: nn.Module) -> list[nn.Module]:
    """As ``root.modules()`` but level by level, and without the time that it spends on names. For use at every step."""
    found, seen = [root], {id(root)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def batch_norm_layers(root: nn.Module) -> list[nn.Module]:
    return [module for module in submodules(root) if isinstance(module, nn.modules.batchnorm._BatchNorm)]


def reads_integers(root: nn.Module) -> bool:
    return any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in root.modules())


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def uncompiled(model: Any) -> Any:
    """The module behind the result of `torch.compile`, which shares its weights."""
    children = getattr(model, "_modules", {})
    return children["_orig_mod"] if "_orig_mod" in children else model  # noqa: SIM401  # A script's has no get.


def frozen_weights(root: nn.Module) -> list[nn.Parameter]:
    """The frozen parameters of plain networks. Those of a GP's own modules may still be set in closed form."""
    networks = (module for module in root.modules() if not type(module).__module__.startswith("gpytorch"))
    return [weight for module in networks for weight in module.parameters(recurse=False) if not weight.requires_grad]


def copy_module(root: Module, *, share_frozen: bool = False) -> Module:
    """A deep copy, also of layers that keep a computed weight, as weight norm does. Samplers share their data.

    With ``share_frozen``, the copy's `frozen_weights` use the original's memory. It may then be moved or converted,
    but nothing may be written to those weights.
    """
    shared = frozen_weights(root) if share_frozen else ()
    memo: dict[int, Any] = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in shared}
    for module in root.modules():
        computed = (value for value in vars(module).values() if isinstance(value, Tensor) and not value.is_leaf)
        memo.update({id(value): value.detach().clone() for value in computed})
        if (data := getattr(getattr(module, "measurement_sampler", None), "inputs", None)) is not None:
            memo[id(data)] = data
    copy = deepcopy(root, memo)
    for parameter in copy.parameters():
        if not parameter.is_leaf:  # A scripted module's copy is still tied to the original.
            parameter.detach_().requires_grad_()
    return copy
