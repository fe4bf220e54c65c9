import copy

import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood

import gpytorch_degp as degp
from test.helpers import regression_data, small_model


def test_weight_penalty_enters_the_objective_per_row():
    model, likelihood, (x, y) = small_model(), GaussianLikelihood(), regression_data(10)
    q = model(x)
    plain = degp.FunctionalELBO(likelihood, model, kl_weight=0)(q, y)
    penalised = degp.FunctionalELBO(likelihood, model, kl_weight=0, regularizers=[degp.WeightPenalty(0.5)])(q, y)
    torch.testing.assert_close(plain - penalised, 0.5 * sum(p.square().sum() for p in model.ensemble.parameters()) / 10)


def test_scaled_weight_penalty_is_the_members_log_prior():
    model, expected = small_model(), 0
    for layer, fan_in in zip(model.ensemble.layers, (2, 8), strict=True):
        for values, variance in ((layer.weight, 2 / fan_in), (layer.bias, 0.5)):
            prior = torch.distributions.Normal(0, variance**0.5)
            expected += (prior.log_prob(0 * values) - prior.log_prob(values)).sum()
    torch.testing.assert_close(
        degp.WeightPenalty(1, num_data=100, bias_variance=0.5)(model, 10), expected / 4 * 10 / 100
    )


def test_constraint_is_a_hinge_on_the_expectation():
    model = small_model(extra=0)
    mean = model(torch.randn(5, 2)).mean.mean()
    for shift, expected in ((1, 3), (-1, 0)):
        constraint = degp.PosteriorConstraint(lambda f, x, s=shift: f(x) - mean + s, strength=3, num_samples=10_000)
        assert constraint(model, 5).item() == pytest.approx(expected, abs=0.03)


def test_monotonicity_constraint():
    x = torch.linspace(-1.5, 1.5, 20).unsqueeze(-1)
    y, grid = x[:, 0] - 1.2 * (2 * x[:, 0]).tanh(), torch.linspace(-2, 2, 41).unsqueeze(-1)

    def largest_drop(*regularizers):
        model, likelihood = small_model(features=1, width=32, extra=16), GaussianLikelihood()
        likelihood.noise = 0.01
        options = {"epochs": 400, "kl_weight": 0.1, "likelihood_lr": 0, "progress": False}
        degp.fit(model, likelihood, (x, y), regularizers=regularizers, **options)
        return -model(grid).mean.diff().min()

    increasing = degp.PosteriorConstraint(lambda f, x: (f(x) - f(x + 0.1)).relu(), strength=1e5)
    assert largest_drop(increasing) < 0.005 < 0.05 < largest_drop()


def test_a_shared_trunk_is_penalised_as_part_of_every_member():
    shared = degp.MultiHeadEnsemble(torch.nn.Linear(3, 4), lambda: torch.nn.Linear(4, 2), 5)
    whole = degp.Ensemble.from_modules(
        torch.nn.Sequential(copy.deepcopy(shared.trunk), head) for head in shared.heads.members
    )
    penalty = degp.WeightPenalty(0.3, num_data=100)
    torch.testing.assert_close(*(penalty(degp.DeepEnsembleGP(e, degp.NNGPKernel(1)), 8) for e in (shared, whole)))
