"""What `fit` learns depends on the data, and not on how they are written down."""

import torch
from gpytorch.kernels import RBFKernel
from gpytorch.likelihoods import GaussianLikelihood
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gpytorch_degp as degp
from test.helpers import regression_data, small_model

X, Y = (part.double() for part in regression_data(40))
WEIGHTS, GROUPS = 1 + torch.arange(40.0).double() % 3, torch.arange(40) // 2
few = settings(max_examples=4)
units = st.sampled_from([1e-9, 1e-3, 1e4, 1e9])


def answer(build, data, x, **options):
    torch.manual_seed(0)
    model, likelihood = build().double(), GaussianLikelihood().double()
    degp.fit(model, likelihood, data, epochs=2, batch_size=16, progress=False, seed=0, **options)
    prediction = degp.predict(model, likelihood, x)
    return prediction.mean, prediction.variance


@few
@given(st.permutations(range(40)), units, st.booleans())
def test_the_order_of_rows_and_the_unit_of_weights(order, unit, grouped):
    def columns(rows, unit):
        return {"sample_weight": unit * WEIGHTS[rows], "groups": GROUPS[rows] if grouped else None}

    expected = answer(small_model, (X, Y), X, **columns(slice(None), 1))
    torch.testing.assert_close(answer(small_model, (X[order], Y[order]), X, **columns(order, unit)), expected)


def test_rows_of_weight_0_are_absent():
    junk = torch.cat([1e6 * X[:9], X]), torch.cat([1e6 * Y[:9], Y])
    found = answer(small_model, junk, X, sample_weight=torch.cat([torch.zeros(9), WEIGHTS]))
    torch.testing.assert_close(found, answer(small_model, (X, Y), X, sample_weight=WEIGHTS))


class TwoInputs(nn.Linear):
    def forward(self, a, b):
        return super().forward(torch.cat([a, b], -1))


def test_the_order_of_keys():
    def build():
        return degp.DeepEnsembleGP(degp.Ensemble(lambda: TwoInputs(2, 1), 3), degp.NNGPKernel(1))

    x = {"a": X[:, :1], "b": X[:, 1:]}
    torch.testing.assert_close(answer(build, (dict(reversed(x.items())), Y), x), answer(build, (x, Y), x))


@few
@given(units, units, st.sampled_from([0.0, 100.0]))
def test_the_units_and_origin_of_the_inputs(first, second, shift):
    def in_units(unit, shift):
        x = (X + shift) * unit

        def build():
            kernel = RBFKernel(ard_num_dims=2).double().requires_grad_(False)
            kernel.lengthscale = unit
            return degp.DeepEnsembleGP(degp.FourierEnsemble(x, width=8), kernel)

        return answer(build, (x, Y), x)

    found = in_units(torch.tensor([first, second], dtype=torch.float64), shift)
    torch.testing.assert_close(found, in_units(torch.ones(2).double(), 0.0), atol=2e-3, rtol=2e-3)
