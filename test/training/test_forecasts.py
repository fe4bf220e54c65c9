"""Variance that grows past the data."""

import warnings

import pytest
import torch
from gpytorch import kernels, means
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood

import gpytorch_degp as degp

TIME = torch.linspace(-2, 3, 125).unsqueeze(-1)
PAST, FUTURE = slice(100), slice(100, None)
GENERATOR = torch.Generator().manual_seed(0)
# A trend whose slope changes now and then, which the linear kernel below rules out.
SLOPES = torch.tensor([1.0, 0.2, 1.2, 0.3, 0.3]).repeat_interleave(25)
Y = SLOPES.cumsum(0) / 25 - 1.4 + 0.1 * torch.randn(125, generator=GENERATOR)


def build(x=TIME, outputs=1, points=8, kernel=None):
    torch.manual_seed(0)
    members = degp.FourierEnsemble(x[PAST], outputs, num_members=5, width=16)
    kernel = kernel or kernels.LinearKernel(active_dims=[x.shape[1] - 1])
    model = degp.DeepEnsembleGP(members, kernel, mean_module=means.ConstantMean(), inducing_points=points)
    return model, GaussianLikelihood() if outputs == 1 else MultitaskGaussianLikelihood(outputs)


def fit(pair, x=TIME, y=Y, rows=PAST, **options):
    degp.fit(*pair, (x[rows], y[rows]), **{"epochs": 80, "progress": False, "seed": 0, "familiarity": False, **options})
    return pair


def coverage(pair, x, y):
    return degp.metrics.coverage(degp.predict(*pair, x), y, 0.95)


@pytest.fixture(scope="module")
def fitted():
    return fit(build())


def test_the_variance_grows_past_the_data_and_only_there(fitted):
    plain = fit(build(), calibrate=False)
    assert coverage(fitted, TIME[FUTURE], Y[FUTURE]) > 0.9
    with_drift, without = (degp.predict(*pair, TIME) for pair in (fitted, plain))
    torch.testing.assert_close(with_drift.mean, without.mean)
    added, distance = with_drift.variance - without.variance, (TIME[FUTURE, 0] - TIME[99]) / (TIME[99] - TIME[0])
    assert added[PAST].abs().max() < 1e-6
    rates = added[FUTURE] / (distance + distance.square())
    torch.testing.assert_close(rates, rates.mean().expand(25), rtol=1e-3, atol=0)
    assert 0.2 < rates.mean() < 5  # Forecasts a quarter of the span ahead are off by about 0.5.
    assert fit(build(), kl_weight=1.0, epochs=1)[0].variational_strategy.record.drift is None


def test_the_model_its_draws_its_state_and_its_export_all_have_it(fitted):
    (model, likelihood), x = fitted, TIME[FUTURE]
    prediction, loaded = degp.predict(*fitted, x), build()[0]
    loaded.load_state_dict(model.state_dict())
    torch.testing.assert_close(loaded.eval()(x).variance, prediction.epistemic_variance)
    torch.testing.assert_close(degp.export(*fitted, TIME).module()(x)[1], prediction.variance)
    for draws in (prediction.sample(2000, seed=0), likelihood(model(x)).sample(torch.Size([2000]))):
        torch.testing.assert_close(draws.std(0), prediction.stddev, rtol=0.1, atol=0)
        assert draws.sum(1).var() > 10 * prediction.variance.sum()  # The rows drift together.
    told = model.get_fantasy_model(x[-1:], Y[-1:], likelihood=likelihood)
    assert (told(x[-2:-1]).mean - Y[-2]).abs() < 0.6 * (prediction.mean[-2] - Y[-2]).abs()

    loaded.load_state_dict(build()[0].state_dict())
    assert loaded.variational_strategy.record.drift is None


def test_times_change_nothing_for_one_column(fitted):
    with warnings.catch_warnings(action="error"):
        timed = fit(build(), times=TIME[PAST, 0])
    torch.testing.assert_close(degp.predict(*timed, TIME).variance, degp.predict(*fitted, TIME).variance)


@pytest.mark.parametrize("points", [8, None])
def test_the_time_is_found_among_other_columns_and_the_noise_stays(points):
    x = torch.cat([torch.randn(125, 1, generator=torch.Generator().manual_seed(1)), -TIME], 1)
    kernel = None if points else kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=2))
    pair = fit(build(x, points=points, kernel=kernel), x, times=torch.arange(100))
    assert pair[0].variational_strategy.record.drift[0] == 1
    assert coverage(pair, x[FUTURE], Y[FUTURE]) > 0.8 and coverage(pair, x[PAST], Y[PAST]) > 0.9
    assert 0.005 < pair[1].noise < 0.08
    assert fit(build(x), x, epochs=1)[0].variational_strategy.record.drift is None


@pytest.mark.parametrize("multitask", [False, True])
def test_each_output_has_its_own_rate(multitask):
    y = torch.stack([Y, 0.5 * TIME[:, 0] + 0.05 * torch.randn(125)], -1)
    kernel = kernels.MultitaskKernel(kernels.LinearKernel(), 2) if multitask else None
    model, likelihood = build(outputs=2, kernel=kernel)
    model.mean_module = means.MultitaskMean(means.ConstantMean(), 2) if multitask else model.mean_module
    likelihood.noise, likelihood.task_noises = 1e-3, torch.tensor([0.01, 0.002])
    fit((model, likelihood), y=y, epochs=40)
    strategy, x = model.variational_strategy, TIME[-1:].repeat(2, 1)
    rates, joint = strategy.record.drift[3:], strategy.joint_distribution(x).covariance_matrix
    assert rates[0] > 3 * rates[1]
    strategy.record.drift, distance = None, 25 / 99
    expected = torch.kron(torch.ones(2, 2).double(), rates.diag()) * (distance + distance**2)
    torch.testing.assert_close(joint - strategy.joint_distribution(x).covariance_matrix, expected, rtol=1e-5, atol=1e-7)


def test_counts_drift_in_their_logarithm():
    counts = torch.poisson((3 + Y).exp())
    model, likelihood = fit((build()[0], degp.CountLikelihood()), y=counts)
    assert model.variational_strategy.record.drift[3] > 0.1
    assert coverage((model, likelihood), TIME[FUTURE], counts[FUTURE]) > 0.8


def test_later_rows_extend_the_range_of_the_earlier_ones():
    model, _ = fit(fit(build(), epochs=2), rows=FUTURE, epochs=2)
    assert model.variational_strategy.record.drift[1:3].tolist() == [-2, 3]


@pytest.mark.parametrize("count", [3, 12, 33])
@pytest.mark.parametrize("points", [64, None])
def test_a_short_series(count, points):
    pair = build(points=points, kernel=kernels.ScaleKernel(kernels.RBFKernel()))
    fit(pair, rows=slice(count), times=TIME[:count, 0], epochs=5)
    assert degp.predict(*pair, TIME).variance.isfinite().all()
