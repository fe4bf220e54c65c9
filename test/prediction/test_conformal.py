import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from hypothesis import given
from hypothesis import strategies as st

import gpytorch_degp as degp
from gpytorch_degp.prediction.classification import MultiLabelPrediction
from test.helpers import regression_data, small_model


@given(st.integers(10, 25), st.integers(1, 90))
def test_leave_one_out_coverage_is_the_smallest_that_reaches_the_level(count, percent):
    """Exchangeability makes this exact, however bad the model: here it is untrained."""
    model, likelihood, (x, y) = small_model(), GaussianLikelihood(), regression_data(count, seed=count)
    covered = 0
    for row in torch.eye(count, dtype=torch.bool):
        conformal = degp.SplitConformal(degp.predict(model, likelihood, x[~row]), y[~row])
        lower, upper = conformal.interval(degp.predict(model, likelihood, x[row]), percent / 100)
        covered += bool(lower <= y[row] <= upper)
    assert covered == -(-count * percent // 100)


def test_sets_cover():
    model, likelihood, x = small_model(4), degp.TemperedSoftmaxLikelihood(4), regression_data(4000)[0]
    first, second = (degp.predict(model, likelihood, rows, num_samples=16) for rows in x.chunk(2))
    y = torch.randint(4, (2, 2000))
    conformal = degp.SplitConformal(first, y[0])
    assert conformal.sets(second, 0.8)[torch.arange(2000), y[1]].float().mean() == pytest.approx(0.8, abs=0.035)
    with pytest.raises(TypeError, match="sets"):
        conformal.interval(second)
    with pytest.raises(ValueError, match="at least 9999 calibration rows"):
        conformal.sets(second, 0.9999)


def test_sets_by_class_hold_the_level_among_the_present_and_the_absent_of_each_label():
    generator = torch.Generator().manual_seed(0)
    chances = torch.rand(300, 2, generator=generator) / 3
    y = (torch.rand(300, 2, generator=generator) < chances).float()
    prediction = MultiLabelPrediction(chances.log(), torch.zeros(300, 2))
    sets = degp.SplitConformal(prediction, y).sets(prediction, 0.8, by_class=True)
    for label, outcome in ((0, 0), (0, 1), (1, 0), (1, 1)):
        held = sets[y[:, label] == outcome, label, outcome]
        assert held.sum() == -(-4 * (len(held) + 1) // 5)
