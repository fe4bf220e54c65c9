"""In a stock loop, other units and a shift change the answer by just that."""

import gpytorch
import pytest
import torch
from gpytorch import constraints, kernels
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gpytorch_degp as degp

UNITS = st.integers(-9, 9).map(lambda power: 10.0**power)


def trained(x_unit=1.0, shift=0.0, y_unit=1.0, dtype=torch.float64):
    """The mean and standard deviation at new rows and the members' weight, in the first units."""
    torch.manual_seed(0)
    x, new = 2 * torch.rand(2, 150, 2, dtype=torch.float64) - 1
    y, units = (4 * x[:, 0]).sin() + x[:, 1], torch.tensor([x_unit, 1.0], dtype=torch.float64)
    x, new = (((rows + shift) * units).to(dtype) for rows in (x, new))
    logarithmic = constraints.Positive(torch.exp, torch.log)
    kernel = kernels.RBFKernel(ard_num_dims=2, lengthscale_constraint=logarithmic)
    kernel = kernels.ScaleKernel(kernel, outputscale_constraint=logarithmic)
    likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=logarithmic)
    members = degp.FourierEnsemble(x, num_members=5, width=16)
    # As an SVGP's, the points would move at the optimiser's rate, whatever their units.
    model = degp.DeepEnsembleGP(members, kernel, inducing_points=4, learn_inducing_locations=False)
    mll = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=150).to(dtype)
    kernel.base_kernel.lengthscale = (0.5 * units).to(dtype)
    kernel.outputscale, likelihood.noise = (torch.tensor(share * y_unit**2, dtype=dtype) for share in (1, 0.1))
    y = (y * y_unit).to(dtype)
    optimizer = torch.optim.Adam(mll.parameters(), 0.1)
    with gpytorch.settings.min_variance(0, 0, 0):
        for _ in range(8):
            optimizer.zero_grad()
            (-mll(model(x), y)).backward()
            optimizer.step()
    q = model.eval()(new)
    return q.mean / y_unit, q.stddev / y_unit, model.variational_strategy.inducing_part.member_weight


@pytest.fixture(scope="module")
def plain():
    results = trained()
    assert results[-1] > 0
    return results


@settings(max_examples=5)
@given(UNITS, st.sampled_from([0.0, 3.0, -1e3]), UNITS)
@example(1e9, 1e3, 1e-9)
def test_units_and_a_shift_change_nothing_else(plain, x_unit, shift, y_unit):
    torch.testing.assert_close(trained(x_unit, shift, y_unit), plain, atol=1e-3, rtol=0)


@pytest.mark.parametrize("unit", [2.0**-30, 2.0**30])
def test_float32_has_room_for_the_units(plain, unit):
    torch.testing.assert_close(trained(unit, 0, unit, dtype=torch.float32), plain, atol=0.03, rtol=0, check_dtype=False)


@given(UNITS)
def test_the_members_q_has_no_absolute_floor(unit):
    torch.manual_seed(0)
    model, x = degp.DeepEnsembleGP(degp.MLPEnsemble(2, (), 1, num_members=4), kernels.RBFKernel()), torch.randn(5, 2)
    before = [model.train(mode)(x).variance for mode in (True, False)]
    for parameter in model.ensemble.parameters():
        parameter.data *= unit
    torch.testing.assert_close([model.train(mode)(x).variance / unit**2 for mode in (True, False)], before)


def test_half_precision_members_have_their_spread_taken_in_float32():
    members, x = degp.MLPEnsemble(2, (4,), 1, num_members=6).bfloat16(), torch.randn(9, 2)
    members.layers[-1].bias.data += 30
    q = degp.DeepEnsembleGP(members, kernels.RBFKernel()).eval()(x)
    torch.testing.assert_close(q.variance, 1.05 * members(x).float().var(0, correction=0)[:, 0])


def test_an_hour_of_unix_seconds_is_not_rounded():
    seconds = torch.linspace(0, 3600, 200, dtype=torch.float64)
    outputs = []
    for start in (0, 1.7e9):
        torch.manual_seed(0)
        outputs.append(degp.FourierEnsemble(start + seconds, width=8)(start + seconds))
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0, check_dtype=False)
