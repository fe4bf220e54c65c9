import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood

import gpytorch_degp as degp
from gpytorch_degp.distributions import ensemble_normal
from gpytorch_degp.likelihoods import as_observation_model
from test.helpers import small_model


def test_expected_log_prob_matches_sampling():
    q = ensemble_normal(torch.randn(4, 2), 0.3 * torch.randn(4, 2, 3), torch.tensor(0.1), torch.randn(4, 2))
    likelihood, y = degp.HeteroscedasticLikelihood(2), torch.randn(4, 2)
    sampled = torch.distributions.Normal(q.sample(torch.Size([100_000])), (q.log_noise / 2).exp()).log_prob(y)
    torch.testing.assert_close(likelihood.expected_log_prob(y, q), sampled.mean(0).sum(-1), rtol=0.01, atol=0)
    torch.testing.assert_close(likelihood(q).variance, q.variance + q.log_noise.exp())


def test_learns_noise_that_grows_with_the_input():
    x = torch.linspace(-2, 2, 1000).unsqueeze(-1)
    std = 0.3 * (x[:, 0] / 1.5).exp()
    model, likelihood = small_model(2, features=1, noise_outputs=True), degp.HeteroscedasticLikelihood()
    degp.fit(model, likelihood, (x, std * torch.randn(1000)), epochs=30, kl_weight=0.01, progress=False)
    assert (degp.predict(model, likelihood, x).aleatoric_variance.sqrt() / std).log().abs().mean() < 0.12


def test_needs_a_noise_output():
    with pytest.raises(ValueError, match="noise_outputs=True"):
        degp.HeteroscedasticLikelihood().expected_log_prob(torch.zeros(3), small_model()(torch.randn(3, 2)))


def test_a_gaussian_likelihood_refuses_to_train_a_noise_output_and_takes_a_factor_in_predictions():
    likelihood, x = GaussianLikelihood(), torch.randn(6, 2)
    with pytest.raises(ValueError, match="would not train that output"):
        degp.fit(small_model(2, noise_outputs=True), likelihood, (x, x[:, 0]), epochs=1, progress=False)
    noise = as_observation_model(likelihood).additive_noise(x[None, :, :1], None)
    torch.testing.assert_close(noise.variance[0], likelihood.noise * x[:, :1].exp())
