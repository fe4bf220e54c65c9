"""Exported programs under ONNX Runtime."""

import gpytorch
import numpy as np
import onnxruntime
import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp.sklearn import DEGPRegressor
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


def test_a_conditioned_model_gives_an_interval_and_familiarity_and_holds_no_rows(tmp_path):
    x, y = regression_data(40)
    pair = small_model(kernel=gpytorch.kernels.MaternKernel(), extra=0, inducing_points=5), GaussianLikelihood()
    degp.fit(*pair, (x, y), epochs=2, progress=False)
    pair = pair[0].get_fantasy_model(torch.randn(2, 2), torch.randn(2), noise=0.1), pair[1]
    session = session_of(degp.export(*pair, x, outputs=["upper", "familiarity"], level=0.8), tmp_path)
    content = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert not any(row.numpy().tobytes() in content for row in (*x, *x.double()))
    expected = degp.predict(*pair, 3 * X)
    found = [torch.from_numpy(part) for part in session.run(["upper", "familiarity"], {"x": 3 * X.numpy()})]
    wanted = [expected.interval(0.8)[1], expected.familiarity]
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5, check_dtype=False)


def test_an_estimator_of_a_skewed_amount_runs_in_float64(tmp_path):
    x, y = (part.double().numpy() for part in regression_data(40))
    regressor = DEGPRegressor(epochs=1, kl_weight=0.1, random_state=0).fit(np.exp(3 * x), np.exp(3 * y))
    mean, deviation = session_of(regressor.export(x, outputs=["mean", "stddev"]), tmp_path).run(None, {"x": np.exp(x)})
    np.testing.assert_allclose([mean, deviation], regressor.predict(np.exp(x), return_std=True), rtol=1e-5)
