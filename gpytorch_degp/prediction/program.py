"""Tracing a module into a program with free sizes and named outputs, which holds nothing that it does not use."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from .._internal.checks import check_fraction
from ..data import rows as _rows
from ..data.rows import Inputs
from .classification import ClassificationPrediction, OrdinalPrediction
from .simplification import simplify

_OF_VALUES = ("mean", "variance", "stddev", "lower", "upper")
_OF_CLASSES = ("probs", "mutual_information", "log_probs", "entropy", "expected_entropy")


class Outputs:
    """Which parts of a prediction a program returns: by default a pair, and else a dict of those named."""

    def __init__(self, names: Sequence[str] | None = None, level: float = 0.95) -> None:
        if isinstance(names, str) or (names is not None and not 0 < len(names) == len(set(names))):
            raise ValueError(f"Expected outputs to be a list of distinct names, such as ['mean'], got {names!r}.")
        self._names, self._level = None if names is None else tuple(names), check_fraction("level", level)

    def __contains__(self, name: str) -> bool:
        return name in (self._names or ())

    def names_for(self, prediction: Any) -> tuple[str, ...]:
        if isinstance(prediction, ClassificationPrediction):
            offered = [*_OF_CLASSES, *(_OF_VALUES if isinstance(prediction, OrdinalPrediction) else ())]
        else:
            offered = [*_OF_VALUES, "epistemic_variance", "aleatoric_variance"]
        if unknown := [name for name in self._names or () if name not in (*offered, "familiarity")]:
            raise ValueError(f"Expected outputs from {[*offered, 'familiarity']}, got {unknown}.")
        return self._names or (offered[0], offered[1])

    def read(self, prediction: Any) -> dict[str, Tensor] | tuple[Tensor, ...]:
        names, ends = self.names_for(prediction), {}
        if "lower" in names or "upper" in names:
            ends["lower"], ends["upper"] = prediction.interval(self._level)
        # Each output needs a node of its own, to carry its name.
        values = {name: (ends[name] if name in ends else getattr(prediction, name)).clone() for name in names}
        return values if self._names else tuple(values.values())


def trace(module: nn.Module, arguments: Sequence[Inputs], names: Sequence[str]) -> ExportedProgram:
    """Export for any number of rows, and for any other size that the module does not fix."""

    def export(other_sizes: Any) -> ExportedProgram:
        def sizes(x: Tensor) -> Any:
            return {0: Dim.DYNAMIC} | {dim: other_sizes for dim in range(1, x.dim()) if x.shape[dim] > 1}

        shapes = tuple(_rows.apply(sizes, argument) for argument in arguments)
        with torch.no_grad(), _recurrent_layers_of_any_length(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would be about the tracing of code that is not the user's.
            return torch.export.export(module, tuple(arguments), dynamic_shapes=shapes, strict=False)

    try:
        program = export(Dim.AUTO)
    except Exception:  # Some networks compute with their sizes in ways that cannot be traced.
        program = export(Dim.STATIC)
    simplify(program)
    return _NamedProgram(program, names, tuple(_rows.apply(_two_blank_rows, argument) for argument in arguments))


def _two_blank_rows(x: Tensor) -> Tensor:
    return x.new_zeros(2, *x.shape[1:])


class _NamedProgram(ExportedProgram):
    """A program whose outputs have these names, also after the ONNX exporter has traced it once more.

    Its example inputs are zeros, as they are saved with it. Without any, each call would spend half a millisecond on
    checking its sizes. It leaves out the tracer's guards, which would refuse each number of rows for which the code has
    a shortcut, as `LinearKernel` has for two inputs of one size.
    """

    def __init__(self, program: ExportedProgram, names: Sequence[str], example: tuple[Inputs, ...]) -> None:
        nodes, signature = {node.name: node for node in program.graph.nodes}, program.graph_signature

        def rename(node: fx.Node, name: str) -> None:
            signature.replace_all_uses(node.name, name)
            node.name = name

        for node, name in zip([nodes[str(old)] for old in signature.user_outputs], names, strict=True):
            if name in nodes and nodes[name] is not node and nodes[name].name == name:
                rename(nodes[name], f"{name}_before_output")
            rename(node, name)
        super().__init__(
            program.graph_module,
            program.graph,
            signature,
            program.state_dict,
            program.range_constraints,
            program.module_call_graph,
            example_inputs=(example, {}),
            constants=program.constants,
            verifiers=program.verifiers,
        )
        self._guards_code = []

    def run_decompositions(self, *args: Any, **kwargs: Any) -> ExportedProgram:
        with _recurrent_layers_of_any_length():
            program = super().run_decompositions(*args, **kwargs)
        return _NamedProgram(program, [str(name) for name in self.graph_signature.user_outputs], self.example_inputs[0])


@contextmanager
def _recurrent_layers_of_any_length() -> Iterator[None]:
    """PyTorch unrolls them by default. It has no public way round that, and older versions have none at all."""
    with ExitStack() as stack:
        with suppress(ImportError):
            from torch.export import _patches

            stack.enter_context(_patches.register_gru_while_loop_decomposition())
            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
        yield
