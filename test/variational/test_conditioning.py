"""`get_fantasy_model` against dense Gaussian conditioning in float64."""

import copy
import io
import pickle

import pytest
import torch
from gpytorch import likelihoods
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import gpytorch_degp as degp
from test.helpers import assert_same_state, small_model


def problem(outputs=1, n=5, members=6, **options):
    model = small_model(outputs, members=members, **options).double().eval()
    x, test_x = torch.randn(n, 2).double(), torch.randn(4, 2).double()
    return model, x, torch.randn(n, outputs).double().squeeze(-1), test_x


def dense_posterior(model, x, y, noise, test_x):
    """Condition the original joint over both sets of rows. ``noise`` is the flat targets' covariance."""
    joint, k = model(torch.cat([x, test_x])), y.numel()
    mean, covariance = joint.mean.flatten(), joint.covariance_matrix
    gain = torch.linalg.solve(covariance[:k, :k] + noise, covariance[:k, k:]).T
    return mean[k:] + gain @ (y.flatten() - mean[:k]), covariance[k:, k:] - gain @ covariance[:k, k:]


def assert_matches(q, expected):
    assert_close((q.mean.flatten(), q.covariance_matrix), expected, rtol=1e-8, atol=1e-10)


def eye(size):
    return torch.eye(size, dtype=torch.float64)


@given(
    outputs=st.integers(1, 3),
    n=st.integers(1, 12),
    members=st.integers(2, 9),
    noise=st.sampled_from([0.0, 1e-6, 0.1, 100.0]),
    scale=st.sampled_from([1.0, 0.3, 7.0]),
)
def test_matches_dense_conditioning(outputs, n, members, noise, scale):
    torch.manual_seed(n)
    model, x, y, test_x = problem(outputs, n, members)
    model.variational_strategy.variance_scale.fill_(scale)
    fantasy = model.get_fantasy_model(x, y, noise=noise)
    assert_matches(fantasy(test_x), dense_posterior(model, x, y, noise * eye(y.numel()), test_x))


def test_is_exact_above_800_values_and_with_repeated_rows():
    model, x, y, test_x = problem(3, n=300)
    x[1:50] = x[0]
    noise = torch.rand(300, 3).double()
    fantasy = model.get_fantasy_model(x, y, noise=noise)
    assert_matches(fantasy(test_x), dense_posterior(model, x, y, noise.flatten().diag(), test_x))


@given(outputs=st.integers(1, 2), cut=st.integers(1, 6))
def test_two_updates_equal_one(outputs, cut):
    model, x, y, test_x = problem(outputs, n=7)
    model.variational_strategy.variance_scale.fill_(2.5)
    fantasy = model.get_fantasy_model(x[:cut], y[:cut], noise=0.2).get_fantasy_model(x[cut:], y[cut:], noise=0.2)
    assert_matches(fantasy(test_x), dense_posterior(model, x, y, 0.2 * eye(y.numel()), test_x))


@pytest.mark.parametrize("options", [None, {}, {"rank": 2}, {"has_global_noise": False}, {"has_task_noise": False}])
def test_takes_the_noise_from_a_gaussian_likelihood(options):
    model, x, y, test_x = problem(1 if options is None else 3)
    likelihood = (
        likelihoods.GaussianLikelihood() if options is None else likelihoods.MultitaskGaussianLikelihood(3, **options)
    ).double()
    for parameter in likelihood.parameters():
        parameter.data.normal_()
    noise = likelihood(model(x)).covariance_matrix - model(x).covariance_matrix
    expected = dense_posterior(model, x, y, noise, test_x)
    assert_matches(model.get_fantasy_model(x, y, likelihood=likelihood)(test_x), expected)
    model.likelihood = likelihood
    assert_matches(model.get_fantasy_model(x, y)(test_x), expected)


def test_takes_input_dependent_noise_from_the_members():
    model, x, y, test_x = problem(2, noise_outputs=True)
    likelihood, y = degp.HeteroscedasticLikelihood().double(), y[:, 0]
    noise = degp.predict(model, likelihood, x).aleatoric_variance
    fantasy = model.get_fantasy_model(x, y, likelihood=likelihood)
    assert_matches(fantasy(test_x), dense_posterior(model, x, y, noise.diag(), test_x))


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_batch_of_fantasies_is_each_on_its_own(outputs):
    model, _, _, test_x = problem(outputs)
    x, y = torch.randn(2, 5, 2).double(), torch.randn(3, 2, 5, outputs).double().squeeze(-1)
    q = model.get_fantasy_model(x, y, noise=0.1)(test_x)
    assert q.batch_shape == (3, 2)
    expected = dense_posterior(model, x[1], y[2, 1], 0.1 * eye(5 * outputs), test_x)
    assert_close((q.mean[2, 1].flatten(), q.covariance_matrix[2, 1]), expected)


