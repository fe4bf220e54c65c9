import math

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import brier_score_loss, log_loss

from gpytorch_degp import ClassificationPrediction, RegressionPrediction, metrics
from gpytorch_degp.prediction.noise import AdditiveNoise


def mixture(loc, noise=1.0, deg_free=None):
    """Components S×n with one noise variance."""
    loc = torch.as_tensor(loc, dtype=torch.float64).unsqueeze(-1)
    deg_free = None if deg_free is None else torch.tensor(deg_free)
    return RegressionPrediction(loc, torch.zeros_like(loc[0]), AdditiveNoise(loc.new_tensor(noise), deg_free))


def classes(num_rows=200, num_classes=4):
    logits = 2 * torch.randn(num_rows, num_classes, dtype=torch.float64)
    labels = (logits + 2 * torch.randn_like(logits)).argmax(-1)
    return ClassificationPrediction(logits.log_softmax(-1), torch.zeros(num_rows)), labels


@pytest.mark.parametrize("shape", [(50,), (50, 1)])
def test_regression_scores_match_scipy(shape):
    mean, y = np.random.default_rng(0).normal(size=(2, 50))
    prediction, targets = mixture(mean[None], 0.49), y.reshape(shape)
    assert metrics.nll(prediction, targets) == pytest.approx(-scipy.stats.norm(mean, 0.7).logpdf(y).mean())
    assert metrics.rmse(prediction, targets) == pytest.approx(np.sqrt(np.mean((mean - y) ** 2)))
    inside = np.abs(y - mean) <= 0.7 * scipy.stats.norm.ppf(0.9)
    assert metrics.coverage(prediction, targets, 0.8) == pytest.approx(inside.mean())
    levels, observed = metrics.reliability_curve(prediction, targets, num_bins=5)
    assert (levels[4].item(), observed[4].item(), observed[5].item()) == pytest.approx((0.8, inside.mean(), 1))


def test_rmse_pools_several_targets():
    loc, y = torch.randn(1, 7, 3), torch.randn(7, 3)
    prediction = RegressionPrediction(loc, torch.ones(7, 3), AdditiveNoise(torch.tensor(1.0)))
    assert metrics.rmse(prediction, y) == pytest.approx((loc - y).square().mean().sqrt().item())


@given(st.floats(-1000, 1000), st.floats(0.01, 100))
def test_crps_of_a_normal_has_its_closed_form(z, stddev):
    normal = scipy.stats.norm
    expected = stddev * (z * (2 * normal.cdf(z) - 1) + 2 * normal.pdf(z) - 1 / math.sqrt(math.pi))
    assert metrics.crps(mixture([[3.0]], stddev**2), [3 + z * stddev]) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("prediction", "cdf"),
    [
        (mixture([[-2.0], [2.0]], 0.09), lambda z: scipy.stats.norm([-2, 2], 0.3).cdf(z).mean()),
        (mixture([[0.0]], 1.0, 3.0), scipy.stats.t(3).cdf),
    ],
)
def test_crps_of_other_shapes_matches_adaptive_quadrature(prediction, cdf):
    below = scipy.integrate.quad(lambda z: cdf(z) ** 2, -np.inf, 0.7)[0]
    above = scipy.integrate.quad(lambda z: (1 - cdf(z)) ** 2, 0.7, np.inf)[0]
    assert metrics.crps(prediction, [0.7]) == pytest.approx(below + above, rel=1e-3)


def test_class_scores_match_scikit_learn():
    prediction, labels = classes()
    assert metrics.nll(prediction, labels) == pytest.approx(log_loss(labels, prediction.probs))
    assert metrics.brier_score(prediction, labels[:, None]) == pytest.approx(brier_score_loss(labels, prediction.probs))
    assert metrics.accuracy(prediction, labels[:, None]) == np.mean(
        prediction.probs.numpy().argmax(1) == labels.numpy()
    )


def test_calibration_error_matches_torchmetrics():
    reference = pytest.importorskip("torchmetrics.functional.classification").multiclass_calibration_error
    prediction, labels = classes()
    expected = reference(prediction.probs, labels, 4, n_bins=10).item()
    assert metrics.expected_calibration_error(prediction, labels, num_bins=10) == pytest.approx(expected, rel=1e-5)


@given(*[st.lists(st.integers(0, 5), min_size=1, max_size=12)] * 2)
def test_auroc_counts_ordered_pairs(familiar, unfamiliar):
    expected = np.mean([(b > a) + (b == a) / 2 for a in familiar for b in unfamiliar])
    assert metrics.auroc(familiar, unfamiliar) == pytest.approx(expected)


def test_mutual_information_is_the_mean_divergence_from_the_mixture():
    probs = torch.randn(5, 7, 3, dtype=torch.float64).softmax(-1)
    expected = scipy.stats.entropy(probs, probs.mean(0).expand_as(probs), axis=-1).mean(0)
    np.testing.assert_allclose(metrics.mutual_information(probs), expected)


@given(st.lists(st.tuples(st.booleans(), st.integers(-3, 5)), min_size=1, max_size=20))
def test_error_curve_averages_the_rows_below_each_threshold(rows):
    errors, uncertainty = map(np.array, zip(*rows, strict=True))
    scaled = (uncertainty - uncertainty.min()) / max(np.ptp(uncertainty), 1)
    thresholds, curve = metrics.error_vs_uncertainty(errors, uncertainty, num_thresholds=5)
    np.testing.assert_allclose(curve, [errors[scaled <= t].mean() for t in thresholds.tolist()])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: metrics.rmse(mixture([[0.0, 1.0]]), [1.0]), ValueError, "targets of shape"),
        (lambda: metrics.crps(mixture([[0.0]]), [math.nan]), ValueError, "finite"),
        (lambda: metrics.rmse(*classes()), TypeError, "RegressionPrediction"),
        (lambda: metrics.accuracy(mixture([[0.0]]), [0]), TypeError, "ClassificationPrediction"),
        (lambda: metrics.nll(torch.zeros(3), torch.zeros(3)), TypeError, "returned by predict"),
        (lambda: metrics.auroc(torch.zeros(3, 2), [1.0]), ValueError, "one number for each row"),
        (lambda: metrics.mutual_information(torch.randn(2, 3, 4)), ValueError, "softmax"),
        (lambda: metrics.error_vs_uncertainty([0, 1], [0.5]), ValueError, "each of 2"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
