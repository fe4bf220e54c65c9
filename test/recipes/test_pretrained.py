"""The model on one frozen network: its closed form, its calibration and its heads."""

import copy

import gpytorch
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import gpytorch_degp as degp
from gpytorch_degp import metrics
from gpytorch_degp.gp.solver import DenseSolver
from gpytorch_degp.recipes import closed_form
from test.recipes.helpers import build, clusters, fitted, mlp, train


def probe(data, outputs=5, **options):
    return fitted(nn.Linear(data[0].shape[1], 1), data, num_outputs=outputs, **options)


def test_a_regression_is_the_exact_gp():
    x, new = torch.randn(40, 3).double(), torch.randn(10, 3).double() * torch.linspace(0.2, 2, 10).view(-1, 1)
    y = torch.stack([x[:, 0].sin(), 1e4 * x[:, 1]], 1) + 0.1 * torch.randn(40, 2) * torch.tensor([1, 1e4])
    model, likelihood = fitted(nn.Linear(3, 1).double(), (x, y), num_outputs=2)
    points = model.mean_module.space(torch.cat([x, new]))
    prediction, prior = degp.predict(model, likelihood, new), model.covar_module(points).to_dense()
    for output, (kernel, noise) in enumerate(zip(prior, likelihood.task_noises, strict=True)):
        gain = torch.linalg.solve(kernel[:40, :40] + noise * torch.eye(40), kernel[:40, 40:]).T
        mean = y[:, output].mean() + gain @ (y[:, output] - y[:, output].mean())
        variance = (kernel[40:, 40:] - gain @ kernel[:40, 40:]).diagonal()
        torch.testing.assert_close(prediction.mean[:5, output], mean[:5], rtol=0, atol=0.02 * y[:, output].std())
        assert ((prediction.mean[:, output] - mean).abs() < 0.1 * variance.sqrt()).all()  # Also beyond the rows.
        torch.testing.assert_close(prediction.epistemic_variance[:, output], variance, rtol=0.05, atol=0)


def test_leaving_groups_out_is_refitting_without_them():
    x, y, noise = torch.randn(12, 2).double(), torch.randn(12, 3).double(), 0.1 + torch.rand(12).double()
    groups = torch.tensor([0, 1, 1, 2, 0, 0, 3, 4, 4, 5, 5, 5])
    covariance = (-torch.cdist(x, x).square() / 2).exp() + noise.diag()
    residuals, variances = DenseSolver(covariance, y).leave_groups_out(groups)
    for own in (groups == group for group in range(6)):
        gain = torch.linalg.solve(covariance[~own][:, ~own], covariance[~own][:, own]).T
        torch.testing.assert_close(residuals[own], y[own] - gain @ y[~own])
        torch.testing.assert_close(variances[own], (covariance[own][:, own] - gain @ covariance[~own][:, own]).diag())


@pytest.mark.parametrize("separation, width", [(0.2, 512), (0.6, 64)])
@pytest.mark.parametrize("copies", [1, 3])
def test_few_labels_are_calibrated_and_copies_add_no_confidence(separation, width, copies):
    y, truth = torch.arange(100) % 5, torch.arange(1000) % 5
    pair = probe((clusters(y, separation, width).repeat(copies, 1), y.repeat(copies)))
    known = degp.predict(*pair, clusters(truth, separation, width), num_samples=64)
    assert known.probs.amax(1).mean().item() == pytest.approx(metrics.accuracy(known, truth), abs=0.08)
    assert 0.01 < (known.familiarity < 0.05).float().mean() < 0.1


def test_ordinary_rows_stay_familiar_with_fewer_points_than_rows(monkeypatch):
    monkeypatch.setattr(closed_form, "MAX_POINTS", 150)
    y = torch.arange(300) % 5
    known = degp.predict(*probe((clusters(y, 0.4, 256), y)), clusters(y.repeat(2), 0.4, 256), num_samples=8)
    assert 0.01 < (known.familiarity < 0.05).float().mean() < 0.12


def test_new_classes_are_unfamiliar_and_the_prior_returns_far_away():
    y = torch.arange(100) % 5
    model, _ = pair = probe((clusters(y, 1.0), y))
    known, new = (degp.predict(*pair, clusters(labels, 1.0)) for labels in (y, y + 5))
    assert metrics.auroc(known.mutual_information, new.mutual_information) > 0.95
    assert (new.familiarity < 0.05).float().mean() > 0.6
    far = model(1e6 * clusters(y[:3]))
    torch.testing.assert_close(far.variance, model.covar_module.outputscale.expand(3, 5), rtol=0.01, atol=0)


