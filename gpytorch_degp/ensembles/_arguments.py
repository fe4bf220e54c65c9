"""Which arguments a network takes, so that inputs which it cannot take are refused by name."""

import inspect
import sys
from functools import lru_cache
from typing import Any

from torch import Tensor, nn

from .._internal.modes import uncompiled
from ..data import rows as _rows
from ..data.rows import Inputs

_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


def signature(network: nn.Module) -> inspect.Signature:
    forward = getattr(uncompiled(network).forward, "__func__", None)
    return _ANYTHING if forward is None else _without_self(forward)


@lru_cache(maxsize=64)
def _without_self(forward: Any) -> inspect.Signature:
    whole = inspect.signature(forward)
    return whole.replace(parameters=list(whole.parameters.values())[1:])


def positional_inputs(network: nn.Module) -> tuple[int, int]:
    """The fewest and the most tensors that it takes by position. A flag or a number with a default is none."""
    fewest = most = 0
    for parameter in signature(network).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            return max(1, fewest), sys.maxsize
        by_position = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        if not by_position or not (parameter.default is parameter.empty or parameter.default is None):
            break
        fewest, most = fewest + (parameter.default is parameter.empty), most + 1
    return max(1, fewest), max(1, most)


def check_arguments(network: nn.Module, x: Inputs) -> None:
    if isinstance(x, Tensor):
        return
    (positional, keywords), taken = _rows.arguments(x), signature(network)
    try:
        taken.bind(*positional, **keywords)
    except TypeError as error:
        raise TypeError(
            f"Expected inputs that {type(network).__name__}.forward takes, {list(taken.parameters)}, got "
            f"{len(positional)} by position and the keywords {list(keywords)}: {error}. Rename or leave out the "
            f"others. {_rows.COLUMNS_ADVICE}"
        ) from None
