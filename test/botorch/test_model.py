"""The posterior and its closed-form updates, against dense algebra."""

import copy
import io
import pickle

import pytest
import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models.transforms import ChainedOutcomeTransform, Log, Standardize
from botorch.models.transforms.input import Log10
from botorch.sampling import SobolQMCNormalSampler
from torch.testing import assert_close

from gpytorch_degp.botorch import DEGPModel
from test.botorch.problems import BOUNDS, fitted, objectives, observations, points, unit
from test.helpers import assert_same_state


def moments(model, X, **options):
    """The mean and the dense covariance, with each point's outcomes together."""
    posterior = model.posterior(X, **options)
    return posterior.mean.flatten(-2), posterior.distribution.covariance_matrix


def conditioned(model, X, Y, noise, test_X):
    mean, covariance = moments(model, torch.cat([X, test_X]))
    k = Y.numel()
    gain = torch.linalg.solve(covariance[:k, :k] + noise.expand(Y.shape).flatten().diag(), covariance[:k, k:]).T
    return mean[k:] + gain @ (Y.flatten() - mean[:k]), covariance[k:, k:] - gain @ covariance[:k, k:]


def own_noise(model):
    X = points(1)
    return (model.posterior(X, observation_noise=True).variance - model.posterior(X).variance)[0]


def assert_matches(actual, expected):
    assert_close(actual, expected, rtol=1e-6, atol=1e-13)


@pytest.mark.parametrize("remainder", [False])
def test_the_posterior_is_the_members_mean_and_covariance_in_original_units(model):
    X, m = points(5), model.num_outputs
    mean, covariance = moments(model, X)
    expected = torch.zeros_like(covariance)
    for i, (output, y) in enumerate(zip(model.models, model.train_Y.T, strict=True)):
        values = y.mean() + y.std() * output.ensemble(unit(X))[..., 0]
        assert_matches(mean[i::m], values.mean(0))
        expected[i::m, i::m] = values.T.cov(correction=0) + 0.05 * values.var(0, correction=0).diag()
    assert_matches(covariance, expected)


def test_batches_of_candidates_are_independent(model):
    X = points(3, 2, 4)
    posterior = model.posterior(X)
    assert posterior.mean.shape == posterior.variance.shape == (3, 2, 4, model.num_outputs)
    assert posterior.rsample(torch.Size([5])).shape == (5, *posterior.mean.shape)
    assert_matches(tuple(part[2, 1] for part in moments(model, X)), moments(model, X[2, 1]))


@pytest.mark.parametrize("q", [3, 900])
def test_samples_have_the_posteriors_covariance(model, q):
    X = points(q)
    posterior = model.posterior(X)
    size = posterior.base_sample_shape[0]
    # Samples are linear in the base samples, so unit vectors give a root of their covariance.
    samples = posterior.rsample_from_base_samples(torch.Size([size]), torch.eye(size).double())
    root = (samples - posterior.mean).flatten(1)
    assert_close(root.T @ root, moments(model, X)[1], rtol=1e-6, atol=1e-10)


def test_a_function_sample_is_one_function(model, remainder):
    X, functions = points(4), model.sample_functions(20_000)
    values, posterior = functions(X), model.posterior(X)
    assert_close(functions(X.flip(0)[:, None])[:, :, 0], values.flip(1))
    assert ((values.mean(0) - posterior.mean).abs() < 0.04 * posterior.variance.sqrt()).all()
    assert_close(values.var(0) * (1 if remainder else 1.05), posterior.variance, rtol=0.05, atol=0)
    next(model.parameters()).data.add_(1)
    assert torch.equal(functions(X), values)


def test_gradients_to_the_inputs(model):
    functions, Y = model.sample_functions(1), objectives(points(2))[:, : model.num_outputs]
    test_X = points(1)

    def outputs(X):
        posterior, fantasy = model.posterior(X), model.condition_on_observations(X, Y).posterior(test_X)
        return posterior.mean, posterior.variance, functions(X), fantasy.mean, fantasy.variance

    assert torch.autograd.gradcheck(outputs, points(2).requires_grad_(), eps=1e-3)


def test_output_indices_and_scalarisation(double):
    X, weights = points(4), torch.tensor([0.01, -30.0]).double()
    mean, covariance = moments(double, X)
    assert_matches(moments(double, X, output_indices=[1]), (mean[1::2], covariance[1::2, 1::2]))
    mixing = torch.block_diag(*[weights] * 4)
    expected = mixing @ mean + 2, mixing @ covariance @ mixing.T
    assert_matches(moments(double, X, posterior_transform=ScalarizedPosteriorTransform(weights, 2.0)), expected)


