import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

from gpytorch_degp import ClassificationPrediction, History, RegressionPrediction, plotting
from gpytorch_degp.prediction.noise import AdditiveNoise

X = torch.tensor([[2.0], [0.0], [1.0]])
# f has a standard deviation of 3, and y one of 5.
LINE = RegressionPrediction(10 * X.unsqueeze(0), torch.full((3, 1), 9.0), AdditiveNoise(torch.tensor(16.0)))


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


@pytest.mark.parametrize(("epistemic", "stddev"), [(False, 5), (True, 3)])
def test_bands_are_sorted_and_as_wide_as_the_interval(ax, epistemic, stddev):
    assert plotting.plot_bands(X, LINE, levels=[0.95], epistemic=epistemic, data=(X, -X), ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[0, 0], [1, 10], [2, 20]])
    band, points = ax.collections
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(20 + 1.96 * stddev, abs=1e-3)
    np.testing.assert_allclose(points.get_offsets(), torch.cat([X, -X], 1))


def test_reliability_overlays_methods_on_one_diagonal(ax):
    prediction = ClassificationPrediction(torch.tensor([[0.9, 0.1]] * 4).log(), torch.zeros(4))
    plotting.plot_reliability(prediction, [0, 0, 0, 1], ax=ax, label="a")
    plotting.plot_reliability(prediction, [0, 1, 1, 1], ax=ax, label="b")
    np.testing.assert_allclose([line.get_xydata()[0] for line in ax.lines[1:]], [[0.9, 0.75], [0.9, 0.25]], rtol=1e-6)
    assert [text.get_text() for text in ax.get_legend().texts] == ["a", "b"]


def test_reliability_of_regression_opens_its_own_figure(ax):
    own = plotting.plot_reliability(LINE, [21.0, 1.0, 100.0], num_bins=2)
    assert own is not ax and own.get_ylabel() == "coverage"
    np.testing.assert_allclose(own.lines[1].get_ydata(), [0, 2 / 3, 1])


def test_error_curve(ax):
    curve = plotting.plot_error_vs_uncertainty([False, True], [0.1, 0.3], ax=ax).lines[0].get_xydata()
    np.testing.assert_allclose(curve[[0, -2, -1]], [[0, 0], [0.99, 0], [1, 0.5]])


def test_histograms_share_their_bins(ax):
    plotting.plot_uncertainty_histogram({"test": [0.0, 0.1], "other": [2.0]}, num_bins=2, ax=ax)
    np.testing.assert_allclose(
        [(bar.get_x(), bar.get_height()) for bar in ax.patches], [(0, 1), (1, 0), (0, 0), (1, 1)]
    )


def test_history(ax):
    history = History(1.0, loss=[3.0, 2.0], terms={"KL": [-1.0, -0.5]}, validation_loss=[4.0, 5.0])
    plotting.plot_history(history, terms=True, ax=ax)
    drawn = {line.get_label(): list(line.get_ydata()) for line in ax.lines}
    assert drawn == {"training": [3, 2], "validation": [4, 5], "KL term": [1, 0.5]}


def test_bad_input_is_refused(ax):
    with pytest.raises(ValueError, match="one number for each row"):
        plotting.plot_bands(torch.zeros(3, 2), LINE, ax=ax)
    with pytest.raises(ValueError, match="3 rows, got 2"):
        plotting.plot_bands(X[:2], LINE, ax=ax)
    with pytest.raises(TypeError, match="groups"):
        plotting.plot_uncertainty_histogram(torch.zeros(3), ax=ax)
    with pytest.raises(TypeError, match="History"):
        plotting.plot_history([1.0], ax=ax)


def test_the_names_of_groups_stay_text():
    ax = plotting.plot_uncertainty_histogram({"from $5 to $_": torch.rand(9), "_held": torch.rand(9)})
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [r"from \$5 to \$_", " _held"]
