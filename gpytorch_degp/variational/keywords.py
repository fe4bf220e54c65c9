"""Sending each keyword of a call to the members or to the prior."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..data import rows as _rows
from ..ensembles import BaseEnsemble


def routed(
    forward: Callable[..., Any], ensemble: BaseEnsemble, x: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The inputs with the keywords that are the members', and the keywords that are the prior's."""
    taken = inspect.signature(forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    inputs, options = {}, {}
    for name, value in kwargs.items():
        for_members = x is None or name == "task_indices" or ensemble.names_keyword(name)
        if name in list(taken)[1:] or (takes_any and not for_members and name != "diag"):
            options[name] = value
        elif name == "diag" and not for_members:
            continue  # GPyTorch's hint that only variances will be read. They are exact either way.
        else:
            for_members = True
        if for_members and value is not None:
            if getattr(value, "ndim", 0) == 0:
                raise TypeError(
                    f"Expected the keyword {name!r} to be an argument of the model's forward, or a tensor with a "
                    f"row for each input, got {value!r}."
                )
            inputs[name] = value
    if x is not None and (tasks := inputs.get("task_indices")) is not None and isinstance(x, Tensor):
        inputs["task_indices"] = tasks.expand(x.shape[: tasks.dim() if x.dim() <= 2 else -1])
    given = {} if x is None or not inputs else dict(_rows.items(_rows.as_inputs("inputs", x)))
    if twice := given.keys() & inputs.keys():
        raise TypeError(f"Got the inputs {sorted(twice)} both in a dict and as keywords. Pass each once.")
    return ({**given, **inputs} if inputs else x), options
