"""A trained model as a graph that runs without this package."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .._internal.modes import copy_module, device_of, uncompiled
from .._internal.random import seeded
from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions import Marginals
from ..likelihoods import as_observation_model
from ..models import as_method
from .classification import as_prediction, integrate_classes
from .familiar import Judge
from .grid import Grid
from .portable import PortableOperations
from .predict import DENSE_SAMPLES, NUM_SAMPLES, by_position, kind_of, mixture_of, predict
from .program import EXAMPLE_ROWS, Outputs, trace
from .regression import RegressionPrediction


class Summary(nn.Module):
    """From inputs to some parts of their prediction, on its own copy of a model."""

    def __init__(self, model: nn.Module, likelihood: Likelihood, example: Inputs, outputs: Outputs | None = None):
        super().__init__()
        self.method = as_method(copy_module(uncompiled(model)))
        self.likelihood, self.outputs = copy_module(likelihood), Outputs() if outputs is None else outputs
        self.eval().requires_grad_(False)
        observations = as_observation_model(self.likelihood)
        with torch.no_grad():
            self.kind = kind_of(observations, by_position(observations, self.method.scaled_marginals(example), Grid()))
        if self.kind == "values":
            self.likelihood.double()
        self.judge = Judge(self.method.record.ordinary_rows) if "familiarity" in self.outputs else None

    def forward(self, x: Inputs, exposure: Tensor | None = None) -> Any:
        with PortableOperations():
            marginals = self.method.scaled_marginals(x)
            others = {} if self.judge is None else {"familiarity": self.judge.read(self.method, x, marginals)}
            prediction = self._prediction(marginals)
            return self.outputs.read(prediction if exposure is None else prediction.with_exposure(exposure), **others)

    def _prediction(self, marginals: Marginals) -> Any:
        observations, grid = as_observation_model(self.likelihood), Grid()
        marginals = by_position(observations, marginals, grid)
        dense = grid if grid.batches else None
        if self.kind == "values":
            return RegressionPrediction.from_mixture(mixture_of(observations, marginals, None), dense)
        classes = integrate_classes(observations, marginals, NUM_SAMPLES if dense is None else DENSE_SAMPLES)
        return as_prediction(self.kind, *classes, None, dense)


def export(
    model: nn.Module,
    likelihood: Likelihood,
    example: Inputs,
    *,
    outputs: Sequence[str] | None = None,
    level: float = 0.95,
) -> torch.export.ExportedProgram:
    """Export prediction with `torch.export`. The graph does not check its inputs' values.

    The program takes any number of rows, and any length or image size that the members do. It owns a copy of the
    weights. It is compared with `predict` on the example, and a model for which the two would differ is refused.

    Args:
        model: A trained model.
        likelihood: The one it was trained with.
        example: One or more rows of inputs: a tensor, or a dict or tuple of them. The program takes the same, as
            its one argument. After a fit with exposures, each row's is its second.
        outputs: Names of a prediction's tensors, such as ``"probs"``, ``"stddev"`` or ``"familiarity"``, and
            ``"lower"`` and ``"upper"`` for its interval. The program then returns a dict of them.
        level: The probability that the interval holds.

    Returns:
        A program from inputs to those outputs. By default they are the pair (mean, variance), or for classes
        (probs, mutual_information). The graph's outputs have these names too, and keep them in ONNX.

    Example:
        >>> model = degp.DeepEnsembleGP(degp.MLPEnsemble(2, (8,), 1, num_members=4), degp.NNGPKernel(1))
        >>> likelihood = gpytorch.likelihoods.GaussianLikelihood()
        >>> program = export(model, likelihood, torch.randn(3, 2), outputs=["mean", "stddev"])
        >>> program.module()(torch.randn(100, 2))["stddev"].shape
        torch.Size([100])
    """
    name, chosen = f"{type(uncompiled(model)).__name__} with a {type(likelihood).__name__}", Outputs(outputs, level)
    if advice := getattr(uncompiled(model), "export_advice", None):
        raise TypeError(f"Cannot export a {name}: {advice}")
    rows = _rows.as_inputs("example inputs", example)
    rows = _rows.move(_rows.take(rows, torch.arange(EXAMPLE_ROWS) % _rows.count(rows)), device_of(model))
    # An eager pass raises the usual errors, and keeps traced tensors out of the cache of draws.
    exposure = [torch.ones(EXAMPLE_ROWS, device=device_of(model))] if getattr(likelihood, "has_exposure", False) else []
    prediction = predict(model, likelihood, rows, exposure=exposure[0] if exposure else None)
    expected = tree_leaves(chosen.read(prediction))
    try:
        summary = Summary(model, likelihood, rows, chosen)
        program = trace(summary, (rows, *exposure), chosen.names_for(prediction), free_sizes=True)
        with torch.no_grad(), seeded(1):
            found = tree_leaves(program.module()(_rows.take(rows, slice(-1)), *(part[:-1] for part in exposure)))
    except Exception as error:
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise TypeError(f"Cannot export a {name}: {cause} Save its state_dict instead.") from error
    for result, wanted in zip(found, expected, strict=True):
        tolerance = 1e-3 * wanted.abs().max().item() + 1e-6 * (summary.kind != "values")
        if not torch.allclose(result, wanted[:-1], rtol=1e-3, atol=tolerance):
            raise TypeError(
                f"Cannot export a {name}: the graph would differ from predict, as happens when predictions come from "
                "seeded random draws. Save its state_dict instead."
            )
    return program
