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
