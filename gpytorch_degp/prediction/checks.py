"""Checks on what scores and plots are given."""

from typing import Any

from torch import Tensor

from .._internal.checks import check_rows


def check_kind(prediction: Any, *kinds: type) -> None:
    if not isinstance(prediction, kinds):
        names = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"Expected a {names}, as returned by predict, got {type(prediction).__name__}.")


def per_row(name: str, values: Tensor) -> Tensor:
    """One number for each row, in float64 on the CPU."""
    values = check_rows(name, values)
    if values.numel() != len(values):
        raise ValueError(f"Expected {name} to hold one number for each row, got shape {tuple(values.shape)}.")
    return values.detach().double().flatten().cpu()
