import pickle

import gpytorch
import pytest
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal

import gpytorch_degp as degp


class Exact(gpytorch.models.ExactGP):
    def __init__(self, x, y, likelihood=None):
        super().__init__(x, y, likelihood or gpytorch.likelihoods.GaussianLikelihood())
        self.covar_module = degp.NNGPKernel(2, learn_variances=True)

    def forward(self, x):
        return MultivariateNormal(x.new_zeros(len(x)), self.covar_module(x))


class TwoOutputs(Exact):
    def forward(self, x):
        return MultitaskMultivariateNormal(
            x.new_zeros(len(x), 2), degp.IndependentOutputKernel(self.covar_module, 2)(x)
        )


class Classes(Exact):
    def __init__(self, x, y, likelihood):
        super().__init__(x, y, likelihood)
        self.covar_module = degp.NNGPKernel(2, learn_variances=True, batch_shape=torch.Size([likelihood.num_classes]))

    def forward(self, x):
        return MultivariateNormal(x.new_zeros(self.likelihood.num_classes, len(x)), self.covar_module(x))


def problem(num_rows=20):
    x = torch.randn(num_rows, 2, dtype=torch.float64)
    return x, x[:, 0].sin() + 0.1 * torch.randn_like(x[:, 0])


def fit(model, data=None, **options):
    data = data or (model.train_inputs[0], model.train_targets)
    return degp.fit(model, model.likelihood, data, **{"epochs": 1, "batch_size": 1000, "progress": False, **options})


@torch.no_grad()
def dense_solve(model, y, x_test):
    """The posterior mean and variance, and the log marginal likelihood per row."""
    n, joint = len(y), model.covar_module(torch.cat([model.train_inputs[0], x_test])).to_dense()
    covariance = joint[:n, :n] + model.likelihood.noise * torch.eye(n)
    weights = torch.linalg.solve(covariance, joint[:n, n:])
    evidence = torch.distributions.MultivariateNormal(torch.zeros_like(y), covariance).log_prob(y) / n
    return y @ weights, joint.diagonal()[n:] - (weights * joint[:n, n:]).sum(0), evidence.item()


@pytest.mark.parametrize("num_rows", [20, 850])  # GPyTorch's own defaults turn approximate above 800.
def test_fit_and_predict_match_a_dense_solve(num_rows):
    (x, y), x_test = problem(num_rows), problem(5)[0]
    model = Exact(x, y).double()
    evidence = dense_solve(model, y, x_test)[2]
    assert fit(model).loss[0] == pytest.approx(-evidence)
    prediction = degp.predict(model, model.likelihood, x_test)
    torch.testing.assert_close((prediction.mean, prediction.epistemic_variance), dense_solve(model, y, x_test)[:2])
    torch.testing.assert_close(prediction.aleatoric_variance, model.likelihood.noise.detach().expand(5))


def test_two_outputs_with_nothing_to_learn():
    (x, y), x_test = problem(), problem(5)[0]
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(2, has_task_noise=False)
    model = TwoOutputs(x, torch.stack([y, -y], 1), likelihood).double().requires_grad_(False)
    mean, variance, evidence = dense_solve(model, y, x_test)
    assert fit(model, epochs=2).loss == pytest.approx([-2 * evidence] * 2)
    prediction = degp.predict(model, likelihood, x_test)
    torch.testing.assert_close(prediction.mean, torch.stack([mean, -mean], 1))
    torch.testing.assert_close(prediction.epistemic_variance, torch.stack([variance] * 2, 1))


def classifier(x, labels):
    dirichlet = gpytorch.likelihoods.DirichletClassificationLikelihood(labels, dtype=torch.float64)
    return Classes(x, dirichlet.transformed_targets, dirichlet).double()


