import pytest
import torch
from gpytorch import likelihoods
from torch.distributions import MultivariateNormal, Normal
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from test.helpers import regression_data, small_model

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
