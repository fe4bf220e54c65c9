import gpytorch
import pytest
import torch
from gpytorch import likelihoods

import gpytorch_degp as degp
from test.helpers import regression_data, small_model

X, Y = regression_data(24)
STOCK = {
    "gaussian": (likelihoods.GaussianLikelihood, 1, Y),
    "fixed noise": (lambda: likelihoods.FixedNoiseGaussianLikelihood(torch.linspace(0.1, 0.2, 24)), 1, Y),
    "multitask": (lambda: likelihoods.MultitaskGaussianLikelihood(2), 2, X),
    "student-t": (likelihoods.StudentTLikelihood, 1, Y),
    "laplace": (likelihoods.LaplaceLikelihood, 1, Y),
    "beta": (likelihoods.BetaLikelihood, 1, Y.sigmoid()),
    "bernoulli": (likelihoods.BernoulliLikelihood, 1, (Y > 0).float()),
    "softmax": (lambda: likelihoods.SoftmaxLikelihood(num_classes=2, mixing_weights=False), 2, (Y > 0).long()),
}


@pytest.mark.parametrize("objective", [gpytorch.mlls.VariationalELBO, gpytorch.mlls.PredictiveLogLikelihood, None])
@pytest.mark.parametrize("name", STOCK)
def test_stock_parts_train(name, objective):
    build, outputs, y = STOCK[name]
    model, likelihood = small_model(outputs), build()
    mll = (
        objective(likelihood, model, 24, beta=0.01)
        if objective
        else degp.FunctionalELBO(likelihood, model, kl_weight=0.01)
    )
    optimizer = torch.optim.Adam(mll.parameters(), 0.03)

    def score():
        noise = likelihood.noise if name == "fixed noise" else None
        return degp.predict(model, likelihood, X, noise=noise).log_prob(y).mean()

    before = score()
    for _ in range(40):
        optimizer.zero_grad()
        (-mll(model(X), y)).backward()
        optimizer.step()
    assert score() > before + 0.05


def test_is_the_papers_objective_and_stock_beta_is_alpha_n_over_b():
    model, likelihood = small_model(), likelihoods.GaussianLikelihood()
    q = model(X)
    fit = -((Y - q.mean) ** 2 + q.variance) / (2 * likelihood.noise) - (2 * torch.pi * likelihood.noise).log() / 2
    expected = (fit.sum() - 0.3 * model.variational_strategy.kl_divergence()) / 24
    torch.testing.assert_close(degp.FunctionalELBO(likelihood, model, kl_weight=0.3)(q, Y), expected)
    torch.testing.assert_close(gpytorch.mlls.VariationalELBO(likelihood, model, 240, beta=3.0)(q, Y), expected)
    torch.testing.assert_close(degp.FunctionalELBO(likelihood, model, kl_weight=0)(q, Y), fit.mean())


@pytest.mark.parametrize("name", ["gaussian", "student-t", "bernoulli"])
def test_column_and_float64_targets_do_not_change_the_loss(name):
    build, _, y = STOCK[name]
    model = small_model()
    mll, q = degp.FunctionalELBO(build(), model), model(X)
    torch.testing.assert_close(mll(q, y.double().unsqueeze(-1)), mll(q, y))


def test_stock_softmax_is_right_when_n_equals_c():
    model = small_model(3, features=3, diagonal_factor=0)
    with torch.no_grad():
        for parameter in model.ensemble.parameters():
            parameter.zero_()
        model.ensemble.layers[0].weight[:, :, :3] = model.ensemble.layers[1].weight[:, :3] = torch.eye(3)
    logits, labels = torch.tensor([[0.0, 9, 0], [0, 0, 9], [9, 0, 0]]), torch.tensor([1, 2, 0])
    likelihood = likelihoods.SoftmaxLikelihood(num_classes=3, mixing_weights=False)
    assert degp.FunctionalELBO(likelihood, model, kl_weight=0)(model(logits), labels) > -0.01
    assert torch.equal(degp.predict(model, likelihood, logits).probs.argmax(-1), labels)


@pytest.mark.parametrize(
    ("likelihood", "outputs", "y", "message"),
    [
        (likelihoods.GaussianLikelihood(), 1, Y[:1], "targets of shape"),
        (likelihoods.GaussianLikelihood(), 1, Y / 0, "finite targets"),
        (likelihoods.GaussianLikelihood(), 2, X, "MultitaskGaussianLikelihood"),
        (likelihoods.MultitaskGaussianLikelihood(2), 2, Y[:, None], "targets of shape"),
        (likelihoods.BernoulliLikelihood(), 1, Y.sign(), "range 0 to 1"),
        (likelihoods.BetaLikelihood(), 1, Y, "between 0 and 1"),
        (likelihoods.FixedNoiseGaussianLikelihood(torch.ones(99)), 1, Y, "noise="),
        (likelihoods.DirichletClassificationLikelihood((Y > 0).long()), 2, Y > 0, "TemperedSoftmax"),
        (degp.TemperedSoftmaxLikelihood(3), 2, Y > 0, "expects 3 output"),
    ],
)
def test_mismatches_name_their_cause(likelihood, outputs, y, message):
    model = small_model(outputs)
    with pytest.raises((ValueError, TypeError), match=message):
        degp.FunctionalELBO(likelihood, model)(model(X), y)


def test_gamma_robust_elbo_in_float64():
    model, likelihood = small_model().double(), likelihoods.GaussianLikelihood().double()
    (-gpytorch.mlls.GammaRobustVariationalELBO(likelihood, model, num_data=24)(model(X), Y.double())).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.variational_parameters())
