import copy
import io
import pickle
import unittest

import gpytorch
import pytest
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.test.variational_test_case import VariationalTestCase as _VariationalCase
from linear_operator.operators import LowRankRootAddedDiagLinearOperator
from torch import nn

import gpytorch_degp as degp
from examples.benchmarks.toys import cubic
from test.helpers import regression_data, small_model


class TestAsVariationalStrategy(_VariationalCase, unittest.TestCase):
    batch_shape = torch.Size([])
    distribution_cls = None
    mll_cls = gpytorch.mlls.VariationalELBO
    strategy_cls = degp.EnsembleVariationalStrategy

    def _make_model_and_likelihood(self, **_):
        kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        model = small_model(kernel=kernel, extra=0, mean_module=gpytorch.means.ConstantMean())
        return model, self.likelihood_cls()

    # These need inducing points, or a batch of models.
    test_eval_smaller_pred_batch = test_training_all_batch_zero_mean = None
    test_training_iteration_batch_inducing = test_training_iteration_batch_model = None
    test_fantasy_call = test_fantasy_call_batch_inducing = None
    test_fantasy_call_batch_data = test_fantasy_call_batch_model = None


del _VariationalCase


@pytest.mark.parametrize(("outputs", "kind"), [(1, MultivariateNormal), (3, MultitaskMultivariateNormal)])
def test_q_has_the_members_mean_and_covariance(outputs, kind):
    model, x = small_model(outputs, extra=0), torch.randn(5, 2)
    q, members = model(x), model.ensemble(x).flatten(1)
    covariance = members.T.cov(correction=0)
    assert isinstance(q, kind) and isinstance(q, MultitaskMultivariateNormal) == (outputs > 1)
    assert isinstance(q.lazy_covariance_matrix, LowRankRootAddedDiagLinearOperator)
    torch.testing.assert_close(q.mean.flatten(), members.mean(0))
    torch.testing.assert_close(
        q.covariance_matrix, covariance + 0.05 * covariance.diag().mean() * torch.eye(5 * outputs)
    )


def test_a_row_does_not_depend_on_its_batch():
    model, x = small_model(3).eval(), torch.randn(6, 2) * torch.logspace(-1, 2, 6).unsqueeze(-1)
    torch.testing.assert_close(model(x[:1]).variance, model(x).variance[:1])


def test_prior_and_parameters():
    model, x = small_model(), torch.randn(5, 2)
    torch.testing.assert_close(model(x, prior=True).covariance_matrix, model.covar_module(x).to_dense())
    assert set(model.variational_parameters()) == set(model.ensemble.parameters())
    assert set(model.hyperparameters()) == set(model.covar_module.parameters())
    assert not any(p.requires_grad for p in model.covar_module.parameters())
    assert model.variational_strategy.jitter_val == 1e-4


@pytest.mark.parametrize("convert", [torch.Tensor.long, torch.Tensor.double, torch.Tensor.numpy, torch.flatten])
def test_other_input_types_give_the_same_answer(convert):
    model, x = small_model(features=1, extra=0), torch.tensor([[1.0], [-2.0], [0.0]])
    expected = model(x).mean, model.variational_strategy.kl_divergence()
    torch.testing.assert_close((model(convert(x)).mean, model.variational_strategy.kl_divergence()), expected)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.tensor([[0.0, 0.0], [1.0, torch.nan]]), "NaN or infinite.*row 1"),
        (torch.tensor([[torch.inf, -torch.inf]]), "NaN or infinite"),
        (torch.tensor([[1e300, 0.0]], dtype=torch.float64), "infinite.*float32"),
        (torch.empty(0, 2), "at least one row"),
        (torch.randn(4, 3), "2 features"),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_bad_inputs(x, message, training):
    with pytest.raises(ValueError, match=message):
        small_model().train(training)(x)


def test_one_member_is_refused():
    with pytest.raises(ValueError, match="at least 2 members"):
        small_model(members=1)


