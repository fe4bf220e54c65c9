import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp.baselines import MCDropout


@pytest.mark.parametrize("kind", [nn.Dropout, nn.Dropout1d, nn.AlphaDropout])
def test_predictions_have_the_moments_of_dropout_in_training_mode(kind):
    dropout = kind(0.3)  # Used twice: each call needs its own mask.
    network = nn.Sequential(dropout, nn.Conv1d(3, 4, 2), nn.Tanh(), dropout, nn.Flatten(), nn.Linear(8, 1))
    x = 2 * torch.randn(2, 3, 3)
    samples = network(x.repeat(20_000, 1, 1)).detach().view(-1, 2)
    prediction = degp.predict(MCDropout(network, num_samples=5000), GaussianLikelihood(), x)
    assert ((prediction.mean - samples.mean(0)).abs() < 0.05 * samples.std(0)).all()
    torch.testing.assert_close(prediction.epistemic_variance, samples.var(0), rtol=0.07, atol=0)


def test_batch_norm_is_frozen_and_the_network_is_left_as_it_was():
    norm, x = nn.BatchNorm1d(1), 3 + torch.randn(10, 1)
    network = nn.Sequential(norm, nn.Dropout(0.5))
    prediction = degp.predict(MCDropout(network, num_samples=4000), GaussianLikelihood(), x)
    torch.testing.assert_close(prediction.mean, x[:, 0], rtol=0.05, atol=0)  # Batch statistics would centre it.
    assert norm.num_batches_tracked == 0 and all(module.training for module in network.modules())
    torch.testing.assert_close(network.eval()(x), x, rtol=1e-4, atol=0)


def test_networks_it_cannot_sample_are_refused():
    with pytest.raises(ValueError, match="dropout layers"):
        MCDropout(nn.Sequential(nn.Linear(2, 1), nn.Dropout(0.0)))
    flattened = MCDropout(nn.Sequential(nn.Flatten(0), nn.Dropout(), nn.Unflatten(0, (-1, 2)), nn.Linear(2, 1)))
    with pytest.raises(ValueError, match="first dimension"):
        degp.predict(flattened, GaussianLikelihood(), torch.zeros(3, 2))
