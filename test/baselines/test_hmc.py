import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp.baselines import HMC


def test_a_linear_model_has_the_exact_posterior(linear):
    model = HMC(linear.network(), prior=linear.prior, num_samples=500, warmup_steps=40, max_tree_depth=5)
    linear.check(linear.fit(model, epochs=20), linear.covariance, mean_error=0.2, variance_error=0.25)
    assert model.diagnostics["r_hat"] < 1.05 and model.diagnostics["effective_samples"] > 100


def test_a_trainable_noise_ends_at_its_posterior_mean(linear):
    log_noise = torch.linspace(-6, 3, 200, dtype=torch.float64)
    covariances = linear.design * linear.variances @ linear.design.T + log_noise.exp().view(-1, 1, 1) * torch.eye(12)
    log_posterior = torch.distributions.MultivariateNormal(torch.zeros_like(linear.y), covariances).log_prob(linear.y)
    log_posterior += torch.distributions.Normal((linear.y.var(correction=0) / 10).log(), 3).log_prob(log_noise)
    likelihood = GaussianLikelihood().double()
    linear.fit(
        HMC(linear.network(), prior=linear.prior, num_samples=400, warmup_steps=30, max_tree_depth=4),
        likelihood,
        epochs=20,
    )
    assert likelihood.noise.item() == pytest.approx((log_posterior.softmax(0) @ log_noise.exp()).item(), rel=0.12)


def test_chains_that_have_not_mixed_give_a_warning(linear):
    with pytest.warns(UserWarning, match="has not converged"):
        linear.fit(HMC(linear.network(), num_samples=10, warmup_steps=10, num_chains=3, max_tree_depth=1), epochs=1)


def test_large_problems_are_refused_before_any_work(linear):
    with pytest.raises(ValueError, match="small networks"):
        HMC(nn.Linear(5000, 5000, device="meta"))
    rows = torch.zeros(1, 2).expand(10**6, 2)
    with pytest.raises(ValueError, match="max_rows"):
        degp.fit(HMC(linear.network()), linear.likelihood(), (rows, rows[:, 0]), progress=False)
    with pytest.raises(ValueError, match="noise_weighting=0"):
        linear.fit(HMC(linear.network(2), noise_outputs=True), degp.HeteroscedasticLikelihood())
