import unittest

import pytest
import torch
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase as _KernelCase
from torch import nn

import gpytorch_degp as degp


def mlp(width=16):
    return nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())


class TestMonteCarloNNGPKernel(_KernelCase, unittest.TestCase):
    def create_kernel_no_ard(self, **kwargs):
        def any_width():
            return nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 4, 1), nn.ReLU())

        torch.manual_seed(0)  # The test case compares separately built kernels.
        return degp.MonteCarloNNGPKernel(any_width, num_samples=2, **kwargs)


del _KernelCase


def test_converges_to_the_analytic_kernel():
    x, variances = torch.randn(10, 3), {"weight_variance": 1.5, "bias_variance": 0.3}
    exact = degp.NNGPKernel(2, **variances)(x).to_dense()

    def error(width, count):
        estimate = degp.MonteCarloNNGPKernel(lambda: mlp(width), num_samples=count, **variances)(x).to_dense()
        return (estimate - exact).norm() / exact.norm()

    assert error(384, 400) < 0.02 < error(8, 2)


def test_fixed_until_resampled_so_lazy_blocks_agree():
    kernel, x = degp.MonteCarloNNGPKernel(lambda: nn.Sequential(mlp(), nn.Dropout())).train(), torch.randn(6, 3)
    whole = kernel(x).to_dense()
    torch.testing.assert_close(kernel(x)[:2, 2:].to_dense(), whole[:2, 2:])
    kernel.resample()
    assert not torch.allclose(kernel(x).to_dense(), whole)


def test_convolutions_get_their_shape_back():
    kernel = degp.MonteCarloNNGPKernel(lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU()), input_shape=(2, 4, 4))
    images = torch.randn(5, 2, 4, 4)
    features = torch.cat([network(images).flatten(1) for network in kernel.networks], 1)
    torch.testing.assert_close(kernel(images.flatten(1)).to_dense(), 2 * features @ features.T / 120 + 0.01)
    with pytest.raises(ValueError, match="flatten"):
        kernel(images).to_dense()


def test_precomputed_rows_skip_the_networks():
    kernel, x, seen = degp.MonteCarloNNGPKernel(mlp), torch.randn(6, 3), []
    expected = kernel(x).to_dense()
    kernel.precompute(x[:4], batch_size=3)
    kernel.load_state_dict(kernel.state_dict())
    kernel.networks[0].register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    order = torch.tensor([5, 0, 3, 4, 2, 1])
    torch.testing.assert_close(kernel(x[order].double()).to_dense().float(), expected[order][:, order])
    assert seen == [2]


@pytest.mark.parametrize("change", ["resample", "load"])
def test_precomputed_features_go_with_their_weights(change):
    kernel, other, x = degp.MonteCarloNNGPKernel(mlp), degp.MonteCarloNNGPKernel(mlp), torch.randn(6, 3)
    kernel.precompute(x)
    if change == "resample":
        kernel.resample()
        other.load_state_dict(kernel.state_dict())
    else:
        kernel.load_state_dict(other.state_dict())
    torch.testing.assert_close(kernel(x).to_dense(), other(x).to_dense())


def test_mixed_precision_keeps_the_kernel_positive_semi_definite():
    kernel, x = degp.MonteCarloNNGPKernel(mlp, num_samples=2), torch.randn(50, 3).double()
    full = kernel(x).to_dense()
    kernel.autocast_dtype = torch.bfloat16
    mixed = kernel(x).to_dense()
    assert 0 < (mixed - full).norm() < 0.02 * full.norm()
    assert torch.linalg.eigvalsh(mixed).min() > -1e-10
