"""The prior's remainder, against dense Gaussian algebra."""

import copy
import io
import pickle

import pytest
import torch
from gpytorch import kernels, likelihoods
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_operator.operators import LowRankRootAddedDiagLinearOperator
from torch import nn
from torch.testing import assert_close

import gpytorch_degp as degp
from gpytorch_degp.gp.regression import Basis, Regression, cross_covariance
from test.helpers import regression_data, small_model

X, Y = (part.double() for part in regression_data(40))
NEW = 2 * regression_data(6, seed=1)[0].double()


def with_remainder(outputs=1, x=X, y=Y, kernel=None, **options):
    torch.manual_seed(0)
    kernel = kernel or kernels.MaternKernel()
    model = small_model(outputs, features=x.shape[1], kernel=kernel, remainder=degp.Remainder(**options))
    model.double().eval().variational_strategy.fit_remainder(x, torch.stack([y + c for c in range(outputs)], -1))
    return model


def joint(model, x):
    q = model.variational_strategy.joint_distribution(x)
    return q.mean.flatten(), q.covariance_matrix


def summary(model, x=NEW):
    q = model(x)
    return q.mean, q.variance


@settings(max_examples=15, deadline=None, derandomize=True)
@given(rows=st.integers(2, 20), kept=st.integers(1, 20), noise=st.floats(1e-3, 1.0))
def test_regression_is_fitc_which_is_the_exact_gp_when_all_rows_are_kept(rows, kept, noise):
    kernel, x, y = kernels.MaternKernel().double().requires_grad_(False), X[:rows], Y[:rows, None]
    basis = Basis(kernel, x, kept)
    z = basis.rows

    def k(a, b):
        return kernel(a, b).to_dense()

    def through(a, b):
        return k(a, b) if kept >= rows else k(a, z) @ torch.linalg.solve(k(z, z), k(z, b))

    covariance = through(x, x).fill_diagonal_(1 + noise)
    regression, gain = Regression(basis, y, noise), torch.linalg.solve(covariance, through(x, NEW)).T
    explained = cross_covariance(kernel, NEW, z) @ regression.explained()
    assert_close(k(NEW, z) @ regression.weights(), gain @ y, atol=1e-6, rtol=0)
    assert_close(explained @ explained.T, gain @ through(x, NEW), atol=1e-6, rtol=0)
    inverse = covariance.inverse()
    expected = inverse @ y / inverse.diagonal()[:, None], 1 / inverse.diagonal() - noise
    assert_close(regression.leave_one_out(), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_call_keeps_the_low_rank_operator_and_has_the_joint_marginals(outputs):
    model = with_remainder(outputs)
    q, (mean, covariance) = model(NEW), joint(model, NEW)
    assert isinstance(q.lazy_covariance_matrix, LowRankRootAddedDiagLinearOperator)
    assert_close((q.mean.flatten(), q.variance.flatten()), (mean, covariance.diagonal()))
    assert torch.linalg.eigvalsh(covariance).min() > 0


def test_a_row_does_not_depend_on_its_batch():
    model, many = with_remainder(2), torch.cat([NEW, torch.randn(1100, 2).double()])
    assert_close([part[:1] for part in summary(model, many)], list(summary(model, NEW[:1])))
    assert_close([part[-1:] for part in summary(model, many)], list(summary(model, many[-1:])))
    assert_close([part.flatten(0, 1) for part in summary(model, NEW.view(2, 3, 2))], list(summary(model)))


@pytest.mark.parametrize(("outputs", "noise"), [(1, 0.0), (2, 0.1)])
def test_conditioning_in_two_steps_matches_dense_algebra(outputs, noise):
    model, x = with_remainder(outputs), 3 * torch.randn(12, 2).double()
    model.variational_strategy.variance_scale.fill_(2.0)
    y, (mean, covariance), k = torch.randn(12, outputs).double(), joint(model, torch.cat([x, NEW])), 12 * outputs
    gain = torch.linalg.solve(covariance[:k, :k] + noise * torch.eye(k), covariance[:k, k:]).T
    expected = mean[k:] + gain @ (y.flatten() - mean[:k]), covariance[k:, k:] - gain @ covariance[:k, k:]
    updated = model.get_fantasy_model(x[:5], y[:5], noise=noise).get_fantasy_model(x[5:], y[5:], noise=noise)
    assert_close(joint(updated, NEW), expected, atol=1e-6, rtol=1e-6)
    assert_close(updated(NEW).variance.flatten(), expected[1].diagonal(), atol=1e-6, rtol=1e-6)


def test_observations_act_only_near_themselves_long_after_m_of_them():
    model, far = with_remainder(), torch.tensor([[-9.0, 9.0]]).double()
    x = torch.randn(100, 2).double() + 8
    updated = model.get_fantasy_model(x, x[:, 0].sin(), noise=1e-4)
    assert_close(summary(updated, far), summary(model, far), rtol=1e-4, atol=1e-4)
    mean, variance = summary(updated.get_fantasy_model(far, torch.tensor([5.0]), noise=1e-6), far)
    assert mean.item() == pytest.approx(5, abs=0.01) and variance < 1e-5


def test_members_that_agree_are_still_unsure_far_from_the_data():
    network = nn.Linear(2, 1)
    members = degp.Ensemble.from_modules([network, copy.deepcopy(network)])
    model = degp.DeepEnsembleGP(members, kernels.RBFKernel(), remainder=degp.Remainder()).double().eval()
    assert model(NEW + 20).variance.max() < 1e-9
    model.variational_strategy.fit_remainder(X)
    assert model(NEW + 20).variance.min() > 100 * model(X).variance.median()


@pytest.mark.parametrize("conditioned", [False, True])
def test_sampled_functions_have_the_moments_of_q(conditioned):
    model = with_remainder(2)
    model = model.get_fantasy_model(NEW[:2], NEW[:2], noise=0.1) if conditioned else model
    x = torch.cat([NEW, NEW[:1] + 0.01])
    functions = model.variational_strategy.sample_functions(4000)
    values, (mean, variance) = functions(x), summary(model, x)
    assert ((values.mean(0) - mean).abs() < 0.07 * variance.sqrt()).all()
    assert_close(values.var(0), variance, rtol=0.1, atol=0)
    assert (values[:, 0] - values[:, -1]).var(0).max() < 0.01 * variance[0].min()
    assert_close(functions(x[2:3]), values[:, 2:3])


def test_copies_and_state_dicts():
    model, file = with_remainder(2).get_fantasy_model(NEW[:2], NEW[:2], noise=0.1), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    loaded = small_model(2, kernel=kernels.MaternKernel(), remainder=degp.Remainder()).double().eval()
    loaded.load_state_dict(state)
    for other in loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_close(summary(other), summary(model), rtol=0, atol=0)
    assert_close(
        summary(copy.deepcopy(model).float(), NEW.float()), summary(model), check_dtype=False, atol=1e-5, rtol=1e-4
    )
    plain = small_model(2, kernel=kernels.MaternKernel()).double().eval()
    loaded.load_state_dict(plain.state_dict())
    assert_close(summary(loaded), summary(plain), rtol=0, atol=0)
    with pytest.raises(ValueError, match="saved with a remainder"):
        plain.load_state_dict(state)


def trained(kl_weight=0.1, likelihood=None, y=None, outputs=1, **options):
    torch.manual_seed(0)
    model, likelihood = small_model(outputs, remainder=degp.Remainder()), likelihood or likelihoods.GaussianLikelihood()
    data = X.float(), Y.float() if y is None else y
    degp.fit(model, likelihood, data, epochs=3, kl_weight=kl_weight, progress=False, seed=0, **options)
    return model, likelihood


def test_fit_sets_it_up_except_for_a_plain_ensemble_and_leaves_the_members_alone():
    assert not trained(0.0)[0].variational_strategy.has_remainder
    model = trained()[0]
    torch.manual_seed(0)
    plain = small_model()
    data = X.float(), Y.float()
    degp.fit(plain, likelihoods.GaussianLikelihood(), data, epochs=3, kl_weight=0.1, progress=False, seed=0)
    assert (model(data[0]).mean - Y).abs().mean() < 0.9 * (plain(data[0]).mean - Y).abs().mean()
    model.variational_strategy.remainder = None
    assert_close(summary(model), summary(plain), rtol=0, atol=0)


def test_rows_without_weight_are_not_stored():
    weights = (torch.arange(40) < 10).float()
    stored = trained(sample_weight=weights)[0].variational_strategy.remainder.rows
    assert torch.isin(stored, X[:10].float().double()).all()


def test_a_finished_checkpoint_gives_it_back(tmp_path):
    first, second = (trained(checkpoint=tmp_path / "run.pt", calibrate=True)[0] for _ in range(2))
    assert second.variational_strategy.has_remainder
    assert_close(summary(first), summary(second), rtol=0, atol=0)


def test_calibration_scales_the_variance_and_export_agrees():
    model, likelihood = trained()
    mean, variance = summary(model)
    degp.calibrate(model, likelihood, *regression_data(50, seed=2))
    scale = model.variational_strategy.variance_scale
    assert scale != 1
    assert_close(summary(model), (mean, scale * variance))
    prediction = degp.predict(model, likelihood, NEW.float())
    exported = degp.export(model, likelihood, X.float()).module()(NEW.float())
    assert_close(exported, (prediction.mean, prediction.variance), check_dtype=False, rtol=1e-4, atol=1e-5)


def test_classes_use_the_members_logits():
    model, likelihood = trained(likelihood=degp.TemperedSoftmaxLikelihood(2), y=(Y > 0).long(), outputs=2)
    assert model.variational_strategy.has_remainder
    assert_close(degp.predict(model, likelihood, NEW).probs.sum(-1).float(), torch.ones(6))


def test_it_lapses_when_a_loop_trains_the_members():
    model = with_remainder()
    for _ in range(2):
        model.eval().variational_strategy.fit_remainder(X, Y)
        functions = model.variational_strategy.sample_functions(1)
        model.train()(X).mean.sum().backward()
        assert not model.variational_strategy.has_remainder
        with pytest.raises(RuntimeError, match="Draw them again"):
            functions(X)


def test_memory_is_bounded():
    x, y = (part.double() for part in regression_data(3000))
    first = with_remainder(x=x, y=y, max_rows=8)
    assert max(buffer.numel() for buffer in first.variational_strategy.remainder.buffers()) == 8 * 8


def test_task_indices_are_targets_that_are_missing_for_the_other_tasks():
    model, tasks = with_remainder(2), torch.arange(40) % 2
    model.variational_strategy.fit_remainder({0: X, "task_indices": tasks}, Y)
    expected = summary(model)
    assert_close(model(NEW, task_indices=tasks[:6]).mean, expected[0][torch.arange(6), tasks[:6]])
    model.variational_strategy.fit_remainder(X, Y[:, None].where(tasks[:, None] == torch.arange(2), torch.nan))
    assert_close(summary(model), expected)


@pytest.mark.parametrize("case", ["duplicates", "one row", "constant", "2,000 columns", "NN-GP", "linear"])
def test_awkward_data(case):
    x, y = {
        "duplicates": (X[:2].repeat(10, 1), Y[:2].repeat(10)),
        "one row": (X[:1], Y[:1]),
        "constant": (X, 0 * Y),
        "2,000 columns": (torch.randn(40, 2000).double(), Y),
    }.get(case, (X, Y))
    model = with_remainder(x=x, y=y, kernel={"NN-GP": degp.NNGPKernel(2), "linear": kernels.LinearKernel()}.get(case))
    new = torch.cat([x[:1], x[:1], 0 * x[:1], x[:1] + 3])
    assert (summary(model, new)[1] > 0).all() and summary(model, new)[0].isfinite().all()
    assert model.variational_strategy.sample_functions(2)(new).isfinite().all()
    updated = model.get_fantasy_model(new[[3, 3]], torch.ones(2), noise=0.0)
    assert updated(new).mean[3].item() == pytest.approx(1, abs=1e-3)


def test_refusals():
    with pytest.raises(TypeError, match=r"Remainder\(\) or None"):
        small_model(remainder=True)
    with pytest.raises(ValueError, match="no remainder to fit"):
        small_model().variational_strategy.fit_remainder(X, Y)
    strategy = with_remainder(2).variational_strategy
    with pytest.raises(ValueError, match="2 target"):
        strategy.fit_remainder(X, Y)
    with pytest.raises(ValueError, match="Refit"):
        strategy.get_fantasy_model(torch.zeros(2049, 2), torch.zeros(2049, 2), noise=1.0)
    model = small_model(2, kernel=kernels.MultitaskKernel(kernels.RBFKernel(), 2), remainder=degp.Remainder())
    before = copy.deepcopy(model.ensemble.state_dict())
    with pytest.raises(ValueError, match="one output"):
        degp.fit(model, likelihoods.MultitaskGaussianLikelihood(2), (X, X), epochs=1, kl_weight=1.0, progress=False)
    assert_close(model.ensemble.state_dict(), before)


def test_given_points_are_stored_and_a_row_of_little_weight_hardly_counts():
    x, points = (torch.linspace(-1, 1, n, dtype=torch.float64)[:, None] for n in (40, 7))
    y, weight = x + 0.05 * torch.randn_like(x), torch.ones(40)
    y[10:20] += 1
    weight[10:20] = 1e-6
    errors = []
    for weights in None, weight:
        part = degp.Remainder()
        part.fit(kernels.RBFKernel(), x, x, y, torch.ones(()), points=points, weight=weights)
        assert torch.isin(part.rows, points).all()
        errors.append((part.offset + part.prior_terms(x)[0] @ part.weights - x)[10:20].abs().mean())
    assert errors[1] < 0.15 and errors[0] > 0.5
