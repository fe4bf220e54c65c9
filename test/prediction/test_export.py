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
    expected = degp.predict(model, likelihood, x)
    found = degp.export(model, likelihood, x).module()(x)
    torch.testing.assert_close(found, (expected.probs, expected.mutual_information))


def test_a_model_can_say_why_it_has_no_export():
    model = small_model()
    model.export_advice = "it reads a database."
    with pytest.raises(TypeError, match=r"DeepEnsembleGP.*it reads a database"):
        degp.export(model, GaussianLikelihood(), X)
