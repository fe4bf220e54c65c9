"""The analytic kernels of an infinitely wide multilayer perceptron."""

from typing import Any

import torch
from torch import Tensor

from .._internal.checks import check_count
from .activations import ACTIVATIONS, check_activation
from .base import NetworkKernel, Variance, inner_products

_BLOCK_ENTRIES, _LEAST_ROWS = 2**17, 64
"""On a CPU a large matrix goes through the layers in blocks of rows, whose temporaries stay in the cache."""


class NNGPKernel(NetworkKernel):
    """The covariance of an infinitely wide MLP with random weights (the NN-GP).

    K⁰ = σw²·x·x′/d + σb², then ``depth`` times K ← σw²·E[φ(u)φ(v)] + σb², with (u, v) ~ N(0, K). The default
    variances are the paper's.

    | ``activation`` | Far from the data | E[φ(u)φ(v)] |
    | --- | --- | --- |
    | ``"relu"`` | Functions and their standard deviation grow linearly | Exact: the arc-cosine kernel |
    | ``"erf"`` | Functions level off | Exact |
    | ``"tanh"`` | Functions level off | That of a sum of four erfs, within 4e-5 of tanh in value and slope |
    | ``"cos"`` | Predictions return to the prior | Exact. At depth 1, an RBF kernel plus its mirror image. |

    Args:
        depth: The number of hidden layers. 0 gives a linear model.
        activation: φ.
        weight_variance: σw².
        bias_variance: σb².
        input_bias_variance: A σb² of its own for K⁰. A larger one spreads the first layer's kinks
            over the inputs rather than keeping them near the origin. With ``"cos"``, about 2 damps the mirror image.
        learn_variances: Whether the variances get gradients. The functional ELBO can then lower its KL by moving the
            prior onto the posterior.
        **kwargs: GPyTorch's ``active_dims`` and ``batch_shape``.

    Example:
        >>> NNGPKernel(depth=2)(torch.randn(4, 3)).to_dense().shape
        torch.Size([4, 4])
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
        self.activation = check_activation(activation)
        if input_bias_variance is not None:
            self.register_variance("input_bias_variance", input_bias_variance, learn_variances)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        self.check_call(x1, x2, params)
        dtype = torch.promote_types(x1.dtype, self.raw_weight_variance.dtype)
        x1, x2 = x1.to(dtype), x2.to(dtype)
        if diag:
            return self._covariance(x1, x2, True).squeeze(-1)
        is_eager = x1.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        if not is_eager or x1.shape[:-1].numel() * x2.shape[-2] <= 2 * _BLOCK_ENTRIES:
            return self._covariance(x1, x2, False)
        rows = max(_LEAST_ROWS, _BLOCK_ENTRIES // (x1.shape[:-2].numel() * x2.shape[-2]))
        return torch.cat([self._covariance(block, x2, False) for block in x1.split(rows, -2)], -2)

    def _covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        return self._propagate(x1, x2, diag, tangent=False)

    def _propagate(self, x1: Tensor, x2: Tensor, diag: bool, *, tangent: bool) -> Tensor:
        """K after the last layer, or Θ if ``tangent``."""
        weight, bias = self.weight_variance, self.bias_variance
        input_bias = self.input_bias_variance if "raw_input_bias_variance" in self._parameters else bias
        activation = ACTIVATIONS[self.activation]

        result = covariance = torch.addcmul(input_bias, weight, inner_products(x1, x2, diag))
        rows = torch.addcmul(input_bias, weight, inner_products(x1, x1, True))
        columns = rows if x2 is x1 else torch.addcmul(input_bias, weight, inner_products(x2, x2, True))
        for layer in range(self.depth):
            if layer:
                shared = columns is rows
                rows = torch.addcmul(bias, weight, activation.square(rows))
                columns = rows if shared else torch.addcmul(bias, weight, activation.square(columns))
            moments = covariance, rows, columns if diag else columns.mT
            covariance = torch.addcmul(bias, weight, activation.values(*moments))
            result = covariance + weight * activation.slopes(*moments) * result if tangent else covariance
        return result


class NeuralTangentKernel(NNGPKernel):
    """The neural tangent kernel (NTK) of an infinitely wide MLP. It takes the arguments of `NNGPKernel`.

    Θ⁰ = K⁰, then ``depth`` times Θ ← K + σw²·E[φ′(u)φ′(v)]·Θ. That is the limit of JΛJᵀ, where J is the
    network's Jacobian and Λ holds its parameters' prior variances.

    Example:
        >>> NeuralTangentKernel(depth=2)(torch.randn(4, 3)).to_dense().shape
        torch.Size([4, 4])
    """

    def _covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        # ReLU's term turns a rounding error ε between near rows into √ε, too much for float32.
        return self._propagate(x1.double(), x2.double(), diag, tangent=True).to(x1.dtype)
