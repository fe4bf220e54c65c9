import math

import pytest
import torch
from torch import nn

from gpytorch_degp import EmpiricalNTKKernel, NeuralTangentKernel


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 2, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0][:, -1]


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.abs().max().item() < 100 else x / 100).tanh()


def convolutional():
    return nn.Sequential(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(), nn.Flatten(), nn.Linear(4, 2))


@pytest.mark.parametrize(
    ("build", "shape"), [(convolutional, (3, 2)), (Recurrent, (3, 2)), (lambda: Branching(6, 2), None)]
)
def test_it_is_the_gram_matrix_of_gradients(build, shape):
    module, x = build(), torch.randn(4, 6)
    averaged, full = (EmpiricalNTKKernel(module, input_shape=shape, num_outputs=count).train() for count in (1, 2))
    assert module.training and all(parameter.requires_grad for parameter in module.parameters())
    outputs = module.eval()(x.view(4, *(shape or (6,)))).flatten()
    gradients = (torch.autograd.grad(output, list(module.parameters()), retain_graph=True) for output in outputs)
    jacobian = torch.stack([nn.utils.parameters_to_vector(gradient) for gradient in gradients])
    expected = jacobian @ jacobian.T
    with torch.no_grad():
        torch.testing.assert_close(full(x).to_dense(), expected)
        torch.testing.assert_close(full(x, diag=True), expected.diagonal())
        torch.testing.assert_close(averaged(x).to_dense(), (expected[::2, ::2] + expected[1::2, 1::2]) / 2)


def test_wide_networks_give_the_analytic_kernel():
    x, estimate = torch.randn(4, 3), torch.zeros(4, 4)
    for _ in range(10):
        network = nn.Sequential(nn.Linear(3, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 1))
        for layer in network[::2]:
            nn.init.normal_(layer.weight, std=math.sqrt(2 / layer.in_features))
            nn.init.normal_(layer.bias, std=0.1)
        kernel = EmpiricalNTKKernel(network, weight_variance=2.0, bias_variance=0.01, scale_by_fan_in=True)
        estimate += kernel(x).to_dense() / 10
    exact = NeuralTangentKernel(2, activation="tanh")(x).to_dense()
    assert (exact - estimate).norm() < 0.05 * exact.norm()


def test_frozen_parameters_are_left_out():
    layer, x = nn.Linear(3, 1), torch.randn(4, 3)
    layer.bias.requires_grad_(False)
    torch.testing.assert_close(EmpiricalNTKKernel(layer)(x).to_dense(), x @ x.T)


def test_gradients_reach_the_inputs():
    kernel = EmpiricalNTKKernel(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))).double()
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: kernel(x).to_dense(), x)


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match="max_jacobian_size"):
        EmpiricalNTKKernel(nn.Linear(1, 1000))(torch.zeros(1000, 1)).to_dense()
    with pytest.raises(ValueError, match="module's 3, got 2"):
        EmpiricalNTKKernel(nn.Linear(1, 3), num_outputs=2)(torch.zeros(2, 1)).to_dense()
    with pytest.raises(TypeError, match="with parameters"):
        EmpiricalNTKKernel(nn.ReLU())
