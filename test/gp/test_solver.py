import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from gpytorch_degp.gp.grid import descend, left_out_loss
from gpytorch_degp.gp.solver import DenseSolver, WeightSolver

BATCHES = st.sampled_from([(), (1,), (3,), (2, 3)])


def problem(seed, own=(), observed=(), rows=6, size=4):
    generator = torch.Generator().manual_seed(seed)
    features, targets, noise = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in ((*own, rows, size), (*observed, rows, 2), (rows,))
    )
    return features, targets, noise.square() + 0.05


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), BATCHES, BATCHES)
def test_the_dense_solver_matches_torchs_normal_and_refitting(seed, own, observed):
    features, targets, noise = problem(seed, own, observed)
    covariance = features @ features.mT + noise.diag()
    solver = DenseSolver(features @ features.mT, targets, noise)
    normal = MultivariateNormal(torch.zeros(6).double(), covariance.unsqueeze(-3))
    assert_close(solver.log_marginal_likelihood(), normal.log_prob(targets.mT).sum(-1))
    assert_close(solver.weights, covariance.inverse() @ targets)
    gain = covariance[..., :1, 1:] @ covariance[..., 1:, 1:].inverse()
    residuals, variances = solver.leave_one_out()
    assert_close(residuals[..., :1, :], targets[..., :1, :] - gain @ targets[..., 1:, :])
    assert_close(variances[..., 0], (covariance[..., :1, :1] - gain @ covariance[..., 1:, :1])[..., 0, 0])


@pytest.mark.parametrize(("own", "observed"), [((), ()), ((), (2,)), ((2,), ())])
def test_the_dense_solvers_gradients_match_finite_differences(own, observed):
    def results(features, targets, noise):
        solver = DenseSolver(features @ features.mT, targets, noise)
        return solver.log_marginal_likelihood(), *solver.leave_one_out()

    assert torch.autograd.gradcheck(results, [part.requires_grad_() for part in problem(0, own, observed, 4, 2)])


def test_a_covariance_that_cannot_be_factored_raises_or_gives_nan_for_its_own_entry():
    covariance, targets = torch.stack([torch.eye(3), torch.zeros(3, 3)]).double(), torch.ones(3, 1).double()
    with pytest.raises(torch.linalg.LinAlgError):
        DenseSolver(covariance, targets)
    solver = DenseSolver(covariance, targets, check_errors=False)
    assert solver.log_marginal_likelihood().isnan().tolist() == [False, True]
    assert solver.inverse[0].isfinite().all() and solver.inverse[1].isnan().all()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), BATCHES, BATCHES)
def test_both_weight_space_forms_match_function_space(seed, own, observed):
    features, targets, noise = problem(seed, own, observed)
    gain = features.mT @ (features @ features.mT + noise.diag()).inverse()
    covariance = torch.eye(4) - gain @ features
    scaled = [part / noise.sqrt().unsqueeze(-1) for part in (features, targets)]
    for solver in WeightSolver(*(scaled[0].mT @ part for part in scaled)), WeightSolver.from_features(*scaled):
        assert_close(solver.mean, gain @ targets)
        assert_close(solver.cholesky, torch.linalg.cholesky(covariance.inverse()))
        assert_close(solver.root @ solver.root.mT, covariance)
        assert_close(solver.covariance_cholesky, torch.linalg.cholesky(covariance))


def test_features_give_the_posterior_for_almost_exact_observations():
    features, targets, _ = problem(0, rows=2)
    solver = WeightSolver.from_features(1e9 * features, 1e9 * targets)
    assert_close(solver.mean, features.pinverse() @ targets, atol=1e-5, rtol=0)
    assert_close(solver.root @ solver.root.mT, torch.eye(4) - features.pinverse() @ features, atol=1e-5, rtol=0)


def test_the_grid_is_descended_to_its_minimum_its_limit_or_the_first_step_within_the_slack():
    assert descend(lambda step: (step - 3) ** 2) == 3
    assert descend(lambda step: step, limits=(-2, 2)) == -2
    assert descend(lambda step: (step - 3) ** 2, slack=1.5) == 2


def test_the_left_out_loss_is_a_negative_log_density():
    _, residuals, variances = problem(0)
    normal = torch.distributions.Normal(0, (3 * variances).sqrt().unsqueeze(-1))
    assert left_out_loss(residuals, variances, 3.0) == pytest.approx(-normal.log_prob(residuals).sum().item())