def test_classes_are_the_softmax_of_a_dense_solve_for_each():
    (x, y), x_test = problem(), problem(5)[0]
    labels, softmax = (y > -0.4).long() + (y > 0.4), degp.TemperedSoftmaxLikelihood(3)
    model = classifier(x, labels)
    history = degp.fit(model, softmax, (x, labels), epochs=5, lr=0.1, progress=False)
    assert history.loss[-1] < history.loss[0]
    with torch.no_grad():
        joint, targets = model.covar_module(torch.cat([x, x_test])).to_dense(), model.train_targets
        covariances = joint[:, :20, :20] + model.likelihood.noise.diag_embed()
    weights = torch.linalg.solve(covariances, joint[:, :20, 20:])
    mean = (targets[..., None] * weights).sum(1)
    variance = joint.diagonal(0, 1, 2)[:, 20:] - (weights * joint[:, :20, 20:]).sum(1)
    samples = (mean.T + variance.T.sqrt() * torch.randn(100_000, 5, 3)).softmax(-1)
    prediction = degp.predict(model, softmax, x_test)
    torch.testing.assert_close(prediction.probs, samples.mean(0), rtol=0, atol=0.005)
    torch.testing.assert_close(
        prediction.mutual_information, degp.metrics.mutual_information(samples), rtol=0, atol=0.005
    )
    evidence = torch.distributions.MultivariateNormal(torch.zeros_like(targets), covariances).log_prob(targets)
    history = degp.fit(model, softmax, (x, labels), epochs=1, progress=False)
    assert history.loss[0] == pytest.approx(-evidence.sum().item() / 20)


def test_a_misbuilt_classifier_is_refused():
    x, labels, softmax = problem()[0], torch.arange(20) % 2, degp.TemperedSoftmaxLikelihood(2)
    model = classifier(x, labels)
    for wrong in (degp.TemperedSoftmaxLikelihood(3), model.likelihood):
        with pytest.raises(ValueError, match=r"TemperedSoftmaxLikelihood\(2\)"):
            degp.fit(model, wrong, (x, labels), progress=False)
    with pytest.raises(ValueError, match="transformed_targets"):
        degp.fit(Classes(x, labels, model.likelihood), softmax, (x, labels), progress=False)
    with pytest.raises(ValueError, match="a prior for each of 2 classes"):
        degp.predict(Exact(x, model.train_targets, model.likelihood), softmax, x)
    with pytest.raises(ValueError, match="DirichletClassificationLikelihood"):
        degp.fit(Exact(x, labels), softmax, (x, labels), progress=False)
    with pytest.raises(ValueError, match=r"2\.0 GB"):
        degp.predict(classifier(torch.zeros(5000, 2), torch.arange(5000) % 10), softmax, x)


def test_a_trained_model_survives_saving(tmp_path):
    x, y = problem()
    model, loaded, resumed = (Exact(x, y).double() for _ in range(3))
    untrained = degp.predict(model, model.likelihood, x).log_prob(y)
    for each in (model, resumed):
        fit(each, epochs=5, checkpoint=tmp_path / "run.pt", validation=(x + 1, y), calibrate=False)
    expected = degp.predict(model, model.likelihood, x).log_prob(y)
    assert expected.mean() > untrained.mean()
    loaded.load_state_dict(model.state_dict())
    for other in (loaded, resumed, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(degp.predict(other, other.likelihood, x).log_prob(y), expected)


def test_a_million_rows_are_refused_before_any_matrix_is_built():
    x = torch.zeros(10**6, 1)
    model = Exact(x, x[:, 0])
    for call in (lambda: fit(model), lambda: degp.predict(model, model.likelihood, x[:1])):
        with pytest.raises(ValueError, match=r"8,000\.0 GB"):
            call()


def test_misuse_is_refused():
    x, y = problem(40)
    model = Exact(x, y).double()
    for options in ({"data": (x, y + 1)}, {"validation": 0.2, "calibrate": False}):
        with pytest.raises(ValueError, match="rows that the ExactGP was built with"):
            fit(model, **options)
    with pytest.raises(ValueError, match="cannot be calibrated"):
        degp.calibrate(model, model.likelihood, x, y)
    with pytest.raises(ValueError, match="no kl_weight"):
        fit(model, kl_weight=0.1)
    with pytest.raises(ValueError, match="own likelihood"):
        degp.fit(model, gpytorch.likelihoods.GaussianLikelihood(), (x, y), progress=False)
    with pytest.raises(ValueError, match=r"targets of shape \(40,\)"):
        fit(Exact(x, y[:, None]).double())
    with pytest.raises(ValueError, match="with training data"):
        degp.predict(Exact(None, None), model.likelihood, x)
