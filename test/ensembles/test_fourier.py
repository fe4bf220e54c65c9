import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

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


@pytest.mark.parametrize(("stored", "built", "width"), [(400, 5, 2), (2000, 5, 2), (5, 2000, 2), (2000, 3000, 5)])
def test_a_state_dict_loads_into_members_built_from_other_rows(stored, built, width):
    x = 50 * torch.rand(stored, width)
    first, second = degp.FourierEnsemble(x), degp.FourierEnsemble(torch.randn(built, width), width=8)
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(x), second(x))
    assert [p.requires_grad for p in second.parameters()] == [True] * len([*first.parameters()])


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((300, 2), {}, (10, 1, False)),
        ((2000, 2), {}, (5, 2, True)),
        ((2000, 6), {}, (5, 3, False)),
        ((2000, 2), {"grids": False, "num_members": 3, "depth": 4}, (3, 4, False)),
    ],
)
def test_the_members_size_themselves_unless_told(shape, options, expected):
    ensemble = degp.FourierEnsemble(torch.randn(shape), **options)
    assert (ensemble.num_members, ensemble.depth, ensemble.grids is not None) == expected


def test_columns_with_few_values_do_not_coarsen_the_others():
    time = torch.rand(3000, 1)
    stations = torch.randn(3, 2)[torch.arange(3000) % 3]
    alone, joined = degp.FourierEnsemble(time), degp.FourierEnsemble(torch.cat([time, stations], -1))
    assert joined.frequencies[0].max() == alone.frequencies.max() > 100 and joined.frequencies[1:].max() <= 3
    assert joined.grids.sizes.max() == alone.grids.sizes.max() and len(joined.grids.groups) == 3


def test_each_grid_is_scipys_quadratic_spline_of_its_values():
    x = torch.rand(2000, 2).double()
    grids = (ensemble := members(x)).grids
    z = (x[:50] - ensemble.center) / ensemble.scale
    found, position = grids.levels(z).detach(), (z @ grids.placement + grids.origin).clamp(0, 1)
    for level, (size, start) in enumerate(zip(grids.sizes, grids.strides[:, -1], strict=True)):
        values = grids.values.detach()[start:, 3, 0][: (size + 2).prod()].view((size + 2).tolist()[::-1]).T
        expected = map_coordinates(values.numpy(), (position * size + 0.5).T.numpy(), order=2, prefilter=False)
        torch.testing.assert_close(found[:, level, 3, 0], torch.from_numpy(expected), atol=1e-5, rtol=0)


def test_a_small_group_of_rows_is_not_stored():
    x = torch.stack([torch.rand(2000), torch.arange(2000) % 3.0], -1)
    x[:4, 1] = 7
    ensemble = degp.FourierEnsemble(x)
    stored = ensemble.grids.groups[:, 1] * ensemble.scale[1] + ensemble.center[1]
    assert stored.tolist() == pytest.approx([0, 1, 2], abs=1e-5)


@pytest.mark.parametrize("width", [2, 300])
def test_many_rows_with_constant_and_wild_columns_give_finite_members_far_away(width):
    x = torch.randn(1600, width)
    x[:, 0], x[0, 1] = 7.0, 1e30
    assert degp.FourierEnsemble(x, width=8)(torch.cat([x[:5], 1e6 * x[1:5]])).abs().max() < 10


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: degp.FourierEnsemble(2, 1), "training inputs as the first"),
        (lambda: degp.FourierEnsemble(torch.empty(0, 2)), "at least one row"),
        (lambda: degp.FourierEnsemble(torch.tensor([0.0, torch.nan])), "finite train_x"),
        (lambda: degp.FourierEnsemble(torch.rand(4, 2), 0), "out_features"),
        (lambda: degp.FourierEnsemble(torch.rand(50, 4), grids=True), "Leave grids out"),
        (lambda: degp.FourierEnsemble(torch.rand(4, 2))(torch.rand(4, 3)), "2 features"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.parametrize("count", [50, 2000])
def test_cross_fitted_outputs_divide_the_gradient_between_the_gains_and_the_weights(count):
    x = torch.rand(count, 2).double()
    names, parameters = zip(*(ensemble := members(x)).named_parameters(), strict=True)
    plain, halves = ensemble(x[:9]), ensemble.cross_fitted(x[:9]).chunk(2)
    expected = torch.autograd.grad(plain.square().sum(), parameters)
    for half, for_gains in zip(halves, (False, True), strict=True):
        torch.testing.assert_close(half, plain)
        found = torch.autograd.grad(half.square().sum(), parameters, retain_graph=True)
        for name, own, whole in zip(names, found, expected, strict=True):
            torch.testing.assert_close(own, whole * ((name in ("log_feature_gain", "grids.log_gain")) == for_gains))
