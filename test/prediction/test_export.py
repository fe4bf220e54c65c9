import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn

import gpytorch_degp as degp
from test.helpers import regression_data, small_model

X = regression_data(7)[0]


def batch_norm_model():
    ensemble = degp.Ensemble(lambda: nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), 2)
    return degp.DeepEnsembleGP(ensemble, degp.NNGPKernel(1))


@pytest.mark.parametrize(
    ("build", "likelihood", "fields"),
    [
        (batch_norm_model, GaussianLikelihood(), ("mean", "variance")),
        (
            lambda: small_model(4, noise_outputs=True),
            degp.HeteroscedasticLikelihood(2, heavy_tails=True),
            ("mean", "variance"),
        ),
        (lambda: small_model(3), degp.TemperedSoftmaxLikelihood(3), ("probs", "mutual_information")),
    ],
)
def test_a_saved_program_predicts_any_number_of_rows(build, likelihood, fields, tmp_path):
    model = build()
    model.variational_strategy.variance_scale.fill_(2.0)
    torch.export.save(degp.export(model, likelihood, X[:1]), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2").module()
    for rows in (X, X[:1]):
        expected = degp.predict(model, likelihood, rows)
        torch.testing.assert_close(program(rows), tuple(getattr(expected, field) for field in fields))


def test_a_program_owns_its_weights():
    model, likelihood = small_model(), GaussianLikelihood()
    program, expected = degp.export(model, likelihood, X).module(), degp.predict(model, likelihood, X)
    for parameter in (*model.parameters(), *likelihood.parameters()):
        parameter.data.add_(1)
    torch.testing.assert_close(program(X), (expected.mean, expected.variance))


def test_a_segmentation_network_exports_its_maps():
    model = degp.DeepEnsembleGP(degp.Ensemble(lambda: nn.Conv2d(1, 3, 3, padding=1), 3), degp.NNGPKernel(1))
    likelihood, x = degp.TemperedSoftmaxLikelihood(3, class_dim=1), torch.randn(7, 1, 4, 5)
    program = degp.export(model, likelihood, x).module()
    for images in (x, torch.randn(2, 1, 6, 9)):
        expected = degp.predict(model, likelihood, images)
        torch.testing.assert_close(program(images), (expected.probs, expected.mutual_information))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 2)

    def forward(self, tokens, mask):
        return (self.embedding(tokens) * mask.unsqueeze(-1)).sum(1)


def test_named_outputs_of_sequences_of_any_length_survive_saving(tmp_path):
    def texts(*shape):
        return {"tokens": torch.randint(50, shape), "mask": torch.randint(2, shape)}

    pair = degp.DeepEnsembleGP(degp.Ensemble(Tokens, 3), degp.NNGPKernel(1)), degp.TemperedSoftmaxLikelihood(2)
    torch.export.save(degp.export(*pair, texts(3, 10), outputs=["entropy", "probs"]), tmp_path / "model.pt2")
    program, longer = torch.export.load(tmp_path / "model.pt2"), texts(8, 17)
    expected = degp.predict(*pair, longer)
    torch.testing.assert_close(program.module()(longer), {"entropy": expected.entropy, "probs": expected.probs})
    assert program.graph_signature.user_outputs == ("entropy", "probs")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["probs"]}, r"outputs from \['mean'.* got \['probs'\]"),
        ({"outputs": "mean"}, "list of distinct names"),
        ({"outputs": []}, "list of distinct names"),
        ({"outputs": ["lower"], "level": 95}, "level"),
    ],
)
def test_bad_outputs_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        degp.export(small_model(), GaussianLikelihood(), X, **options)


def test_a_method_can_say_why_it_has_no_export():
    class Remote(degp.Method):
        export_advice = "it reads a database."

    with pytest.raises(TypeError, match=r"Remote.*it reads a database"):
        degp.export(Remote(), GaussianLikelihood(), X)
