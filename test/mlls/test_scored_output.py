"""The objective is the one claimed, whatever was called before it."""

import gpytorch
import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn
from torch.distributions import MultivariateNormal, kl_divergence

import gpytorch_degp as degp
from test.helpers import regression_data, small_model

X, Y = (part.double() for part in regression_data(12))
OBJECTIVES = {
    "functional": degp.FunctionalELBO,
    "stock": lambda likelihood, model: gpytorch.mlls.VariationalELBO(likelihood, model, num_data=12),
}


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("training", [True, False])
def test_the_kl_is_that_of_the_scored_output(name, training):
    model, likelihood = small_model(extra=0, prior_jitter=0.0).double().train(training), GaussianLikelihood().double()
    q = model(X)
    model(10 * X[:5])
    model.train(not training)(X[:3])
    found = OBJECTIVES[name](likelihood, model.train(training))(q, Y)

    prior = MultivariateNormal(torch.zeros(12).double(), model.covar_module(X).to_dense())
    divergence = kl_divergence(MultivariateNormal(q.mean, q.covariance_matrix), prior)
    torch.testing.assert_close(found, (likelihood.expected_log_prob(Y, q).sum() - divergence) / 12)


def test_added_loss_terms_count_as_in_gpytorch():
    class Size(gpytorch.mlls.AddedLossTerm):
        def loss(self):
            return model.ensemble.layers[0].weight.square().sum()

    model, likelihood = small_model(extra=0).double(), GaussianLikelihood().double()
    ours, stock = (build(likelihood, model) for build in OBJECTIVES.values())
    before = ours(model(X), Y)
    model.covar_module.register_added_loss_term("size")
    model.covar_module.update_added_loss_term("size", Size())
    torch.testing.assert_close(ours(model(X), Y), stock(model(X), Y))
    torch.testing.assert_close(ours(model(X), Y), before - Size().loss())


def test_a_prior_on_weights_leaves_normalisation_layers_out():
    members = degp.Ensemble(lambda: nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.BatchNorm1d(4)), 2)
    degp.WeightPenalty(1.0, num_data=10)(degp.DeepEnsembleGP(members, degp.NNGPKernel(1)), 5).backward()
    assert [p.grad is not None for p in members.members[0].parameters()] == [True] * 2 + [False] * 4


def test_a_state_dict_holds_the_settings_and_refuses_other_members():
    saved, fresh = small_model(diagonal_factor=1.0, prior_jitter=0.1, kernel=degp.NNGPKernel(4)), small_model()
    fresh.load_state_dict(saved.state_dict())
    strategy = fresh.variational_strategy
    assert (strategy.diagonal_factor, strategy.prior_jitter, fresh.covar_module.depth) == (1.0, 0.1, 4)
    with pytest.raises(ValueError, match="Tanh"):
        degp.MLPEnsemble(2, (8,), 1, num_members=4, activation=nn.Tanh).load_state_dict(saved.ensemble.state_dict())
