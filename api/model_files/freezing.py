"""Turns the variables that a graph only reads into constants, so that weights are cast once, in the file.

TensorFlow's own converters take one function at a time, which would store the weights once for each
signature, and 1.15's cannot follow a variable into a loop.
"""

from __future__ import annotations

from typing import Iterable, Mapping

import tensorflow as tf
from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from castwise.base.tf import internals
from castwise.graph_rewrite.graph import functions, graph_state, opinfo
from castwise.graph_rewrite.graph.view import Graph, Names, Node, Tensor, copy, node_name

from .weights import Weights, make_whole_constant

_LOWERING = "_lower_using_switch_merge"
_PASSING_ON = ("Identity", "Enter", "Switch", "_Retval")
# The op that does the same to a value, and its attribute for the value's type.
_READERS = {
    "ReadVariableOp": ("Identity", "T"),
    "ResourceGather": ("GatherV2", "Tparams"),
    "ResourceGatherNd": ("GatherNd", "Tparams"),
    "VariableShape": ("Shape", "T"),
}
# Notes on handles, shapes and gradients, which freezing and the rewrite would make untrue.
_STALE = ("_output_shapes", "_input_shapes", "_read_only_resource_inputs", "_gradient_op_type", "_class")


def frozen(graph_def: GraphDef, state: graph_state.State, needed: list[str], weights: Weights) -> GraphDef:
    graph_def = _inlined(graph_def, needed)
    variables = {n.name: n for n in graph_def.node if n.op in opinfo.VARIABLES and n.name in state}
    while True:
        freezer = _Freezer(graph_def.library.function)
        nodes, _ = freezer.convert(graph_def.node, variables)
        if not freezer.written:
            break
        variables = {name: node for name, node in variables.items() if name not in freezer.written}
    result = GraphDef(node=nodes, versions=graph_def.versions)
    result.library.function.extend(freezer.library.values())
    for node in result.node:
        if node.name in variables:
            weights.make_constant(node, state[node.name][0], node.attr["dtype"].type)
    return graph_state.pruned(result, needed)


def _inlined(graph_def: GraphDef, needed: list[str]) -> GraphDef:
    """The graph without plain calls, which would take their weights in float32. Loops stay functions."""
    if not graph_def.library.function:
        return graph_def
    meta_graph = MetaGraphDef(graph_def=graph_def)
    meta_graph.collection_def["train_op"].node_list.value.extend(map(node_name, needed))
    _set_lowering(meta_graph.graph_def, False)
    # Grappler does not inline a function that has a cuDNN twin, as Keras 2's recurrent layers do.
    for function in meta_graph.graph_def.library.function:
        _drop(function, ("api_implements", "api_preferred_device"))
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.optimizers.extend(["function", "dependency"])
    config.graph_options.rewrite_options.min_graph_nodes = -1
    inlined = internals.run_grappler(config, meta_graph)
    _set_lowering(inlined, True)
    # Python's loader rejects this mark.
    for function in inlined.library.function:
        _drop(function, ("_GrapplerSpecializedFunc",))
    return graph_state.pruned(inlined, needed)


def _set_lowering(graph_def: GraphDef, lower: bool) -> None:
    for node in graph_state.all_nodes(graph_def):
        if _LOWERING in node.attr:
            node.attr[_LOWERING].b = lower


