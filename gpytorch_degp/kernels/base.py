"""The weight and bias variances that all network kernels have."""

import math
from collections.abc import Callable
from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._internal.checks import check_number
from .._internal.modes import reads_integers
from .._internal.settings import StoresSettings


class Variance:
    """A non-negative kernel parameter, stored under GPyTorch's name ``raw_<name>``."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.raw_name = f"raw_{name}"

    def __get__(self, kernel: Kernel | None, owner: type | None = None) -> Any:
        if kernel is None:
            return self
        return getattr(kernel, f"{self.raw_name}_constraint").transform(getattr(kernel, self.raw_name))

    def __set__(self, kernel: Kernel, value: Tensor | float) -> None:
        raw, constraint = getattr(kernel, self.raw_name), getattr(kernel, f"{self.raw_name}_constraint")
        value = torch.as_tensor(value, dtype=torch.float64)
        if not (value >= 0).all():
            raise ValueError(f"Expected a variance of at least 0, got {value}.")
        with torch.no_grad():
            raw.copy_(constraint.inverse_transform(value))


class NetworkKernel(StoresSettings, Kernel):
    """A kernel of networks with N(0, σw²/fan-in) weights and N(0, σb²) biases.

    The variances are fixed unless ``learn_variances`` is set: the functional ELBO can otherwise
    lower the KL by shrinking the prior onto the posterior.
    """

    describes_networks = True
    """Networks can follow this prior without inducing points."""
    _adopted_settings = ("depth", "activation", "kernel_size", "stride", "scale_by_fan_in")
    batch_shape: torch.Size
    active_dims: Tensor | None
    raw_weight_variance: Tensor
    register_constraint: Callable[..., None]
    weight_variance = Variance()
    bias_variance = Variance()

    def __init__(self, weight_variance: float, bias_variance: float, learn_variances: bool, **kwargs: Any) -> None:
        if unknown := set(kwargs) - {"active_dims", "batch_shape"}:  # GPyTorch would ignore them silently.
            raise TypeError(f"{type(self).__name__} got unexpected arguments: {sorted(unknown)}.")
        super().__init__(**kwargs)
        check_number("weight_variance", weight_variance, allow_zero=False)
        self.register_variance("weight_variance", weight_variance, learn_variances)
        self.register_variance("bias_variance", bias_variance, learn_variances)

    def register_variance(self, name: str, value: float, learn: bool) -> None:
        value = check_number(name, value)
        # Zero has no finite raw value to take a step from.
        raw = nn.Parameter(torch.zeros(*self.batch_shape, 1, 1), requires_grad=learn and value > 0)
        self.register_parameter(f"raw_{name}", raw)
        self.register_constraint(f"raw_{name}", Positive())
        setattr(self, name, value)

    def check_call(self, x1: Tensor, x2: Tensor, params: dict[str, Any]) -> None:
        if params.get("last_dim_is_batch"):
            raise ValueError(f"{type(self).__name__} does not support last_dim_is_batch; use active_dims.")
        if x1.shape[-1] != x2.shape[-1]:
            raise ValueError(f"Expected rows of one length, got shapes {tuple(x1.shape)} and {tuple(x2.shape)}.")


def for_network(rows: Tensor, network: nn.Module, dtype: torch.dtype) -> Tensor:
    """Give ``rows`` the network's dtype, unless they are integers for an embedding layer."""
    return rows if not rows.is_floating_point() and reads_integers(network) else rows.to(dtype)


def unflatten_rows(x: Tensor, input_shape: tuple[int, ...]) -> Tensor:
    """Give GPyTorch's flat rows their own shape again."""
    if x.shape[-1] != math.prod(input_shape):
        raise ValueError(
            f"Expected flat rows of {math.prod(input_shape)} values for input_shape={input_shape}, got shape "
            f"{tuple(x.shape)}. Pass x.flatten(1)."
        )
    return x.unflatten(-1, input_shape)


def inner_products(x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
    """Mean products of rows: …×n×m, or …×n×1 for matching rows if ``diag``."""
    return (x1 * x2).mean(-1, keepdim=True) if diag else (x1 / x1.shape[-1]) @ x2.mT
