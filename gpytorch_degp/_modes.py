"""Temporary changes to the mode of torch modules."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn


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


@contextmanager
def evaluating(*roots: nn.Module) -> Iterator[None]:
    """Call ``eval()`` on each root for a block, then give every submodule its own mode back."""
    modes = [(module, module.training) for root in roots for module in root.modules()]
    for root in roots:
        root.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def batch_norm_layers(root: nn.Module) -> list[nn.Module]:
    return [module for module in root.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
