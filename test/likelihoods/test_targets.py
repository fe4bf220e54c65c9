"""Soft, weighted, ignored, missing and dense targets, and those that are refused."""

import copy

import gpytorch
import pytest
import torch
from gpytorch import likelihoods
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader

import gpytorch_degp as degp
from gpytorch_degp import baselines, metrics
from gpytorch_degp.distributions import ensemble_normal
from gpytorch_degp.likelihoods import as_observation_model
from test.helpers import regression_data, small_model

X, Y = regression_data(60)
LABELS = (X[:, 0] > -0.5).long() + (X[:, 0] > 0.5)
NAN = float("nan")


def fit(model, likelihood, data, **options):
    return degp.fit(
        model, likelihood, data, **{"epochs": 2, "kl_weight": 0.01, "seed": 0, "progress": False, **options}
    )


def certain(values):
    return ensemble_normal(values, torch.zeros(*values.shape, 1), torch.tensor(1e-12))


@pytest.mark.parametrize("weight", [None, torch.tensor([0.5, 3.0, 1.0])])
@pytest.mark.parametrize("kind", ["hard", "ignored", "soft"])
def test_class_targets_score_as_torchs_cross_entropy(kind, weight):
    logits, labels = torch.randn(6, 3), torch.tensor([0, 1, 2, 2, 1, 0])
    y = {"hard": labels, "ignored": labels.where(labels != 2, 255), "soft": torch.randn(6, 3).softmax(-1)}[kind]
    likelihood = degp.TemperedSoftmaxLikelihood(3, temperature=2.0, class_weight=weight, ignore_index=255)
    ignored = {} if kind == "soft" else {"ignore_index": 255}
    expected = -cross_entropy(logits / 2, y, weight, reduction="none", **ignored)
    torch.testing.assert_close(likelihood.expected_log_prob(y, certain(logits)), expected)
    torch.testing.assert_close(as_observation_model(likelihood).log_prob(y, logits.unsqueeze(0))[0], expected)


def test_one_hot_soft_labels_train_as_hard_ones():
    first = small_model(3), degp.TemperedSoftmaxLikelihood(3)
    second = copy.deepcopy(first)
    fit(*first, (X, LABELS), validation=(X[:20] + 0.1, LABELS[:20]))
    soft = one_hot(LABELS).float()
    fit(*second, (X, soft), validation=(X[:20] + 0.1, soft[:20]))
    torch.testing.assert_close(degp.predict(*first, X).probs, degp.predict(*second, X).probs, atol=1e-4, rtol=0)


def test_class_weights_move_the_probabilities_as_bayes_rule_says():
    x, y = torch.zeros(100, 2), (torch.arange(100) < 10).long()
    model, likelihood = small_model(2, extra=0), degp.TemperedSoftmaxLikelihood(2, class_weight=[1.0, 27.0])
    fit(model, likelihood, (x, y), epochs=60, lr=0.05, batch_size=100, kl_weight=0)
    assert degp.predict(model, likelihood, x[:1]).probs[0, 1].item() == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize(("outputs", "create"), [(3, degp.TemperedSoftmaxLikelihood), (1, degp.OrdinalLikelihood)])
def test_ignored_labels_count_in_no_calibration_or_score(outputs, create):
    first, y = (small_model(outputs), create(3)), torch.cat([LABELS[:40], torch.full((20,), -100)])
    fit(*first, (X + 0.1, y))
    second = copy.deepcopy(first)
    degp.calibrate(*first, X, y)
    degp.calibrate(*second, X[:40], y[:40])
    whole, part = degp.predict(*first, X), degp.predict(*second, X[:40])
    torch.testing.assert_close(whole.probs[:40], part.probs, atol=1e-3, rtol=0)
    part = degp.predict(*first, X[:40])
    scores = [metrics.nll, metrics.accuracy, metrics.brier_score, metrics.expected_calibration_error]
    for score in scores + [metrics.rmse, metrics.crps, metrics.coverage] * (outputs == 1):
        assert score(whole, y) == pytest.approx(score(part, y[:40]), abs=1e-6)
    sets = (degp.SplitConformal(*given).sets(whole, 0.8) for given in ((whole, y), (part, y[:40])))
    assert torch.equal(*sets)


