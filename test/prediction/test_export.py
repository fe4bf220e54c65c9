"""Each kind of model is exported and saved, and one fresh process without the package runs all the files."""

import subprocess
import sys
from typing import Any, NamedTuple

import pytest
import torch
from gpytorch import kernels
from gpytorch.likelihoods import GaussianLikelihood, SoftmaxLikelihood
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp.data import rows as _rows
from gpytorch_degp.prediction.program import trace
from test.helpers import regression_data, small_model

X, Y = regression_data(64)
QUICK = dict(epochs=1, progress=False)
SIZES = (1, 2, 3, 5, 16, 40)

RUNNER = """
import sys, torch
from pathlib import Path
for path in Path(sys.argv[1]).glob("*.pt2"):
    try:
        program = torch.export.load(path).module()
        results = [program(x) for x in torch.load(path.with_suffix(".in"))]
    except Exception as error:
        results = repr(error)
    torch.save(results, path.with_suffix(".out"))
assert not {"gpytorch_degp", "gpytorch"} & sys.modules.keys()
"""


class Case(NamedTuple):
    """``rows`` are the training rows and the example, and ``other`` has other sizes than theirs."""

    model: nn.Module
    likelihood: Any
    rows: Any = X
    outputs: list[str] | None = None
    other: Any = None


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 2)

    def forward(self, tokens, mask):
        return (self.embedding(tokens) * mask.unsqueeze(-1)).sum(1)


def batch_norm():
    ensemble = degp.Ensemble(lambda: nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), 2)
    model = degp.DeepEnsembleGP(ensemble, degp.NNGPKernel(1), measurement_sampler=degp.DatasetSampler(X, num_points=4))
    model.variational_strategy.variance_scale.fill_(2.0)
    return Case(model, GaussianLikelihood())


def varying_noise():
    return Case(small_model(4, noise_outputs=True), degp.HeteroscedasticLikelihood(2, heavy_tails=True))


def as_many_rows_as_classes():
    return Case(small_model(3), SoftmaxLikelihood(num_classes=3, mixing_weights=False))


def segmentation():
    model = degp.DeepEnsembleGP(degp.Ensemble(lambda: nn.Conv2d(1, 3, 3, padding=1), 2), degp.NNGPKernel(1))
    likelihood = degp.TemperedSoftmaxLikelihood(3, class_dim=1)
    return Case(model, likelihood, torch.randn(40, 1, 4, 5), other=torch.randn(2, 1, 6, 9))


def sequences():
    def texts(*shape):
        return {"tokens": torch.randint(50, shape), "mask": torch.randint(2, shape)}

    model = degp.DeepEnsembleGP(degp.Ensemble(Tokens, 2), degp.NNGPKernel(1))
    return Case(model, degp.TemperedSoftmaxLikelihood(2), texts(40, 10), ["entropy", "probs"], texts(8, 17))


def linear_kernel():
    """It has a shortcut for as many rows as there are inducing points, which here are a view of other rows."""
    points = torch.cat([torch.rand(5, 2), X])[:5]
    model = small_model(kernel=kernels.LinearKernel() + kernels.RBFKernel(), extra=0, inducing_points=points)
    return Case(model, GaussianLikelihood())


def conditioned():
    model = small_model(kernel=kernels.RBFKernel(), extra=0, inducing_points=torch.rand(8, 2)).eval()
    return Case(model.get_fantasy_model(torch.rand(3, 2), torch.randn(3), noise=0.1), GaussianLikelihood())


def new_networks():
    def network():
        return nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))

    data = torch.rand(250, 1, 4, 4), torch.arange(250) % 2
    pair = degp.from_networks(network, data, num_members=2, verbose=False)
    degp.fit(*pair, data, **QUICK)
    return Case(*pair, data[0], ["probs", "familiarity"])


def pretrained():
    network, data = nn.Sequential(nn.Linear(2, 40), nn.ReLU(), nn.Linear(40, 9)), (X, (Y > 0).long())
    pair = degp.from_networks(network, data, num_outputs=2, verbose=False)
    degp.fit(*pair, data, **QUICK)
    return Case(*pair)


CASES = [batch_norm, varying_noise, as_many_rows_as_classes, segmentation, sequences, linear_kernel, conditioned]
CASES += [new_networks, pretrained]


def inputs_of(case):
    inputs = [_rows.apply(torch.clone, _rows.take(case.rows, slice(size))) for size in SIZES]
    return inputs if case.other is None else [*inputs, case.other]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("programs"), {}
    for build in CASES:
        torch.manual_seed(0)
        case, path = build(), folder / f"{build.__name__}.pt2"
        torch.export.save(degp.export(case.model, case.likelihood, case.rows, outputs=case.outputs), path)
        torch.save(inputs_of(case), path.with_suffix(".in"))
        cases[build] = case, path
    subprocess.run([sys.executable, "-c", RUNNER, folder], check=True, timeout=600)
    return cases


@pytest.mark.parametrize("build", CASES)
def test_a_saved_program_predicts_any_number_of_rows_in_a_fresh_process(build, exported):
    case, path = exported[build]
    results = torch.load(path.with_suffix(".out"))
    assert not isinstance(results, str), results
    for x, found in zip(inputs_of(case), results, strict=True):
        prediction = degp.predict(case.model, case.likelihood, x)
        if case.outputs is not None:
            expected = {name: getattr(prediction, name) for name in case.outputs}
        elif isinstance(prediction, degp.ClassificationPrediction):
            expected = prediction.probs, prediction.mutual_information
        else:
            expected = prediction.mean, prediction.variance
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("build", CASES)
def test_a_file_holds_no_row_of_the_example_or_the_training_data(build, exported):
    case, path = exported[build]
    content = path.read_bytes()
    for dtype in (_rows.first(case.rows).dtype, torch.float64):
        assert not any(row.to(dtype).numpy().tobytes() in content for row in _rows.first(case.rows))


def test_the_outputs_keep_their_names(exported):
    assert torch.export.load(exported[sequences][1]).graph_signature.user_outputs == ("entropy", "probs")


def test_a_program_owns_its_weights():
    model, likelihood = small_model(), GaussianLikelihood()
    program, expected = degp.export(model, likelihood, X).module(), degp.predict(model, likelihood, X)
    for parameter in (*model.parameters(), *likelihood.parameters()):
        parameter.data.add_(1)
    torch.testing.assert_close(program(X), (expected.mean, expected.variance))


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


def test_a_graph_keeps_only_the_work_that_depends_on_the_rows():
    class Wasteful(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(2))

        def forward(self, x):
            total = self.weight.exp().cumsum(0)
            total[:1].add_(x.sum())  # It must start afresh in every call.
            return x.float().unsqueeze(0).flatten(0, 1) * self.weight.sin().square() + total

    module = Wasteful().requires_grad_(False)
    program = trace(module, [X[:5]], ["result"])
    operations = " ".join(str(node.target) for node in program.graph.nodes)
    assert not any(name in operations for name in ("aten.sin", "aten.square", "aten.unsqueeze", "aten.to."))
    run = program.module()
    for rows in (X[:3], X[:9]):
        torch.testing.assert_close(run(rows), module(rows))
