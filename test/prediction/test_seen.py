"""Calibration refuses rows that the model has been trained on."""

import copy

import pytest
import torch
import torch.nn.functional as F
from gpytorch.likelihoods import GaussianLikelihood

import gpytorch_degp as degp
from gpytorch_degp.prediction.seen import check_errors
from test.helpers import assert_same_state, regression_data, small_model

QUICK = dict(epochs=1, kl_weight=0.1, progress=False)


def test_rows_of_a_fit_are_refused_and_nothing_changes():
    model, likelihood, rows = small_model(), GaussianLikelihood(), regression_data()
    degp.fit(model, likelihood, rows, **QUICK)
    before = copy.deepcopy(likelihood)
    with pytest.raises(ValueError, match=r"trained it on 100% of these.*seen=False"):
        degp.calibrate(model, likelihood, *rows)
    assert_same_state(likelihood, before)
    degp.calibrate(model, likelihood, *rows, seen=False)
    assert likelihood.noise != before.noise


def test_inputs_that_recur_in_use_are_accepted():
    model, likelihood, x = small_model(), GaussianLikelihood(), torch.randint(3, (200, 2)).float()
    degp.fit(model, likelihood, (x[:100], x[:100, 0] + 2 * torch.randn(100)), **QUICK)
    degp.calibrate(model, likelihood, x[100:], x[100:, 0] + 2 * torch.randn(100))
    assert likelihood.noise > 2


@pytest.mark.parametrize("classes", [False, True])
def test_members_that_memorised_rows_elsewhere_give_themselves_away(classes):
    x, y = regression_data(300, features=10, noise=0.5)
    y, members = (y > 0).long() if classes else y, degp.MLPEnsemble(10, (64,), 1 + classes, num_members=4)
    optimizer = torch.optim.Adam(members.parameters(), 0.01)
    for _ in range(300):
        optimizer.zero_grad()
        outputs, targets = members(x[:150]).flatten(0, 1), y[:150].repeat(4)
        (F.cross_entropy(outputs, targets) if classes else F.mse_loss(outputs[:, 0], targets)).backward()
        optimizer.step()
    model = degp.DeepEnsembleGP(members, degp.NNGPKernel(1))
    likelihood = degp.TemperedSoftmaxLikelihood(2) if classes else GaussianLikelihood()
    with pytest.raises(ValueError, match="times less on these than between them"):
        degp.calibrate(model, likelihood, x[:150], y[:150])
    degp.calibrate(model, likelihood, x[150:], y[150:])
    with pytest.raises(ValueError, match=r"what it expects|where it expects"):
        degp.calibrate(model, likelihood, x[:150], y[:150])


@pytest.mark.parametrize("rows", [60, 1000])
def test_errors_of_the_expected_size_pass_whatever_their_distribution(rows):
    loc, variance = torch.randn(1, rows, 1), torch.full((rows, 1), 0.05)
    for likelihood in (GaussianLikelihood(), degp.CountLikelihood(), degp.LogNormalLikelihood()):
        prediction = degp.RegressionPrediction(loc - 2, variance, likelihood.eval())
        for y in prediction.sample(3, seed=0):
            check_errors(prediction, y)
    prediction = degp.RegressionPrediction(loc, variance, GaussianLikelihood())
    with pytest.raises(ValueError, match="under half"):
        check_errors(prediction, prediction.mean + 0.05 * torch.randn(rows))
