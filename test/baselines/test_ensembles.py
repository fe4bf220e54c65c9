import pytest
import torch
from gpytorch import likelihoods
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from torch import distributions, nn
from torch.utils.data import DataLoader, IterableDataset

import gpytorch_degp as degp
from gpytorch_degp.baselines import MAP, AnchoredEnsemble, BootstrapEnsemble, DeepEnsemble, NTKGPEnsemble, WeightPrior


@pytest.mark.parametrize(
    ("kl_weight", "options", "tolerance"), [(1.0, {}, 1e-4), (5.0, {"batch_size": 6, "lr": 0.1, "epochs": 200}, 0.01)]
)
def test_map_and_regularised_members_are_ridge_regression(linear, kl_weight, options, tolerance):
    scale = linear.variances.sqrt()
    ridge = Ridge(kl_weight * linear.noise, fit_intercept=False).fit(linear.design * scale, linear.y)
    expected = torch.from_numpy(ridge.predict(linear.test_design * scale))
    for model in (MAP(linear.network(), prior=linear.prior), DeepEnsemble(linear.members(3), prior=linear.prior)):
        prediction = linear.fit(model, kl_weight=kl_weight, **options)
        torch.testing.assert_close(prediction.mean, expected, rtol=0, atol=tolerance)


def test_plain_members_are_least_squares(linear):
    expected = LinearRegression().fit(linear.x, linear.y).predict(linear.x_test)
    torch.testing.assert_close(linear.fit(DeepEnsemble(linear.members(3))).mean.numpy(), expected, rtol=0, atol=1e-3)


def test_fixed_noise_gives_weighted_least_squares(linear):
    noise = torch.linspace(0.1, 0.5, 12, dtype=torch.float64)
    expected = LinearRegression().fit(linear.x, linear.y, sample_weight=1 / noise).predict(linear.x_test)
    with pytest.warns(UserWarning, match="No noise="):
        prediction = linear.fit(
            DeepEnsemble(linear.members(2)), likelihoods.FixedNoiseGaussianLikelihood(noise), epochs=120
        )
    torch.testing.assert_close(prediction.mean.numpy(), expected, rtol=0, atol=1e-3)


def test_map_of_classes_is_logistic_regression(linear):
    labels, scale = torch.arange(12) % 3, linear.variances.sqrt()
    reference = LogisticRegression(fit_intercept=False, tol=1e-8).fit(linear.design * scale, labels)
    likelihood = degp.TemperedSoftmaxLikelihood(3).requires_grad_(False)
    probs = linear.fit(MAP(linear.network(3), prior=linear.prior), likelihood, labels, epochs=400).probs
    torch.testing.assert_close(probs.numpy(), reference.predict_proba(linear.test_design * scale), rtol=0, atol=1e-4)


def test_a_shared_trunk_gets_the_whole_prior(linear):
    def with_heads(count):
        heads = degp.MultiHeadEnsemble(linear.network(), nn.Identity, count)
        return linear.fit(DeepEnsemble(heads, prior=linear.prior), epochs=300, lr=0.1).mean

    torch.testing.assert_close(with_heads(4), linear.test_design @ linear.mean, rtol=0, atol=1e-4)


@given(st.integers(1, 5), st.integers(1, 4), st.integers(0, 100))
def test_variance_heads_predict_their_mixture(num_members, num_rows, seed):
    torch.manual_seed(seed)
    ensemble, x, y = (
        degp.MLPEnsemble(2, (4,), 2, num_members=num_members),
        torch.randn(num_rows, 2),
        torch.randn(num_rows),
    )
    means, log_noise = ensemble(x).detach().permute(2, 1, 0)
    members = distributions.Normal(means, (log_noise / 2).exp())
    mixture = distributions.MixtureSameFamily(distributions.Categorical(torch.ones_like(means)), members)
    prediction = degp.predict(DeepEnsemble(ensemble, noise_outputs=True), degp.HeteroscedasticLikelihood(), x)
    torch.testing.assert_close(prediction.mean, mixture.mean)
    torch.testing.assert_close(prediction.variance, mixture.variance)
    torch.testing.assert_close(prediction.aleatoric_variance, members.variance.mean(-1))
    torch.testing.assert_close(prediction.log_prob(y), mixture.log_prob(y))


def test_class_probabilities_are_the_members_mean():
    ensemble, x = degp.MLPEnsemble(2, (4,), 3, num_members=3), 5 * torch.randn(3, 2)
    prediction = degp.predict(DeepEnsemble(ensemble), degp.TemperedSoftmaxLikelihood(3), x)
    probs = ensemble(x).detach().softmax(-1)
    torch.testing.assert_close(prediction.probs, probs.mean(0))
    torch.testing.assert_close(prediction.mutual_information, degp.metrics.mutual_information(probs).float())


