import gpytorch
import onnxruntime
import pytest
import torch

import gpytorch_degp as degp
from test.helpers import regression_data, small_model

X = regression_data(7)[0]


def fourier_model():
    model = degp.DeepEnsembleGP(degp.FourierEnsemble(X, width=8), gpytorch.kernels.RBFKernel())
    model.variational_strategy.guidance.missing_variance.fill_(0.3)
    return model


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("build", "likelihood", "fields"),
    [
        (fourier_model, gpytorch.likelihoods.GaussianLikelihood(), ("mean", "variance")),
        (lambda: small_model(3), degp.TemperedSoftmaxLikelihood(3), ("probs", "mutual_information")),
    ],
)
def test_onnx_runtime_predicts_any_number_of_rows(build, likelihood, fields, tmp_path):
    model, path = build(), str(tmp_path / "model.onnx")
    torch.onnx.export(degp.export(model, likelihood, X), f=path, input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for rows in (X[:1], torch.randn(20, 2)):
        expected = degp.predict(model, likelihood, rows)
        found = [torch.from_numpy(part) for part in session.run(None, {"x": rows.numpy()})]
        wanted = [getattr(expected, field) for field in fields]
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5, check_dtype=False)