MISSING = {
    "Gaussian": (1, likelihoods.GaussianLikelihood, Y),
    "two targets": (2, lambda: likelihoods.MultitaskGaussianLikelihood(2), X),
    "Student-t": (1, likelihoods.StudentTLikelihood, Y),
    "Bernoulli": (1, likelihoods.BernoulliLikelihood, (Y > 0).float()),
    "counts": (2, degp.CountLikelihood, X.exp().round()),
    "amounts": (2, degp.ZeroInflatedLikelihood, Y.relu()),
    "labels": (2, lambda: degp.MultiLabelLikelihood(2), (X > 0).float()),
    "classes": (3, lambda: degp.TemperedSoftmaxLikelihood(3), LABELS.float()),
    "ordered": (1, lambda: degp.OrdinalLikelihood(3), LABELS.float()),
}


@pytest.mark.parametrize("policy", ["mask", "fill"])
@pytest.mark.parametrize("name", MISSING)
def test_missing_targets_count_for_nothing_under_gpytorchs_policy(name, policy):
    outputs, create, complete = MISSING[name]
    model, likelihood, y = small_model(outputs), create(), complete.clone()
    y[40:] = NAN
    with pytest.raises(ValueError, match="NaN"):
        fit(model, likelihood, (X, y))
    with gpytorch.settings.observation_nan_policy(policy):
        scores = []
        for given in (y, complete):
            torch.manual_seed(0)
            scores.append(as_observation_model(likelihood).expected_log_prob(given, model(X)))
        torch.testing.assert_close(scores[0], scores[1] * (torch.arange(60) < 40))
        fit(model, likelihood, (X, y), validation=0.3)
        assert all(parameter.isfinite().all() for part in (model, likelihood) for parameter in part.parameters())
        found = metrics.nll(degp.predict(model, likelihood, X), y)
    assert found == pytest.approx(metrics.nll(degp.predict(model, likelihood, X[:40]), y[:40]), abs=1e-5)


def test_one_of_a_rows_targets_can_be_missing():
    model, likelihood, y = small_model(2), likelihoods.MultitaskGaussianLikelihood(2), X.clone()
    y[:, 1] = NAN
    prediction = degp.predict(model, likelihood, X)
    expected = torch.distributions.Normal(prediction.mean, prediction.stddev).log_prob(X)[:, 0]
    with gpytorch.settings.observation_nan_policy("mask"):
        torch.testing.assert_close(prediction.log_prob(y), expected)
        assert metrics.rmse(prediction, y) == pytest.approx((prediction.mean - X)[:, 0].square().mean().sqrt().item())


def pixelwise(channels):
    return degp.Ensemble(lambda: nn.Sequential(nn.Conv2d(2, 6, 1), nn.Tanh(), nn.Conv2d(6, channels, 1)), 3)


class OnePixel(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x[..., None, None]).flatten(1)


