"""The analytic kernel of a convolutional network with infinitely many channels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from .._internal.checks import check_count
from .activations import ACTIVATIONS, check_activation
from .base import NetworkKernel, unflatten_rows

_CHUNK_ELEMENTS = 2**20


class ConvNNGPKernel(NetworkKernel):
    """The NN-GP of ``depth`` convolutions, each followed by φ, and a linear readout of all positions.

    Only covariances between the same position of two images matter (Garriga-Alonso et al., 2019), so
    the cost is linear in the pixels. That rules out pooling; for it, use `MonteCarloNNGPKernel`.

    Args:
        depth: The number of convolutions. Each pads with ``kernel_size // 2`` zeros.
        input_shape: (channels, height, width), or (channels, length). The kernel takes flat rows.
        kernel_size: The filters' side.
        stride: Of every convolution.
        activation: As for `NNGPKernel`.
        weight_variance: σw². Weights are N(0, σw²/fan-in).
        bias_variance: σb².
        learn_variances: Whether the variances get gradients.
        **kwargs: GPyTorch's ``active_dims`` and ``batch_shape``.

    Example:
        >>> ConvNNGPKernel(2, input_shape=(1, 8, 8))(torch.randn(4, 64)).to_dense().shape
        torch.Size([4, 4])
    """

    def __init__(
        self,
        depth: int,
        *,
        input_shape: Sequence[int],
        kernel_size: int = 3,
        stride: int = 1,
        activation: str = "relu",
        weight_variance: float = 2.0,
        bias_variance: float = 0.01,
        learn_variances: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight_variance, bias_variance, learn_variances, **kwargs)
        if not isinstance(input_shape, Sequence) or len(input_shape) not in (2, 3):
            raise ValueError(
                f"Expected input_shape as (channels, height, width) or (channels, length), got {input_shape!r}."
            )
        self.depth = check_count("depth", depth)
        self.input_shape = tuple(check_count("a size in input_shape", size) for size in input_shape)
        self.kernel_size = check_count("kernel_size", kernel_size)
        self.stride = check_count("stride", stride)
        self.activation = check_activation(activation)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        self.check_call(x1, x2, params)
        dtype = torch.promote_types(x1.dtype, self.raw_weight_variance.dtype)
        # Everything below is …×rows×columns×channels×height×width, with 1 where it does not vary.
        rows, columns = (self._images(x.to(dtype)).unsqueeze(-4) for x in (x1, x2))
        if diag:
            return self._covariance(rows, columns, self._variances(columns)).squeeze(-1)
        columns = columns.transpose(-5, -4)
        variances = self._variances(columns)
        blocks = rows.split(max(1, _CHUNK_ELEMENTS // max(1, columns.numel())), -5)
        return torch.cat([self._covariance(block, columns, variances) for block in blocks], -2)

    def _images(self, x: Tensor) -> Tensor:
        images = unflatten_rows(x, self.input_shape)
        return images.unsqueeze(-2) if len(self.input_shape) == 2 else images

    def _covariance(self, rows: Tensor, columns: Tensor, column_variances: list[Tensor]) -> Tensor:
        products = (rows * columns).mean(-3)
        for variances in zip(self._variances(rows), column_variances, strict=True):
            products = ACTIVATIONS[self.activation].values(self._convolve(products), *variances)
        return self.weight_variance * products.mean((-2, -1)) + self.bias_variance

    def _variances(self, images: Tensor) -> list[Tensor]:
        """The variance at each position after each convolution."""
        variances = [self._convolve(images.square().mean(-3))]
        while len(variances) < self.depth:
            variances.append(self._convolve(ACTIVATIONS[self.activation].square(variances[-1])))
        return variances

    def _convolve(self, products: Tensor) -> Tensor:
        """The covariance of a random convolution's outputs, from its inputs' products averaged over channels."""
        window = (self.kernel_size if len(self.input_shape) == 3 else 1, self.kernel_size)
        padding = (window[0] // 2, window[1] // 2)
        means = avg_pool2d(products.flatten(0, -3), window, self.stride, padding).unflatten(0, products.shape[:-2])
        return torch.addcmul(self.bias_variance[..., None, None], self.weight_variance[..., None, None], means)
