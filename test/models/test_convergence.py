import torch
from gpytorch import kernels, likelihoods, means

import gpytorch_degp as degp
from gpytorch_degp.models.convergence import TRIAL_STEPS

X = torch.linspace(-2, 2, 60).unsqueeze(-1)
Y = (3 * X[:, 0]).sin() + 0.1 * torch.randn(60, generator=torch.Generator().manual_seed(0))


def fitted(points, **options):
    members, kernel = degp.FourierEnsemble(X, num_members=5, width=16), kernels.ScaleKernel(kernels.RBFKernel())
    model = degp.DeepEnsembleGP(members, kernel, mean_module=means.ZeroMean(), inducing_points=points)
    likelihood = likelihoods.GaussianLikelihood()
    return model, likelihood, degp.fit(model, likelihood, (X, Y), progress=False, seed=0, **options)


def test_a_run_ends_once_the_points_give_the_exact_gp_and_the_members_add_nothing():
    model, likelihood, history = fitted(20)
    assert len(history) == TRIAL_STEPS
    covariance = model.covar_module(X).to_dense().double()
    expected = covariance @ torch.linalg.solve(covariance + likelihood.noise * torch.eye(60), Y.double())
    torch.testing.assert_close(degp.predict(model, likelihood, X).mean, expected.float(), rtol=0, atol=5e-3)
    assert 0.007 < likelihood.noise < 0.015


def test_it_goes_on_with_too_few_points_or_for_the_length_that_was_asked_for():
    def long_enough(history):
        return len(history) > TRIAL_STEPS + 1

    assert len(fitted(4, callback=long_enough)[2]) == TRIAL_STEPS + 2
    assert len(fitted(20, epochs=TRIAL_STEPS + 2)[2]) == TRIAL_STEPS + 2
