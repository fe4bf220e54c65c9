"""`prediction.familiarity`, for models that are built by hand."""

import copy
import pickle

import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp.prediction.unusualness import sketch

QUICK = dict(epochs=3, kl_weight=0.1, progress=False, seed=0)


def pair(task="regression", inputs=3):
    members = degp.MLPEnsemble(inputs, (16,), 1 if task == "regression" else 3, num_members=4)
    likelihood = GaussianLikelihood() if task == "regression" else degp.TemperedSoftmaxLikelihood(3)
    return degp.DeepEnsembleGP(members, degp.NNGPKernel(1)), likelihood


def data(task="regression", rows=600):
    x = torch.randn(rows, 3)
    return x, x[:, 0].sin() if task == "regression" else x.argmax(1)


def familiarity(pair, x, **options):
    return degp.predict(*pair, x, **options).familiarity


@pytest.mark.parametrize("task", ["regression", "classes"])
@pytest.mark.parametrize("validation", [None, 0.5], ids=["left out", "held out"])
def test_it_rejects_the_stated_share_of_ordinary_rows_and_all_far_ones(task, validation):
    fitted = pair(task)
    degp.fit(*fitted, data(task), validation=validation, **QUICK)
    ordinary = familiarity(fitted, torch.randn(2000, 3))
    assert ordinary.shape == (2000,) and 0 < ordinary.min() <= ordinary.max() <= 1
    assert 0.025 < (ordinary < 0.05).float().mean() < 0.08 and 0.4 < (ordinary < 0.5).float().mean() < 0.6
    assert familiarity(fitted, 6 + torch.randn(50, 3)).max() < 0.05


def test_it_is_stored_and_exported_and_does_not_depend_on_the_batch():
    fitted, x = pair("classes"), 1.5 * torch.randn(30, 3)
    degp.fit(*fitted, data("classes"), validation=0.3, **QUICK)
    expected, rebuilt = familiarity(fitted, x), pair("classes")
    rebuilt[0].load_state_dict(fitted[0].state_dict())
    degp.calibrate(*fitted, *data("classes"))
    found = [familiarity(other, x) for other in (fitted, rebuilt, copy.deepcopy(fitted))]
    found += [familiarity(fitted, x, batch_size=7), familiarity(fitted, DataLoader(TensorDataset(x), 4))]
    found += [pickle.loads(pickle.dumps(degp.predict(*fitted, x))).familiarity]
    found += [degp.export(*fitted, x[:3], outputs=["familiarity"]).module()(x)["familiarity"]]
    for values in found:
        torch.testing.assert_close(values, expected)


def test_further_training_ends_it_and_calibrate_brings_it_back():
    (model, likelihood), (x, y) = pair(), data()
    degp.fit(model, likelihood, (x, y), **QUICK)
    degp.FunctionalELBO(likelihood, model.train())(model(x[:8]), y[:8]).backward()
    with pytest.raises(AttributeError, match=r"degp\.calibrate"):
        familiarity((model, likelihood), x)
    degp.calibrate(model, likelihood, *data())
    assert 0.02 < (familiarity((model, likelihood), torch.randn(1000, 3)) < 0.05).float().mean() < 0.09


def test_a_column_in_a_small_unit_counts_as_much_as_the_others():
    fitted, (x, y), units = pair(), data(), torch.tensor([1.0, 1.0, 1e-9])
    degp.fit(*fitted, (x * units, y), **QUICK)
    assert (familiarity(fitted, torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 9.0]]) * units) < 0.05).tolist() == [0, 1]


def test_tokens_of_any_length_are_judged_by_the_members_alone():
    members = degp.Ensemble(lambda: nn.Sequential(nn.EmbeddingBag(40, 4), nn.Linear(4, 1)), 4)
    model = degp.DeepEnsembleGP(members, degp.NNGPKernel(1), prior_inputs=lambda tokens: tokens[:, :2] / 40)
    fitted = model, GaussianLikelihood()
    degp.fit(*fitted, (torch.randint(20, (400, 6)), torch.zeros(400)), validation=0.5, **QUICK | dict(epochs=20))
    known, new = (familiarity(fitted, torch.randint(low, low + 20, (200, 5))) for low in (0, 20))
    assert new.median() < 0.5 * known.median()


def test_a_sketch_keeps_the_distances_between_wide_rows():
    rows = torch.randn(20, 3000).cumsum(1)
    assert (torch.pdist(sketch(rows)) / torch.pdist(rows)).log().abs().max() < 0.3
