import math

import pytest
import torch
from torch.nn import functional

from gpytorch_degp import ConvNNGPKernel, NNGPKernel
from gpytorch_degp.kernels import convolutional


@pytest.mark.parametrize(
    ("shape", "size", "stride", "activation"),
    [((2, 5, 4), 3, 1, "relu"), ((1, 6, 6), 2, 2, "tanh"), ((3, 7), 3, 2, "erf"), ((1, 4, 4), 3, 1, "cos")],
)
def test_it_is_the_limit_of_wide_networks(shape, size, stride, activation):
    x = torch.randn(1, *shape) + torch.randn(4, *shape)
    convolve = functional.conv2d if len(shape) == 3 else functional.conv1d
    estimate = torch.zeros(4, 4)
    for _ in range(100):
        hidden = x
        for _ in range(2):
            weights = torch.randn(128, hidden.shape[1], *[size] * (len(shape) - 1))
            weights *= math.sqrt(1.5 / weights[0].numel())
            hidden = convolve(hidden, weights, math.sqrt(0.1) * torch.randn(128), stride, size // 2)
            hidden = getattr(torch, activation)(hidden)
        estimate += (1.5 * hidden.flatten(1) @ hidden.flatten(1).T / hidden[0].numel() + 0.1) / 100
    options = dict(kernel_size=size, stride=stride, activation=activation, weight_variance=1.5, bias_variance=0.1)
    exact = ConvNNGPKernel(2, input_shape=shape, **options)(x.flatten(1)).to_dense()
    assert (exact - estimate).norm() < 0.03 * exact.norm()


def test_one_pixel_gives_the_dense_kernel():
    x = torch.randn(5, 3)
    kernel = ConvNNGPKernel(3, input_shape=(3, 1, 1), kernel_size=1)
    torch.testing.assert_close(kernel(x).to_dense(), NNGPKernel(3)(x).to_dense())


def test_chunks_do_not_change_the_matrix(monkeypatch):
    x, kernel = torch.randn(7, 18), ConvNNGPKernel(2, input_shape=(2, 3, 3))
    whole = kernel(x, x[:4]).to_dense()
    monkeypatch.setattr(convolutional, "_CHUNK_ELEMENTS", 150)
    torch.testing.assert_close(kernel(x, x[:4]).to_dense(), whole)


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match="channels, height, width"):
        ConvNNGPKernel(1, input_shape=(9,))
    with pytest.raises(ValueError, match="flat rows of 9"):
        ConvNNGPKernel(1, input_shape=(1, 3, 3))(torch.randn(2, 1, 3, 3)).to_dense()
