import pytest
import torch
from gpytorch import kernels, likelihoods

import gpytorch_degp as degp
from test.helpers import assert_same_state, regression_data


def build(points=40, outputs=1, **options):
    torch.manual_seed(0)
    members = degp.MLPEnsemble(2, (8,), outputs, num_members=5)
    return degp.DeepEnsembleGP(members, kernels.ScaleKernel(kernels.RBFKernel()), inducing_points=points, **options)


@pytest.mark.parametrize("batch_size", [10, 40])
def test_fit_ends_at_the_exact_posterior_of_weighted_rows(batch_size):
    (x, y), new, weight = regression_data(), torch.randn(9, 2), torch.tensor([0.0, 1.0, 2.0, 1.0]).repeat(10)
    model, likelihood = build(learn_inducing_locations=False), likelihoods.GaussianLikelihood()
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
