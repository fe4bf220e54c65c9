import gpytorch
import pytest
import torch
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp import FeatureKernel


def network():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.ReLU())


@pytest.mark.parametrize("base", [degp.NNGPKernel(1), gpytorch.kernels.RBFKernel()])
def test_it_is_the_base_kernel_on_a_frozen_copy(base):
    trunk, images = network(), torch.randn(5, 2, 4, 4)
    kernel, x = FeatureKernel(base, trunk, input_shape=(2, 4, 4)).train(), images.flatten(1)
    assert trunk.training and all(parameter.requires_grad for parameter in trunk.parameters())
    expected = base(trunk.eval()(images).flatten(1)).to_dense()
    nn.init.zeros_(trunk[0].weight)
    torch.testing.assert_close(kernel(x).to_dense(), expected)
    torch.testing.assert_close(kernel(x[:2], x[2:]).to_dense(), expected[:2, 2:])
    torch.testing.assert_close(kernel(x, diag=True), expected.diagonal())
    torch.testing.assert_close(kernel(x.expand(3, -1, -1)).to_dense(), expected.expand(3, -1, -1))


def test_bad_arguments():
    with pytest.raises(TypeError, match="kernel and then"):
        FeatureKernel(network(), degp.NNGPKernel(1))
    with pytest.raises(ValueError, match="32 values"):
        FeatureKernel(degp.NNGPKernel(1), network(), input_shape=(2, 4, 4))(torch.randn(5, 31)).to_dense()
    with pytest.raises(RuntimeError, match="input_shape"):
        FeatureKernel(degp.NNGPKernel(1), network())(torch.randn(5, 32)).to_dense()
