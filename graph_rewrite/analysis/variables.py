"""Finds the variable that a tensor stands for, and the writes to it that come before a node.

The domain is sets of variables, as bits, and it runs forward. In `with control_dependencies([v.assign(x)]):
y = v * 2`, the multiplication comes after a write to `v`.
"""

from __future__ import annotations

from tensorflow.core.framework import types_pb2

from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor
from castwise.graph_rewrite.graph.walk import propagate

# These hand on their input's buffer or handle, not a copy.
_ALIASING = opinfo.CONTROL_FLOW | opinfo.VIEWS | {"RefIdentity"}
_READING = opinfo.VARIABLE_READS | {"VariableShape", "VarIsInitializedOp"}


class Variables:
    """A reference variable's consumers share its buffer, and see writes made after the "read".

    A Cast copies the buffer, so it must run no earlier than the op that it feeds would have.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._root: dict[Tensor, Node] = {}
        self._writes_before: dict[Node, int] | None = None
        self._bit: dict[Node, int] = {}
        for node in graph:
            sources = [self._root[tensor] for tensor in node.inputs if tensor in self._root]
            for tensor in node.outputs:
                if sources and (node.op in _ALIASING or tensor.slot.is_ref):
                    if tensor.slot.dtype == sources[0].outputs[0].slot.dtype:
                        self._root[tensor] = sources[0]
                elif tensor.slot.is_ref or tensor.slot.dtype == types_pb2.DT_RESOURCE:
                    self._root[tensor] = node

    def shares_buffer(self, tensor: Tensor) -> bool:
        return tensor in self._root

    def written_before(self, tensor: Tensor, node: Node) -> bool:
        """Whether `node` waits for a write to the variable behind `tensor`, in any iteration."""
        if tensor not in self._root:
            return False
        if self._writes_before is None:
            self._writes_before = self._trace_writes()
        return bool(self._writes_before[node] & self._bit.get(self._root[tensor], 0))

    def _trace_writes(self) -> dict[Node, int]:
        writes = dict.fromkeys(self._graph, 0)
        for node in self._graph:
            if node.op not in _ALIASING and node.op not in _READING:
                for tensor, slot in zip(node.inputs, node.slots):
                    if tensor in self._root and (slot.is_ref or slot.dtype == types_pb2.DT_RESOURCE):
                        writes[node] |= self._bit.setdefault(self._root[tensor], 1 << len(self._bit))
        return propagate(self._graph, writes) if self._bit else writes


def dense_read(gather: Node) -> Node | None:
    """A read of the whole variable that a ResourceGather could take its rows from, whenever it runs."""
    if gather.op != "ResourceGather" or gather.attr("batch_dims").i:
        return None
    users = [user for user, _ in gather.inputs[0].uses]
    if any(user.op not in ("ReadVariableOp", "ResourceGather") or user.controls for user in users):
        return None
    return next((user for user in users if user.op == "ReadVariableOp"), None)
