import warnings

import gpytorch
import pytest
import torch
from gpytorch import kernels

import gpytorch_degp as degp

X = torch.linspace(0, 1, 40)
TREND, SEASON = 2 * X - 1, (8 * torch.pi * X).sin()


def season():
    return kernels.PeriodicKernel().initialize(period_length=0.25)


def spectral():
    return kernels.SpectralMixtureKernel(1).initialize(mixture_means=4.0, mixture_scales=0.1)


def train(kernel, y, members=None, **options):
    model = degp.DeepEnsembleGP(members or degp.FourierEnsemble(X, num_members=4, width=16), kernel, **options)
    mll = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.GaussianLikelihood(), model, num_data=len(y))
    optimizer = torch.optim.Adam(model.variational_parameters(), 0.1)
    for _ in range(12):
        optimizer.zero_grad()
        (-mll(model(X), y)).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(
    ("kernel", "y", "what"),
    [
        (kernels.LinearKernel, TREND + 1, "a trend"),
        (season, SEASON, "repeats"),
        (spectral, SEASON, "repeats"),
        (lambda: kernels.ScaleKernel(kernels.RBFKernel() * season()).requires_grad_(False), SEASON, "repeats"),
    ],
)
def test_structure_that_the_members_lose_is_reported_once(kernel, y, what):
    model = train(kernel(), y)
    with pytest.warns(degp.TrainingWarning, match=f"{what}.*inducing_points="):
        model.eval()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.train()(X)
        model.eval()


@pytest.mark.filterwarnings("error::gpytorch_degp.TrainingWarning")
def test_nothing_is_reported_where_nothing_is_lost():
    train(kernels.MaternKernel(0.5) + kernels.RQKernel(), TREND).eval()
    train(season(), SEASON, inducing_points=8).eval()
    train(degp.NNGPKernel(1), TREND).eval()
    lines = degp.MLPEnsemble(1, (), 1, num_members=4)
    train(kernels.PolynomialKernel(1), TREND, lines).eval()
