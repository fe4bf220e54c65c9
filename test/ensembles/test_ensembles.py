import copy

import pytest
import torch
from torch import nn

import gpytorch_degp as degp


def test_mlp_ensemble_equals_a_loop_over_its_members():
    ensemble, x = degp.MLPEnsemble(3, (5, 4), 2, num_members=3, activation=nn.Tanh), torch.randn(2, 7, 3)
    for member, outputs in enumerate(ensemble(x)):
        hidden = x
        for depth, layer in enumerate(ensemble.layers):
            hidden = (hidden.tanh() if depth else hidden) @ layer.weight[member] + layer.bias[member]
        torch.testing.assert_close(outputs, hidden)


def test_from_modules_keeps_the_modules():
    members, x = [nn.Sequential(nn.Linear(3, 1), nn.Flatten(0)) for _ in range(2)], torch.randn(4, 3)
    ensemble = degp.Ensemble.from_modules(members)
    assert list(ensemble.members) == members
    torch.testing.assert_close(ensemble(x), torch.stack([member(x) for member in members]).unsqueeze(-1))


def test_shared_trunk_runs_once():
    trunk, calls = nn.Linear(3, 5), []
    trunk.register_forward_hook(lambda *_: calls.append(1))
    assert degp.MultiHeadEnsemble(trunk, lambda: nn.Linear(5, 2), 4)(torch.randn(6, 3)).shape == (4, 6, 2)
    assert len(calls) == 1


def test_batch_norm_ignores_extra_points_and_takes_one_row():
    ensemble = degp.Ensemble(lambda: nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4)), 2)
    twin, x = copy.deepcopy(ensemble), torch.randn(8, 2)
    outputs = ensemble(x, 100 * torch.randn(3, 2))
    outputs.sum().backward()
    torch.testing.assert_close(outputs[:, :8], twin(x))
    assert ensemble(x[:1]).isfinite().all()
    torch.testing.assert_close(ensemble.state_dict(), twin.state_dict())
    assert all(module.training for module in ensemble.modules())


def test_token_inputs_stay_integers():
    ensemble = degp.Ensemble(lambda: nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(6, 1)), 2)
    model = degp.DeepEnsembleGP(ensemble, degp.NNGPKernel(1))
    assert model(torch.randint(9, (5, 3))).mean.shape == (5,)
    assert model.variational_strategy.kl_divergence() > 0


def test_mixed_precision_is_for_the_members_only():
    ensemble, x = degp.MLPEnsemble(3, (8,), 2, num_members=2), torch.randn(5, 3)
    full = ensemble(x)
    ensemble.autocast_dtype = torch.bfloat16
    torch.testing.assert_close(ensemble(x), full, atol=0.03, rtol=0)
    assert not torch.equal(ensemble(x), full)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: degp.Ensemble.from_modules([nn.Linear(2, 1), nn.Linear(2, 3)]), ValueError, "same output size"),
        (lambda: degp.Ensemble(lambda: nn.LSTM(2, 2), 2), TypeError, "one tensor"),
        (lambda: degp.Ensemble(lambda: nn.Flatten(0), 2), ValueError, "n×C outputs"),
        (lambda: degp.Ensemble(nn.Linear(2, 1), 2), TypeError, "function that builds"),
        (lambda: degp.Ensemble.from_modules([]), ValueError, "num_members"),
        (lambda: degp.MLPEnsemble(2, 64, 1, num_members=2), TypeError, "widths"),
    ],
)
def test_bad_members(build, error, message):
    with pytest.raises(error, match=message):
        build()(torch.randn(4, 2))
