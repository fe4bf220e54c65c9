"""The analytic kernel of an infinitely wide multilayer perceptron."""

from typing import Any

import torch
from torch import Tensor

from .._checks import check_count
from .activations import EXPECTATIONS
from .base import NetworkKernel, Variance, inner_products


class NNGPKernel(NetworkKernel):
    """The covariance of an infinitely wide MLP with random weights (the NN-GP).

    K⁰ = σw²·x·x′/d + σb², then ``depth`` times K ← σw²·E[φ(u)φ(v)] + σb², with (u, v) ~ N(0, K).

    Args:
        depth: The number of hidden layers.
        activation: φ.
        weight_variance: σw².
        bias_variance: σb².
        input_bias_variance: A σb² of its own for K⁰. A larger one spreads the first layer's kinks
            over the inputs rather than keeping them near the origin.
        learn_variances: Whether the variances get gradients.
        **kwargs: GPyTorch's ``active_dims`` and ``batch_shape``.
    """

    input_bias_variance = Variance()

    def __init__(
        self,
        depth: int,
        *,
        activation: str = "relu",
        weight_variance: float = 2.0,
        bias_variance: float = 0.01,
        input_bias_variance: float | None = None,
        learn_variances: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight_variance, bias_variance, learn_variances, **kwargs)
        self.depth = check_count("depth", depth, minimum=0)
        if activation not in EXPECTATIONS:
            raise ValueError(f"Expected activation to be one of {sorted(EXPECTATIONS)}, got {activation!r}.")
        self.activation = activation
        if input_bias_variance is not None:
            self.register_variance("input_bias_variance", input_bias_variance, learn_variances)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if params.get("last_dim_is_batch"):
            raise ValueError("NNGPKernel does not support last_dim_is_batch; use active_dims.")
        weight, bias = self.weight_variance, self.bias_variance
        input_bias = getattr(self, "input_bias_variance", bias)
        dtype = torch.promote_types(x1.dtype, weight.dtype)
        x1, x2 = x1.to(dtype), x2.to(dtype)
        expectation = EXPECTATIONS[self.activation]

        covariance = torch.addcmul(input_bias, weight, inner_products(x1, x2, diag))
        rows = torch.addcmul(input_bias, weight, inner_products(x1, x1, True))
        columns = rows if x2 is x1 else torch.addcmul(input_bias, weight, inner_products(x2, x2, True))
        for layer in range(self.depth):
            if layer:
                shared = columns is rows
                rows = torch.addcmul(bias, weight, expectation(rows, rows, rows))
                columns = rows if shared else torch.addcmul(bias, weight, expectation(columns, columns, columns))
            covariance = torch.addcmul(bias, weight, expectation(covariance, rows, columns if diag else columns.mT))
        return covariance.squeeze(-1) if diag else covariance