IMAGES = torch.randn(12, 2, 4, 5, generator=torch.Generator().manual_seed(0))
DENSE = {
    "classes": (3, lambda: degp.TemperedSoftmaxLikelihood(3, class_dim=1), (IMAGES[:, 0] > 0).long() * 2),
    "soft classes": (2, lambda: degp.TemperedSoftmaxLikelihood(2, class_dim=1), (4 * IMAGES).softmax(1)),
    "depth": (1, likelihoods.GaussianLikelihood, IMAGES[:, 0]),
    "flow": (2, lambda: likelihoods.MultitaskGaussianLikelihood(2), IMAGES),
    "counts": (1, degp.CountLikelihood, IMAGES[:, 0].exp().round()),
    "masks": (2, lambda: degp.MultiLabelLikelihood(2), (IMAGES > 0).float()),
    "grades": (1, lambda: degp.OrdinalLikelihood(3), (IMAGES[:, 0] > 0).long() * 2),
}
METHODS = {
    "DE-GP": lambda members: degp.DeepEnsembleGP(members, degp.NNGPKernel(1), diagonal_factor=0),
    "plain": baselines.DeepEnsemble,
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", DENSE)
def test_dense_outputs_learn_and_predict_as_their_pixels_would_alone(name, method):
    channels, create, y = DENSE[name]
    members, likelihood = pixelwise(channels), create()
    model = METHODS[method](members)
    before = metrics.nll(degp.predict(model, likelihood, IMAGES), y)
    fit(model, likelihood, (IMAGES[:8], y[:8]), epochs=15, lr=0.05)
    degp.calibrate(model, likelihood, IMAGES[8:], y[8:], spread=False)
    dense = degp.predict(model, likelihood, IMAGES, num_samples=256, batch_size=5)
    assert metrics.nll(dense, y) < before - 0.1

    def pixels(values):
        return values.flatten() if values.dim() == 3 else values.movedim(1, -1).flatten(0, 2).squeeze(-1)

    alone = METHODS[method](degp.Ensemble.from_modules(map(OnePixel, members.members)))
    rows = degp.predict(alone, likelihood, pixels(IMAGES), num_samples=256)
    assert metrics.nll(dense, y) == pytest.approx(metrics.nll(rows, pixels(y)), abs=0.01)
    if hasattr(dense, "interval"):
        assert metrics.rmse(dense, y) == pytest.approx(metrics.rmse(rows, pixels(y)), abs=0.01)
    field = "mutual_information" if hasattr(dense, "probs") else "mean"
    assert getattr(dense, field).shape == ((12, 4, 5) if "classes" in name else (12, channels, 4, 5))
    torch.testing.assert_close(pixels(getattr(dense, field)), getattr(rows, field), atol=0.01, rtol=0.05)


def test_the_dense_softmax_objective_matches_monte_carlo():
    model = degp.DeepEnsembleGP(pixelwise(3), degp.NNGPKernel(1), diagonal_factor=0.5)
    likelihood = degp.TemperedSoftmaxLikelihood(3, 1, temperature=0.3)
    y = torch.randint(3, (3, 4, 5))
    y[0, :2] = -100
    q = model(IMAGES[:3])
    draws = torch.distributions.MultivariateNormal(q.loc, q.covariance_matrix).rsample((20_000,)).view(-1, 3, 4, 5)
    expected = -cross_entropy(draws / 0.3, y.repeat(20_000, 1, 1), reduction="none").view(20_000, 3, -1).sum(-1).mean(0)
    found = torch.stack([likelihood.expected_log_prob(y, q) for _ in range(30)]).mean(0)
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0)
    weight = model.ensemble.members[0][2].weight
    slopes = [torch.autograd.grad(value.sum(), weight, retain_graph=True)[0] for value in (found, expected)]
    assert (slopes[0] - slopes[1]).norm() < 0.1 * slopes[1].norm()


@pytest.mark.parametrize("method", METHODS)
def test_tokens_in_batches_of_different_lengths(method):
    members = degp.Ensemble(lambda: nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 2)), 3)
    tokens = [torch.randint(1, 6, (length,)) for length in (3, 2, 5, 4, 2, 2, 3, 6)]

    def padded(rows):
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return ids, (ids % 2).where(ids > 0, -100)

    model, likelihood = METHODS[method](members), degp.TemperedSoftmaxLikelihood(2)
    loader = DataLoader(tokens, 2, collate_fn=padded)
    fit(model, likelihood, loader, epochs=10, lr=0.1)
    prediction, (ids, y) = degp.predict(model, likelihood, loader), padded(tokens)
    assert prediction.probs.shape == (8, 6, 2) and metrics.accuracy(prediction, y) == 1
    torch.testing.assert_close(prediction.probs[y >= 0], degp.predict(model, likelihood, ids).probs[y >= 0])


