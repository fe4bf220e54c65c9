"""A trained model as a graph that runs without this package."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.distributions import Distribution

from .._internal.modes import SETTINGS, copy_module, device_of, uncompiled
from .._internal.random import seeded
from ..data import rows as _rows
from ..data.rows import Inputs
from ..likelihoods import as_observation_model
from ..models import as_method
from .classification import ClassificationPrediction, as_prediction, integrate_classes
from .grid import Grid
from .predict import DENSE_SAMPLES, NUM_SAMPLES, by_position, kind_of, mixture_of, predict
from .regression import RegressionPrediction

_CHECKED_ROWS = 4


class Summary(nn.Module):
    """From inputs to (mean, variance) or (probabilities, mutual information), on its own copy of a model."""

    def __init__(self, model: nn.Module, likelihood: Likelihood, example: Inputs) -> None:
        super().__init__()
        self.method = as_method(copy_module(uncompiled(model)))
        self.likelihood = copy_module(likelihood)
        self.eval().requires_grad_(False)
        observations = as_observation_model(self.likelihood)
        with torch.no_grad():
            self.kind = kind_of(observations, by_position(observations, self.method.scaled_marginals(example), Grid()))
        if self.kind == "values":
            self.likelihood.double()

    def forward(self, x: Inputs) -> tuple[Tensor, Tensor]:
        observations, grid = as_observation_model(self.likelihood), Grid()
        marginals = by_position(observations, self.method.scaled_marginals(x), grid)
        dense = grid if grid.batches else None
        if self.kind == "values":
            return _summary(RegressionPrediction.from_mixture(mixture_of(observations, marginals, None), dense))
        classes = integrate_classes(observations, marginals, NUM_SAMPLES if dense is None else DENSE_SAMPLES)
        return _summary(as_prediction(self.kind, *classes, None, dense))


def export(model: nn.Module, likelihood: Likelihood, example: Inputs) -> torch.export.ExportedProgram:
    """Export prediction with `torch.export`, for any number of rows. The graph does not check its inputs.

    The program owns a copy of the weights. It is compared with `predict` on the example, and a model for which
    the two would differ is refused.

    Args:
        model: A trained model.
        likelihood: The one it was trained with.
        example: One or more rows of inputs: a tensor, or a dict or tuple of them. The program takes the same, as
            its one argument.

    Returns:
        A program from inputs to (mean, variance), or for classes to (probabilities, mutual information).
    """
    name = f"{type(uncompiled(model)).__name__} with a {type(likelihood).__name__}"
    if advice := getattr(uncompiled(model), "export_advice", None):
        raise TypeError(f"Cannot export a {name}: {advice}")
    rows = _rows.as_inputs("example inputs", example)
    # Sizes 0 and 1 would be fixed in the graph.
    rows = _rows.move(_rows.take(rows, torch.arange(_CHECKED_ROWS + 1) % _rows.count(rows)), device_of(model))
    # An eager pass raises the usual errors, and keeps traced tensors out of the cache of draws.
    expected = _summary(predict(model, likelihood, rows))
    shapes = _rows.apply(lambda _: {0: torch.export.Dim.DYNAMIC}, rows)  # type: ignore[arg-type, return-value]
    try:
        with torch.no_grad(), _unvalidated(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would be about the tracing of code that is not the user's.
            summary = Summary(model, likelihood, rows)
            program = torch.export.export(summary, (rows,), dynamic_shapes=(shapes,), strict=False)
            with seeded(1):
                found = program.module()(_rows.take(rows, slice(_CHECKED_ROWS)))
    except Exception as error:
        raise TypeError(f"Cannot export a {name}: {str(error).splitlines()[0]} Save its state_dict instead.") from error
    for result, wanted in zip(found, expected, strict=True):
        tolerance = 1e-3 * wanted.abs().max().item() + 1e-6 * (summary.kind != "values")
        if not torch.allclose(result, wanted[:_CHECKED_ROWS], rtol=1e-3, atol=tolerance):
            raise TypeError(
                f"Cannot export a {name}: the graph would differ from predict, as happens when predictions come from "
                "seeded random draws. Save its state_dict instead."
            )
    return program


def _summary(prediction: Any) -> tuple[Tensor, Tensor]:
    if isinstance(prediction, ClassificationPrediction):
        return prediction.probs, prediction.mutual_information
    return prediction.mean, prediction.variance


@contextmanager
def _unvalidated() -> Iterator[None]:
    """A graph cannot branch on whether a distribution's arguments are valid."""
    with SETTINGS:
        before = Distribution._validate_args
        Distribution.set_default_validate_args(False)
        try:
            yield
        finally:
            Distribution.set_default_validate_args(before)