def test_identical_members_warn_and_stay_finite():
    network = nn.Linear(2, 1)
    with pytest.warns(UserWarning, match="identical copies"):
        ensemble = degp.Ensemble(lambda: copy.deepcopy(network), 3)
    model = degp.DeepEnsembleGP(ensemble, degp.NNGPKernel(1))
    assert (model(torch.randn(4, 2)).variance > 0).all()
    assert model.variational_strategy.kl_divergence().isfinite()


def test_kl_before_any_call():
    with pytest.raises(RuntimeError, match="training mode first"):
        small_model().variational_strategy.kl_divergence()


def test_oversized_measurement_set_is_refused_before_the_prior_runs():
    model = small_model()
    model(torch.randn(100_000, 2))
    with pytest.raises(ValueError, match="limit is 8192 rows"):
        model.variational_strategy.kl_divergence()


def test_singular_prior_names_the_remedy():
    model = small_model(kernel=degp.NNGPKernel(0, bias_variance=0), extra=0)
    model(torch.zeros(3, 2))
    with pytest.raises(ValueError, match="prior_jitter"):
        model.variational_strategy.kl_divergence()


def test_extra_points_of_the_wrong_shape():
    ensemble = degp.MLPEnsemble(2, (4,), 1, num_members=2)
    with pytest.raises(ValueError, match="shaped like a row"):
        degp.DeepEnsembleGP(ensemble, degp.NNGPKernel(1), measurement_sampler=lambda x: x[:, :1])(torch.randn(3, 2))


def image_model():
    def features():
        return nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(0.2), nn.Flatten())

    return degp.DeepEnsembleGP(
        degp.Ensemble(lambda: nn.Sequential(features(), nn.Linear(12, 3)), 3),
        degp.MonteCarloNNGPKernel(features, num_samples=2, input_shape=(1, 4, 4)),
        measurement_sampler=degp.UniformSampler(0, 1, num_points=2),
    )


def through_state_dict(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    fresh = image_model()
    fresh.load_state_dict(torch.load(file, weights_only=True))
    return fresh


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_state_dict, lambda m: m.double()]
)
def test_copies_of_a_trained_model_agree(clone):
    model, x = image_model(), torch.rand(6, 1, 4, 4)
    mll = degp.FunctionalELBO(degp.TemperedSoftmaxLikelihood(3), model)
    optimizer = torch.optim.Adam(model.parameters())
    for rows in (x, x[:1]):
        (-mll(model(rows), torch.zeros(len(rows)))).backward()
        optimizer.step()

    def summary(model):
        q = model.eval()(x)
        assert not any(module.training for module in model.modules())
        return q.mean, q.variance, model(x, prior=True).covariance_matrix

    expected = summary(model)
    other = clone(model)
    assert other.variational_strategy.model is other
    torch.testing.assert_close(summary(other), expected, check_dtype=False, rtol=1e-4, atol=1e-5)


def test_sampled_functions_are_consistent_and_have_qs_covariance():
    model, (x, _) = small_model().eval(), regression_data(4)
    functions = model.variational_strategy.sample_functions(20_000)
    torch.testing.assert_close(functions(x[:2]), functions(x)[:, :2])
    expected = model.ensemble(x).flatten(1).T.cov(correction=0)
    torch.testing.assert_close(functions(x).flatten(1).T.cov(), expected, atol=0.03 * expected.max().item(), rtol=0)


def test_it_is_the_nngp_posterior():
    toy, kernel = cubic(), degp.NNGPKernel(depth=2)
    model = degp.DeepEnsembleGP(
        degp.MLPEnsemble(1, (64, 64), 1, num_members=10),
        kernel,
        measurement_sampler=degp.UniformSampler(-toy.limit, toy.limit, num_points=32),
    )
    degp.fit(model, toy.likelihood(), (toy.x, toy.y), epochs=1000, kl_weight=1.0, progress=False, seed=0)
    q, (mean, std) = model(toy.grid()), toy.exact_posterior(kernel, toy.grid())
    assert (q.stddev / std - 1).abs().max() < 0.15
    assert ((q.mean - mean) / std).abs().max() < 0.25