BAD = {
    "negative count": (1, degp.CountLikelihood, Y.round(), "whole numbers of at least 0, got -1"),
    "fractional count": (1, likelihoods.PoissonLikelihood, Y.abs(), "whole numbers"),
    "fractional counts": (2, degp.CountLikelihood, X.abs(), "whole numbers"),
    "zero amount": (1, degp.GammaLikelihood, Y.relu(), "above 0, got 0.*ZeroInflatedLikelihood"),
    "negative amount": (1, degp.LogNormalLikelihood, -Y.abs(), "above 0.*support.$"),
    "negative inflated amount": (2, degp.ZeroInflatedLikelihood, Y, "at least 0"),
    "share of 1": (1, likelihoods.BetaLikelihood, Y.clamp(0.1, 1), "strictly between 0 and 1"),
    "signs for labels": (2, lambda: degp.MultiLabelLikelihood(2), X.sign(), "0 to 1"),
    "too few labels": (2, lambda: degp.MultiLabelLikelihood(2), (Y > 0).long(), r"shape \(\d+, 2\)"),
    "grade too high": (1, lambda: degp.OrdinalLikelihood(2), LABELS, "0 to 1, got 2"),
    "several labels": (2, lambda: degp.TemperedSoftmaxLikelihood(2), (X > 0).long(), "MultiLabelLikelihood"),
    "several labels as floats": (2, lambda: degp.TemperedSoftmaxLikelihood(2), (X > 0).float(), "MultiLabelLikelihood"),
    "integer one-hot": (3, lambda: degp.TemperedSoftmaxLikelihood(3), one_hot(LABELS), r"argmax\(-1\)"),
    "scores for soft labels": (2, lambda: degp.TemperedSoftmaxLikelihood(2), X, "sum to 1"),
    "numbers for classes": (3, lambda: degp.TemperedSoftmaxLikelihood(3), Y.abs(), "regression"),
    "too many outputs": (2, lambda: degp.OrdinalLikelihood(3), LABELS, "expects 1 output"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_targets_are_refused_before_any_step(name):
    outputs, create, y, message = BAD[name]
    model = small_model(outputs)
    weights = copy.deepcopy(list(model.parameters()))
    for action in (lambda: fit(model, create(), (X, y)), lambda: degp.calibrate(model, create(), X, y)):
        with pytest.raises(ValueError, match=message) as error:
            action()
        assert ("argmax" in str(error.value)) == (name == "integer one-hot")
    assert all(map(torch.equal, weights, model.parameters()))


def test_bad_dense_targets_and_settings_are_refused():
    model, y = METHODS["DE-GP"](pixelwise(3)), torch.zeros(12, 4, 5).long()
    with pytest.raises(ValueError, match="Pass class_dim=1"):
        fit(model, degp.TemperedSoftmaxLikelihood(3), (IMAGES, y))
    with pytest.raises(ValueError, match=r"\(12, 4, 5\), one for each position"):
        fit(model, degp.TemperedSoftmaxLikelihood(3, 1), (IMAGES, y.mT))
    with pytest.raises(ValueError, match="ignore_index"):
        fit(model, degp.TemperedSoftmaxLikelihood(3, 1), (IMAGES, y + 255))
    for weight in ([1.0, 1.0], [1.0, -1.0, 1.0], [0.0] * 3):
        with pytest.raises(ValueError, match="class_weight"):
            degp.TemperedSoftmaxLikelihood(3, class_weight=weight)


def test_a_subclass_is_not_its_parent_under_gpytorchs_objectives_either():
    class Reversed(degp.TemperedSoftmaxLikelihood):
        def forward(self, function_samples, *args, **kwargs):
            return super().forward(-function_samples)

    logits, y = torch.randn(5, 3), LABELS[:5]
    for method in (Reversed(3).expected_log_prob, Reversed(3).log_marginal):
        torch.testing.assert_close(method(y, certain(logits)), -cross_entropy(-logits, y, reduction="none"))