def test_without_the_kl_the_closed_form_interpolates():
    x, new = torch.randn(2, 150, 2)
    data = x, x[:, 0] + torch.randn(150)
    errors = [metrics.rmse(degp.predict(*probe(data, 1, fit=f), new), new[:, 0]) for f in ({}, dict(kl_weight=0.0))]
    assert errors[0] < 0.3 and errors[1] > 2 * errors[0]


@pytest.mark.parametrize("labels", [[0, 1, 2, 3, 4], [0] * 10 + [1] * 10 + [2, 3, 4]], ids=["all", "some"])
def test_a_class_with_one_label_is_learned(labels):
    y, truth = torch.tensor(labels), torch.arange(200) % 5
    prediction = degp.predict(*probe((clusters(y, 3.0), y)), clusters(truth, 3.0))
    assert metrics.accuracy(prediction, truth) > 0.9 and metrics.nll(prediction, truth) < 0.7


def test_labels_and_missing_targets():
    x = torch.randn(400, 3)
    for y in ((x > 0).float(), x.clone()):
        known = y[:200].where(torch.rand(200, 3) > 0.3, torch.nan)
        with gpytorch.settings.observation_nan_policy("mask"):
            prediction = degp.predict(*probe((x[:200], known), 3), x[200:])
        assert (getattr(prediction, "probs", None) if y.min() == 0 else prediction.mean).sub(
            y[200:]
        ).abs().mean() < 0.15


def test_fit_solves_for_the_rows_that_it_is_given():
    y = torch.arange(90) % 5
    x, new = clusters(y), clusters(y)
    pair = build(nn.Linear(64, 5), (x[:20], y[:20]), num_outputs=5)
    degp.fit(*pair, DataLoader(TensorDataset(x, y), 16, shuffle=True), progress=False)
    torch.testing.assert_close(
        degp.predict(*pair, new).probs, degp.predict(*probe((x, y)), new).probs, atol=1e-3, rtol=0
    )


def test_a_trained_network_keeps_what_it_knows_beside_few_labels():
    x = torch.randn(1500, 4)
    y = (x[:, :3] * x[:, 1:]).argmax(1)
    network = train(mlp(), x[:1000], y[:1000], steps=100)
    prediction = degp.predict(*fitted(network, (x[1000:1030], y[1000:1030]), seen=False), x[1030:])
    assert metrics.nll(prediction, y[1030:]) < F.cross_entropy(network(x[1030:]), y[1030:]) + 0.1


def test_the_heads_add_to_it_once_the_rows_outnumber_the_inducing_points(monkeypatch):
    monkeypatch.setattr(closed_form, "MAX_POINTS", 8)
    x, new = torch.randn(2, 1000, 4)
    data, truth = (x, (x[:, 0] * x[:, 1]).abs()), (new[:, 0] * new[:, 1]).abs()
    pair = build(nn.Linear(4, 1), data, num_outputs=1, num_members=5)
    before = metrics.rmse(degp.predict(*pair, new), truth)
    degp.fit(*pair, data, seed=0, progress=False)
    prediction = degp.predict(*pair, new)
    assert metrics.rmse(prediction, truth) < 0.7 * before and 0.8 < metrics.coverage(prediction, truth, 0.9) < 0.99
    assert 0.02 < (prediction.familiarity < 0.05).float().mean() < 0.1


