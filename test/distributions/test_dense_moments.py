import torch

from gpytorch_degp.distributions.dense_moments import dense_training_moments
from gpytorch_degp.distributions.moments import centring_basis


def test_values_are_the_members_moments_and_gradients_are_exact():
    outputs = torch.randn(4, 2, 3, 2, 3, dtype=torch.float64).movedim(-1, 2).requires_grad_()  # Channels last.

    def moments(outputs):
        return dense_training_moments(outputs, centring_basis(4), 0.5, None)

    q, covariance = moments(outputs), outputs.flatten(1).T.cov(correction=0)
    root = q.root.flatten(0, 1)
    assert q.output_shape == (3, 3, 2)
    torch.testing.assert_close(q.mean, outputs.mean(0).flatten(1))
    torch.testing.assert_close(root @ root.T, covariance)
    torch.testing.assert_close(q.diag, 0.5 * covariance.diagonal().mean().view(1, 1))
    assert torch.autograd.gradcheck(lambda values: (moments(values).mean, moments(values).root), outputs)
