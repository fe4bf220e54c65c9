import gpytorch
import torch
from linear_operator.operators import KroneckerProductLinearOperator

import gpytorch_degp as degp


def test_is_k_kron_identity_which_a_multitask_kernel_is_not():
    base, x1, x2 = gpytorch.kernels.RBFKernel(), torch.randn(4, 2), torch.randn(5, 2)
    kernel, expected = degp.IndependentOutputKernel(base, 3), torch.kron(base(x1, x2).to_dense(), torch.eye(3))
    assert isinstance(kernel(x1).evaluate_kernel(), KroneckerProductLinearOperator)
    torch.testing.assert_close(kernel(x1, x2).to_dense(), expected)
    torch.testing.assert_close(kernel(x1, diag=True), kernel(x1).to_dense().diagonal())
    assert not torch.allclose(gpytorch.kernels.MultitaskKernel(base, 3, rank=0)(x1, x2).to_dense(), expected)
