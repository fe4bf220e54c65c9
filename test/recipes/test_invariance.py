"""What must leave the answer of `from_networks` and `fit` as it was."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gpytorch_degp as degp
from test.recipes.helpers import fitted, mlp

ROUTES = pytest.mark.parametrize("route", ["factory", "single"])
few = settings(max_examples=4)
units = st.sampled_from([1e-9, 1e9, 1e-4, 37.0])


def rows(width=4):
    x, noise = torch.randn(2, 48, width, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return x, x[:, :2].sin() + 0.1 * noise[:, :2]


def answer(route, data, new, **options):
    """Each target's mean and deviation, and the familiarity. A single network is a lone layer on its features."""
    torch.manual_seed(0)
    width = new.shape[1]
    networks = (lambda: mlp(2, width)) if route == "factory" else nn.Linear(width, 2).to(new.dtype)
    pair = fitted(networks, data, 2, num_members=3, num_outputs=None if route == "factory" else 2)
    prediction = degp.predict(*pair, new, **options)
    return prediction.mean.double(), prediction.stddev.double(), prediction.familiarity.double()


def assert_alike(found, expected):
    torch.testing.assert_close(found[:2], expected[:2], rtol=5e-3, atol=5e-3)
    torch.testing.assert_close(found[2], expected[2], rtol=0, atol=0.05)


@ROUTES
@few
@given(units, units, units)
def test_units(route, of_inputs, first, second):
    x, y = (part.float() for part in rows(40 if route == "single" else 4))
    of_targets = torch.tensor([first, second])
    of_inputs = of_inputs if route == "single" else torch.tensor([of_inputs, 1, first, 1])
    mean, deviation, familiarity = answer(route, (x[8:] * of_inputs, y[8:] * of_targets), x[:8] * of_inputs)
    assert_alike((mean / of_targets, deviation / of_targets, familiarity), answer(route, (x[8:], y[8:]), x[:8]))


@ROUTES
@few
@given(st.sampled_from([1.7e9, -300.0]), st.sampled_from([1e9, -20.0]))
def test_a_shift(route, of_inputs, of_targets):
    x, y = rows()
    mean, *others = answer(route, (x[8:] + of_inputs, y[8:] + of_targets), x[:8] + of_inputs)
    assert_alike((mean - of_targets, *others), answer(route, (x[8:], y[8:]), x[:8]))


@ROUTES
@few
@given(units)
def test_the_unit_of_the_weights_and_rows_of_weight_zero(route, unit):
    x, y = rows()
    weight = 1 + torch.arange(48.0) % 3
    spoilt = (
        x,
        y.where(torch.arange(48).unsqueeze(-1) >= 8, -9999),
        dict(sample_weight=unit * weight * (torch.arange(48) >= 8)),
    )
    assert_alike(answer(route, spoilt, x[:8]), answer(route, (x[8:], y[8:], dict(sample_weight=weight[8:])), x[:8]))


@ROUTES
@few
@given(st.permutations(range(8, 48)), st.integers(1, 8))
def test_the_order_of_the_rows_and_the_batch(route, order, batch_size):
    x, y = rows()
    assert_alike(
        answer(route, (x[order], y[order]), x[:8], batch_size=batch_size), answer(route, (x[8:], y[8:]), x[:8])
    )


@ROUTES
def test_the_order_of_the_keys(route):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp(2)

        def forward(self, a, b):
            return self.layers(torch.cat([a, b], 1))

    def run(keys, asked):
        torch.manual_seed(0)
        pair = fitted(Two if route == "factory" else Two(), ({key: x[key] for key in keys}, y), 2, num_members=3)
        prediction = degp.predict(*pair, {key: x[key] + 0.5 for key in asked})
        return prediction.mean, prediction.stddev, prediction.familiarity

    x, y = (part.float() for part in rows())
    x = dict(a=x[:, :2], b=x[:, 2:])
    assert_alike(run("ba", "ab"), run("ab", "ba"))