@pytest.mark.parametrize("given", [None, 0.0, 0.3])
def test_conditioning_matches_dense_algebra_and_spares_the_original(model, given):
    X, test_X, before = points(10), points(4), copy.deepcopy(model)
    X[1] = X[0]
    Y = objectives(X)[:, : model.num_outputs]
    noise = own_noise(model) if given is None else given * model.train_Y.var(0)
    options = {} if given is None else {"noise": torch.full_like(Y, given)}
    updated = model.condition_on_observations(X, Y, **options)
    assert_matches(moments(updated, test_X), conditioned(model, X, Y, noise, test_X))
    assert_same_state(model, before)
    assert (len(model.train_X), len(updated.train_X)) == (16, 26)


def test_each_fantasy_is_the_model_conditioned_on_its_sample(model):
    X, test_X = points(3, 2), points(4)
    fantasies = model.fantasize(X, SobolQMCNormalSampler(torch.Size([5]), seed=0))
    assert fantasies.batch_shape == (5, 3)
    expected = conditioned(model, X[2], fantasies.train_Y[4, 2, -2:], own_noise(model), test_X)
    assert_matches(tuple(part[4, 2] for part in moments(fantasies, test_X)), expected)


def test_known_noise_is_kept_in_original_units():
    X, Y = observations()
    model = fitted(X, Y, torch.full_like(Y, 0.5), steps=5)
    assert own_noise(model).item() == pytest.approx(0.5)
    assert_close(model.condition_on_observations(X[:2], Y[:2]).train_Yvar, torch.full((18, 1), 0.5).double())


def test_transforms_act_as_if_applied_by_hand():
    X, Y = observations()
    X = X + 10
    plain = {"bounds": (BOUNDS + 10).log10(), "input_transform": None, "steps": 5}
    by_hand = fitted(X.log10(), Y.log(), **plain)
    chain = ChainedOutcomeTransform(log=Log(), standardize=Standardize(1))
    model = fitted(X, Y, bounds=BOUNDS + 10, input_transform=Log10([0, 1]), outcome_transform=chain, steps=5)
    model.models.load_state_dict(by_hand.models.state_dict())
    log = by_hand.posterior(X.log10())
    assert_close(model.posterior(X).mean, (log.mean + log.variance / 2).exp())
    updated = model.condition_on_observations(X[:2], Y[:2] + 1)
    log = by_hand.condition_on_observations(X[:2].log10(), (Y[:2] + 1).log()).posterior(X.log10())
    assert_close(updated.posterior(X).mean, (log.mean + log.variance / 2).exp())


def test_copies_and_a_state_dict_give_the_same_posterior(model):
    X, file = points(3), io.BytesIO()
    model = model.condition_on_observations(X, objectives(X)[:, : model.num_outputs])
    torch.save(model.state_dict(), file)
    file.seek(0)
    loaded = DEGPModel(model.train_X, model.train_Y, num_members=8)
    loaded.load_state_dict(torch.load(file, weights_only=True))
    for other in loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_close(moments(other, X), moments(model, X), rtol=0, atol=0)


def test_an_unfitted_model_is_an_exact_gp_and_says_so(remainder):
    X, Y = observations()
    with pytest.warns(UserWarning, match="fit_degp_model"):
        assert (DEGPModel(X, Y, remainder=remainder).posterior(X).mean - Y).abs().max() < 0.3 * Y.std()


X, Y = observations()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: DEGPModel(X, Y[:, 0]), "unsqueeze"),
        (lambda _: DEGPModel(X, Y[1:]), "n×m"),
        (lambda _: DEGPModel(X[:0], Y[:0]), "at least one row"),
        (lambda _: DEGPModel(X, Y * torch.nan), "finite train_Y"),
        (lambda _: DEGPModel(X, Y, -Y), "at least 0"),
        (lambda _: DEGPModel(X, Y, Y[:, 0]), "train_Yvar of shape"),
        (lambda _: DEGPModel(X, Y, bounds=BOUNDS.flip(0)), "lower then upper"),
        (lambda _: DEGPModel(X, -Y, outcome_transform=Log()), "after the outcome transform"),
        (lambda m: m.posterior(X[:, :1]), "…×q×2"),
        (lambda m: m.posterior(X * torch.inf), "finite X"),
        (lambda m: m.posterior(X, output_indices=[1]), "output indices"),
        (lambda m: m.condition_on_observations(X, Y[:, 0]), "Y of shape"),
        (lambda m: m.condition_on_observations(X, Y * torch.nan), "finite Y"),
        (lambda m: m.condition_on_observations(X, Y, noise=Y[:, 0]), "noise of shape"),
    ],
)
def test_bad_input_is_named(call, message, single):
    with pytest.raises(ValueError, match=message):
        call(single)