def test_anchored_members_have_the_known_too_small_covariance(linear):
    prediction = linear.fit(AnchoredEnsemble(linear.members(4000), prior=linear.prior))
    covariance = linear.covariance / linear.variances @ linear.covariance
    linear.check(prediction, covariance, mean_error=0.06, variance_error=0.08)


@pytest.mark.parametrize("kind", [BootstrapEnsemble, NTKGPEnsemble])
def test_bootstrap_members_sample_the_linear_posterior(linear, kind):
    prediction = linear.fit(kind(linear.members(4000), prior=linear.prior))
    linear.check(prediction, linear.covariance, mean_error=0.06, variance_error=0.08)


def test_perturbed_targets_do_not_inflate_a_learned_noise():
    x, likelihood = torch.randn(500, 1), likelihoods.GaussianLikelihood()
    model = BootstrapEnsemble(degp.MLPEnsemble(1, (), 1, num_members=10))
    degp.fit(
        model,
        likelihood,
        (x, x + 0.5 * torch.randn_like(x)),
        epochs=100,
        batch_size=250,
        lr=0.1,
        likelihood_lr=0.1,
        progress=False,
    )
    assert likelihood.noise.item() == pytest.approx(0.25, rel=0.2)


def test_weighted_bootstrap_has_the_spread_of_a_dirichlet():
    # With only a bias and no prior, a member's probability is its weighted share of ones: Beta(5, 15).
    x, y, likelihood = torch.zeros(20, 1), torch.arange(20) < 5, likelihoods.BernoulliLikelihood()
    model = BootstrapEnsemble(degp.MLPEnsemble(1, (), 1, num_members=3000))
    degp.fit(model, likelihood, (x, y.long()), epochs=150, lr=0.1, kl_weight=0, progress=False)
    probabilities, beta = torch.special.ndtr(model.ensemble(x[:1])), distributions.Beta(5.0, 15.0)
    assert probabilities.mean().item() == pytest.approx(beta.mean.item(), rel=0.03)
    assert probabilities.var().item() == pytest.approx(beta.variance.item(), rel=0.1)


def test_wide_ntkgp_members_sample_the_ntk_posterior():
    x, y = torch.tensor([[-1.0], [-0.6], [0.5], [1.2]]), torch.tensor([0.5, -0.3, 0.8, -0.5])
    everywhere, variances = torch.cat([x, torch.tensor([[-2.5], [0.0], [3.0]])]), {"bias_variance": 0.5}
    likelihood = likelihoods.GaussianLikelihood().requires_grad_(False)
    likelihood.noise = 0.3

    def posterior(kernel):
        joint = kernel(everywhere).to_dense()
        weights = torch.linalg.solve(joint[:4, :4] + 0.3 * torch.eye(4), joint[:4])
        return y @ weights, (joint.diagonal() - (weights * joint[:4]).sum(0)).sqrt()

    ensemble = degp.MLPEnsemble(1, (128,), 1, num_members=400, activation=nn.Tanh)
    model = NTKGPEnsemble(ensemble, prior=WeightPrior(**variances))
    degp.fit(model, likelihood, (x, y), epochs=150, lr=0.02, progress=False, seed=0)
    prediction = degp.predict(model, likelihood, everywhere)
    mean, stddev = posterior(degp.NeuralTangentKernel(1, activation="tanh", **variances))
    assert ((prediction.mean - mean).abs() / stddev).max() < 0.15
    torch.testing.assert_close(prediction.epistemic_variance.sqrt(), stddev, rtol=0.12, atol=0)
    assert (stddev / posterior(degp.NNGPKernel(1, activation="tanh", **variances))[1]).max() > 1.3


def test_anchors_leave_frozen_and_normalisation_parameters_alone():
    ensemble = degp.Ensemble(
        lambda: nn.Sequential(nn.Linear(2, 3).requires_grad_(False), nn.BatchNorm1d(3), nn.Linear(3, 1)), 2
    )
    before = {name: value.clone() for name, value in ensemble.named_parameters()}

    def changed():
        return {name.split(".")[2] for name, value in ensemble.named_parameters() if not value.equal(before[name])}

    AnchoredEnsemble(ensemble, start_at_anchors=False)
    assert changed() == set()
    AnchoredEnsemble(ensemble)
    assert changed() == {"2"}


def test_what_they_cannot_do_is_refused(linear):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(linear.x, linear.y, strict=True)

    with pytest.raises(ValueError, match="not a stream"):
        degp.fit(BootstrapEnsemble(linear.members(2)), linear.likelihood(), DataLoader(Stream(), 4), progress=False)
    with pytest.raises(ValueError, match="batch norm"):
        NTKGPEnsemble(degp.Ensemble(lambda: nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)), 2))
    with pytest.raises(ValueError, match="lazy network"):
        MAP(nn.LazyLinear(1))
