"""Input checks that every layer shares. Each error says what was expected and what came."""

import importlib
import math
from numbers import Integral, Real
from types import ModuleType
from typing import Any

import numpy as np
import torch
from gpytorch import settings
from torch import Tensor


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"Expected {name} to be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def check_number(name: str, value: Any, *, allow_zero: bool = True) -> float:
    """Return ``value`` as a float if it is finite and not negative."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf or (value == 0 and not allow_zero):
        bound = "of at least 0" if allow_zero else "above 0"
        raise ValueError(f"Expected {name} to be a finite number {bound}, got {value!r}.")
    return float(value)


def check_fraction(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"Expected {name} strictly between 0 and 1, such as 0.9, got {value!r}.")
    return float(value)


def as_tensor(name: str, value: Any) -> Tensor:
    """Convert arrays, lists and data frames; tensors pass through."""
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        return value
    if isinstance(value, Tensor) and value.is_nested:
        raise TypeError(f"Expected {name} of one length, got a nested tensor. Pad it, and pass a mask beside it.")
    if isinstance(value, Tensor) or hasattr(value, "toarray"):
        remedy = "to_dense()" if isinstance(value, Tensor) else "toarray()"
        raise TypeError(
            f"Expected dense {name}, got a sparse {type(value).__name__}. Call its {remedy}, or if that is too "
            "large, do so for each batch in a DataLoader's collate_fn."
        )
    try:
        array = np.array(value, order="C")
        if array.dtype == object and hasattr(value, "iloc"):  # Columns of several types, or pandas' nullable ones.
            array = np.array(value.astype("Float64").to_numpy(np.float64, na_value=np.nan), order="C")
        return torch.from_numpy(array)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"Expected {name} to be a tensor or an array of numbers, got {type(value).__name__}: {error}"
        ) from error


def check_finite(name: str, values: Tensor, first_row: int = 0) -> None:
    # An exported graph cannot branch on data.
    if not values.is_floating_point() or torch.compiler.is_exporting():
        return
    # The sum is several times faster than isfinite, and only overflow sends good data past it.
    # A captured step can defer the reading of a Boolean, though not that of a number.
    if values.detach().sum().abs() < math.inf:
        return
    bad = ~torch.atleast_1d(values).isfinite()
    if bad.any():
        raise ValueError(
            f"Expected finite {name}, got {int(bad.sum())} NaN or infinite value(s) as {values.dtype}, the "
            f"first in row {first_row + int(bad.nonzero()[0, 0])}. Drop, impute or rescale them."
        )


def nan_is_missing() -> bool:
    """Whether the user has asked GPyTorch to take a target of NaN for a missing one."""
    return settings.observation_nan_policy.value() != "ignore"


def check_rows(name: str, values: Any, *, missing: bool = False) -> Tensor:
    """Return ``values`` as a tensor of finite rows, of which there is at least one.

    With ``missing``, NaN passes while GPyTorch's ``observation_nan_policy`` allows it.
    """
    values = as_tensor(name, values)
    if values.dim() == 0 or values.numel() == 0:
        raise ValueError(f"Expected at least one row of {name}, got an empty shape {tuple(values.shape)}.")
    if values.is_complex():
        raise TypeError(f"Expected real {name}, got {values.dtype}.")
    check_finite(name, values.where(values == values, 0) if missing and nan_is_missing() else values)
    return values


def match_targets(targets: Any, like: Tensor) -> Tensor:
    """Give real targets the shape and dtype of ``like``, so that they can never broadcast against it.

    One trailing dimension of size 1 may be added or dropped. Any other mismatch is an error.
    """
    targets = check_rows("targets", targets, missing=True)
    if not same_but_for_a_column(targets.shape, like.shape):
        raise ValueError(
            f"Expected targets of shape {tuple(like.shape)}, one for each row and output of the model, "
            f"got {tuple(targets.shape)}."
        )
    return targets.reshape(like.shape).to(like)


def same_but_for_a_column(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    return first in (second, (*second, 1)) or (*first, 1) == second


def match_labels(labels: Any, shape: torch.Size, num_classes: int, ignored: int | None = None) -> Tensor:
    """Return class labels as int64 of the given shape, each in ``range(num_classes)``, or -1 if it is missing."""
    labels = check_rows("labels", labels, missing=True)
    if labels.shape not in (shape, (*shape, 1)):
        advice = ""
        if labels.shape == (*shape, num_classes) and ((labels == 0) | (labels == 1)).all():
            one_hot = (labels.sum(-1) == 1).all()
            advice = " For one-hot labels, pass labels.argmax(-1)."
            advice = advice if one_hot else " For any number of labels a row, use MultiLabelLikelihood."
        raise ValueError(
            f"Expected labels of shape {tuple(shape)}, one class index for each row, got {tuple(labels.shape)}.{advice}"
        )
    indices = labels.long()
    unusable = indices.clamp(0, num_classes - 1) != labels
    bad = unusable & (labels == labels) if labels.is_floating_point() else unusable
    if ignored is not None:
        bad = bad & (indices != ignored)
        unusable = unusable | (indices == ignored) if 0 <= ignored < num_classes else unusable
    if bad.any():
        value = labels[bad][0].item()
        advice = "Number the classes from 0, and mark rows to skip with the likelihood's ignore_index."
        raise ValueError(
            f"Expected labels to be whole numbers in the range 0 to {num_classes - 1}, got {value}. "
            + (advice if value == int(value) else "Real targets need a likelihood for regression.")
        )
    # A captured step runs on past a failed check, and an index out of range would be fatal on a GPU.
    return indices.masked_fill(unusable, -1).reshape(shape)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs the optional package '{module}'. From a checkout of gpytorch-degp, run: "
            f'pip install ".[{extra}]"'
        ) from error
