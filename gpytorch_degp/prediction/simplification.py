"""Passes over an exported graph that leave only the work and the tensors that its outputs need."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument

_MOST_PRECOMPUTED = 2**16
"""A larger result is stored only if it comes from a factorisation, as it could be a second copy of some weights."""
_KEEP_THE_ORDER = ("alias", "expand", "flatten", "reshape", "select", "slice", "squeeze", "to", "unsqueeze", "view")


def simplify(program: ExportedProgram) -> None:
    _drop_idle_operations(program.graph)
    _precompute(program)
    _drop_unused(program)


def _stored_inputs(program: ExportedProgram) -> Iterator[tuple[fx.Node, InputSpec, dict[str, Any]]]:
    """Each parameter, buffer and constant: its node, its entry in the signature, and the dict that holds it."""
    nodes = program.graph.find_nodes(op="placeholder")
    for node, spec in list(zip(nodes, program.graph_signature.input_specs, strict=True)):
        if spec.kind != InputKind.USER_INPUT:
            yield node, spec, program.state_dict if spec.target in program.state_dict else program.constants


def _drop_idle_operations(graph: fx.Graph) -> None:
    """Skip each chain of casts and reshapes that ends as it began. For a small network, their time adds up."""

    def source(node: fx.Node) -> fx.Node | None:
        """The node that has the same values in the same order, if this one only reshapes it."""
        name, inputs = getattr(node.target, "__name__", "").partition(".")[0], node.all_input_nodes
        copies = name == "to" and (True in node.args[1:] or node.kwargs.keys() & {"copy", "memory_format"})
        if name not in _KEEP_THE_ORDER or copies or not inputs:
            return None
        before, after = ((str(math.prod(n.meta["val"].shape)), n.meta["val"].dtype) for n in (inputs[0], node))
        return inputs[0] if before == after and inputs[0].meta["val"].device == node.meta["val"].device else None

    for node in list(graph.nodes):
        if "assert_tensor_metadata" in str(node.target):
            graph.erase_node(node)
            continue
        earlier, same = source(node), None
        while earlier is not None:
            same = earlier if str(earlier.meta["val"].shape) == str(node.meta["val"].shape) else same
            earlier = source(earlier)
        if same is not None:
            node.replace_all_uses_with(same)
            graph.erase_node(node)


def _independent_of_rows(graph: fx.Graph, stored: set[fx.Node]) -> set[fx.Node]:
    """The nodes that have the same value in every call. A tensor that the rows are written into does not."""

    def without(written: set[fx.Node]) -> set[fx.Node]:
        fixed = set(stored)
        for node in graph.nodes:
            random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if node.op == "call_function" and not random and node not in written:
                fixed |= {node} if fixed.issuperset(node.all_input_nodes) else set()
        return fixed

    def shares_memory(node: fx.Node) -> bool:
        schema = getattr(node.target, "_schema", None)
        return node.target is operator.getitem or bool(schema and schema.returns and schema.returns[0].alias_info)

    fixed, written = without(set()), set[fx.Node]()
    for node in graph.nodes:
        if node not in fixed and getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            while shares_memory(node):
                written.add(node := node.all_input_nodes[0])
    return without(written)


def _precompute(program: ExportedProgram) -> None:
    """Store the results that do not depend on the rows. That saves time, and ONNX has no linear algebra at all."""
    graph, values = program.graph, {node: holder[str(spec.target)] for node, spec, holder in _stored_inputs(program)}
    fixed, factorized = _independent_of_rows(graph, set(values)), set[fx.Node]()
    first_input = next(node for node in graph.nodes if node not in fixed)
    computed = [node for node in graph.nodes if node.op == "call_function" and node in fixed]
    for node in computed:
        arguments, keywords = fx.map_arg((node.args, node.kwargs), values.get)
        values[node] = node.target(*arguments, **keywords)
        if "linalg" in str(node.target) or "cholesky" in str(node.target) or factorized & {*node.all_input_nodes}:
            factorized.add(node)
    for node in computed:
        worth_it = isinstance(value := values[node], Tensor) and (
            node in factorized or value.numel() <= _MOST_PRECOMPUTED
        )
        if worth_it and not fixed.issuperset(node.users):
            with graph.inserting_before(first_input):
                stored = graph.placeholder(f"c_precomputed_{node.name}")
            stored.meta["val"], program.constants[stored.name] = node.meta["val"], value.contiguous()
            spec = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(stored.name), stored.name)
            program.graph_signature.input_specs.insert(list(graph.nodes).index(stored), spec)
            node.replace_all_uses_with(stored, lambda user: user not in fixed)


def _drop_unused(program: ExportedProgram) -> None:
    """Leave only what the outputs need. Anything else, such as a sampler's data, could hold training rows."""
    graph = program.graph
    graph.eliminate_dead_code()
    for node in graph.nodes:
        node.meta.pop("stack_trace", None)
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
