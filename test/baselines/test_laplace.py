import pytest
import scipy.optimize
import torch
from gpytorch import likelihoods
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp.baselines import Laplace


def evidence(linear, variances, noise, y=None):
    covariance = linear.design * variances @ linear.design.T + noise * torch.eye(12)
    normal = torch.distributions.MultivariateNormal(torch.zeros_like(linear.y), covariance)
    return normal.log_prob(linear.y if y is None else y).item()


def test_a_linear_model_has_the_exact_posterior_and_evidence(linear):
    model = Laplace(linear.network(), prior=linear.prior, tune_prior=False)
    linear.check(linear.fit(model), linear.covariance)
    assert model.log_marginal_likelihood == pytest.approx(evidence(linear, linear.variances, linear.noise))


@pytest.mark.parametrize(("curvature", "blocks"), [("diag", (1, 1, 1)), ("kron", (2, 1))])
def test_coarser_curvatures_keep_their_blocks_of_the_precision(linear, curvature, blocks):
    prediction = linear.fit(Laplace(linear.network(), prior=linear.prior, curvature=curvature, tune_prior=False))
    linear.check(prediction, (linear.precision * torch.block_diag(*(torch.ones(n, n) for n in blocks))).inverse())


def test_several_targets_and_a_kl_weight(linear):
    likelihood = likelihoods.MultitaskGaussianLikelihood(2, has_global_noise=False).double().requires_grad_(False)
    likelihood.task_noises = torch.tensor([0.25, 2.0], dtype=torch.float64)
    model = Laplace(linear.network(2), prior=linear.prior, tune_prior=False)
    linear.fit(model, likelihood, torch.stack([linear.y, -linear.y], 1), kl_weight=3.0, epochs=100)
    expected = evidence(linear, linear.variances / 3, 0.25) + evidence(linear, linear.variances / 3, 2.0, -linear.y)
    assert model.log_marginal_likelihood == pytest.approx(expected)


def test_tuning_and_training_again_reach_the_exact_evidence_maximum(linear):
    def loss(logs):
        weight, bias, noise = torch.from_numpy(logs).exp()
        return -evidence(linear, torch.stack([weight / 2, weight / 2, bias]), noise)

    best = scipy.optimize.minimize(loss, [0.0, 0.0, 0.0], method="Nelder-Mead")
    network, prior, likelihood = linear.network(), linear.prior, likelihoods.GaussianLikelihood().double()
    for _ in range(4):
        model = Laplace(network, prior=prior)
        linear.fit(model, likelihood, epochs=100, lr=0.1, likelihood_lr=0)
        prior = model.tuned_prior
    assert model.log_marginal_likelihood == pytest.approx(-best.fun, abs=0.01)
    found = prior.weight_variance, prior.bias_variance, likelihood.noise.item()
    assert found == pytest.approx(torch.from_numpy(best.x).exp().tolist(), rel=0.05)


def test_predictions_use_the_tuned_prior_and_noise(linear):
    model, likelihood = Laplace(linear.network(), prior=linear.prior), likelihoods.GaussianLikelihood().double()
    prediction = linear.fit(model, likelihood, likelihood_lr=0)
    weight, bias, noise = model.tuned_prior.weight_variance, model.tuned_prior.bias_variance, likelihood.noise.item()
    assert noise < 0.5 and bias != pytest.approx(linear.prior.bias_variance, rel=0.1)  # The noise started at 0.69.
    precision = linear.design.T @ linear.design / noise + torch.tensor([2 / weight, 2 / weight, 1 / bias]).diag()
    expected = (linear.test_design @ precision.inverse() * linear.test_design).sum(-1)
    torch.testing.assert_close(prediction.epistemic_variance, expected, rtol=1e-5, atol=0)


def test_a_pretrained_last_layer_has_the_hessian_of_its_tempered_softmax(linear):
    network = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh(), nn.Linear(2, 3)).double()
    before = {name: value.clone() for name, value in network.state_dict().items()}
    labels, likelihood = torch.arange(12) % 3, degp.TemperedSoftmaxLikelihood(3, temperature=0.5).requires_grad_(False)
    model = Laplace(network, prior=linear.prior, last_layer=True, pretrained=True, tune_prior=False)
    linear.fit(model, likelihood, labels, epochs=1)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)

    train, test = (nn.functional.pad(network[:3](x).detach(), (0, 1), value=1.0) for x in (linear.x, linear.x_test))

    def loss(weights):
        misfit = nn.functional.cross_entropy(train @ weights.T / 0.5, labels, reduction="sum")
        return misfit + (weights.square() / linear.variances).sum() / 2

    weights = torch.cat([network[3].weight, network[3].bias.unsqueeze(-1)], 1).detach()
    covariance = torch.autograd.functional.hessian(loss, weights).view(9, 9).inverse().reshape(3, 3, 3, 3)
    root = model.marginals(linear.x_test).root
    torch.testing.assert_close(root @ root.mT, torch.einsum("ni,cidj,nj->ncd", test, covariance, test))


def test_a_convolutional_classifier_can_be_factored():
    network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))
    x, likelihood, model = (
        torch.randn(40, 1, 4, 4),
        degp.TemperedSoftmaxLikelihood(2),
        Laplace(network, curvature="kron"),
    )
    degp.fit(model, likelihood, (x, (x.mean((1, 2, 3)) > 0).long()), epochs=30, lr=0.05, progress=False)
    near, far = (degp.predict(model, likelihood, scale * x).mutual_information.mean() for scale in (1, 20))
    assert 0 < near < far


def test_what_it_cannot_do_is_refused(linear):
    with pytest.raises(ValueError, match="max_curvature_size"):
        Laplace(nn.Linear(1000, 1000, device="meta"), curvature="full")
    with pytest.raises(ValueError, match="Linear or an ungrouped Conv2d"):
        Laplace(nn.Conv1d(1, 1, 1), curvature="kron")
    with pytest.raises(ValueError, match="one of"):
        Laplace(linear.network(), curvature="low rank")
    with pytest.raises(TypeError, match="StudentTLikelihood"):
        linear.fit(Laplace(linear.network()), likelihoods.StudentTLikelihood())
