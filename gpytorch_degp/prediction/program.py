"""Tracing a module that predicts into a program with free sizes and named outputs."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_map

from .._internal.checks import check_fraction
from .._internal.modes import SETTINGS

EXAMPLE_ROWS = 5
"""Sizes 0 and 1 would be fixed in the graph."""
_OF_VALUES = ("mean", "variance", "stddev", "epistemic_variance", "aleatoric_variance", "lower", "upper")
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
        offered = [name for name in (*_OF_CLASSES, *_OF_VALUES) if _has(prediction, name)]
        if unknown := [name for name in self._names or () if name not in (*offered, "familiarity")]:
            raise ValueError(f"Expected outputs from {[*offered, 'familiarity']}, got {unknown}.")
        return self._names or (offered[0], offered[1])

    def read(self, prediction: Any, **others: Tensor) -> Any:
        names = self.names_for(prediction)
        if "lower" in names or "upper" in names:
            others["lower"], others["upper"] = prediction.interval(self._level)
        # Each output needs a node of its own, to carry its name.
        values = {name: (others[name] if name in others else getattr(prediction, name)).clone() for name in names}
        return values if self._names else tuple(values.values())


def _has(prediction: Any, name: str) -> bool:
    name = "interval" if name in ("lower", "upper") else name
    return name in vars(prediction) or hasattr(type(prediction), name)


class _NamedProgram(ExportedProgram):
    """The ONNX exporter traces a program once more, which would lose its names and fix a recurrent layer's length."""

    def run_decompositions(self, *args: Any, **kwargs: Any) -> ExportedProgram:
        with _recurrent_layers_of_any_length():
            program = super().run_decompositions(*args, **kwargs)
        return _named(program, [str(name) for name in self.graph_signature.user_outputs])


def trace(module: nn.Module, arguments: tuple[Any, ...], names: Sequence[str], free_sizes: bool) -> ExportedProgram:
    """Export for any number of rows and, with ``free_sizes``, for any other size that the module does not fix."""

    def export(others: Any) -> ExportedProgram:
        shapes = tree_map(lambda x: {0: Dim.DYNAMIC} | dict.fromkeys(range(1, x.dim()), others), arguments)
        with torch.no_grad(), _unvalidated(), _recurrent_layers_of_any_length(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would be about the tracing of code that is not the user's.
            return _named(torch.export.export(module, arguments, dynamic_shapes=shapes, strict=False), names)

    if free_sizes:
        with suppress(Exception):  # Some networks compute with their sizes in ways that cannot be traced.
            return export(Dim.AUTO)
    return export(Dim.STATIC)


def _named(program: ExportedProgram, names: Sequence[str]) -> ExportedProgram:
    nodes = {node.name: node for node in program.graph.nodes}

    def rename(node: torch.fx.Node, name: str) -> None:
        program.graph_signature.replace_all_uses(node.name, name)
        node.name = name

    for node, name in zip([nodes[str(old)] for old in program.graph_signature.user_outputs], names, strict=True):
        if name in nodes and nodes[name] is not node and nodes[name].name == name:
            rename(nodes[name], f"{name}_before_output")
        rename(node, name)
    program.graph_module.recompile()
    program.__class__ = _NamedProgram
    return program


@contextmanager
def _recurrent_layers_of_any_length() -> Iterator[None]:
    """PyTorch unrolls them by default. Older versions have no other way."""
    with ExitStack() as stack:
        with suppress(ImportError):
            from torch.export import _patches

            stack.enter_context(_patches.register_gru_while_loop_decomposition())
            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
        yield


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
