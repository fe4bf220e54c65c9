"""A trained model as a graph that runs without this package."""

from collections.abc import Callable, Sequence
from itertools import chain, count
from typing import Any, cast

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._internal.modes import copy_module, device_of, uncompiled, without_autocast
from .._internal.random import seeded
from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions import Marginals
from ..likelihoods import as_observation_model
from ..models import as_method
from .portable import PortableOperations
from .predict import from_marginals, is_kept
from .program import Outputs, trace
from .readings import RowScores
from .regression import RegressionPrediction

OwnFamiliarity = Callable[[Any, Any], Tensor]
"""From a method and its inputs to their familiarity, for a method that keeps none in its record."""


class Summary(nn.Module):
    """From inputs to some parts of their prediction, on its own copy of a model. This is what gets traced.

    Attributes:
        expected: The example's prediction, made as `predict` does.
    """

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood,
        example: Inputs,
        outputs: Outputs,
        familiarity: OwnFamiliarity | None = None,
    ) -> None:
        super().__init__()
        self.method, self.likelihood = (
            as_method(copy_module(uncompiled(model), share_frozen=True)),
            copy_module(likelihood),
        )
        self.outputs, self._own_familiarity = outputs, familiarity
        self.eval().requires_grad_(False)
        # An eager pass raises the usual errors, and fills the model's caches with real tensors.
        marginals, scores = self._posterior(example)
        self.expected = from_marginals(self.likelihood, [marginals], None).with_familiarity(scores)
        if isinstance(self.expected, RegressionPrediction) and is_kept(as_observation_model(self.likelihood)):
            self.likelihood.double()

    def forward(self, x: Inputs, exposure: Tensor | None = None) -> Any:
        with PortableOperations():
            marginals, scores = self._posterior(x)
            prediction = from_marginals(self.likelihood, [marginals], None).with_familiarity(scores)
            return self.outputs.read(prediction if exposure is None else cast(Any, prediction).with_exposure(exposure))

    def _posterior(self, x: Inputs) -> tuple[Marginals, Tensor | RowScores | None]:
        method, wanted = self.method, "familiarity" in self.outputs
        if wanted and self._own_familiarity is not None:
            return method.scaled_marginals(x), self._own_familiarity(method, x)
        if wanted and method.record.familiarity is not None:
            scores = RowScores(method.record.familiarity)
            return scores.scaled_marginals(method, x), scores
        return method.scaled_marginals(x), None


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
    weights that it uses, and holds nothing of the example. It is compared with `predict` on the example, and a model
    for which the two would differ is refused.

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
    return export_method(model, likelihood, _rows.as_inputs("example inputs", example), Outputs(outputs, level))


@torch.no_grad()
def export_method(
    model: nn.Module,
    likelihood: Likelihood,
    example: Inputs,
    outputs: Outputs,
    familiarity: OwnFamiliarity | None = None,
) -> torch.export.ExportedProgram:
    """`export`, for an example that has been checked in another way."""
    name, device = f"{type(uncompiled(model)).__name__} with a {type(likelihood).__name__}", device_of(model)
    if advice := as_method(model).export_advice:
        raise TypeError(f"Cannot export a {name}: {advice}")
    positions = torch.arange(_unused_size(model, example), device="cpu") % _rows.count(example)
    arguments = [_rows.move(_rows.take(example, positions), device)]
    if as_observation_model(likelihood).has_exposure:
        arguments.append(torch.ones(len(positions), device=device))
    with without_autocast(device):
        summary = Summary(model, likelihood, arguments[0], outputs, familiarity)
        names, expected = outputs.names_for(summary.expected), outputs.read(summary.expected)
        del summary.expected
        try:
            program = trace(summary, arguments, names)
            with seeded(1):
                found = program.module()(*(_rows.take(argument, slice(-1)) for argument in arguments))
        except Exception as error:
            cause = (str(error) or type(error).__name__).splitlines()[0]
            raise TypeError(f"Cannot export a {name}: {cause} Save its state_dict instead.") from error
    for output, (_, result), (_, wanted) in zip(names, _rows.items(found), _rows.items(expected), strict=True):
        # Entropies are differences of numbers near 1, and rounding can move a rank.
        least = 0.02 if output == "familiarity" else 1e-6 * ("information" in output or "entropy" in output)
        if not torch.allclose(result, wanted[:-1], rtol=1e-3, atol=1e-3 * wanted.abs().max().item() + least):
            raise TypeError(
                f"Cannot export a {name}: the graph would differ from predict, as happens when predictions come from "
                "seeded random draws. Save its state_dict instead."
            )
    return program


def _unused_size(model: nn.Module, example: Inputs) -> int:
    """A number of rows to trace with. One that is also another size, or 0 or 1, could get fixed in the graph."""
    tensors = chain(model.parameters(), model.buffers(), (part for _, part in _rows.items(example)))
    sizes = {size for tensor in tensors for size in tensor.shape}
    return next(size for size in count(5) if size not in sizes)
