import pytest
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.settings import fast_computations

from gpytorch_degp.distributions import Marginals, ensemble_normal
from gpytorch_degp.distributions.operators import EnsembleCovariance


def make(n, outputs):
    mean, root = torch.randn(n, outputs).double(), torch.randn(n, outputs, 3).double()
    q = ensemble_normal(mean, root, torch.tensor([[2.0]]).double())
    flat = root.flatten(0, 1)
    return q, torch.distributions.MultivariateNormal(mean.flatten(), flat @ flat.T + 2 * torch.eye(n * outputs))


@pytest.mark.parametrize("given_base_samples", [False, True])
@pytest.mark.parametrize(("n", "outputs"), [(20, 1), (850, 1), (7, 3), (90, 10)])
def test_sample_covariance_on_both_sides_of_800(n, outputs, given_base_samples):
    q, dense = make(n, outputs)
    shape = torch.Size([4000])
    samples = q.rsample(shape, base_samples=q.get_base_samples(shape) if given_base_samples else None)
    assert samples.shape == (4000, *q.event_shape)
    # Whitened by the true covariance, the samples must be standard normal.
    white = torch.linalg.solve_triangular(dense.scale_tril, (samples.flatten(1) - dense.mean).T, upper=False)
    covariance = white @ white.T / 4000
    assert covariance.diagonal().mean().item() == pytest.approx(1, abs=0.02)
    assert (covariance - torch.eye(n * outputs)).abs().max() < 0.1


@pytest.mark.parametrize(("n", "outputs"), [(5, 1), (300, 3)])
def test_density_entropy_and_kl_match_dense(n, outputs):
    q, dense = make(n, outputs)
    value = q.sample(torch.Size([2]))
    torch.testing.assert_close(q.log_prob(value), dense.log_prob(value.flatten(1)))
    torch.testing.assert_close(q.entropy(), dense.entropy())
    kernel = 0.5 + torch.eye(n).double()
    prior = torch.distributions.MultivariateNormal(0 * dense.mean, torch.kron(kernel, torch.eye(outputs)))
    kl = torch.distributions.kl_divergence
    torch.testing.assert_close(kl(q, MultivariateNormal(torch.zeros(n).double(), kernel)), kl(dense, prior))


@pytest.mark.parametrize("index", [slice(2, 5), (slice(2, 5), 1), 3, torch.tensor([4, 0]), (..., slice(1, 3))])
def test_slices_stay_low_rank(index):
    q, dense = make(6, 3)
    positions = torch.arange(18).view(6, 3)[index].flatten()
    assert isinstance(q[index].lazy_covariance_matrix, EnsembleCovariance)
    torch.testing.assert_close(q[index].mean, q.mean[index])
    torch.testing.assert_close(q[index].covariance_matrix, dense.covariance_matrix[positions][:, positions])


@pytest.mark.parametrize("fast", [True, False], ids=["GPyTorch's settings", "BoTorch's settings"])
def test_a_million_values_never_go_dense(fast):
    with fast_computations(fast, fast, fast):
        q = ensemble_normal(torch.zeros(1000, 1000), torch.randn(1000, 1000, 2), torch.ones(1, 1))
        covariance = q.lazy_covariance_matrix
        for value in (q.rsample(), q.rsample(base_samples=q.get_base_samples())):
            # A typical sample's log density is minus the entropy.
            assert (q.log_prob(value) / q.entropy()).item() == pytest.approx(-1, abs=0.01)
        torch.testing.assert_close(
            covariance @ covariance.solve(value.view(-1, 1)), value.view(-1, 1), atol=0.05, rtol=0
        )


def test_integration_points_have_each_rows_covariance():
    q, dense = make(4, 3)
    points = Marginals.from_normal(q).points(4096)
    torch.testing.assert_close(points.mean(-1), q.mean, atol=0.01, rtol=0)
    torch.testing.assert_close(points[1].cov(), dense.covariance_matrix[3:6, 3:6], atol=0.05, rtol=0)
