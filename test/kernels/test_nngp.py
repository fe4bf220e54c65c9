import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from gpytorch_degp import NeuralTangentKernel, NNGPKernel
from gpytorch_degp.kernels.activations import ACTIVATIONS

FUNCTIONS = {"relu": torch.relu, "erf": torch.erf, "tanh": torch.tanh, "cos": torch.cos}
KERNELS = (NNGPKernel, NeuralTangentKernel)


def wide_network_kernels(x, depth, function, weight_variance, bias_variance, width=512):
    """The output's covariance and JΛJᵀ for one random network, the latter by autograd."""
    inputs, outputs = [x], []
    for size in [width] * depth + [1]:
        weights = torch.randn(inputs[-1].shape[1], size) * math.sqrt(weight_variance / inputs[-1].shape[1])
        outputs.append((inputs[-1] @ weights + math.sqrt(bias_variance) * torch.randn(size)).requires_grad_())
        inputs.append(function(outputs[-1]))
    grams = [weight_variance * h @ h.T / h.shape[1] + bias_variance for h in inputs[:-1]]
    gradients = torch.autograd.grad(outputs[-1].sum(), outputs)
    tangent = sum(gram * (gradient @ gradient.T) for gram, gradient in zip(grams, gradients, strict=True))
    return torch.stack([grams[-1], tangent]).detach()


@pytest.mark.parametrize("activation", FUNCTIONS)
@pytest.mark.parametrize("depth", [0, 1, 3])
def test_kernels_are_the_limits_of_wide_networks(activation, depth):
    x = torch.randn(5, 3)
    draws = torch.stack([wide_network_kernels(x, depth, FUNCTIONS[activation], 1.5, 0.2) for _ in range(100)])
    for kind, estimate in zip(KERNELS, draws.mean(0), strict=True):
        exact = kind(depth, activation=activation, weight_variance=1.5, bias_variance=0.2)(x).to_dense()
        assert (exact - estimate).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("activation", ["erf", "tanh", "cos"])
@pytest.mark.parametrize("moments", [(0.3, 0.5, 2.0), (-2.9, 3.0, 3.1)])
def test_smooth_expectations_match_quadrature(activation, moments):
    c, a, b = torch.tensor(moments, dtype=torch.float64)
    z = torch.linspace(-8, 8, 321, dtype=torch.float64)
    weights = torch.outer(*[(-z.square() / 2).softmax(0)] * 2)
    u = (a.sqrt() * z[:, None]).requires_grad_()
    v = (c / a.sqrt() * z[:, None] + (b - c * c / a).sqrt() * z).requires_grad_()
    values = FUNCTIONS[activation](u), FUNCTIONS[activation](v)
    slopes = torch.autograd.grad(values[0].sum() + values[1].sum(), (u, v))
    tolerance = 3e-5 if activation == "tanh" else 1e-9
    for expectation, (left, right) in zip(ACTIVATIONS[activation], (values, slopes), strict=False):
        assert expectation(c, a, b).item() == pytest.approx((weights * left * right).sum().item(), abs=tolerance)


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("activation", FUNCTIONS)
@pytest.mark.parametrize("bias_variance", [0.0, 0.01])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradients_are_finite_at_duplicate_and_zero_rows(kind, activation, bias_variance, dtype):
    x = torch.tensor([[1, 2], [1, 2], [0, 0]], dtype=dtype, requires_grad=True)
    kernel = kind(3, activation=activation, bias_variance=bias_variance, learn_variances=True).to(dtype)
    covariance = kernel(x).to_dense()
    gradients = torch.autograd.grad(covariance.sum(), [x, kernel.raw_weight_variance])
    assert all(tensor.isfinite().all() for tensor in (covariance, *gradients))


def test_arc_cosine_gradient_is_right_at_duplicate_and_zero_rows():
    x = torch.tensor([[1, 2], [1, 2], [0, 0]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: NNGPKernel(2).double()(x).to_dense(), x)


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("activation", FUNCTIONS)
def test_gradients_match_finite_differences(kind, activation):
    kernel, x = kind(2, activation=activation).double(), torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: kernel(x).to_dense(), x, fast_mode=True)


def test_every_relu_path_gives_the_same_matrix_and_leaves_its_inputs(monkeypatch):
    x, kernel = torch.randn(30, 3, dtype=torch.float64), NNGPKernel(3).double()
    original = x.clone()
    in_place = kernel(x).to_dense()
    with_gradient = kernel(x.clone().requires_grad_()).to_dense()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    for other in (with_gradient, kernel(x).to_dense()):
        torch.testing.assert_close(other, in_place, rtol=1e-13, atol=1e-13)
    assert torch.equal(x, original)


@given(
    st.sampled_from(KERNELS),
    st.sampled_from(list(FUNCTIONS)),
    st.integers(0, 4),
    arrays(np.float64, (6, 2), elements=st.floats(-100, 100)),
)
def test_matrices_are_positive_semidefinite_with_consistent_blocks(kind, activation, depth, x):
    kernel, x = kind(depth, activation=activation).double(), torch.from_numpy(x)
    full = kernel(x).to_dense()
    assert torch.linalg.eigvalsh(full)[0] > -1e-7 * full.trace()
    torch.testing.assert_close(kernel(x[:2], x[2:]).to_dense(), full[:2, 2:], rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(kernel(x[:3], x[3:], diag=True), full[:3, 3:].diagonal(), rtol=1e-6, atol=1e-6)


def test_input_bias_variance_reaches_only_the_first_layer():
    x = torch.randn(4, 2)
    # A constant feature is a bias. The factor makes up for the larger fan-in.
    padded = torch.cat([x, torch.full((4, 1), math.sqrt(0.49))], 1) * math.sqrt(3 / 2)
    torch.testing.assert_close(NNGPKernel(2, input_bias_variance=0.5)(x).to_dense(), NNGPKernel(2)(padded).to_dense())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"activation": "gelu"}, ValueError),
        ({"weight_variance": 0}, ValueError),
        ({"bias_variance": -1}, ValueError),
        ({"ard_num_dims": 2}, TypeError),
    ],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises(error, match=next(iter(options))):
        NNGPKernel(1, **options)


@pytest.mark.parametrize("kind", [NNGPKernel, NeuralTangentKernel])
def test_blocks_of_rows_give_the_same_matrix_and_gradient(kind, monkeypatch):
    kernel, x = kind(2).double(), torch.randn(2, 7, 3, dtype=torch.float64, requires_grad=True)

    def matrix_and_gradient():
        matrix = kernel(x).to_dense()
        return matrix, torch.autograd.grad(matrix.square().sum(), x)

    whole = matrix_and_gradient()
    monkeypatch.setattr("gpytorch_degp.kernels.nngp._BLOCK_ENTRIES", 1)
    monkeypatch.setattr("gpytorch_degp.kernels.nngp._LEAST_ROWS", 3)
    torch.testing.assert_close(matrix_and_gradient(), whole)