def test_columns_of_targets_and_noise_do_not_broadcast():
    model, x, y, test_x = problem()
    noise = torch.rand(5).double()
    expected = dense_posterior(model, x, y, noise.diag(), test_x)
    for targets, variances in [(y, noise), (y[:, None], noise), (y, noise[:, None]), (y[:, None], noise[:, None])]:
        assert_matches(model.get_fantasy_model(x, targets, noise=variances)(test_x), expected)


def test_leaves_the_original_untouched():
    model, x, y, test_x = problem()
    model.train()(x)
    before, kl = copy.deepcopy(model), model.variational_strategy.kl_divergence()
    fantasy = model.get_fantasy_model(x, y, noise=0.1)
    assert model.training and not fantasy.training
    assert_same_state(model, before)
    assert model.variational_strategy.kl_divergence() == kl
    assert all(parameter.requires_grad for parameter in model.ensemble.parameters())
    mean = fantasy(test_x).mean
    next(model.ensemble.parameters()).data.add_(1)
    assert torch.equal(fantasy(test_x).mean, mean)


def test_gradients_reach_the_observations():
    model, x, y, test_x = problem(n=2)

    def moments(x, y):
        q = model.get_fantasy_model(x, y, noise=0.1)(test_x)
        return q.mean, q.variance

    assert torch.autograd.gradcheck(moments, (x.requires_grad_(), y.requires_grad_()))


def test_predict_and_function_samples_see_the_update():
    model, x, y, test_x = problem(diagonal_factor=0.0)
    fantasy = model.get_fantasy_model(x, y, noise=0.01)
    mean, covariance = dense_posterior(model, x, y, 0.01 * eye(5), test_x)
    prediction = degp.predict(fantasy, likelihoods.GaussianLikelihood().double(), test_x)
    assert_close((prediction.mean, prediction.epistemic_variance), (mean, covariance.diagonal()))
    samples = fantasy.variational_strategy.sample_functions(20_000)(test_x).squeeze(-1)
    assert ((samples.mean(0) - mean).abs() < 0.04 * covariance.diagonal().sqrt()).all()
    assert_close(samples.var(0), covariance.diagonal(), rtol=0.05, atol=0)


def test_calibrating_afterwards_scales_the_covariance_only():
    model, x, y, test_x = problem()
    fantasy = model.get_fantasy_model(x, y, noise=0.01)
    before = fantasy(test_x)
    fantasy.variational_strategy.variance_scale.fill_(4.0)
    assert_matches(fantasy(test_x), (before.mean, 4 * before.covariance_matrix))


def test_float32_stays_close_with_exact_observations():
    model, x, y, test_x = problem()
    mean, _ = dense_posterior(model, x, y, 0 * eye(5), test_x)
    q = model.float().get_fantasy_model(x, y, noise=0.0)(test_x)
    assert_close(q.mean, mean.float(), rtol=1e-4, atol=1e-4)


def test_the_update_survives_copies_and_a_state_dict():
    model, x, y, test_x = problem()
    fantasy = model.get_fantasy_model(x.requires_grad_(), y, noise=0.1)
    file = io.BytesIO()
    torch.save(fantasy.state_dict(), file)
    file.seek(0)
    loaded = problem()[0]
    loaded.load_state_dict(torch.load(file, weights_only=True))
    for other in (loaded, copy.deepcopy(fantasy), pickle.loads(pickle.dumps(fantasy))):
        assert torch.equal(other(test_x).mean, fantasy(test_x).mean)
    loaded.load_state_dict(model.state_dict())
    assert torch.equal(loaded(test_x).mean, model(test_x).mean)


def test_training_a_fantasy_is_refused():
    model, x, y, _ = problem()
    with pytest.raises(RuntimeError, match="train the original model"):
        model.get_fantasy_model(x, y, noise=0.1).train()(x)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"targets": torch.zeros(4)}, ValueError, r"targets of shape \(5,\)"),
        ({"targets": torch.zeros(5, 2)}, ValueError, r"targets of shape \(5,\)"),
        ({"targets": torch.full((5,), torch.nan)}, ValueError, "finite targets"),
        ({"inputs": torch.full((5, 2), torch.inf)}, ValueError, "finite inputs"),
        ({"noise": -1.0}, ValueError, "at least 0"),
        ({"noise": torch.nan}, ValueError, "finite noise"),
        ({"noise": torch.ones(3)}, ValueError, "broadcasts to the targets"),
        ({"noise": None}, ValueError, "Pass noise="),
        ({"likelihood": likelihoods.GaussianLikelihood()}, ValueError, "both"),
        ({"noise": None, "likelihood": likelihoods.StudentTLikelihood()}, TypeError, "Gaussian noise"),
    ],
)
def test_bad_observations_are_refused(change, error, message):
    model, x, y, _ = problem()
    with pytest.raises(error, match=message):
        model.get_fantasy_model(**{"inputs": x, "targets": y, "noise": 0.1, **change})
