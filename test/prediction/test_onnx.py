"""Exported programs under ONNX Runtime."""

import gpytorch
import onnxruntime
import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn

import gpytorch_degp as degp
from test.helpers import regression_data, small_model

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
X, Y = regression_data(7)


def session_of(program, folder):
    torch.onnx.export(program, f=str(folder / "model.onnx"), verbose=False)
    return onnxruntime.InferenceSession(str(folder / "model.onnx"), providers=["CPUExecutionProvider"])


def assert_predicts(session, model, likelihood, fields, *inputs):
    for rows in inputs:
        expected = degp.predict(model, likelihood, rows)
        found = [torch.from_numpy(part) for part in session.run(fields, {"x": rows.numpy()})]
        wanted = [getattr(expected, field) for field in fields]
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5, check_dtype=False)


def fourier_model():
    model = degp.DeepEnsembleGP(degp.FourierEnsemble(X, width=8), gpytorch.kernels.RBFKernel())
    model.variational_strategy.guidance.missing_variance.fill_(0.3)
    return model


@pytest.mark.parametrize(
    ("build", "likelihood", "fields"),
    [
        (fourier_model, GaussianLikelihood(), ["mean", "variance"]),
        (lambda: small_model(3), degp.TemperedSoftmaxLikelihood(3), ["probs", "mutual_information"]),
    ],
)
def test_onnx_runtime_predicts_any_number_of_rows_by_name(build, likelihood, fields, tmp_path):
    model = build()
    session = session_of(degp.export(model, likelihood, X), tmp_path)
    assert_predicts(session, model, likelihood, fields, X[:1], torch.randn(20, 2))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = nn.GRU(2, 1, batch_first=True)

    def forward(self, x):
        return self.steps(x)[0][:, -1]


@pytest.mark.skipif(torch.__version__ < "2.10", reason="PyTorch unrolls recurrent layers.")
def test_a_recurrent_network_takes_any_length(tmp_path):
    pair = degp.DeepEnsembleGP(degp.Ensemble(Recurrent, 2), degp.NNGPKernel(1)), GaussianLikelihood()
    session = session_of(degp.export(*pair, torch.randn(3, 4, 2)), tmp_path)
    assert_predicts(session, *pair, ["mean", "variance"], torch.randn(1, 11, 2), torch.randn(6, 1, 2))
