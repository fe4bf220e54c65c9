"""Inputs of several tensors, tokens of varying length, and dense outputs."""

from collections import UserDict
from copy import deepcopy

import gpytorch
import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from test.helpers import assert_same_state, regression_data, small_model

X, Y = regression_data(40, features=3)
LEFT, RIGHT = X[:, :1], X[:, 1:]


class Joining(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)

    def forward(self, left, right=None):
        return super().forward(left if right is None else torch.cat([left, right], 1))


def joining_model(**options):
    torch.manual_seed(0)
    return degp.DeepEnsembleGP(degp.Ensemble(Joining, 3), degp.NNGPKernel(1), **options)


def fit(model, data, likelihood=None, **options):
    likelihood = likelihood or GaussianLikelihood()
    degp.fit(model, likelihood, data, **{"epochs": 2, "progress": False, "seed": 0, "kl_weight": 0.1, **options})
    return model, likelihood


FORMS = {
    "tuple": ((LEFT, RIGHT), Y),
    "flat tuple": (LEFT, RIGHT, Y),
    "dict": ({"left": LEFT, "right": RIGHT}, Y),
    "mapping": (UserDict(left=LEFT, right=RIGHT), Y),
    "dict with labels": {"left": LEFT, "right": RIGHT, "labels": Y},
    "tensor data set": TensorDataset(LEFT, RIGHT, Y),
    "data set of dicts": torch.utils.data.StackDataset(left=LEFT, right=RIGHT, labels=Y),
}


@pytest.mark.parametrize("form", FORMS)
def test_several_tensors_train_as_their_join_does(form):
    expected = fit(joining_model(), (X, Y))
    found = fit(joining_model(), FORMS[form])
    inputs = FORMS[form] if "data set" in form else {"left": LEFT, "right": RIGHT}
    torch.testing.assert_close(degp.predict(*found, inputs).variance, degp.predict(*expected, X).variance)


def test_every_way_to_call_gives_the_same_posterior_and_prior():
    model = joining_model().eval()
    calls = [((LEFT, RIGHT), {}), (((LEFT, RIGHT),), {}), ((LEFT,), {"right": RIGHT})]
    calls += [((), {"left": LEFT, "right": RIGHT}), (({"left": LEFT, "right": RIGHT},), {})]
    for arguments, keywords in calls:
        for prior in ({}, {"prior": True}) if len(arguments) < 2 else ({},):
            found = model(*arguments, **prior, **keywords)
            torch.testing.assert_close(found.covariance_matrix, model(X, **prior).covariance_matrix)


def test_a_keyword_of_the_priors_reaches_only_the_prior():
    class Scaled(gpytorch.models.ApproximateGP):
        def __init__(self):
            super().__init__(degp.EnsembleVariationalStrategy(self, degp.Ensemble(Joining, 3), prior_jitter=0.0))

        def forward(self, x, scale=1.0):
            return gpytorch.distributions.MultivariateNormal(x.sum(-1), scale * torch.eye(len(x)).to(x))

    model = Scaled()
    model(LEFT, right=RIGHT, scale=4.0)
    prior = model.variational_strategy.prior_distribution
    torch.testing.assert_close((prior.mean, prior.variance), (X.sum(-1), torch.full((40,), 4.0)))


def test_the_hook_says_what_the_prior_reads():
    model = joining_model(prior_inputs=lambda left, right: 2 * right)
    expected = model.covar_module(2 * RIGHT).to_dense()
    torch.testing.assert_close(model(LEFT, right=RIGHT, prior=True).covariance_matrix, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: joining_model()({"left": LEFT, "right": RIGHT[:5]}), "same number of rows"),
        (lambda: joining_model()(LEFT, rihgt=RIGHT), "rihgt"),
        (lambda: joining_model().eval()(X, temperature=2.0), "temperature"),
        (lambda: small_model(features=3)(X, mask=X), "mask"),
        (lambda: fit(small_model(features=3), TensorDataset(X, Y, Y.abs())), "sample_weight"),
        (lambda: joining_model(prior_inputs=lambda x: x[:2])(X, prior=True), "prior_inputs"),
        (lambda: small_model(3, features=3)(X, task_indices=torch.full((40,), 3)), "task_indices"),
    ],
)
def test_inputs_that_cannot_be_used_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


