"""A wild row changes nothing for the rows that come in one batch with it."""

import pytest
import torch
from gpytorch import kernels, likelihoods

import gpytorch_degp as degp


@pytest.mark.parametrize("kernel", [kernels.RBFKernel, kernels.MaternKernel])
@pytest.mark.parametrize("part", ["inducing points", "remainder", "fantasy"])
def test_the_other_rows_are_predicted_as_they_are_without_it(part, kernel):
    x = torch.randn(60, 2)
    y, likelihood = 10 * x[:, 0].sin(), likelihoods.GaussianLikelihood()
    options = {"remainder": degp.Remainder()} if part == "remainder" else {"inducing_points": 12}
    model = degp.DeepEnsembleGP(degp.FourierEnsemble(x, width=8), kernels.ScaleKernel(kernel()), **options)
    degp.fit(model, likelihood, (x, y), epochs=3, progress=False)
    if part == "fantasy":
        model = model.get_fantasy_model(x[:5] + 0.1, y[:5], noise=torch.full((5,), 0.01))
    rows = torch.randn(20, 2)
    alone, beside = (degp.predict(model, likelihood, each) for each in (rows, torch.cat([rows, rows[:1] + 1e12])))
    torch.testing.assert_close(beside.mean[:-1], alone.mean, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(beside.variance[:-1], alone.variance, atol=1e-4, rtol=1e-4)
