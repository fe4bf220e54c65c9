import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp.baselines import WeightPrior


class LinearProblem:
    """Bayesian linear regression with correlated inputs, and its closed forms. The bias is the last weight."""

    noise = 0.25
    prior = WeightPrior(weight_variance=0.6, bias_variance=0.1)
    variances = torch.tensor([0.3, 0.3, 0.1], dtype=torch.float64)

    def __init__(self):
        generator = torch.Generator().manual_seed(1)
        draws = torch.randn(17, 3, dtype=torch.float64, generator=generator)
        inputs = draws[:, :2] + draws[:, :1] + 0.5
        self.x, self.x_test = inputs[:12], inputs[12:]
        self.y = self.x[:, 0] - 0.5 * self.x[:, 1] + 0.7 + 0.5 * draws[:12, 2]
        self.design, self.test_design = nn.functional.pad(inputs, (0, 1), value=1.0).split([12, 5])
        self.precision = self.design.T @ self.design / self.noise + torch.diag(1 / self.variances)
        self.covariance = self.precision.inverse()
        self.mean = self.covariance @ self.design.T @ self.y / self.noise

    def network(self, outputs=1):
        return nn.Linear(2, outputs).double()

    def members(self, count):
        return degp.MLPEnsemble(2, (), 1, num_members=count).double()

    def likelihood(self):
        likelihood = GaussianLikelihood().double().requires_grad_(False)
        likelihood.noise = self.noise
        return likelihood

    def fit(self, model, likelihood=None, y=None, **options):
        """Train, and predict the test rows. Without an ``lr`` for Adam, momentum suits the quadratic loss."""
        likelihood = self.likelihood() if likelihood is None else likelihood
        if "lr" not in options:
            num_members = getattr(getattr(model, "ensemble", None), "num_members", 1)  # The loss is their mean.
            step = num_members * len(self.y) / torch.linalg.eigvalsh(self.precision)[-1].item()
            options["optimizer"] = lambda parameters: torch.optim.SGD(parameters, step, momentum=0.6)
        options = {"epochs": 60, "max_grad_norm": float("inf"), "progress": False, "seed": 0, **options}
        degp.fit(model, likelihood, (self.x, self.y if y is None else y), **options)
        return degp.predict(model, likelihood, self.x_test)

    def check(self, prediction, covariance, *, mean_error=1e-4, variance_error=1e-4):
        """Against the posterior mean and this covariance of the weights. The mean's error is in standard deviations."""
        variance = (self.test_design @ covariance * self.test_design).sum(-1)
        assert ((prediction.mean - self.test_design @ self.mean).abs() / variance.sqrt()).max() < mean_error
        torch.testing.assert_close(prediction.epistemic_variance, variance, rtol=variance_error, atol=0)


@pytest.fixture
def linear():
    return LinearProblem()
