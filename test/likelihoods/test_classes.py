import pytest
import torch
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp.likelihoods import as_observation_model


def test_members_that_end_in_a_softmax_are_refused_in_training_and_in_prediction():
    members = degp.Ensemble(lambda: nn.Sequential(nn.Linear(2, 3), nn.Softmax(-1)), 3)
    pair, x = (degp.DeepEnsembleGP(members, degp.NNGPKernel(1)), degp.TemperedSoftmaxLikelihood(3)), torch.randn(20, 2)
    with pytest.raises(ValueError, match="Remove the softmax"):
        degp.predict(*pair, x)
    with pytest.raises(ValueError, match="Remove the softmax"):
        degp.fit(*pair, (x, torch.arange(20) % 3), epochs=1, kl_weight=0.1, progress=False)


def test_logits_that_sum_to_one_by_chance_are_not_taken_for_probabilities():
    observations = as_observation_model(degp.TemperedSoftmaxLikelihood(2))
    observations.check_values(torch.tensor([[0.3, 0.7]]))
    observations.check_values(torch.tensor([0.3, 0.7]) + 1e-3 * torch.randn(50, 2))
    with pytest.raises(ValueError, match="are probabilities"):
        observations.check_values(torch.randn(50, 2).softmax(-1))
