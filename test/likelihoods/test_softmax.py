import pytest
import torch

import gpytorch_degp as degp
from gpytorch_degp.distributions import ensemble_normal


def test_logits_are_not_transposed_when_n_equals_c():
    logits = torch.tensor([[0.0, 9, 0], [0, 0, 9], [9, 0, 0]])
    likelihood, q = degp.TemperedSoftmaxLikelihood(3), ensemble_normal(logits, torch.zeros(3, 3, 1), torch.tensor(1e-6))
    assert likelihood(logits).probs.argmax(-1).tolist() == [1, 2, 0]
    assert likelihood(q).probs.mean(0).argmax(-1).tolist() == [1, 2, 0]
    assert (likelihood.expected_log_prob(torch.tensor([1, 2, 0]), q) > -0.01).all()


def test_expectations_match_dense_joint_samples():
    # The root moves all classes together, which independent samples would turn into noise.
    q = ensemble_normal(torch.randn(4, 3), 5 + torch.randn(4, 3, 2), torch.tensor(0.5))
    likelihood, y = degp.TemperedSoftmaxLikelihood(3, num_samples=50_000, temperature=2.0), torch.tensor([0, 1, 2, 1])
    samples = torch.distributions.MultivariateNormal(q.loc, q.covariance_matrix).sample((50_000,)).view(-1, 4, 3)
    log_probs = (samples / 2).log_softmax(-1)[:, range(4), y]
    torch.testing.assert_close(likelihood.expected_log_prob(y, q), log_probs.mean(0), atol=0.03, rtol=0)
    torch.testing.assert_close(likelihood.log_marginal(y, q), log_probs.exp().mean(0).log(), atol=0.03, rtol=0)
    likelihood.expected_log_prob(y, q).sum().backward()
    assert likelihood.log_temperature.grad != 0


@pytest.mark.parametrize("labels", [[0, 3], [-1, 0], [0.5, 1], [[1, 0, 0], [0, 1, 0]], [0]])
def test_bad_labels(labels):
    q = ensemble_normal(torch.zeros(2, 3), torch.ones(2, 3, 1), torch.tensor(1.0))
    with pytest.raises(ValueError, match="Expected labels"):
        degp.TemperedSoftmaxLikelihood(3).expected_log_prob(torch.tensor(labels), q)


def test_rows_in_chunks_give_the_same_values_and_gradients(monkeypatch):
    ensemble, likelihood = degp.MLPEnsemble(2, (4,), 3, num_members=4), degp.TemperedSoftmaxLikelihood(3)
    model, x, y = degp.DeepEnsembleGP(ensemble, degp.NNGPKernel(1)), torch.randn(2, 7, 2), torch.randint(3, (2, 7))

    def values_and_gradients():
        torch.manual_seed(1)
        values = likelihood.expected_log_prob(y, model(x))
        return values, torch.autograd.grad(values.sum(), [*ensemble.parameters(), likelihood.log_temperature])

    whole = values_and_gradients()
    monkeypatch.setattr("gpytorch_degp.likelihoods.softmax._CHUNK_ELEMENTS", 2 * 3 * 32)
    torch.testing.assert_close(values_and_gradients(), whole)


def test_opposite_pairs_leave_no_noise_of_the_first_order():
    mean, y = torch.randn(4, 3, dtype=torch.float64), torch.tensor([0, 1, 2, 1])
    q = ensemble_normal(mean, 1e-3 * torch.randn(4, 3, 2, dtype=torch.float64), mean.new_tensor(1e-6))
    found = degp.TemperedSoftmaxLikelihood(3).double().expected_log_prob(y, q)
    torch.testing.assert_close(found, mean.log_softmax(-1)[range(4), y], atol=1e-5, rtol=0)
