"""Regressions whose noise varies, with networks that give a variance and with networks that do not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp import metrics
from test.recipes.helpers import build, fitted, mlp, train

UNIT = 300.0


def rows(count, varies=True):
    x = torch.randn(count, 4)
    deviation = UNIT * (0.05 + 0.6 * (3 * x[:, 1]).sigmoid() if varies else torch.full((count,), 0.3))
    return (x, UNIT * (5 + 0.7 * x[:, 0]) + deviation * torch.randn(count)), deviation


def assert_follows_the_noise(pair):
    (x, y), deviation = rows(2000)
    prediction = degp.predict(*pair, x)
    for part in (deviation < 0.2 * UNIT, deviation > 0.5 * UNIT):
        lower, upper = (end[part] for end in prediction.interval(0.8))
        assert ((lower < y[part]) & (y[part] < upper)).float().mean().item() == pytest.approx(0.8, abs=0.13)
    constant = 0.5 * (2 * torch.pi * torch.e * deviation.square().mean()).log()  # With the true mean.
    assert metrics.nll(prediction, y) < constant - 0.08


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(2)

    def forward(self, x):
        mean, spread = self.layers(x).unbind(-1)
        return mean, F.softplus(spread) + 1e-6


@pytest.mark.parametrize("factory, form", [(lambda: mlp(2), "log variance"), (Pair, "variance")])
def test_new_networks_may_give_a_variance(factory, form, tmp_path):
    pair = fitted(factory, rows(1200)[0], 12, num_members=3)
    assert f"a mean and a {form}" in pair[0].choices.members
    degp.save(tmp_path / "model.pt", *pair)
    assert_follows_the_noise(degp.load(tmp_path / "model.pt", factory))


@pytest.mark.parametrize(
    "form, variance",
    [("log standard deviation", lambda s: (2 * s).exp()), ("log variance", torch.exp)],
)
def test_the_errors_of_trained_networks_show_how_they_give_it(form, variance):
    x, y = rows(600)[0]
    y = y / UNIT - 5

    def loss(outputs, y):
        return F.gaussian_nll_loss(outputs[:, 0], y, variance(outputs[:, 1]))

    networks = [train(mlp(2), x, y, loss, 80) for _ in range(2)]
    pair = build(networks, (x, y), seen=False)
    expected = torch.stack([variance(network(x)[:, 1]).log() for network in networks]).mean(0).exp()
    torch.testing.assert_close(degp.predict(*pair, x).aleatoric_variance, expected, rtol=1e-3, atol=1e-6)
    assert metrics.rmse(degp.predict(*build(networks[0], (x, y)), x), y) < 0.5


def test_a_reading_can_be_named():
    data = rows(40)[0]
    assert (
        "a log standard deviation" in build(lambda: mlp(2), data, variance="log standard deviation")[0].choices.members
    )
    for networks, name, cause in [
        (lambda: mlp(1), "variance", "only means"),
        (lambda: mlp(2), "precision", "one of"),
        (mlp(2), "variance", "several networks"),
    ]:
        with pytest.raises(ValueError, match=cause):
            build(networks, data, variance=name)


def test_variances_that_were_learned_on_the_same_rows_are_widened():
    x, new = torch.randn(100, 10), torch.randn(1000, 10)
    y, truth = (part[:, 0] + 0.5 * torch.randn(len(part)) for part in (x, new))

    def loss(outputs, y):
        return F.mse_loss(outputs[:, 0], y) + 0.1 * F.mse_loss(outputs[:, 1], torch.full_like(y, -7))

    networks = [train(mlp(2, 10, 64), x, y, loss, 100) for _ in range(2)]
    assert 0.75 < metrics.coverage(degp.predict(*build(networks, (x, y)), new), truth, 0.9) < 0.995


def test_two_tensors_that_are_no_mean_and_variance_are_refused():
    with pytest.raises(TypeError, match="one tensor"):
        build(Pair, (torch.randn(20, 4), torch.arange(20) % 2), task="classes")


@pytest.mark.parametrize("route", ["factory", "single"])
@pytest.mark.parametrize("varies", [True, False])
def test_the_noise_varies_where_held_out_rows_show_it(route, varies, tmp_path):
    networks, options = (lambda: mlp(1), {}) if route == "factory" else (nn.Identity(), dict(num_outputs=1))
    degp.save(tmp_path / "model.pt", *fitted(networks, rows(1200, varies)[0], 12, num_members=3, **options))
    pair = degp.load(tmp_path / "model.pt", networks)
    if varies:
        assert_follows_the_noise(pair)
    else:
        assert len(degp.predict(*pair, torch.randn(9, 4)).aleatoric_variance.unique()) == 1
