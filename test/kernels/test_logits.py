import pytest
import torch

import gpytorch_degp as degp
from gpytorch_degp import LogitKernel
from test.helpers import small_model


def test_only_the_common_shift_is_narrowed():
    base, x = degp.NNGPKernel(1), torch.randn(5, 2)
    kernel, shift = LogitKernel(base, 4, scale=50.0, shift_variance=0.01), torch.full((4, 4), 0.25)
    between = 50 * (torch.eye(4) - shift) + 0.5 * shift
    torch.testing.assert_close(kernel(x).to_dense(), torch.kron(base(x).to_dense(), between), rtol=1e-4, atol=1e-5)
    assert not any(parameter.requires_grad for parameter in kernel.parameters())


def test_the_kl_stays_structured_and_the_base_kernel_can_learn():
    base = degp.NNGPKernel(1, learn_variances=True)
    model = small_model(4, kernel=LogitKernel(base, 4), max_measurement_size=12)  # Too small for a dense prior.
    model(torch.randn(8, 2))
    model.variational_strategy.kl_divergence().backward()
    assert base.raw_weight_variance.grad != 0


@pytest.mark.parametrize(
    "options", [{"num_classes": 1}, {"scale": 0}, {"shift_variance": 0}, {"shift_variance": 2}, {"base_kernel": None}]
)
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        LogitKernel(**{"base_kernel": degp.NNGPKernel(1), "num_classes": 3, **options})
