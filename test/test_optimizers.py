import torch
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_degp._internal.optimizers import AdamInUnits, orthogonalized


@given(rows=st.integers(1, 9), columns=st.integers(1, 9), exponent=st.integers(-12, 12))
def test_a_step_keeps_the_singular_vectors_and_levels_the_singular_values(rows, columns, exponent):
    matrices = torch.randn(3, rows, columns, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ orthogonalized(10.0**exponent * matrices) @ right.mT
    found = inner.diagonal(dim1=-2, dim2=-1)
    torch.testing.assert_close(inner, found.diag_embed())
    assert ((found - 1).abs() < 0.35)[values > 0.02 * values.norm(dim=-1, keepdim=True)].all()


def test_adam_in_units_is_adam_on_the_standardised_parameter():
    units, standard = torch.tensor([1e-3, 50.0]).double(), torch.randn(4, 2).double().requires_grad_()
    raw = (standard.detach() * units).requires_grad_()
    for values, optimizer in (
        (lambda: standard, torch.optim.Adam([standard], 0.1)),
        (lambda: raw / units, AdamInUnits([raw], 0.1, units)),
    ):
        for _ in range(5):
            optimizer.zero_grad()
            values().sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(raw / units, standard, atol=1e-4, rtol=0)