class Pooling(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.embedding, self.output = nn.Embedding(20, 6), nn.Linear(6, outputs)

    def forward(self, input_ids, attention_mask):
        mask = attention_mask.unsqueeze(-1)
        return self.output((self.embedding(input_ids) * mask).sum(1) / mask.sum(1))


def pad(items):
    ids = nn.utils.rnn.pad_sequence([tokens for tokens, _ in items], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.stack([y for _, y in items])}


def test_batches_of_different_lengths_train_and_padding_changes_no_prediction():
    labels = torch.arange(64) % 2
    texts = [(torch.randint(1, 10, (2 + row % 7,)) + 10 * label, label) for row, label in enumerate(labels)]
    extra = {"input_ids": torch.randint(1, 20, (3, 11)), "attention_mask": torch.ones(3, 11, dtype=torch.long)}
    model = degp.DeepEnsembleGP(
        degp.Ensemble(lambda: Pooling(2), 3),
        degp.NNGPKernel(1),
        prior_inputs=Pooling(4).requires_grad_(False),
        measurement_sampler=lambda _: extra,
    )
    loader = DataLoader(texts, 5, shuffle=True, collate_fn=pad)
    pair = fit(model, loader, degp.TemperedSoftmaxLikelihood(2), epochs=8, kl_weight=1e-3, lr=0.05, calibrate=True)
    alone, padded = (degp.predict(*pair, DataLoader(texts, size, collate_fn=pad)).probs for size in (1, 64))
    torch.testing.assert_close(alone, padded)
    assert (padded.argmax(-1) == labels).all()


def test_integers_reach_a_feature_network_as_integers():
    def network(outputs):
        return nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(12, outputs))

    tokens, features = torch.randint(9, (6, 3)), network(5)
    model = degp.DeepEnsembleGP(degp.Ensemble(lambda: network(1), 3), degp.FeatureKernel(degp.NNGPKernel(1), features))
    model(tokens)
    expected = degp.NNGPKernel(1)(features(tokens)).to_dense()
    torch.testing.assert_close(
        model.variational_strategy.prior_distribution.covariance_matrix, expected, rtol=1e-3, atol=0
    )


def test_task_indices_pick_each_rows_output_in_fit_too():
    model, tasks, rows = small_model(3, features=3, extra=0).eval(), torch.arange(40) % 3, torch.arange(40)
    whole, picked = model(X), model(X, task_indices=tasks)
    flat = 3 * rows + tasks
    torch.testing.assert_close(picked.covariance_matrix, whole.covariance_matrix[flat][:, flat])
    inputs = {"x": X, "task_indices": tasks}
    pair = fit(model, (inputs, tasks - 1.0), epochs=60, kl_weight=0.001, lr=0.05)
    assert (degp.predict(*pair, inputs).mean - (tasks - 1)).abs().mean() < 0.2


def test_the_kl_of_dense_outputs_is_the_sum_over_positions():
    members = degp.Ensemble(lambda: nn.Conv2d(1, 3, 1), 4).double()
    model, images = degp.DeepEnsembleGP(members, degp.NNGPKernel(1)).double(), torch.randn(5, 1, 2, 4).double()
    q = model(images)
    assert q.mean.shape == (5, 3, 2, 4)
    covariance, kernel = q.lazy_covariance_matrix.to_dense(), model.covar_module(images.flatten(1)).to_dense()
    kernel = torch.kron(kernel + 1e-4 * kernel.diagonal().mean() * torch.eye(5), torch.eye(3))
    prior, expected = torch.distributions.MultivariateNormal(torch.zeros(15).double(), kernel), 0
    for index in torch.arange(120).view(15, 8).T:
        own = torch.distributions.MultivariateNormal(q.mean.flatten()[index], covariance[index][:, index])
        expected += torch.distributions.kl_divergence(own, prior)
    torch.testing.assert_close(model.variational_strategy.kl_divergence(), expected)


def test_the_sampled_kl_of_a_large_image_is_unbiased_and_bounded(monkeypatch):
    model = degp.DeepEnsembleGP(degp.Ensemble(lambda: nn.Conv2d(1, 3, 1), 4), degp.NNGPKernel(1))
    images, strategy = torch.randn(4, 1, 12, 12), model.variational_strategy
    estimates = torch.stack([(model(images), strategy.kl_divergence())[1] for _ in range(60)]).detach()
    monkeypatch.setattr("gpytorch_degp.variational.measurement.KL_POSITIONS", 144)
    assert 0 < (estimates.mean() - strategy.kl_divergence()).abs() < 4 * estimates.std() / 60**0.5


def test_a_models_own_call_is_used_in_prediction_too():
    class Shifted(degp.DeepEnsembleGP):
        def __call__(self, x, **options):
            return super().__call__(x - 3, **options)

    model = Shifted(degp.MLPEnsemble(3, (4,), 1, num_members=3), degp.NNGPKernel(1)).eval()
    torch.testing.assert_close(degp.predict(model, GaussianLikelihood(), X).mean, model(X).mean.detach())


def test_a_compiled_model_is_trained_in_place():
    model = small_model(features=3)
    expected, _ = fit(deepcopy(model), (X, Y))
    compiled, likelihood = fit(torch.compile(model, backend="eager"), (X, Y))
    assert_same_state(model, expected)
    assert torch.equal(degp.predict(compiled, likelihood, X).mean, degp.predict(model, likelihood, X).mean)
