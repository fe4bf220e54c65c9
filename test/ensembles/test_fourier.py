import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpytorch_degp as degp


def members(x, *args):
    torch.manual_seed(0)
    return degp.FourierEnsemble(x, *args).double()


@given(exponents=st.lists(st.integers(-9, 12), min_size=1, max_size=4), offset=st.floats(-20, 20))
def test_the_members_do_not_depend_on_the_inputs_units(exponents, offset):
    x = torch.randn(30, len(exponents), generator=torch.Generator().manual_seed(1)).double()
    moved = (x + offset) * 10 ** torch.tensor(exponents).double()
    torch.testing.assert_close(members(moved)(moved), members(x)(x), atol=1e-4, rtol=0)


def test_batches_vectors_and_arrays_are_rows():
    x = torch.randn(3, 7, 1).double()
    expected = members(x.flatten(0, 1), 2)(x.flatten(0, 1))
    torch.testing.assert_close(members(x, 2)(x), expected.unflatten(1, (3, 7)))
    torch.testing.assert_close(members(x.flatten().numpy(), 2)(x.flatten()), expected)


@pytest.mark.parametrize(
    "x", [torch.zeros(1, 2), torch.tensor([[5.0, 0.0], [5.0, 1.0]]), torch.tensor([[0, 1], [2, 3]])]
)
def test_constant_columns_single_rows_and_integers_give_distinct_finite_members(x):
    assert (members(x)(x).std(0) > 0).all()


def test_one_wild_row_does_not_flatten_the_others():
    x = torch.rand(100, 1)
    x[0] = 1e9
    assert members(x).scale < 1 and members(x).bounds.abs().max() < 5


def test_a_state_dict_loads_into_members_built_from_other_rows():
    x = 50 * torch.rand(400, 2)
    first, second = degp.FourierEnsemble(x), degp.FourierEnsemble(torch.randn(5, 2))
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(x), second(x))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: degp.FourierEnsemble(2, 1), "training inputs as the first"),
        (lambda: degp.FourierEnsemble(torch.empty(0, 2)), "at least one row"),
        (lambda: degp.FourierEnsemble(torch.tensor([0.0, torch.nan])), "finite train_x"),
        (lambda: degp.FourierEnsemble(torch.rand(4, 2), 0), "out_features"),
        (lambda: degp.FourierEnsemble(torch.rand(4, 2))(torch.rand(4, 3)), "2 features"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
