"""The part of a session's graph that one run needs, and the part of that which the session can run early."""

from __future__ import annotations

from typing import Iterator, Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.tf import sessions
from castwise.base.tf.sessions import Signature
from castwise.graph_rewrite.analysis.outline import Outline
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.graph import functions, opinfo, walk
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Graph, Node, keep_colocation, producers

from .effects import is_read_only

# They give a run its data, once.
_SOURCES = opinfo.op_set("""
    IteratorGetNext IteratorGetNextSync QueueDequeueV2 QueueDequeueManyV2 QueueDequeueUpToV2 Unstage
    PyFunc PyFuncStateless EagerPyFunc
""")
_OPAQUE = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)


class Subgraph:
    def __init__(self, graph: tf.Graph, signature: Signature) -> None:
        self._graph, self._signature = graph, signature
        self._fed = list(map(graph.as_graph_element, signature.feeds))
        # For each feed, the placeholder that takes it in the subgraph.
        self.stand_ins = [
            tensor.name
            if tensor.op.type in opinfo.PLACEHOLDERS
            else f"{tensor.op.name}/castwise_fed_{index}:0"
            for index, tensor in enumerate(self._fed)
        ]
        self.open_feeds = [
            index for index, tensor in enumerate(self._fed) if not tensor.shape.is_fully_defined()
        ]
        self._renamed = {tensor.name: name for tensor, name in zip(self._fed, self.stand_ins)}
        self._connected = {to: graph.as_graph_element(source) for source, to in signature.connections}

    def _inputs(self, op: tf.Operation) -> list[tf.Tensor]:
        return [self._connected.get(tensor.name, tensor) for tensor in op.inputs]

    def _operations(self) -> Iterator[tf.Operation]:
        def before(op: tf.Operation) -> list[tf.Operation]:
            return [t.op for t in self._inputs(op) if t.name not in self._renamed] + list(op.control_inputs)

        wanted = map(self._graph.as_graph_element, (*self._signature.fetches, *self._signature.targets))
        return walk.reachable((getattr(element, "op", element) for element in wanted), before)

    def has_matrix_ops(self) -> bool:
        library = {function.signature.name: function for function in sessions.functions_of(self._graph)}
        calls = []
        for op in self._operations():
            if op.type in opinfo.ALLOW:
                return True
            calls += [op.node_def] if op.type in functions.CALLS or op.type in library else []
        return any(
            node.op in opinfo.ALLOW for f in functions.reachable(calls, library) for node in f.node_def
        )

    def graph_def(self) -> GraphDef:
        nodes = {}
        for op in self._operations():
            node = nodes[op.name] = NodeDef()
            node.CopyFrom(op.node_def)
            inputs = [self._renamed.get(tensor.name, tensor.name) for tensor in self._inputs(op)]
            node.input[:] = [*inputs, *(f"^{control.name}" for control in op.control_inputs)]
        for tensor, name in zip(self._fed, self.stand_ins):
            node = nodes[name[:-2]] = NodeDef(name=name[:-2], op="Placeholder")
            node.attr["dtype"].type = tensor.dtype.base_dtype.as_datatype_enum
            node.attr["shape"].shape.CopyFrom(tensor.shape.as_proto())
        for node in nodes.values():
            keep_colocation(node, nodes.__contains__)
        graph_def = GraphDef(node=reversed(list(nodes.values())), versions=self._graph.graph_def_versions)
        library = {function.signature.name: function for function in sessions.functions_of(self._graph)}
        graph_def.library.function.extend(functions.reachable(graph_def.node, library))
        return graph_def

    def outline(self) -> Outline:
        graph_def, wanted = self.graph_def(), (*self._signature.fetches, *self._signature.targets)
        signatures = {function.signature.name: function.signature for function in graph_def.library.function}
        main = Body(Graph(graph_def.node, signatures, self.stand_ins, wanted), signatures)
        return Outline(main, graph_def.library.function)


class Prefix:
    """The nodes before any matrix op, branch or effect.

    The `sources` among them run once, and their results are then fed. The others may run any number of times.
    """

    def __init__(self, program: Program, targets: Sequence[str]) -> None:
        body = program.roots[-1]
        graph = body.analysed
        awaited = {control for node in graph for control in node.controls} | {
            *map(graph.by_name.get, targets)
        }
        computing = (node for node in graph if node.op in opinfo.ALLOW or node in body.callees)
        wanted = set(walk.reachable(computing, walk.dependencies))
        self.nodes: set[Node] = set()
        self.sources: list[Node] = []
        for node in graph:
            if not self.nodes.issuperset(producers(node)) or node.op in opinfo.CONTROL_FLOW:
                continue
            is_fetchable = all(tensor.slot.dtype not in _OPAQUE for tensor in node.outputs)
            # An op that something waits for would run again, though its results are fed.
            if node.op in _SOURCES and node in wanted and is_fetchable and node not in awaited:
                self.sources.append(node)
                self.nodes.add(node)
            elif (
                _names_state(node)
                or node.op == "Assert"
                or (is_read_only(node) and node.op not in opinfo.ALLOW)
            ):
                self.nodes.add(node)
        # Those that a session can give. For a variable's handle, it gives the value.
        self.tensors = {
            tensor
            for node in self.nodes
            for tensor in node.outputs
            if tensor.slot.dtype not in _OPAQUE or node.op == "VarHandleOp"
        }


def _names_state(node: Node) -> bool:
    """Whether it only gives the handle of a variable, an iterator, a queue or a table."""
    is_handle = len(node.outputs) == 1 and (
        node.outputs[0].slot.is_ref or node.outputs[0].slot.dtype == tf.resource
    )
    return is_handle and (not node.inputs or node.op.startswith("IteratorFromStringHandle"))
