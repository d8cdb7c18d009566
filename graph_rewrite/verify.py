"""Checks what a stage has written, before anything else sees it."""

from __future__ import annotations

from typing import Iterable, Iterator

from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef

from .graph.body import Body
from .graph.view import Graph, Node, colocated_with
from .graph.walk import consumers

_BOUNDARY = frozenset(("_Arg", "_Retval", "VarHandleOp", "VariableV2", "Variable"))


class Invalid(ValueError):
    """The nodes cannot take the body's place."""


def verified(body: Body, nodes: list[NodeDef], may_hold_own_ops: bool) -> Graph:
    """The view of `nodes`. A fault that the body had already is not held against them."""
    try:
        # This checks that names are unique, that inputs, feeds and fetches exist, and that there is no cycle.
        after = body.graph.with_nodes(nodes)
    except ValueError as error:
        raise Invalid(error) from None
    before = body.graph.by_name
    changed = [node for node in after if node.name not in before or before[node.name].proto is not node.proto]
    affected = dict.fromkeys(other for node in changed for other in (node, *consumers(node)))
    faults = [*_faults(affected, may_hold_own_ops), *_losses(body, after)]
    if faults:
        old = set(_faults(body.graph, may_hold_own_ops))
        for name, fault in faults:
            if (name, fault) not in old:
                raise Invalid(f"node {name!r} {fault}")
    return after


def _faults(nodes: Iterable[Node], may_hold_own_ops: bool) -> Iterator[tuple[str, str]]:
    for node in nodes:
        if not may_hold_own_ops and node.op.startswith("Castwise"):
            yield node.name, "is an op of castwise's, in a graph that may hold only stock ops"
        if len(node.inputs) < len(node.slots):
            yield node.name, "lacks an input"
        for index, (tensor, slot) in enumerate(zip(node.inputs, node.slots)):
            given, wanted = tensor.slot.dtype, slot.dtype
            if given != wanted and (given or tensor.node.definition) and (wanted or node.definition):
                yield node.name, f"takes {_name(wanted)} as input {index}, but gets {_name(given)}"


def _losses(body: Body, after: Graph) -> Iterator[tuple[str, str]]:
    """What the graph's users rely on: feeds, fetches, variables, signatures and colocation."""
    before = body.graph
    # Of what a function fetches, only the effects count.
    typed = before.fed | {node for node in before if node.op in _BOUNDARY}
    for node in typed if body.is_function else typed | before.fetched:
        if node.name not in after.by_name or _types(after.by_name[node.name]) != _types(node):
            yield node.name, "must keep its types"
    gone = before.by_name.keys() - after.by_name.keys()
    yield from ((name, "must run, but is gone") for name in gone.intersection(body.must_run()))
    for node in after if gone else ():
        if not gone.isdisjoint(colocated_with(node.proto)):
            yield node.name, "is colocated with a node that is gone"


def _types(node: Node) -> list[int]:
    return [slot.dtype for slot in (node.slots if node.op == "_Retval" else (t.slot for t in node.outputs))]


def _name(dtype: int) -> str:
    return str(types_pb2.DataType.Name(dtype)) if dtype else "nothing"
