import gpytorch
import pytest
import torch

import gpytorch_degp as degp
from gpytorch_degp.baselines import RandomFeatureDeepGP


def exact_kernel(name, x):
    """The layer's first scales, for two inputs."""
    if name == "rbf":
        return (-torch.cdist(x, x).square() / 4).exp()
    kernel = degp.NNGPKernel(1, weight_variance=1.0, bias_variance=0.0, input_bias_variance=1.0)
    return 2 * kernel(x).to_dense()


@pytest.mark.parametrize("kernel", ["rbf", "arccos"])
def test_one_layer_tends_to_the_exact_gp(linear, kernel):
    joint = exact_kernel(kernel, torch.cat([linear.x, linear.x_test]))
    weights = torch.linalg.solve(joint[:12, :12] + linear.noise * torch.eye(12), joint[:12, 12:])
    mean, stddev = linear.y @ weights, (joint.diagonal()[12:] - (weights * joint[:12, 12:]).sum(0)).sqrt()

    def error(num_features):
        model = RandomFeatureDeepGP(2, (), 1, kernel=kernel, num_features=num_features, learn_kernel=False).double()
        prediction = linear.fit(model, epochs=1, lr=0.01)
        return (torch.hypot(prediction.mean - mean, prediction.epistemic_variance.sqrt() - stddev) / stddev).mean()

    few, many = error(8), error(1024)
    assert many < 0.07 and many < few / 3


def test_gradient_steps_reach_the_closed_form(linear):
    class SameLikelihood(gpytorch.likelihoods.GaussianLikelihood):
        """A subclass might have changed the density, so it gets no closed form."""

    likelihood = SameLikelihood().double().requires_grad_(False)
    likelihood.noise = linear.noise
    model = RandomFeatureDeepGP(2, (), 1, num_features=8, num_training_samples=64, learn_kernel=False).double()
    by_steps, closed = linear.fit(model, likelihood, epochs=250, lr=0.1), linear.fit(model, epochs=1)
    torch.testing.assert_close(by_steps.mean, closed.mean, rtol=0, atol=0.03)
    torch.testing.assert_close(by_steps.epistemic_variance, closed.epistemic_variance, rtol=0.1, atol=0)


def test_a_hidden_layer_helps_with_a_step():
    x = torch.linspace(-2, 2, 200).unsqueeze(-1)
    y = x[:, 0].sign() + 0.05 * torch.randn(200)

    def nll(hidden):
        model, likelihood = (
            RandomFeatureDeepGP(1, hidden, 1, num_features=32),
            gpytorch.likelihoods.GaussianLikelihood(),
        )
        degp.fit(
            model,
            likelihood,
            (x[::2], y[::2]),
            epochs=200,
            batch_size=100,
            lr=0.05,
            likelihood_lr=0.15,
            progress=False,
            seed=0,
        )
        return -degp.predict(model, likelihood, x[1::2]).log_prob(y[1::2]).median()

    assert nll((1,)) < nll(()) - 0.3


def test_what_it_cannot_do_is_refused(linear):
    with pytest.raises(ValueError, match="Lower num_features"):
        RandomFeatureDeepGP(2, (), 1, num_features=10**6)
    with pytest.raises(ValueError, match="'rbf' or 'arccos'"):
        RandomFeatureDeepGP(2, (), 1, kernel="matern")
    with pytest.raises(ValueError, match="3 features"):
        linear.fit(RandomFeatureDeepGP(3, (), 1))
