"""Checks on the tensors that a BoTorch model is given."""

from typing import Any

import torch
from torch import Tensor

from .._internal.checks import as_tensor, check_finite, check_rows


def check_training_data(train_X: Any, train_Y: Any, train_Yvar: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Copies of the data, all of one floating dtype."""
    X, Y = check_rows("train_X", train_X).detach(), check_rows("train_Y", train_Y).detach()
    if X.dim() != 2 or Y.dim() != 2 or len(X) != len(Y):
        raise ValueError(
            f"Expected train_X of shape n×d and train_Y of shape n×m, got {tuple(X.shape)} and {tuple(Y.shape)}. "
            "For one output, pass train_Y.unsqueeze(-1). Batches of data sets are not supported."
        )
    dtype = torch.promote_types(X.dtype, Y.dtype)
    X = X.to(dtype if dtype in (torch.float32, torch.float64) else torch.float64, copy=True)
    if train_Yvar is None:
        return X, Y.to(X, copy=True), None
    return X, Y.to(X, copy=True), check_variances("train_Yvar", train_Yvar, Y.shape).detach().to(X, copy=True)


def check_variances(name: str, value: Any, shape: torch.Size) -> Tensor:
    """Return noise variances expanded to ``shape``."""
    variances = as_tensor(name, value)
    check_finite(name, variances)
    if (variances < 0).any():
        raise ValueError(f"Expected {name} to hold variances of at least 0, got {variances.min().item():g}.")
    sizes = zip(reversed(variances.shape), reversed(shape), strict=False)
    if variances.dim() > len(shape) or any(size not in (1, expected) for size, expected in sizes):
        raise ValueError(f"Expected {name} of shape {tuple(shape)}, got {tuple(variances.shape)}.")
    return variances.expand(shape)


def check_bounds(bounds: Any, like: Tensor) -> Tensor:
    bounds = check_rows("bounds", bounds).detach().to(like, copy=True)
    if bounds.shape != (2, like.shape[-1]) or (bounds[0] > bounds[1]).any():
        raise ValueError(f"Expected bounds of shape 2×{like.shape[-1]}, lower then upper, got {bounds.tolist()}.")
    return bounds


def check_points(X: Any, like: Tensor) -> Tensor:
    """Return …×q×d points in the dtype of ``like``."""
    X = as_tensor("X", X)
    if X.dim() < 2 or X.shape[-1] != like.shape[-1]:
        raise ValueError(f"Expected X of shape …×q×{like.shape[-1]}, got {tuple(X.shape)}.")
    X = X.to(like.dtype)
    check_finite("X", X)
    return X


def append_rows(old: Tensor, new: Tensor) -> Tensor:
    batch_shape = torch.broadcast_shapes(old.shape[:-2], new.shape[:-2])
    return torch.cat([part.detach().expand(*batch_shape, -1, -1) for part in (old, new)], -2)
