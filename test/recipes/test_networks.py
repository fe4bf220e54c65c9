"""Users' networks as they are: trained on the rows, with a sigmoid, with padding, or mixing their rows."""

import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp import metrics
from test.helpers import assert_same_state
from test.recipes.helpers import build, fitted, mlp, train


def noisy(count):
    x = torch.randn(count, 10)
    return x, x[:, :1].sin() + 0.5 * torch.randn(count, 1)


@pytest.mark.parametrize("count", [1, 3])
def test_rows_that_the_networks_have_seen_do_not_set_the_noise(count):
    data, (new, truth) = noisy(120), noisy(1000)
    networks = [train(mlp(1, 10, 64), *data, F.mse_loss, 200) for _ in range(count)]
    with pytest.warns(UserWarning, match="may have been trained on them"):
        pair = fitted(networks, data, 5)
    assert metrics.coverage(degp.predict(*pair, new), truth, 0.9) > 0.75
    with warnings.catch_warnings(action="error"):
        pairs = fitted(networks, data, 5, fit=dict(validation=noisy(300)))
    assert metrics.coverage(degp.predict(*pairs, new), truth, 0.9) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("count", [1, 2])
def test_rows_that_they_have_not_seen_do(count):
    networks, (new, truth) = [train(mlp(1, 10), *noisy(1000), F.mse_loss) for _ in range(count)], noisy(1000)
    with warnings.catch_warnings(action="error"):
        pair = fitted(networks, noisy(500), 2, seen=False)
    assert metrics.coverage(degp.predict(*pair, new), truth, 0.9) == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize("route", ["single", "list", "factory"])
def test_a_final_sigmoid_is_not_applied_twice(route):
    def network():
        return mlp(4).append(nn.Sigmoid())

    x = torch.randn(150, 4)
    y = (x > 0).float()
    trained = [train(network(), x, y, F.binary_cross_entropy) for _ in range(2)]
    networks, epochs = {"single": (trained[0], 1), "list": (trained, 1), "factory": (network, 30)}[route]
    probs = degp.predict(*fitted(networks, (x, y), epochs, num_members=2, seen=False), x).probs
    assert probs[y == 0].mean() < 0.25 and probs[y == 1].mean() > 0.75


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "ending, found", [(nn.Identity, "none"), (nn.Sigmoid, "sigmoid"), (nn.Tanh, "bounded"), (nn.Softplus, "bounded")]
)
def test_the_ending_of_a_new_network_is_found_without_changing_it(ending, found, bias):
    made = []

    def network():
        made.append(nn.Sequential(nn.Linear(4, 16, bias), nn.ReLU(), nn.Linear(16, 1, bias), ending()))
        return copy.deepcopy(made[-1])

    model, _ = build(network, (torch.randn(20, 4), torch.rand(20)), num_members=2)
    assert model.plan.ending == found
    assert_same_state(model.ensemble.members, nn.ModuleList(made))


def test_a_bounded_regression_keeps_its_range():
    x = torch.randn(150, 4)
    y = (2 * x[:, 0]).sigmoid()
    assert (
        metrics.rmse(degp.predict(*fitted(lambda: mlp(1).append(nn.Sigmoid()), (x, y), 25, num_members=2), x), y) < 0.1
    )


class MaskedMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.head = mlp(8, 2), nn.Linear(8, 1)

    def forward(self, x):
        real = (x != 0).any(-1, keepdim=True)
        return self.head((self.steps(x) * real).sum(1) / real.sum(1))


@pytest.mark.parametrize("padded_in_training", [True, False])
def test_zero_padding_stays_padding(padded_in_training):
    real = (torch.arange(8) < torch.randint(3 if padded_in_training else 8, 9, (40, 1))).unsqueeze(-1)
    x = (70 + 10 * torch.randn(40, 8, 2)) * real
    pair = fitted(MaskedMean, (x, x[:, 0, 0]), 1, num_members=2)
    short, long = (degp.predict(*pair, F.pad(x, (0, 0, 0, more))) for more in (0, 5))
    torch.testing.assert_close((short.mean, short.familiarity), (long.mean, long.familiarity))


@pytest.mark.parametrize("single", [True, False])
@pytest.mark.parametrize("batch_first", [True, False])
def test_a_network_that_mixes_rows_is_refused(single, batch_first):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.head = nn.GRU(2, 8, batch_first=batch_first), nn.Linear(8, 1)

        def forward(self, x):
            return self.head(self.gru(x)[0][:, -1])

    with nullcontext() if batch_first else pytest.raises(ValueError, match="batch_first"):
        build(Recurrent() if single else Recurrent, (torch.randn(20, 6, 2), torch.randn(20)), num_members=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_members_in_half_precision_still_differ(dtype):
    data = torch.randn(60, 4), torch.arange(60) % 3
    prediction = degp.predict(*fitted([mlp().to(dtype) for _ in range(2)], data, 2), data[0].to(dtype))
    assert (prediction.mutual_information > 0).all()


def test_a_prior_reads_a_dict_in_the_order_that_it_was_trained_with():
    class Member(nn.Linear):
        def forward(self, dose, age):
            return super().forward(torch.cat([age, dose], 1))

    def model():
        return degp.DeepEnsembleGP(
            degp.Ensemble(lambda: Member(2, 1), 3), degp.NNGPKernel(1), remainder=degp.Remainder()
        )

    (dose, age), first, second = torch.randn(2, 30, 1), model(), model()
    first.eval().variational_strategy.fit_remainder(dict(dose=dose, age=age), dose.sin())
    second.eval().load_state_dict(first.state_dict())
    torch.testing.assert_close(second(dict(age=age, dose=dose)).mean, first(dict(dose=dose, age=age)).mean)


@pytest.fixture(scope="module")
def doubts():
    """The mutual information beside three classes, from the same first weights, at α = 0, by default, and at α = 1."""
    found = []
    for options in (dict(kl_weight=0.0), {}, dict(kl_weight=1.0)):
        torch.manual_seed(0)
        y = torch.arange(90) % 3
        x = 3 * torch.eye(4)[y] + 0.3 * torch.randn(90, 4)
        pair = fitted(mlp, (x, y), 40, fit=options, num_members=4)
        assert metrics.accuracy(degp.predict(*pair, x), y) == 1
        found.append(degp.predict(*pair, x + torch.eye(4)[3]).mutual_information.mean())
    return found


def test_the_prior_makes_the_members_disagree_beside_the_data(doubts):
    assert doubts[1] > 1.3 * doubts[0]


def test_more_weight_on_the_prior_never_makes_them_surer(doubts):
    assert doubts[2] > 0.95 * doubts[1]
