"""Tracing a module into a program with free sizes and named outputs, which holds nothing that it does not use."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument

from .._internal.checks import check_fraction
from ..data import rows as _rows
from ..data.rows import Inputs
from .classification import ClassificationPrediction, OrdinalPrediction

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
            return {0: Dim.DYNAMIC} | dict.fromkeys(range(1, x.dim()), other_sizes)

        shapes = tuple(_rows.apply(sizes, argument) for argument in arguments)
        with torch.no_grad(), _recurrent_layers_of_any_length(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would be about the tracing of code that is not the user's.
            return torch.export.export(module, tuple(arguments), dynamic_shapes=shapes, strict=False)

    try:
        program = export(Dim.AUTO)
    except Exception:  # Some networks compute with their sizes in ways that cannot be traced.
        program = export(Dim.STATIC)
    _precompute_factorizations(program)
    _drop_unused(program)
    return _NamedProgram(program, names)


class _NamedProgram(ExportedProgram):
    """A program whose outputs have these names, also after the ONNX exporter has traced it once more.

    It has no example inputs. They would be saved with it, and would make it refuse each number of rows for which the
    traced code has a shortcut, as `LinearKernel` has for two inputs of one size.
    """

    def __init__(self, program: ExportedProgram, names: Sequence[str]) -> None:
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
            constants=program.constants,
            verifiers=program.verifiers,
        )

    def run_decompositions(self, *args: Any, **kwargs: Any) -> ExportedProgram:
        with _recurrent_layers_of_any_length():
            program = super().run_decompositions(*args, **kwargs)
        return _NamedProgram(program, [str(name) for name in self.graph_signature.user_outputs])


def _stored_inputs(program: ExportedProgram) -> Iterator[tuple[fx.Node, InputSpec, dict[str, Any]]]:
    """Each parameter, buffer and constant: its node, its entry in the signature, and the dict that holds it."""
    nodes = program.graph.find_nodes(op="placeholder")
    for node, spec in list(zip(nodes, program.graph_signature.input_specs, strict=True)):
        if spec.kind != InputKind.USER_INPUT:
            yield node, spec, program.state_dict if spec.target in program.state_dict else program.constants


def _precompute_factorizations(program: ExportedProgram) -> None:
    """Store the results of linear algebra that does not depend on the rows. ONNX has none."""
    graph, values = program.graph, {node: holder[str(spec.target)] for node, spec, holder in _stored_inputs(program)}
    fixed, factorized = set(values), set[fx.Node]()
    for node in graph.nodes:
        if node.op == "call_function" and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
            if "linalg" in str(node.target) or "cholesky" in str(node.target) or factorized & {*node.all_input_nodes}:
                factorized.add(node)
    if not factorized:
        return
    first_input = next(node for node in graph.nodes if node not in fixed)
    for node in [node for node in graph.nodes if node.op == "call_function" and node in fixed]:
        arguments, keywords = fx.map_arg((node.args, node.kwargs), values.get)
        values[node] = node.target(*arguments, **keywords)
        if node in factorized and isinstance(values[node], Tensor) and not fixed.issuperset(node.users):
            with graph.inserting_before(first_input):
                stored = graph.placeholder(f"c_precomputed_{node.name}")
            stored.meta["val"], program.constants[stored.name] = node.meta["val"], values[node]
            spec = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(stored.name), stored.name)
            program.graph_signature.input_specs.insert(list(graph.nodes).index(stored), spec)
            node.replace_all_uses_with(stored, lambda user: user not in fixed)


def _drop_unused(program: ExportedProgram) -> None:
    """Leave only what the outputs need. Anything else, such as a sampler's data, could hold training rows."""
    graph = program.graph
    for node in list(graph.nodes):
        node.meta.pop("stack_trace", None)
        if "assert_tensor_metadata" in str(node.target):
            graph.erase_node(node)
    graph.eliminate_dead_code()
    for node, spec, holder in _stored_inputs(program):
        stored = holder.pop(name := str(spec.target))
        if not node.users:
            graph.erase_node(node)
            program.graph_signature.input_specs.remove(spec)
        else:  # A view would be saved with all that it is a view of.
            own = stored.detach().clone()
            holder[name] = nn.Parameter(own, requires_grad=False) if isinstance(stored, nn.Parameter) else own
    for holder in (program.state_dict, program.constants):
        for name in holder.keys() - {spec.target for spec in program.graph_signature.input_specs}:
            del holder[name]


@contextmanager
def _recurrent_layers_of_any_length() -> Iterator[None]:
    """PyTorch unrolls them by default. It has no public way round that, and older versions have none at all."""
    with ExitStack() as stack:
        with suppress(ImportError):
            from torch.export import _patches

            stack.enter_context(_patches.register_gru_while_loop_decomposition())
            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
        yield
