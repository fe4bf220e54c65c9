"""Weights, known noise, structured inputs, stored settings and exports, for the baselines."""

import pickle

import gpytorch
import pytest
import torch
from gpytorch import likelihoods
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp import baselines
from test.baselines.ddp_worker import posteriors
from test.baselines.test_protocol import METHODS, X, fit
from test.helpers import results_of_two_processes

pytestmark = pytest.mark.filterwarnings("ignore:HMC has not converged")


class TwoInputs(nn.Module):
    """An embedding of integers, and a number."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(3, 4)
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.02), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, ids, size):
        return self.layers(torch.cat([self.embedding(ids), size], -1))


STRUCTURED = {
    "MAP": lambda: baselines.MAP(TwoInputs()),
    "anchored": lambda: baselines.AnchoredEnsemble(degp.Ensemble(TwoInputs, 2)),
    "NTKGP": lambda: baselines.NTKGPEnsemble(degp.Ensemble(TwoInputs, 2)),
    "dropout": lambda: baselines.MCDropout(TwoInputs(), num_samples=4),
    "mean field": lambda: baselines.MeanFieldVI(TwoInputs(), num_samples=4),
    "HMC": lambda: baselines.HMC(TwoInputs(), num_samples=4, warmup_steps=8, max_tree_depth=2),
    "Laplace": lambda: baselines.Laplace(TwoInputs()),
    "Laplace, Kronecker": lambda: baselines.Laplace(TwoInputs(), curvature="kron", last_layer=True),
    "deep GP": lambda: baselines.RandomFeatureDeepGP(2, (), 1, num_features=32),
}


@pytest.mark.parametrize("name", STRUCTURED)
def test_a_dict_or_tuple_of_inputs(name):
    ids, model, likelihood = torch.arange(48) % 3, STRUCTURED[name](), likelihoods.GaussianLikelihood()
    y = ids - 1 + 0.5 * X[:, 0]
    degp.fit(model, likelihood, ({"size": X[:, :1], "ids": ids}, y), epochs=30, lr=0.05, kl_weight=0.1, progress=False)
    prediction = degp.predict(model, likelihood, (ids, X[:, :1]), batch_size=20)
    assert degp.metrics.rmse(prediction, y) < 0.45
    torch.testing.assert_close(
        degp.predict(model, likelihood, {"ids": ids, "size": X[:, :1]}).variance, prediction.variance
    )


def weighted_posterior(linear, weight):
    precision = linear.design.T * weight @ linear.design / linear.noise + torch.diag(1 / linear.variances)
    return torch.linalg.solve(precision, linear.design.T * weight @ linear.y / linear.noise), precision.inverse()


WEIGHT = torch.tensor([0.0, 0.25, 1.75] * 4, dtype=torch.float64)


@pytest.mark.parametrize("given_as", ["weights", "noise"])
def test_a_bootstrap_ensemble_samples_the_weighted_posterior(linear, given_as):
    linear.mean, covariance = weighted_posterior(linear, WEIGHT)
    model = baselines.BootstrapEnsemble(linear.members(2000), prior=linear.prior)
    if given_as == "weights":
        prediction = linear.fit(model, sample_weight=5 * WEIGHT)
    else:
        with pytest.warns(UserWarning, match="No noise="):
            prediction = linear.fit(model, likelihoods.FixedNoiseGaussianLikelihood(linear.noise / (WEIGHT + 1e-9)))
    linear.check(prediction, covariance, mean_error=0.1, variance_error=0.12)


def test_hmc_samples_the_weighted_posterior(linear):
    linear.mean, covariance = weighted_posterior(linear, WEIGHT)
    model = baselines.HMC(linear.network(), prior=linear.prior, num_samples=150, warmup_steps=40, max_tree_depth=3)
    linear.check(linear.fit(model, sample_weight=WEIGHT), covariance, mean_error=0.4, variance_error=0.4)


def test_the_deep_gps_closed_form_leaves_out_rows_of_no_weight(linear):
    model = baselines.RandomFeatureDeepGP(2, (), 1, num_features=16, learn_kernel=False).double()
    features, new = (model.last.features(x) for x in (linear.x, linear.x_test))
    precision = features.T * WEIGHT @ features / linear.noise + torch.eye(16)
    expected = new @ torch.linalg.solve(precision, features.T * WEIGHT @ linear.y / linear.noise)
    torch.testing.assert_close(linear.fit(model, sample_weight=WEIGHT, epochs=1).mean, expected)


def test_laplace_leaves_out_missing_targets_and_refuses_weights(linear):
    linear.mean, covariance = weighted_posterior(linear, (WEIGHT > 0).double())
    model = baselines.Laplace(linear.network(), prior=linear.prior, tune_prior=False)
    with pytest.raises((ValueError, TypeError), match="sample_weight"):
        linear.fit(model, sample_weight=WEIGHT)
    with gpytorch.settings.observation_nan_policy("mask"):
        linear.check(
            linear.fit(model, y=linear.y.where(WEIGHT > 0, torch.nan), epochs=100), covariance, mean_error=2e-3
        )


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_laplace_on_weight_norm_has_the_ggn_of_its_factors(normed):
    network = nn.Sequential(normed(nn.Linear(2, 3)), nn.Tanh(), nn.Linear(3, 1))
    model, likelihood = baselines.Laplace(network, tune_prior=False), likelihoods.GaussianLikelihood()
    fit(model, likelihood, X[:, 0], epochs=2)
    found = degp.predict(model, likelihood, X).epistemic_variance
    if normed is nn.utils.weight_norm:  # Torch refuses to pickle the other.
        assert torch.equal(degp.predict(pickle.loads(pickle.dumps(model)), likelihood, X).epistemic_variance, found)
    weights = list(network.parameters())
    jacobian = torch.stack([nn.utils.parameters_to_vector(torch.autograd.grad(network(x), weights)) for x in X])
    prior = torch.cat([torch.full((w.numel(),), w[0].numel() / 2 if w.dim() > 1 else 100) for w in weights])
    covariance = (jacobian.T @ jacobian / likelihood.noise.item() + prior.diag()).inverse()
    torch.testing.assert_close(found, (jacobian @ covariance * jacobian).sum(-1), rtol=1e-3, atol=0)


def test_laplaces_evidence_does_not_depend_on_how_the_noise_is_spelt():
    network, evidence = nn.Linear(2, 2), []
    for per_task in (True, False):
        model = baselines.Laplace(network, pretrained=True, tune_prior=False)
        noise = likelihoods.MultitaskGaussianLikelihood(2, has_task_noise=per_task, has_global_noise=not per_task)
        setattr(noise, "task_noises" if per_task else "noise", torch.full((2 if per_task else 1,), 9.0))
        fit(model, noise.requires_grad_(False), X, epochs=1)
        evidence.append(model.log_marginal_likelihood)
    assert evidence[0] == pytest.approx(evidence[1], abs=1e-3)


def test_a_pretrained_network_is_not_calibrated_on_rows_that_it_may_have_seen():
    model = baselines.Laplace(nn.Linear(2, 1), pretrained=True)
    with pytest.raises(ValueError, match="pass validation rows that are new"):
        fit(model, likelihoods.GaussianLikelihood(), X[:, 0], epochs=1, validation=0.25)
    new = torch.randn(20, 2)
    fit(model, likelihoods.GaussianLikelihood(), X[:, 0], epochs=1, validation=(new, new[:, 0]))
    assert model.record.calibrated


@pytest.mark.parametrize("name", ["dropout", "mean field", "deep GP"])
def test_a_state_dict_holds_the_number_of_samples(name):
    saved, fresh, likelihood = METHODS[name](1), METHODS[name](1), likelihoods.GaussianLikelihood()
    saved.num_samples = 3
    fresh.load_state_dict(saved.state_dict())
    assert torch.equal(*(degp.predict(model, likelihood, X).variance for model in (saved, fresh)))
    fresh.load_state_dict({key: value for key, value in saved.state_dict().items() if "setting_" not in key})


def test_the_state_of_a_model_built_otherwise_is_refused():
    first, second = (baselines.MCDropout(nn.Sequential(nn.Dropout(p), nn.Linear(2, 2))) for p in (0.1, 0.5))
    with pytest.raises(ValueError, match="dropout rates"):
        second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="noise outputs"):
        METHODS["MAP"](2).load_state_dict(METHODS["MAP"](2, noise_outputs=True).state_dict())
    with pytest.raises(ValueError, match="curvature"):
        baselines.Laplace(nn.Linear(2, 1)).load_state_dict(
            baselines.Laplace(nn.Linear(2, 1), curvature="diag").state_dict()
        )


@pytest.mark.parametrize("name", list(METHODS)[:-1])
def test_an_export_equals_predict_or_is_refused_by_name(name):
    model, likelihood = METHODS[name](1), likelihoods.GaussianLikelihood()
    fit(model, likelihood, X[:, 0], epochs=1)
    if name in ("dropout", "mean field", "NTKGP", "deep GP") or name.startswith("Laplace"):
        with pytest.raises(TypeError, match=f"Cannot export a {type(model).__name__}"):
            degp.export(model, likelihood, X)
    else:
        expected = degp.predict(model, likelihood, X)
        torch.testing.assert_close(degp.export(model, likelihood, X).module()(X), (expected.mean, expected.variance))


def test_the_two_weight_priors_agree():
    members = degp.Ensemble(lambda: nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Linear(4, 1)), 3)
    model = baselines.DeepEnsemble(members, prior=baselines.WeightPrior(bias_variance=0.3))
    penalty = degp.WeightPenalty(1.0, num_data=10, bias_variance=0.3)
    torch.testing.assert_close(-model._prior_term()(), penalty(model, 10))


def test_every_process_under_torchrun_sees_all_rows(tmp_path):
    first, second = results_of_two_processes("test.baselines.ddp_worker", tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name, expected in posteriors().items():  # One shard would double the variances.
        torch.testing.assert_close(first[name], expected, rtol=0.35 if name == "HMC" else 1e-3, atol=0)