def test_heads_that_add_nothing_are_left_out(monkeypatch):
    monkeypatch.setattr(closed_form, "MAX_POINTS", 16)
    x = torch.randn(200, 2)
    data = x, x[:, 0] + torch.randn(200)
    pair = build(nn.Identity(), data, num_outputs=1, num_members=3)
    before = degp.predict(*pair, x).mean
    assert len(degp.fit(*pair, data, epochs=20, seed=0, progress=False)) == 20
    assert pair[0].prepared_marginals(x) is not None
    torch.testing.assert_close(degp.predict(*pair, x).mean, before)


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_predict_gives_the_strategys_own_moments_after_any_change(noise):
    x, new = torch.randn(2, 60, 2)
    y = x.sin() * torch.tensor([1, 100]) + noise * torch.randn(60, 2)
    model, likelihood = probe((x[:40], y[:40]), 2)
    state = copy.deepcopy(model.state_dict())
    for change in (
        lambda: None,
        lambda: degp.fit(model, likelihood, (x[40:], y[40:]), progress=False),
        lambda: model.load_state_dict(state),
        lambda: model.variational_strategy._variational_distribution.variational_mean.mul_(2),
        lambda: model.covar_module.initialize(outputscale=torch.tensor([2.0, 3.0])),
        lambda: model.covar_module.base_kernel.initialize(lengthscale=0.5),
        lambda: model.variational_strategy.variance_scale.fill_(3),
        model.double,
    ):
        change()
        prediction, q = degp.predict(model, likelihood, new), model(new)
        assert model.prepared_marginals(new) is not None
        torch.testing.assert_close(prediction.mean, q.mean, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(prediction.epistemic_variance, q.variance, rtol=2e-3, atol=0)


def test_it_is_a_gp_with_fantasies_and_functions():
    x = torch.randn(30, 4)
    model, likelihood = fitted(mlp(1), (x, x[:, 0].sin()))
    new = 3 * torch.randn(2, 4)
    assert (
        model.get_fantasy_model(new, torch.zeros(2), likelihood=likelihood)(new).variance < model(new).variance
    ).all()
    samples = model.variational_strategy.sample_functions(2000)(new)[..., 0]
    torch.testing.assert_close(samples.var(0), model(new).variance, rtol=0.15, atol=0)


def test_another_likelihood_trains_the_same_model_by_gradient_steps():
    x, new = torch.randn(2, 150, 4)
    y = x[:, 0] + 0.1 * torch.randn(150) + 8 * (torch.arange(150) % 15 == 0)  # With outliers.
    model, gaussian = build(nn.Identity(), (x, y), num_outputs=1, num_members=3)
    kind, before = type(model), metrics.rmse(degp.predict(model, gaussian, new), new[:, 0])
    likelihood = gpytorch.likelihoods.StudentTLikelihood()
    degp.fit(model, likelihood, (x, y), seed=0, progress=False)
    assert type(model) is kind and model.variational_strategy.has_inducing_points
    assert metrics.rmse(degp.predict(model, likelihood, new), new[:, 0]) < min(0.3, 0.6 * before)
    with pytest.raises(ValueError, match="old and the new rows together"):
        degp.fit(model, gaussian, (x[:20], y[:20]), progress=False)


def test_a_likelihood_with_a_link_does_not_start_in_the_targets_unit():
    x, new = torch.randn(2, 200, 2)
    rate, data = (3 + 0.5 * new[:, 0]).exp(), (x, torch.poisson((3 + 0.5 * x[:, 0]).exp()))
    model, likelihood = build(nn.Identity(), data, num_outputs=1, task="regression")[0], degp.CountLikelihood()
    degp.fit(model, likelihood, data, seed=0, progress=False)
    assert (degp.predict(model, likelihood, new).mean / rate).log().abs().median() < 0.15


@pytest.mark.parametrize("through", ["class_weight", "sampler"])
def test_class_weights_and_a_weighted_sampler_count_as_sample_weights_do(through):
    y, by_class = (torch.arange(120) % 10 == 0).long(), torch.tensor([1.0, 9.0])
    x, new = clusters(y, 0.2), clusters(y, 0.2)
    model, likelihood = build(nn.Identity(), (x, y), num_outputs=2)
    data = DataLoader(TensorDataset(x, y), 32, sampler=WeightedRandomSampler(by_class[y], 120))
    if through == "class_weight":
        data, likelihood = (x, y), degp.TemperedSoftmaxLikelihood(2, class_weight=by_class)
    degp.fit(model, likelihood, data, progress=False)
    expected, plain = (
        degp.predict(*probe((x, y), 2, fit=dict(sample_weight=w)), new).probs for w in (by_class[y], None)
    )
    torch.testing.assert_close(degp.predict(model, likelihood, new).probs, expected, rtol=0, atol=1e-3)
    assert (expected - plain).abs().max() > 0.1


def test_an_exported_program_loads_again(tmp_path):
    y = torch.arange(60) % 5
    pair, new = probe((clusters(y), y)), clusters(y)
    torch.export.save(degp.export(*pair, new[:3]), tmp_path / "model.pt2")
    probs = torch.export.load(tmp_path / "model.pt2").module()(new)[0]
    torch.testing.assert_close(probs, degp.predict(*pair, new).probs, rtol=0, atol=1e-4)


def test_features_in_float64_fit_a_network_in_float32(tmp_path):
    y = torch.arange(50) % 5
    x = clusters(y, 1.0).double()
    degp.save(tmp_path / "model.pt", *fitted(nn.Identity(), (x.numpy(), y.numpy()), num_outputs=5))
    assert metrics.accuracy(degp.predict(*degp.load(tmp_path / "model.pt", nn.Identity()), x), y) == 1


def test_lightning_gives_what_fit_does():
    lightning = pytest.importorskip("lightning")
    y = torch.arange(50) % 5
    x, new = clusters(y), clusters(y)
    pair = build(nn.Identity(), (x[:20], y[:20]), num_outputs=5)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet)
    trainer.fit(degp.lightning.DEGPModule(*pair), DataLoader(TensorDataset(x, y), 16))
    expected = degp.predict(*probe((x, y)), new).probs
    torch.testing.assert_close(degp.predict(*pair, new).probs, expected, atol=1e-3, rtol=0)
