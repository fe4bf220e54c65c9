"""A later `fit` adds labels and classes to a model on a frozen network."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp import metrics
from gpytorch_degp.recipes import labelled
from test.recipes.helpers import clusters, fitted, mlp, train

TRUTH = torch.arange(600) % 6


def probe(data, outputs=6):
    return fitted(nn.Identity(), data, num_outputs=outputs)


def refit(pair, data):
    degp.fit(*pair, data, progress=False)
    return pair


def joined(*parts):
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def rows(labels):
    return clusters(labels), labels


def assert_nearly_as_good(pair, together):
    new = clusters(TRUTH)
    found, wanted = (degp.predict(*both, new, num_samples=64) for both in (pair, together))
    assert metrics.accuracy(found, TRUTH) > metrics.accuracy(wanted, TRUTH) - 0.025
    assert metrics.nll(found, TRUTH) < metrics.nll(wanted, TRUTH) + 0.08
    assert (found.familiarity < 0.05).float().mean() < 0.1


@pytest.mark.parametrize(
    "first, second", [(TRUTH[:150], TRUTH[:20] % 2), (TRUTH[:18], TRUTH[:150]), (TRUTH[:90], TRUTH[:1])]
)
def test_new_labels_add_to_the_old_ones_after_loading(first, second, tmp_path):
    old, new = rows(first), rows(second)
    degp.save(tmp_path / "model.pt", *probe(old))
    assert_nearly_as_good(refit(degp.load(tmp_path / "model.pt", nn.Identity()), new), probe(joined(old, new)))


@pytest.mark.parametrize("outputs", [4, 6])
def test_new_classes_are_added(outputs, tmp_path):
    old, new = rows(torch.arange(100) % 4), rows(4 + torch.arange(50) % 2)
    pair = refit(probe(old, outputs), DataLoader(TensorDataset(*new), 16))
    degp.save(tmp_path / "model.pt", *pair)
    assert_nearly_as_good(degp.load(tmp_path / "model.pt", nn.Identity()), probe(joined(old, new)))


def test_a_trained_network_keeps_its_classes_beside_a_new_one(tmp_path):
    y = torch.arange(120) % 3
    network = train(mlp(3, 64, 48), clusters(y, 1.0), y)
    pair = fitted(network, (clusters(y, 1.0), y), seen=False)
    new, truth = torch.full((40,), 3), torch.arange(400) % 4
    degp.save(tmp_path / "model.pt", *refit(pair, (clusters(new, 1.0), new)))
    assert metrics.accuracy(degp.predict(*degp.load(tmp_path / "model.pt", network), clusters(truth, 1.0)), truth) > 0.9


def test_a_gap_in_the_classes_is_refused_and_changes_nothing():
    pair, new = probe(rows(TRUTH[:60])), clusters(TRUTH[:9])
    before = degp.predict(*pair, new).probs
    with pytest.raises(ValueError, match="60"):
        refit(pair, (new, torch.full((9,), 60)))
    assert torch.equal(degp.predict(*pair, new).probs, before)


def test_a_regression_adds_rows_as_an_exact_gp_does():
    x, new = 4 * torch.rand(2, 90, 2).double()
    y = 1000 + x.sin().sum(1) + 0.1 * torch.randn(90)
    model, likelihood = pair = fitted(nn.Linear(2, 1).double(), (x[:60], y[:60]), num_outputs=1)
    ratio = (likelihood.noise / model.covar_module.outputscale).item()
    prediction = degp.predict(*refit(pair, (x[60:], y[60:])), new)
    kernel = model.covar_module.base_kernel(model.mean_module.space(torch.cat([x, new]))).to_dense()
    gain = torch.linalg.solve(kernel[:90, :90] + ratio * torch.eye(90), kernel[:90, 90:]).T
    variance = model.covar_module.outputscale * (kernel[90:, 90:] - gain @ kernel[:90, 90:]).diagonal()
    torch.testing.assert_close(prediction.mean, y.mean() + gain @ (y - y.mean()), rtol=0, atol=0.01)
    torch.testing.assert_close(prediction.epistemic_variance, variance, rtol=0.05, atol=0)


def test_known_rows_count_once_and_all_rows_are_solved_afresh():
    (x, y), more, new = rows(TRUTH[:60]), rows(TRUTH[:30]), clusters(TRUTH[:20])
    pair = probe((x, y))

    def assert_same(first, second):
        torch.testing.assert_close(degp.predict(*first, new).probs, degp.predict(*second, new).probs, rtol=0, atol=1e-3)

    assert_same(refit(copy.deepcopy(pair), (x[:30], y[:30])), pair)
    assert_same(refit(copy.deepcopy(pair), joined((x[:30], y[:30]), more)), refit(copy.deepcopy(pair), more))
    corrected = joined((x, y.where(torch.arange(60) >= 5, 0)), more)
    assert_same(refit(pair, corrected), probe(corrected))


def test_rows_beyond_the_sample_count_too(monkeypatch):
    data = rows(TRUTH)
    together = probe(data)
    monkeypatch.setattr(labelled, "SAMPLE_ROWS", 192)
    assert_nearly_as_good(probe(data), together)
