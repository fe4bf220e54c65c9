import gpytorch
import pytest
import torch
from gpytorch import kernels, likelihoods, variational

import gpytorch_degp as degp
from test.helpers import assert_same_state, regression_data


def build(points=40, outputs=1, **options):
    torch.manual_seed(0)
    members = degp.MLPEnsemble(2, (8,), outputs, num_members=5)
    return degp.DeepEnsembleGP(members, kernels.ScaleKernel(kernels.RBFKernel()), inducing_points=points, **options)


@pytest.mark.parametrize("batch_size", [10, 40])
def test_fit_ends_at_the_exact_posterior_of_weighted_rows(batch_size):
    (x, y), new, weight = regression_data(), torch.randn(9, 2), torch.tensor([0.0, 1.0, 2.0, 1.0]).repeat(10)
    model, likelihood = build(x, learn_inducing_locations=False), likelihoods.GaussianLikelihood()
    data = x, y.where(weight > 0, 99.0), {"sample_weight": weight}
    degp.fit(model, likelihood, data, epochs=2, batch_size=batch_size, progress=False)
    kept, kernel = weight > 0, model.covar_module
    noise = likelihood.noise * weight[kept].mean() / weight[kept]
    gain = torch.linalg.solve(kernel(x[kept]).to_dense() + noise.diag(), kernel(x[kept], new).to_dense()).T
    variance = kernel(new, diag=True) - (gain * kernel(new, x[kept]).to_dense()).sum(-1)
    prediction = degp.predict(model, likelihood, new)
    expected = gain @ y[kept], variance
    torch.testing.assert_close((prediction.mean, prediction.epistemic_variance), expected, atol=5e-3, rtol=0)


def test_fit_learns_classes_and_each_rows_noise():
    x, y = regression_data(80)
    model, likelihood = build(8, 2), degp.TemperedSoftmaxLikelihood(2)
    degp.fit(model, likelihood, (x, (y > 0).long()), epochs=20, progress=False)
    assert (degp.predict(model, likelihood, x).probs.argmax(-1) == (y > 0)).float().mean() > 0.85
    model, likelihood = build(8, 2, noise_outputs=True), degp.HeteroscedasticLikelihood()
    degp.fit(model, likelihood, (x, y), epochs=20, progress=False)
    assert (degp.predict(model, likelihood, x).mean - y).square().mean() < 0.2 * y.var()


def test_an_interrupted_fit_resumes_to_the_same_weights(tmp_path):
    def stop(history):
        if len(history) == 2:
            raise KeyboardInterrupt

    data, options = regression_data(), {"epochs": 4, "batch_size": 20, "seed": 0, "progress": False}
    degp.fit(whole := build(6), likelihoods.GaussianLikelihood(), data, **options)
    with pytest.raises(KeyboardInterrupt):
        degp.fit(
            build(6), likelihoods.GaussianLikelihood(), data, checkpoint=tmp_path / "run", callback=stop, **options
        )
    degp.fit(resumed := build(6), likelihoods.GaussianLikelihood(), data, checkpoint=tmp_path / "run", **options)
    assert_same_state(whole, resumed)


def test_natural_parameters_take_natural_steps():
    x, y = regression_data(80)
    model = build(x[:20], variational_distribution=variational.NaturalVariationalDistribution(20))
    likelihood = likelihoods.StudentTLikelihood()  # It has no closed form, so only the steps can fit q(v).
    degp.fit(model, likelihood, (x, y), epochs=20, progress=False)
    assert (degp.predict(model, likelihood, x).mean - y).square().mean() < 0.1 * y.var()


def test_the_points_move_alike_in_any_units():
    (x, y), moved = regression_data(), []
    for units in (torch.ones(2), torch.tensor([1e-3, 1e3])):
        torch.manual_seed(0)
        kernel = kernels.RBFKernel(ard_num_dims=2).initialize(lengthscale=units).requires_grad_(False)
        model = degp.DeepEnsembleGP(degp.FourierEnsemble(x * units, width=8), kernel, inducing_points=x[:5] * units)
        degp.fit(model, likelihoods.GaussianLikelihood(), (x * units, y), epochs=5, progress=False, seed=0)
        moved.append(model.variational_strategy.inducing_points.detach() / units - x[:5])
    assert (moved[0].abs().amax(0) > 0.05).all()
    torch.testing.assert_close(*(each.abs().amax(0) for each in moved), atol=0, rtol=0.1)


@pytest.mark.parametrize("wrapper", ["independent", "coregionalised"])
def test_fit_and_predict_take_the_multitask_wrappers(wrapper):
    class Model(gpytorch.models.ApproximateGP):
        def __init__(self):
            base = degp.EnsembleVariationalStrategy(self, degp.FourierEnsemble(x, 2, width=8), inducing_points=10)
            if wrapper == "independent":
                super().__init__(variational.IndependentMultitaskVariationalStrategy(base, 2))
            else:
                super().__init__(variational.LMCVariationalStrategy(base, 2, 2))
            self.covar_module = kernels.ScaleKernel(kernels.RBFKernel(batch_shape=torch.Size([2])))

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.covar_module(x))

    x = 4 * torch.rand(100, 1)
    truth = torch.cat([x.sin(), x.cos()], -1)
    model, likelihood = Model(), likelihoods.MultitaskGaussianLikelihood(2)
    degp.fit(model, likelihood, (x, truth + 0.1 * torch.randn(100, 2)), epochs=120, progress=False)
    prediction, q = degp.predict(model, likelihood, x), likelihood(model(x))
    torch.testing.assert_close((prediction.mean, prediction.variance), (q.mean, q.variance))
    assert (prediction.mean - truth).square().mean().sqrt() < 0.08


def test_on_many_rows_the_members_do_the_work_and_the_noise_is_their_error():
    x, new = torch.randn(2, 2000, 4)

    def truth(x):
        return (x[:, 0] * x[:, 1]).tanh() + (2 * x[:, 2]).sin()

    members, likelihood = degp.FourierEnsemble(x, width=24), likelihoods.GaussianLikelihood()
    model = degp.DeepEnsembleGP(members, kernels.ScaleKernel(kernels.RBFKernel()), inducing_points=8)
    degp.fit(model, likelihood, (x, truth(x) + 0.1 * torch.randn(2000)), epochs=35, progress=False, familiarity=False)
    prediction = degp.predict(model, likelihood, new)
    error = (prediction.mean - truth(new)).square().mean() + 0.01
    assert error < 0.03 and model.variational_strategy.member_gain > 0.8
    assert 0.75 < prediction.variance.mean() / error < 1.33
