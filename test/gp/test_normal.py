"""The correlations of a prediction are computed only when they are asked for."""

import copy
import pickle

import pytest
import torch
from gpytorch import kernels, likelihoods
from torch.testing import assert_close

import gpytorch_degp as degp
from gpytorch_degp.gp import normal


@pytest.fixture(params=[1, 2], ids=["one output", "two outputs"])
def parts(request):
    outputs, x = request.param, torch.randn(9, 2, dtype=torch.float64)
    members = degp.MLPEnsemble(2, (4,), outputs, num_members=3)
    model = degp.DeepEnsembleGP(members, kernels.RBFKernel(), inducing_points=x[:3]).double().eval()
    likelihood = likelihoods.GaussianLikelihood() if outputs == 1 else likelihoods.MultitaskGaussianLikelihood(2)
    return model, likelihood.double(), x


def test_predictive_variances_need_no_correlations(parts, monkeypatch):
    model, likelihood, x = parts
    monkeypatch.setattr(normal, "PathFeatures", None)
    noise = likelihood.noise + getattr(likelihood, "task_noises", 0)
    assert_close(likelihood(model(x)).variance, model(x).variance + noise)


@pytest.mark.parametrize("carry", [lambda q: q, copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))])
def test_the_covariance_after_noise_is_the_dense_one(parts, carry):
    model, likelihood, x = parts
    with torch.no_grad():
        expected = likelihood(model.variational_strategy.joint_distribution(x))
        found = carry(likelihood(model(x)))
    assert_close(found.covariance_matrix, expected.covariance_matrix, atol=1e-5, rtol=0)
    assert_close(found.log_prob(found.mean + 1), expected.log_prob(found.mean + 1), atol=1e-4, rtol=0)
    assert not found.covariance_matrix.requires_grad


def test_gradients_follow_the_mode_in_which_the_model_was_called(parts):
    model, _, x = parts
    q = model(x.requires_grad_())
    with torch.no_grad():
        q.sample()
    assert torch.autograd.grad(q.covariance_matrix[0, -2], x)[0].any()
