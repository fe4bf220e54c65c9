"""The inputs of a call: which keywords go where, which tensors are task numbers, and what the prior reads."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._internal.checks import check_finite
from ..data import rows as _rows
from ..data.rows import Inputs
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


def without_tasks(ensemble: BaseEnsemble, x: Any) -> tuple[Any, Tensor | None]:
    """The members' inputs, and any ``task_indices`` that came with them."""
    if not isinstance(x, Mapping) or "task_indices" not in x or ensemble.names_keyword("task_indices"):
        return x, None
    others = {key: part for key, part in x.items() if key != "task_indices"}
    return (others[0] if list(others) == [0] else others), x["task_indices"]


def checked(ensemble: BaseEnsemble, x: Any, name: str = "inputs") -> tuple[Any, Tensor | None]:
    """As `without_tasks`, for finite inputs in the members' dtype."""
    given, tasks = without_tasks(ensemble, _rows.as_inputs(name, x))
    x = ensemble.cast(given)
    for (_, part), (_, before) in zip(_rows.items(x), _rows.items(given), strict=True):
        if part.dtype != before.dtype:
            check_finite(name, part)  # A float64 can overflow a float32.
    return x, tasks


def flat_rows(x: Inputs, prior_inputs: Callable[..., Tensor] | None, batch_dims: int) -> Tensor:
    """What the prior reads of the members' inputs, …×n×d."""
    if prior_inputs is None:
        rows = x if isinstance(x, Tensor) else _rows.flat(x)
    elif not isinstance(rows := _rows.call(prior_inputs, x), Tensor) or rows.shape[:1] != _rows.first(x).shape[:1]:
        got = f"shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
        raise ValueError(f"Expected prior_inputs to return a tensor of {_rows.count(x)} rows, got {got}.")
    return rows.unsqueeze(-1) if rows.dim() == 1 else rows.flatten(batch_dims + 1)


def warn_of_integers(x: Inputs) -> None:
    warnings.warn(
        f"No input is of floating point, so the prior reads the integers of {next(_rows.items(x))[0]!r} as numbers. "
        "For tokens, pass prior_inputs= a function that gives each row's embedding.",
        stacklevel=1,
    )


def real_rows(rows: Tensor) -> Tensor:
    """Rows that inducing points or a remainder can be among."""
    if not rows.is_floating_point():
        raise ValueError(
            "Inducing points and the remainder need a prior that reads real numbers. Pass prior_inputs= an embedding."
        )
    return rows.to(torch.promote_types(rows.dtype, torch.float32))
