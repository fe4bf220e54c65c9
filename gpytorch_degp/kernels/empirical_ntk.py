"""The tangent kernel of one finite network."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from .._internal.checks import check_count
from .base import NetworkKernel, unflatten_rows
from .jacobians import row_jacobians


class EmpiricalNTKKernel(NetworkKernel):
    """k(x, x′) = J(x)·Λ·J(x′)ᵀ, where J is a module's Jacobian in its trainable parameters.

    Λ is σw² for weight matrices and σb² for the rest, so the defaults give JJᵀ. The kernel keeps a frozen
    copy of the module, in evaluation mode. If all the module's parameters are frozen, all of them count.

    Args:
        module: Maps n inputs to n×C (or n) outputs.
        num_outputs: With 1, the kernel is averaged over the module's outputs. With C, it is the whole
            interleaved nC×nC matrix.
        input_shape: The shape of one input, if the module does not take flat rows.
        weight_variance: σw².
        bias_variance: σb².
        scale_by_fan_in: Whether a weight's variance is σw²/fan-in. With weights drawn likewise, the wide
            limit is then `NeuralTangentKernel`.
        learn_variances: Whether the variances get gradients.
        max_jacobian_size: The most numbers, rows × outputs × parameters, that a Jacobian may hold. To shrink it,
            freeze layers before you build the kernel.
        **kwargs: GPyTorch's ``active_dims`` and ``batch_shape``.

    Example:
        >>> network = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
        >>> EmpiricalNTKKernel(network)(torch.randn(4, 3)).to_dense().shape
        torch.Size([4, 4])
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        num_outputs: int = 1,
        input_shape: Sequence[int] | None = None,
        weight_variance: float = 1.0,
        bias_variance: float = 1.0,
        scale_by_fan_in: bool = False,
        learn_variances: bool = False,
        max_jacobian_size: int = 2**28,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight_variance, bias_variance, learn_variances, **kwargs)
        if not isinstance(module, nn.Module) or not list(module.parameters()):
            raise TypeError(f"Expected a torch.nn.Module with parameters, got {type(module).__name__}.")
        self.num_outputs = check_count("num_outputs", num_outputs)
        self.input_shape = None if input_shape is None else tuple(input_shape)
        self.scale_by_fan_in = scale_by_fan_in
        self.max_jacobian_size = check_count("max_jacobian_size", max_jacobian_size)
        parameters = dict(module.named_parameters())
        self._names = [name for name, parameter in parameters.items() if parameter.requires_grad] or list(parameters)
        self.module = deepcopy(module).requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "EmpiricalNTKKernel":
        super().train(mode)
        self.module.eval()
        return self

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return self.num_outputs

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        self.check_call(x1, x2, params)
        first = self._features(x1)
        second = first if x2 is x1 else self._features(x2)
        dtype = torch.promote_types(x1.dtype, self.raw_weight_variance.dtype)
        weight, bias = self.weight_variance, self.bias_variance
        terms = []
        for name in self._names:
            a, b, parameter = first[name].to(dtype), second[name].to(dtype), self.module.get_parameter(name)
            fan_in = parameter[0].numel() if parameter.dim() > 1 and self.scale_by_fan_in else 1
            variance = weight / fan_in if parameter.dim() > 1 else bias
            terms.append(variance * ((a * b).sum(-1, keepdim=True) if diag else a @ b.mT))
        covariance = sum(terms[1:], terms[0])
        return covariance.squeeze(-1) if diag else covariance

    def _features(self, x: Tensor) -> dict[str, Tensor]:
        """Each parameter's Jacobian, with one row for each row of the kernel."""
        weights: dict[str, Tensor] = {name: self.module.get_parameter(name) for name in self._names}
        rows = x.flatten(0, -2)
        if rows.is_floating_point():
            rows = rows.to(weights[self._names[0]].dtype)
        if self.input_shape is not None:
            rows = unflatten_rows(rows, self.input_shape)
        count = self.module(rows[:1]).numel()
        if self.num_outputs not in (1, count):
            raise ValueError(f"Expected num_outputs to be 1 or the module's {count}, got {self.num_outputs}.")
        size = sum(weight.numel() for weight in weights.values())
        if len(rows) * count * size > self.max_jacobian_size:
            raise ValueError(
                f"The Jacobian of {len(rows):,} rows × {count} outputs × {size:,} parameters is above "
                f"max_jacobian_size={self.max_jacobian_size:,}. Use fewer rows, or freeze some of the module's layers."
            )
        jacobians = row_jacobians(self.module, weights, rows)
        shape = (*x.shape[:-2], x.shape[-2] * self.num_outputs, -1)
        return {name: J.reshape(shape) * (self.num_outputs / count) ** 0.5 for name, J in jacobians.items()}