class _Freezer:
    """Gives each variable's users its value in place of its handle; `written` names those that need more."""

    def __init__(self, library: Iterable[FunctionDef]) -> None:
        self.library = {function.signature.name: function for function in library}
        self.written: set[str] = set()
        self._signatures = {name: function.signature for name, function in self.library.items()}
        self._open: list[str] = []

    def convert(
        self, protos: Iterable[NodeDef], sources: Mapping[str, NodeDef]
    ) -> tuple[list[NodeDef], dict[int, NodeDef]]:
        """Freezes one body, whose `sources` give variables. Also returns the variables among its results."""
        graph = Graph(protos, self._signatures)
        names, nodes, returned = Names(graph.by_name), [], {}
        held: dict[Tensor, NodeDef] = {}
        for node in graph:
            proto = copy(node.proto)
            _drop(proto, _STALE)
            nodes.append(proto)
            given = {index: held[tensor] for index, tensor in enumerate(node.inputs) if tensor in held}
            # A reference variable is read by any op that does not ask for the reference.
            given = {i: v for i, v in given.items() if v.op == "VarHandleOp" or node.slots[i].is_ref}
            if node.name in sources:
                held[node.outputs[0]] = sources[node.name]
            elif not given:
                continue
            elif node.op in _PASSING_ON:
                proto.attr["T"].type = given[0].attr["dtype"].type
                held.update(dict.fromkeys(node.outputs, given[0]))
                if node.op == "_Retval":
                    returned[node.attr("index").i] = given[0]
            elif node.op in _READERS:
                nodes += _read_value(proto, given[0].attr["dtype"].type, names)
            elif node.op in functions.CALLS:
                held.update({node.outputs[i]: v for i, v in self._call(node, proto, given).items()})
            else:
                self.written.update(variable.name for variable in given.values())
        return nodes, returned

    def _call(self, node: Node, proto: NodeDef, given: dict[int, NodeDef]) -> dict[int, NodeDef]:
        skipped = len(node.inputs) - len(functions.arguments_of(node))
        passed = {index - skipped: variable for index, variable in given.items()}
        is_loop = node.op in functions.LOOPS
        results = []
        for reference in functions.references(proto):
            is_condition = is_loop and reference.name == node.attr("cond").func.name
            reference.name, returned = self._specialise(reference.name, passed)
            results += [] if is_condition else [returned]
        if any(result != (passed if is_loop else results[0]) for result in results):
            self.written.update(variable.name for variable in passed.values())
            return {}
        for index, variable in passed.items():
            proto.attr["T" if is_loop else "Tin"].list.type[index] = variable.attr["dtype"].type
        for index, variable in results[0].items():
            proto.attr["T" if is_loop else "Tout"].list.type[index] = variable.attr["dtype"].type
            if "output_shapes" in proto.attr and proto.attr["output_shapes"].list.shape:
                proto.attr["output_shapes"].list.shape[index].CopyFrom(variable.attr["shape"].shape)
        return results[0]

    def _specialise(self, name: str, passed: dict[int, NodeDef]) -> tuple[str, dict[int, NodeDef]]:
        if name in self._open:
            self.written.update(variable.name for variable in passed.values())
            return name, {}
        function = self.library[name]
        sources = {function.signature.input_arg[index].name: variable for index, variable in passed.items()}
        self._open.append(name)
        nodes, returned = self.convert(functions.to_nodes(function, self._signatures), sources)
        self._open.pop()
        clone = functions.from_nodes(nodes, function, self._signatures)
        for arguments, changed in (
            (clone.signature.input_arg, passed),
            (clone.signature.output_arg, returned),
        ):
            for index, variable in changed.items():
                plain = type(arguments[index])(name=arguments[index].name, type=variable.attr["dtype"].type)
                arguments[index].CopyFrom(plain)
        _drop(clone, _STALE)
        for field in {"arg_attr", "resource_arg_unique_id"}.intersection(clone.DESCRIPTOR.fields_by_name):
            clone.ClearField(field)
        clone.signature.name = Names(self.library).fresh(f"{name}_frozen")
        self.library[clone.signature.name] = clone
        self._signatures[clone.signature.name] = clone.signature
        return clone.signature.name, returned


def _drop(proto: NodeDef | FunctionDef, attributes: Iterable[str]) -> None:
    for key in attributes:
        if key in proto.attr:
            del proto.attr[key]


def _read_value(reader: NodeDef, dtype: int, names: Names) -> list[NodeDef]:
    """Makes `reader` take the value; returns the nodes that it needs for that."""
    reader.op, type_attribute = _READERS[reader.op]
    _drop(reader, ("dtype", "validate_indices"))
    reader.attr[type_attribute].type = dtype
    if reader.op != "GatherV2":
        return []
    # The control input keeps the constant in the reader's loop frame.
    axis = NodeDef(name=names.fresh(f"{reader.name}/axis"), input=[f"^{node_name(reader.input[1])}"])
    batch_dims = reader.attr["batch_dims"].i if "batch_dims" in reader.attr else 0
    make_whole_constant(axis, batch_dims, types_pb2.DT_INT32)
    reader.attr["Taxis"].type = types_pb2.DT_INT32
    reader.input.insert(2, axis.name)
    return [axis]
