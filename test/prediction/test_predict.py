import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpytorch import likelihoods
from gpytorch.kernels import RBFKernel
from torch import nn
from torch.distributions import MultivariateNormal, Normal
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp._internal.random import seeded
from gpytorch_degp.prediction import regression
from gpytorch_degp.prediction.noise import AdditiveMixture
from test.helpers import assert_same_state, regression_data, small_model

X, Y = regression_data(11)


@pytest.mark.parametrize(
    ("outputs", "likelihood"),
    [(1, likelihoods.GaussianLikelihood()), (2, likelihoods.MultitaskGaussianLikelihood(2, rank=1))],
)
def test_regression_is_gpytorchs_marginal(outputs, likelihood):
    model, y = small_model(outputs).eval(), X if outputs == 2 else Y
    result, expected = degp.predict(model, likelihood, X), likelihood(model(X))
    torch.testing.assert_close((result.mean, result.variance), (expected.mean, expected.variance))
    torch.testing.assert_close(result.epistemic_variance, model(X).variance)
    normal = Normal(expected.mean, expected.stddev)
    torch.testing.assert_close(result.log_prob(y), normal.log_prob(y).view(11, -1).sum(-1))
    torch.testing.assert_close(result.interval(0.9)[0], normal.icdf(torch.tensor(0.05)))


def test_classes_match_dense_sampling():
    model, likelihood = small_model(3).eval(), degp.TemperedSoftmaxLikelihood(3, temperature=0.2)
    result, q = degp.predict(model, likelihood, X), model(X)
    logits = MultivariateNormal(q.loc.double(), q.covariance_matrix.double()).sample((40_000,)).view(-1, 11, 3)
    probs = (logits / 0.2).softmax(-1).float()
    information = (torch.special.entr(probs.mean(0)) - torch.special.entr(probs).mean(0)).sum(-1)
    assert information.min() > 0.05
    torch.testing.assert_close(result.probs, probs.mean(0), atol=0.01, rtol=0)
    torch.testing.assert_close(result.mutual_information, information, atol=0.01, rtol=0)
    torch.testing.assert_close(result.log_prob(torch.ones(11)), result.probs[:, 1].log())


def test_bernoulli_is_the_probit_integral():
    model, likelihood = small_model().eval(), likelihoods.BernoulliLikelihood()
    torch.testing.assert_close(degp.predict(model, likelihood, X).probs[:, 1], likelihood(model(X)).probs)


@pytest.mark.parametrize("rows", [X, X.numpy(), TensorDataset(X, Y), DataLoader(X, 2)])
def test_chunks_and_containers_change_nothing(rows):
    model, likelihood = small_model(3), degp.TemperedSoftmaxLikelihood(3)
    alone = torch.cat([degp.predict(model, likelihood, row).probs for row in X.split(1)])
    torch.testing.assert_close(degp.predict(model, likelihood, rows, batch_size=3).probs, alone)


def test_leaves_modes_and_random_state_alone():
    model, likelihood = small_model(3).train(), degp.TemperedSoftmaxLikelihood(3)
    state = torch.get_rng_state()
    assert not degp.predict(model, likelihood, TensorDataset(X)).probs.requires_grad
    assert all(module.training for module in model.modules()) and torch.equal(state, torch.get_rng_state())


def test_fixed_noise_of_new_rows():
    model, likelihood = small_model(), likelihoods.FixedNoiseGaussianLikelihood(torch.ones(11))
    torch.testing.assert_close(degp.predict(model, likelihood, X, noise=Y.abs()).aleatoric_variance, Y.abs())
    with pytest.warns(UserWarning, match="noise="):
        degp.predict(model, likelihood, X)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (X[:0], "at least one row"),
        (X.index_fill(0, torch.tensor(4), torch.nan), "first in row 4"),
        (X[:, :1], "2 features"),
        (X * 1e30, "too large"),
        (DataLoader(X, shuffle=True), "shuffle=False"),
    ],
)
def test_bad_rows(rows, message):
    with pytest.raises(ValueError, match=message):
        degp.predict(small_model(), likelihoods.GaussianLikelihood(), rows)


def test_threads_that_predict_at_once_agree_and_change_nothing():
    def network():
        return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))

    pair = degp.DeepEnsembleGP(degp.Ensemble(network, 2), degp.NNGPKernel(1)), likelihoods.GaussianLikelihood()
    degp.fit(*pair, regression_data(200), epochs=1, kl_weight=0.1, validation=0.3, progress=False)
    before, requests = copy.deepcopy(pair[0].train()), [size + torch.randn(32, 2) for size in range(4)]

    def answer(x):
        prediction = degp.predict(*pair, DataLoader(x, 2))
        return prediction.mean, prediction.familiarity

    expected = list(map(answer, requests))
    with seeded(0), ThreadPoolExecutor(4) as pool:  # As a seeded fit does, this thread holds the global generators.
        torch.testing.assert_close(list(pool.map(answer, requests, timeout=60)), expected)
    assert_same_state(pair[0], before)
    assert all(module.training and not module._forward_pre_hooks for module in pair[0].ensemble.modules())


def test_autocast_around_a_prediction_has_no_effect():
    pair, x = (small_model(), likelihoods.GaussianLikelihood()), torch.randn(9, 2)
    with torch.autocast("cpu", torch.bfloat16):
        inside = degp.predict(*pair, x)
    assert torch.equal(inside.mean, degp.predict(*pair, x).mean)


@pytest.mark.parametrize("options", [{}, {"kernel": RBFKernel(), "inducing_points": torch.eye(2), "extra": 0}])
def test_draws_are_made_a_few_at_a_time_and_follow_the_prediction(options, monkeypatch):
    prediction, blocks = degp.predict(small_model(**options), likelihoods.GaussianLikelihood(), torch.randn(50, 2)), []
    draw = AdditiveMixture.draw
    monkeypatch.setattr(regression, "CHUNK_ELEMENTS", 5000)
    monkeypatch.setattr(AdditiveMixture, "draw", lambda *parts: blocks.append(parts[1].numel()) or draw(*parts))
    draws = prediction.sample(4000, seed=0)
    assert max(blocks) <= 5000 and len(draws.unique(dim=0)) == 4000
    torch.testing.assert_close(draws.mean(0), prediction.mean, rtol=0, atol=0.1)
    torch.testing.assert_close(draws.var(0), prediction.variance, rtol=0.15, atol=0)
