"""Large batched products, against `torch.bmm` in float64."""

import pytest
import torch
from torch.testing import assert_close

from gpytorch_degp._internal import products
from gpytorch_degp._internal.products import batched_product


@pytest.fixture(autouse=True)
def _everything_is_large(monkeypatch):
    for name in ("_LARGE", "_LEAST_SIDE", "_LEAST_WORK"):
        monkeypatch.setattr(products, name, 0)
    monkeypatch.setattr(products, "_onednn_is_faster", lambda: hasattr(torch.ops.mkldnn, "_linear_pointwise"))


def derivatives(product, first, second):
    first, second = first.requires_grad_(), second.requires_grad_()
    values = product(first, second).add_(1)
    gradients = torch.autograd.grad(values.sin().sum(), (first, second), create_graph=True)
    return values, *gradients, *torch.autograd.grad(gradients[0].square().sum(), (first, second))


@pytest.mark.parametrize(("rows", "inner", "columns"), [(7, 5, 4), (7, 5, 1), (7, 1, 4), (1, 5, 4), (1, 1, 1)])
@pytest.mark.parametrize("shared", [False, True], ids=["own rows", "shared rows"])
def test_values_and_two_orders_of_gradient(rows, inner, columns, shared):
    first = torch.randn(1 if shared else 3, rows, inner).expand(3, -1, -1)
    second = torch.randn(3, inner, 2 * columns)[..., ::2]
    expected = derivatives(torch.bmm, first.double(), second.double())
    assert_close(derivatives(batched_product, first, second), expected, check_dtype=False, atol=1e-3, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("argument", [0, 1])
def test_jacobians(transform, argument):
    inputs = torch.randn(2, 4, 3), torch.randn(2, 3, 2)
    with torch.no_grad():
        assert_close(transform(batched_product, argument)(*inputs), transform(torch.bmm, argument)(*inputs))


def test_autocast_and_export_get_torchs_own_product():
    class Product(torch.nn.Module):
        def forward(self, first, second):
            return batched_product(first, second)

    inputs = torch.randn(2, 4, 3), torch.randn(2, 3, 2)
    assert "mkldnn" not in str(torch.export.export(Product(), inputs).graph)
    with torch.autocast("cpu", torch.bfloat16):
        assert batched_product(*inputs).dtype == torch.bfloat16
